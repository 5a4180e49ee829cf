"""From the data flags to the training, validation and test samples."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megasp.config._base import ConfigError, flag
from megasp.config._data import SPLIT_PATHS, DataConfig
from megasp.data._blend import Blend
from megasp.data._indexed import IndexedDataset
from megasp.data._samples import Documents, DocumentSamples, MockDocuments, check_ids
from megasp.data._tokenizers import Tokenizer

UNSCORED = -100  # A label that does not count.
_SPLITS = ("training", "validation", "test")
_SURPLUS = 0.005  # Megatron's margin on a blend member's samples. It decides epochs, and so the order.


@dataclass(frozen=True)
class Dataset:
    samples: DocumentSamples | Blend
    pad: int | None = None  # Never scored as a label.
    masked_input: int | None = None  # The label that follows it is not scored.
    eod: int | None = None  # Ends a document, where packing needs to know.

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Ids and labels. Validation may go round more than once."""
        sample = self.samples[index % len(self)]
        ids, labels = sample[:-1], sample[1:].copy()
        if self.masked_input is not None:
            labels[ids == self.masked_input] = UNSCORED
        if self.pad is not None:
            labels[labels == self.pad] = UNSCORED
            ids[ids == self.pad] = 0
        return ids, labels

    def starts(self, index: int) -> tuple[int, ...]:
        """Where the sample's later documents start."""
        return tuple((np.flatnonzero(self.samples[index % len(self)][:-2] == self.eod) + 1).tolist())


class _Source(NamedTuple):
    """Where one split's documents come from."""

    option: str  # The flag that names the corpora.
    corpora: Sequence[Documents]
    weights: list[float] | None
    share: tuple[float, float] = (0.0, 1.0)  # Of each corpus's documents.


def build_datasets(
    config: DataConfig, sizes: Sequence[int], tokenizer: Tokenizer, vocab_size: int, seed: int
) -> list[Dataset | None]:
    """Make `sizes` samples of each split. A split of which none are wanted, or that has no data, is None."""
    sources = _sources(config, sizes, tokenizer, vocab_size)
    masked_input = tokenizer.eod("--eod-mask-loss") if config.eod_mask_loss else None
    packing = "--reset-attention-mask" if config.reset_attention_mask else "--reset-position-ids"
    eod = tokenizer.eod(packing) if config.reset_attention_mask or config.reset_position_ids else None
    pad = None if tokenizer.pad in (tokenizer.eos, tokenizer.bos) else tokenizer.pad

    def member(corpus: Documents, name: str, share: tuple[float, float], wanted: int | None) -> DocumentSamples:
        ids = range(*(round(edge * len(corpus.lengths)) for edge in share))
        tokens = corpus.lengths[ids.start : ids.stop].sum(dtype=np.int64)
        if tokens <= (0 if wanted else config.seq_length):
            raise ConfigError(
                f"{corpus.name} has {tokens} tokens, too few for one sample. Drop it, or give the blend weights."
                if len(ids) == len(corpus.lengths)
                else f"--split {config.split} leaves {tokens} {name} tokens in {corpus.name}, which has "
                f"{len(corpus.lengths)} documents. Give that split a larger share, or 0 to go without it."
            )
        return DocumentSamples(corpus, ids, wanted, config.seq_length, seed, vocab_size, config.data_cache_path)

    def samples(name: str, source: _Source, size: int) -> DocumentSamples | Blend:
        option, corpora, weights, share = source
        if weights:
            sizes = [math.ceil(size * weight) for weight in weights]
            wanted = [math.ceil(count * (1 + _SURPLUS)) for count in sizes]
            return Blend([member(c, name, share, n) for c, n in zip(corpora, wanted, strict=True)], weights, sum(sizes))
        if len(corpora) == 1:
            return member(corpora[0], name, share, size)
        members = [member(corpus, name, share, None) for corpus in corpora]
        lengths = [len(member) for member in members]
        if name == "training" and sum(lengths) < size:
            raise ConfigError(
                f"The run needs {size} samples, but {option} without weights gives one epoch, which has "
                f"{sum(lengths)}. Shorten the run, or put a weight before each prefix to repeat the data."
            )
        return Blend(members, lengths, min(size, sum(lengths)))

    return [
        Dataset(samples(name, source, size), pad, masked_input, eod) if size and source else None
        for name, source, size in zip(_SPLITS, sources, sizes, strict=True)
    ]


def _sources(config: DataConfig, sizes: Sequence[int], tokenizer: Tokenizer, vocab_size: int) -> list[_Source | None]:
    if config.mock_data:
        mock = MockDocuments(tokenizer.vocab_size, tokenizer.eod("--mock-data"))
        return _divided(_Source("--mock-data", [mock], None), "1,1,1")
    if config.data_path:
        return _divided(_opened("--data-path", config.data_path, vocab_size), config.split)
    if sizes[0] and not config.train_data_path:
        raise ConfigError("There is nothing to train on. Give --train-data-path too, or --skip-train.")
    if not (sizes[0] or config.valid_data_path or config.test_data_path):
        raise ConfigError("There is nothing to evaluate. Give --valid-data-path or --test-data-path.")
    sources: list[_Source | None] = []
    for name in SPLIT_PATHS:
        source = _opened(flag(name), words, vocab_size) if (words := getattr(config, name)) else None
        # Here, unlike in --data-path, Megatron drops the weight of a lone prefix, and the margin with it.
        sources.append(source._replace(weights=None) if source and len(source.corpora) == 1 else source)
    return sources


def _opened(option: str, words: list[str], vocab_size: int) -> _Source:
    prefixes, weights = _parse_blend(option, words)
    files = [IndexedDataset(prefix, option) for prefix in prefixes]
    for file in files:  # A wrong tokenizer shows at once. Each sample is checked as it is read, too.
        check_ids(file.tokens[: 2**20], vocab_size, file.name)
    return _Source(option, files, weights)


def _divided(source: _Source, split: str) -> list[_Source | None]:
    return [source._replace(share=share) if share[0] < share[1] else None for share in _parse_split(split)]


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _normalised(values: Sequence[float | None]) -> list[float]:
    array = np.array(values, np.float64)
    return (array / array.sum()).tolist()


def _parse_split(text: str) -> list[tuple[float, float]]:
    shares = [_number(word) for word in re.findall(r"[.0-9]+", text)]
    if len(shares) > 3 or None in shares or not any(shares) or re.search(r"[-a-zA-Z]", text):
        raise ConfigError(f"--split is {text!r}, but should be up to three shares, such as 98,2,0.")
    return list(pairwise(accumulate(_normalised(shares + [0.0] * (3 - len(shares))), initial=0.0)))


def _parse_blend(option: str, words: list[str]) -> tuple[list[str], list[float] | None]:
    weights = [_number(word) for word in words[::2]]
    if len(words) == 1 or all(weight is None for weight in weights):
        return [word.strip() for word in words], None
    if len(words) % 2 or not all(weight is not None and 0 < weight < math.inf for weight in weights):
        raise ConfigError(
            f"{option} is {' '.join(words)!r:.200}, but should be prefixes alone, or a weight above 0 "
            "before each prefix, as in `0.3 books 0.7 web`."
        )
    return [word.strip() for word in words[1::2]], _normalised(weights)
