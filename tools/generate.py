"""Sample text from a checkpoint. The same as `megasp generate`."""

from megasp.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main("generate"))
