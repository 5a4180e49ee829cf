"""Join finished .bin and .idx datasets into one."""

from collections.abc import Sequence

from megasp.cli.signals import unwinding_on_termination
from megasp.config.parsing.flags import Parser, build
from megasp.data.tokens.merge import MergeConfig, merge


def run(argv: Sequence[str]) -> None:
    """Run `megasp merge` with the flags `argv`."""
    config = build(MergeConfig, Parser("merge", __doc__, MergeConfig).given(argv))
    with unwinding_on_termination():
        print(merge(config).summary)
