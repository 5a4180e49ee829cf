"""Measure speed and memory under torchrun. The same as `torchrun ... -m megasp benchmark`."""

from megasp.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main("benchmark"))
