"""Finds the documents of each split from the data flags."""

import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megasp.config.base import expand_home, flag, read_json
from megasp.config.data import SPLIT_PATHS, DataConfig
from megasp.data.tokenizers.kinds import Tokenizer
from megasp.data.tokens.blend import normalised
from megasp.data.tokens.drawn import DrawnPart
from megasp.data.tokens.from_text import TextTokenizer, names_text
from megasp.data.tokens.indexed import IndexedDataset, TokenRange
from megasp.data.tokens.record import check_records
from megasp.data.tokens.samples import Documents, MockDocuments, check_ids
from megasp.errors import ConfigError

# A fingerprint reads about this many tokens, shared among the corpora, in evenly spaced blocks.
_FINGERPRINT_TOKENS = 2**25
_FINGERPRINT_BLOCKS = 2**9
_MIN_BLOCKS = 4  # Of each corpus.

Share = tuple[float, float]  # A split's start and end, as fractions of each corpus's documents.


@dataclass(frozen=True)
class Source:
    """Says where one split's documents come from."""

    option: str  # The flag that names the corpora.
    corpora: Sequence[Documents]
    weights: list[float] | None  # They sum to 1. None if the flag gives only prefixes.
    share: Share = (0.0, 1.0)

    def ids(self, corpus: Documents) -> range:
        """Return the indices of the split's documents in `corpus`."""
        if isinstance(corpus, TokenRange | DrawnPart):  # It was cut for this split.
            return range(len(corpus.lengths))
        start, stop = (round(edge * len(corpus.lengths)) for edge in self.share)
        return range(start, stop)

    def tokens_in(self, corpus: Documents) -> int:
        """Count the split's tokens in `corpus`."""
        ids = self.ids(corpus)
        return int(corpus.lengths[ids.start : ids.stop].sum(dtype=np.int64))

    def apart(self) -> list["Source"]:
        """Return one source for each corpus."""
        return [replace(self, corpora=[corpus], weights=None) for corpus in self.corpora]

    @cached_property
    def tokens(self) -> int:
        """Count the split's tokens in all corpora."""
        return sum(map(self.tokens_in, self.corpora))

    @cached_property
    def tokens_key(self) -> str:
        """Return a fingerprint by which a resume notices other data.

        It is a checksum of all tokens of a small corpus, and of evenly spaced blocks of a large one.
        """
        blocks = max(_FINGERPRINT_BLOCKS // len(self.corpora), _MIN_BLOCKS)
        block_tokens = max(_FINGERPRINT_TOKENS // (blocks * len(self.corpora)), 1)
        checksum = 0
        for corpus in self.corpora:
            if not isinstance(corpus, IndexedDataset):
                continue
            first = int(corpus.lengths[: self.ids(corpus).start].sum(dtype=np.int64))
            for block in np.array_split(corpus.tokens[first : first + self.tokens_in(corpus)], blocks):
                checksum = zlib.crc32(block[:block_tokens].astype("<i4").data, checksum)
        return f"{checksum:08x}"


class NamedBlend(NamedTuple):
    """Holds what the data flags say of one split."""

    option: str  # The flag, for messages.
    words: list[str]  # As those of --data-path.
    share: Share = (0.0, 1.0)


def named_blends(config: DataConfig) -> list[NamedBlend | None]:
    """Return the blends of the training, validation and test splits, with None for a split that has no data."""
    if config.data_path:
        return _divided("--data-path", config.data_path, config.split)
    if path := config.data_args_path:
        return _divided(f"--data-args-path {path}", _read_blend_file(path), config.split)
    if path := config.per_split_data_args_path:
        blends = {f"`{key}` in {path}": words for key, words in _read_per_split_file(path).items()}
    else:
        blends = {flag(name): getattr(config, name) for name in SPLIT_PATHS}
    return [NamedBlend(option, words) if words else None for option, words in blends.items()]


def open_sources(
    config: DataConfig,
    tokenizer: Tokenizer,
    vocab_size: int,
    may_cut: bool = True,
    seed: int = 0,
    text: TextTokenizer | None = None,
) -> list[Source | None]:
    """Open the sources of the training, validation and test splits, with None for a split that has no data.

    Ids are checked against `vocab_size`, and the files' records against `tokenizer`. With `may_cut`, documents that
    are too few for --split are divided by tokens. `seed` is for --shuffle-split. With `text`, the flags may name text.
    """
    if config.mock_data:
        mock = MockDocuments(tokenizer.vocab_size, tokenizer.eod("--mock-data"))
        return [Source("--mock-data", [mock], None, share) for share in _parse_split("1,1,1")]
    blends = named_blends(config)
    words = {blend.option: blend.words for blend in blends if blend}  # Splits of one flag share its open files.
    check_records((prefix for option, own in words.items() for prefix in parse_blend(option, own)[0]), tokenizer)
    opened = {option: _open_source(option, own, vocab_size, text) for option, own in words.items()}
    if not (config.data_path or config.data_args_path):
        # Here, unlike in --data-path, Megatron drops the weight of a lone prefix, and the margin with it.
        opened |= {option: replace(own, weights=None) for option, own in opened.items() if len(own.corpora) == 1}
    shares = [blend.share for blend in blends if blend]

    def part_of(corpus: Documents, share: Share) -> Documents:
        if config.shuffle_split and len(shares) > 1 and isinstance(corpus, IndexedDataset):
            if _fills_all(len(corpus.boundaries) - 1, shares):
                return DrawnPart(corpus, share, seed, block=None)
            if _fills_all(-(-len(corpus.tokens) // config.seq_length), shares):
                return DrawnPart(corpus, share, seed, block=config.seq_length)
        return _part_for_split(corpus, share, shares) if may_cut else corpus

    def source_of(blend: NamedBlend) -> Source:
        whole = opened[blend.option]
        return replace(whole, corpora=[part_of(corpus, blend.share) for corpus in whole.corpora], share=blend.share)

    return [source_of(blend) if blend else None for blend in blends]


def _part_for_split(corpus: Documents, share: Share, shares: Sequence[Share]) -> Documents:
    """Return what the split with `share` reads from. `shares` are those of all splits that have any.

    Megatron's rule counts sequences, and `corpus` is returned whole for it. Where that would leave a split empty, the
    shares count tokens instead, and the result is this split's alone.
    """
    if not isinstance(corpus, IndexedDataset) or _fills_all(len(corpus.lengths), shares):
        return corpus
    if not _fills_all(len(corpus.tokens), shares):
        return corpus
    return TokenRange(corpus, *(round(edge * len(corpus.tokens)) for edge in share))


def _fills_all(count: int, shares: Sequence[Share]) -> bool:
    return all(round(start * count) < round(stop * count) for start, stop in shares)


def _read_blend_file(path: Path) -> list[str]:
    try:
        words = path.read_text("utf-8-sig").split()
    except UnicodeDecodeError:
        raise ConfigError(f"--data-args-path {path} is not UTF-8 text. Save it as that.") from None
    if not words:
        raise ConfigError(f"--data-args-path {path} is empty. Write the words of --data-path in it.")
    return [expand_home(word) for word in words]


def _read_per_split_file(path: Path) -> dict[str, list[str]]:
    content = read_json(path)
    blends: dict[str, list[str]] = {"train": [], "valid": [], "test": []}
    for key, blend in content.items():
        if key not in blends or not isinstance(blend, str | list | None):
            raise ConfigError(
                f"{path} has `{key}`: {blend!r:.60}. Its keys should be train, valid and test, each with the words of "
                "--data-path as a list or a string."
            )
        words = blend.split() if isinstance(blend, str) else blend or []
        blends[key] = [expand_home(str(word)) for word in words]
    return blends


def _open_source(option: str, words: list[str], vocab_size: int, text: TextTokenizer | None) -> Source:
    prefixes, weights = parse_blend(option, words)
    files = [
        text.open(word, option) if text and names_text(word) else IndexedDataset(word, option) for word in prefixes
    ]
    for file in files:  # A wrong tokenizer shows at once. Each sample is checked as it is read, too.
        check_ids(file.tokens[: 2**20], vocab_size, file.name)
    return Source(option, files, weights)


def _divided(option: str, words: list[str], split: str) -> list[NamedBlend | None]:
    """Divide the documents among training, validation and test, as the --split value `split` says."""
    return [NamedBlend(option, words, share) if share[0] < share[1] else None for share in _parse_split(split)]


def _float_or_none(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _parse_split(text: str) -> list[Share]:
    """Return the start and end of each of the three splits, as fractions."""
    shares = [_float_or_none(word) for word in re.findall(r"[.0-9]+", text)]
    if len(shares) > 3 or None in shares or not any(shares) or re.search(r"[-a-zA-Z]", text):
        raise ConfigError(f"--split is {text!r}, but should be up to three shares, such as 98,2,0.")
    return list(pairwise(accumulate(normalised(shares + [0.0] * (3 - len(shares))).tolist(), initial=0.0)))


def parse_blend(option: str, words: list[str]) -> tuple[list[str], list[float] | None]:
    """Return the prefixes in the words of a flag like --data-path, and their normalised weights if they have any."""
    weights = [_float_or_none(word) for word in words[::2]]
    if len(words) == 1 or all(weight is None for weight in weights):
        return [word.strip() for word in words], None
    if len(words) % 2 or not all(weight is not None and 0 < weight < math.inf for weight in weights):
        raise ConfigError(
            f"{option} is {' '.join(words)!r:.200}, but should be prefixes alone, or a weight above 0 "
            "before each prefix, as in `0.3 books 0.7 web`."
        )
    return [word.strip() for word in words[1::2]], normalised(weights).tolist()
