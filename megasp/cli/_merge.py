"""Join finished .bin and .idx datasets into one."""

from collections.abc import Sequence

from megasp.cli._flags import Parser, build
from megasp.data._merge import MergeConfig, merge


def run(argv: Sequence[str]) -> None:
    print(merge(build(MergeConfig, Parser("merge", __doc__, MergeConfig).given(argv))).summary)
