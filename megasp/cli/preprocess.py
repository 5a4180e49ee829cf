"""Turn JSON Lines, CSV, Parquet or plain text into Megatron's .bin and .idx."""

from collections.abc import Sequence

from megasp.cli.signals import unwinding_on_termination
from megasp.config.data import TokenizerConfig
from megasp.config.parsing.flags import Parser, build
from megasp.data.text.corpus import CorpusConfig
from megasp.data.tokens.preprocess import PreprocessConfig, preprocess


def run(argv: Sequence[str]) -> None:
    """Run `megasp preprocess` with the flags `argv`."""
    given = Parser("preprocess", __doc__, CorpusConfig, TokenizerConfig, PreprocessConfig).given(argv)
    with unwinding_on_termination():
        writers = preprocess(
            corpus=build(CorpusConfig, given),
            flags=build(TokenizerConfig, given),
            config=build(PreprocessConfig, given),
        )
    for writer in writers:
        print(writer.summary)
