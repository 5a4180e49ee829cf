"""`python -m megasp COMMAND`, which is also what `torchrun -m megasp train` runs."""

from megasp.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
