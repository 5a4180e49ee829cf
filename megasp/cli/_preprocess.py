"""Turn JSON Lines, CSV, Parquet or plain text into Megatron's .bin and .idx."""

from collections.abc import Sequence

from megasp.cli._flags import Parser, build
from megasp.cli._signals import unwinding_on_termination
from megasp.cli._tokenizer_flags import add_special_tokens_switch
from megasp.config._data import TokenizerConfig
from megasp.data._corpus import CorpusConfig
from megasp.data._preprocess import PreprocessConfig, preprocess


def run(argv: Sequence[str]) -> None:
    parser = Parser("preprocess", __doc__, CorpusConfig, TokenizerConfig, PreprocessConfig)
    add_special_tokens_switch(parser)
    given = parser.given(argv)
    with unwinding_on_termination():
        written = preprocess(build(CorpusConfig, given), build(TokenizerConfig, given), build(PreprocessConfig, given))
    for data in written:
        print(data.summary)
