"""Turn JSON Lines or plain text into Megatron's .bin and .idx."""

from collections.abc import Sequence

from megasp.cli._flags import Parser, build
from megasp.config._data import TokenizerConfig
from megasp.data._corpus import CorpusConfig
from megasp.data._preprocess import PreprocessConfig, preprocess


def run(argv: Sequence[str]) -> None:
    given = Parser("preprocess", __doc__, CorpusConfig, TokenizerConfig, PreprocessConfig).given(argv)
    for data in preprocess(build(CorpusConfig, given), build(TokenizerConfig, given), build(PreprocessConfig, given)):
        print(data.summary)
