"""Choose a layout for a cluster. The same as `megasp plan`."""

from megasp.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main("plan"))
