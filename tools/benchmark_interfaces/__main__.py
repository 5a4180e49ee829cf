"""Time each interface beside what a user would pick in its place, in CPU seconds on one thread."""

import io
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Literal, get_args

from pydantic import Field

from megasp.cli.signals import unwinding_on_termination
from megasp.config.base import Section
from megasp.config.parsing.flags import Parser, build
from megasp.errors import MegaspError
from megasp.layout.display import table

# Both sides get one thread and MKL's GEMMs. The libraries read these as they are imported.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "MKL_CBWR": "AUTO", "HF_HUB_OFFLINE": "1"}
_SHOWN_CHARACTERS = 1000  # Of the log of a side that fails.

Case = Literal["train", "trainer", "generate", "convert", "preprocess", "plan", "start"]  # Functions of `races`.
SizeName = Literal["small", "large"]


class _Benchmark(Section):
    """Benchmark"""

    cases: list[Case] = Field(default=list(get_args(Case)), description=f"{', '.join(get_args(Case))} (default: all)")
    sizes: list[SizeName] = Field(default=list(get_args(SizeName)), description="small, large (default: both)")
    rounds: int = Field(default=3, gt=0, le=10_000, description="timed runs of each side")
    scratch: Path | None = Field(default=None, description="a folder for the inputs (default: the system's)")


def run(argv: Sequence[str]) -> None:
    """Run the benchmark with the flags `argv`, and print its table."""
    parser = Parser("", __doc__, _Benchmark)
    parser.prog = "python -m tools.benchmark_interfaces"
    config = build(_Benchmark, parser.given(argv))
    from tools.benchmark_interfaces import inputs, races  # They import torch, which must come after `_ENVIRONMENT`.

    cells: dict[tuple[str, str], dict[str, str]] = {}
    for size in config.sizes:
        with unwinding_on_termination(), tempfile.TemporaryDirectory(prefix="megasp-", dir=config.scratch) as folder:
            with _quiet():
                given = inputs.Inputs(Path(folder), inputs.SIZES[size])
            for case in config.cases:
                with _quiet():
                    results = {(race.name, race.model): race.run(config.rounds) for race in getattr(races, case)(given)}
                for row, result in results.items():
                    cells.setdefault(row, {})[size] = result
                    print(f"{size}:", *filter(None, row), result, file=sys.stderr, flush=True)
    rows = [(*row, *(own.get(size, "") for size in config.sizes)) for row, own in cells.items()]
    print(table([("interface", "layers", *(f"{size}: speed (CPU s)" for size in config.sizes)), *rows]))


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the logs and progress bars of both sides, unless one of them fails."""
    errors = io.StringIO()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(errors):
            yield
    except Exception:
        sys.stderr.write(errors.getvalue()[-_SHOWN_CHARACTERS:])
        raise


if __name__ == "__main__":
    os.environ |= _ENVIRONMENT
    try:
        run(sys.argv[1:])
    except (MegaspError, OSError) as error:
        sys.exit(f"error: {error}")
