"""Convert a checkpoint from or to Hugging Face. The same as `megasp convert`."""

from megasp.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main("convert"))
