"""Turn JSON Lines, CSV, Parquet or plain text into Megatron's .bin and .idx."""

from collections.abc import Sequence

from megasp.cli.signals import unwinding_on_termination
from megasp.cli.tokenizer_flags import add_special_tokens_switch
from megasp.config.data import TokenizerConfig
from megasp.config.flags import Parser, build
from megasp.data.corpus import CorpusConfig
from megasp.data.preprocess import PreprocessConfig, preprocess


def run(argv: Sequence[str]) -> None:
    parser = Parser("preprocess", __doc__, CorpusConfig, TokenizerConfig, PreprocessConfig)
    add_special_tokens_switch(parser)
    given = parser.given(argv)
    with unwinding_on_termination():
        written = preprocess(build(CorpusConfig, given), build(TokenizerConfig, given), build(PreprocessConfig, given))
    for data in written:
        print(data.summary)
