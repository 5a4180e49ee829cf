"""Defines what training reads, whatever its source: token files, conversations (`chat`) or a user's own data."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

UNSCORED = -100  # A label that does not count.


class Pair(NamedTuple):
    """Makes a sample a preference pair, whose documents are the chosen side's and then the rejected side's."""

    rejected_start: int  # Among the sample's tokens.
    reference: tuple[float, float]  # Each side's summed log-probability under the reference model.


class TopLogprobs(NamedTuple):
    """A teacher's likeliest tokens, as a row of k entries for each scored label of a sample."""

    ids: NDArray[np.int32]  # Negative where there is no entry.
    logprobs: NDArray[np.float32]


class Sample(NamedTuple):
    """Up to --seq-length tokens. Masks and boundaries are data here, and nothing later infers them from an id."""

    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]  # Already shifted: the token that follows each input, or `UNSCORED`.
    document_starts: tuple[int, ...] = ()  # Of the documents after the first.
    weights: NDArray[np.float64] | None = None  # Of each label's cross-entropy, with any sign. None if all are 1.
    pair: Pair | None = None  # Then each document, and not the whole sample, has up to --seq-length tokens.
    teacher: Callable[[], TopLogprobs] | None = None  # It reads from disk, so only the ranks of the head call it.


EMPTY = Sample(np.zeros(0, np.int64), np.zeros(0, np.int64))  # It fills a batch, and adds nothing to the loss.


class Dataset(Protocol):
    """Samples in the order of use. An index past the end starts again, as a validation may need."""

    @property
    def order_key(self) -> str:
        """Identify the order. With `tokens_key`, this tells a resumed run whether its data has changed."""

    @property
    def tokens_key(self) -> str:
        """Return a fingerprint of the tokens."""

    @property
    def samples_per_epoch(self) -> float:
        """Count the samples that it takes to see all the data once."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Sample: ...


class GivenSamples:
    """A dataset of `samples` that are in memory, which have the indices from `first` on. Any other index is empty."""

    order_key = tokens_key = "given"

    def __init__(self, samples: Sequence[Sample], first: int = 0) -> None:
        self._samples, self.indices = samples, range(first, first + len(samples))
        self.samples_per_epoch: float = len(samples)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Sample:
        return self._samples[index - self.indices.start] if index in self.indices else EMPTY


def key_of(settings: object, *arrays: NDArray[Any]) -> str:
    """Hash the `repr` of `settings`, and the bytes of `arrays`. Checkpoints store such keys, so none may change."""
    digest = hashlib.sha256(repr(settings).encode())
    for array in arrays:
        digest.update(array.data)
    return digest.hexdigest()[:32]
