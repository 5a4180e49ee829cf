"""Join finished .bin and .idx datasets into one. The same as `megasp merge`."""

from megasp.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main("merge"))
