"""Train a SentencePiece model on JSON Lines, CSV, Parquet or plain text."""

from collections.abc import Sequence

from megasp.config.parsing.flags import Parser, build
from megasp.data.text.corpus import CorpusConfig
from megasp.data.tokenizers.train import TokenizerTrainingConfig, train_tokenizer


def run(argv: Sequence[str]) -> None:
    """Run `megasp tokenizer` with the flags `argv`."""
    given = Parser("tokenizer", __doc__, CorpusConfig, TokenizerTrainingConfig).given(argv)
    config = build(TokenizerTrainingConfig, given)
    path = train_tokenizer(build(CorpusConfig, given), config)
    print(f"wrote {config.vocab_size:,} ids: --tokenizer-type SentencePieceTokenizer --tokenizer-model {path}")
