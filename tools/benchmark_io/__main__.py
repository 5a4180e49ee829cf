"""Measure the work around training, each case beside its peer or its bound."""

import sys
import tempfile
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Literal, get_args

from pydantic import Field

from megasp.cli.signals import unwinding_on_termination
from megasp.config.base import Section
from megasp.config.parsing.flags import Parser, build
from megasp.errors import MegaspError
from megasp.layout.display import table

Case = Literal["preprocess", "index", "convert", "save"]  # Each is `measure` in tools.benchmark_io.CASE.


class _Benchmark(Section):
    """Benchmark"""

    cases: list[Case] = Field(default=list(get_args(Case)), description=f"{', '.join(get_args(Case))} (default: all)")
    rounds: int = Field(default=5, gt=0, le=10_000, description="timed runs of each contender")
    scale: float = Field(default=1.0, gt=0, le=1000, description="multiplies the size of each case's input")
    scratch: Path | None = Field(default=None, description="a folder on the disk to measure (default: the system's)")


def run(argv: Sequence[str]) -> None:
    """Run the benchmarks with the flags `argv`."""
    parser = Parser("", __doc__, _Benchmark)
    parser.prog = "python -m tools.benchmark_io"
    config = build(_Benchmark, parser.given(argv))
    for case in config.cases:
        with unwinding_on_termination(), tempfile.TemporaryDirectory(prefix="megasp-", dir=config.scratch) as folder:
            rows = import_module(f"tools.benchmark_io.{case}").measure(Path(folder), config.scale, config.rounds)
        print(f"\n{case}\n{table(rows)}", flush=True)


if __name__ == "__main__":
    try:
        run(sys.argv[1:])
    except (MegaspError, OSError) as error:
        sys.exit(f"error: {error}")
