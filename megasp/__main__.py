"""`python -m megasp COMMAND`, which is also what `torchrun -m megasp train` runs."""

from megasp.cli._main import main

if __name__ == "__main__":
    raise SystemExit(main())
