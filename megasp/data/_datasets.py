"""From `--data-path` and `--split` to the training, validation and test samples."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from megasp.config._base import ConfigError
from megasp.config._data import DataConfig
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


def build_datasets(
    config: DataConfig, sizes: Sequence[int], tokenizer: Tokenizer, vocab_size: int, seed: int
) -> list[Dataset | None]:
    """Make `sizes` samples of each split. A split of which none are wanted, or whose share is 0, is None."""
    corpora: list[Documents]
    if config.mock_data:
        corpora, weights = [MockDocuments(tokenizer.vocab_size, tokenizer.eod("--mock-data"))], None
    else:
        prefixes, weights = _parse_blend(config.data_path)
        files = [IndexedDataset(prefix) for prefix in prefixes]
        corpora = list(files)
        for file in files:  # A wrong tokenizer shows at once. Each sample is checked as it is read, too.
            check_ids(file.tokens[: 2**20], vocab_size, file.name)
    masked_input = tokenizer.eod("--eod-mask-loss") if config.eod_mask_loss else None
    packing = "--reset-attention-mask" if config.reset_attention_mask else "--reset-position-ids"
    eod = tokenizer.eod(packing) if config.reset_attention_mask or config.reset_position_ids else None
    pad = None if tokenizer.pad in (tokenizer.eos, tokenizer.bos) else tokenizer.pad

    def member(corpus: Documents, name: str, share: tuple[float, float], wanted: int | None) -> DocumentSamples:
        ids = range(*(round(edge * len(corpus.lengths)) for edge in share))
        tokens = corpus.lengths[ids.start : ids.stop].sum(dtype=np.int64)
        if tokens <= (0 if wanted else config.seq_length):
            raise ConfigError(
                f"--split {config.split} leaves {tokens} {name} tokens in {corpus.name}, which has "
                f"{len(corpus.lengths)} documents. Give that split a larger share, or 0 to go without it."
            )
        return DocumentSamples(corpus, ids, wanted, config.seq_length, seed, vocab_size, config.data_cache_path)

    def samples(name: str, share: tuple[float, float], size: int) -> DocumentSamples | Blend:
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
                f"The run needs {size} samples, but --data-path without weights gives one epoch, which has "
                f"{sum(lengths)}. Shorten the run, or put a weight before each prefix to repeat the data."
            )
        return Blend(members, lengths, min(size, sum(lengths)))

    shares = _parse_split("1,1,1" if config.mock_data else config.split)
    return [
        Dataset(samples(name, share, size), pad, masked_input, eod) if size and share[0] < share[1] else None
        for name, share, size in zip(_SPLITS, shares, sizes, strict=True)
    ]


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


def _parse_blend(words: list[str]) -> tuple[list[str], list[float] | None]:
    weights = [_number(word) for word in words[::2]]
    if len(words) == 1 or all(weight is None for weight in weights):
        return [word.strip() for word in words], None
    if len(words) % 2 or not all(weight is not None and 0 < weight < math.inf for weight in weights):
        raise ConfigError(
            f"--data-path is {' '.join(words)!r:.200}, but should be prefixes alone, or a weight above 0 "
            "before each prefix, as in `0.3 books 0.7 web`."
        )
    return [word.strip() for word in words[1::2]], _normalised(weights)
