"""Turn text into Megatron's .bin and .idx. The same as `megasp preprocess`."""

from megasp.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main("preprocess"))
