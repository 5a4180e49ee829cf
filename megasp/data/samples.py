"""Samples cut from shuffled documents, in Megatron's order."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from megasp.config.base import ConfigError
from megasp.data.cache import cached

_MOST_ENTRIES = 2**35  # Documents and samples in one order, which takes up to 12 bytes for each.


class Samples(Protocol):
    """Runs of token ids. Each has one more than the model reads, for the last label."""

    order_key: str  # Equal keys mean an equal order.

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> NDArray[np.int64]: ...


class Documents(Protocol):
    name: str
    lengths: NDArray[np.int32]

    def read(self, sequence: int, start: int, stop: int) -> NDArray[Any]: ...


class MockDocuments:
    """Megatron's mock data: documents that count 1, 2, 3... and end with the end-of-document id."""

    name = "mock data"

    def __init__(self, vocab_size: int, eod: int) -> None:
        self._vocab_size, self._eod = vocab_size, eod
        self.lengths = np.random.default_rng(0).integers(1, 4096, size=100_000, dtype=np.int32)

    def read(self, sequence: int, start: int, stop: int) -> NDArray[Any]:
        counts = np.arange(start, stop) + 1
        return np.where(counts == self.lengths[sequence], self._eod, counts % self._vocab_size)


def check_ids(tokens: NDArray[Any], vocab_size: int, source: str) -> None:
    for extreme in (tokens.max(), tokens.min()):
        if not 0 <= int(extreme) < vocab_size:
            raise ConfigError(
                f"{source} holds the id {extreme}, but the model has only {vocab_size} ids. "
                "Train with the tokenizer that preprocessed this data."
            )


def read_stream(
    documents: Documents, order: Sequence[int] | NDArray[Any], ends: NDArray[Any], span: range, vocab_size: int
) -> NDArray[np.int64]:
    """The tokens `span` of the stream in which the documents `order` end at `ends`."""
    position, slot = span.start, int(ends.searchsorted(span.start, side="right"))
    pieces = []
    while position < span.stop:
        document, end = int(order[slot]), int(ends[slot])
        start = end - int(documents.lengths[document])
        pieces.append(documents.read(document, position - start, min(span.stop, end) - start))
        position, slot = end, slot + 1
    tokens = np.concatenate(pieces, dtype=np.int64)
    check_ids(tokens, vocab_size, documents.name)
    return tokens


class DocumentSamples:
    """At least `wanted` samples from the documents `ids`, or one epoch's if that is None.

    The documents of all epochs are shuffled into one stream, which is cut every `seq_length` tokens,
    and the cuts are shuffled again. A sample has one token more, for the last label.
    """

    def __init__(
        self,
        documents: Documents,
        ids: range,
        wanted: int | None,
        seq_length: int,
        seed: int,
        vocab_size: int,
        cache: Path | None,
    ) -> None:
        self._documents, self._ids, self._seq_length, self._seed = documents, ids, seq_length, seed
        self._vocab_size, self._cache = vocab_size, cache
        lengths = documents.lengths[ids.start : ids.stop]
        tokens = int(lengths.sum(dtype=np.int64))
        self._epochs = -(-((wanted or 0) * seq_length + 1) // tokens)
        self._count = (self._epochs * tokens - 1) // seq_length
        if self._epochs * len(ids) + self._count > _MOST_ENTRIES:
            raise ConfigError(
                f"The run needs {self._count:,} samples from {self._epochs:,} epochs of {documents.name}, but an order "
                f"holds at most {_MOST_ENTRIES:,} samples and documents. Lower --train-iters or --eval-iters."
            )
        # A last epoch that is mostly left unread is shuffled apart, so that the others are read in full.
        self._early = ((self._epochs - 1) * tokens - 1) // seq_length
        last_is_partial = (wanted or 0) - self._early < int(0.8 * ((tokens - 1) // seq_length))
        self._apart = self._epochs > 1 and last_is_partial
        digest = hashlib.sha256(repr((ids, seq_length, seed, self._epochs, self._apart)).encode())
        digest.update(lengths.data)
        self.order_key = digest.hexdigest()[:32]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> NDArray[np.int64]:
        order, ends, shuffle = self._indices
        position = int(shuffle[index]) * self._seq_length
        span = range(position, position + self._seq_length + 1)
        return read_stream(self._documents, order, ends, span, self._vocab_size)

    @cached_property
    def _indices(self) -> list[NDArray[Any]]:
        """Built on first use by each rank that reads, so no rank waits for another or needs its disk."""
        return cached(self._cache, self.order_key, ("order", "ends", "shuffle"), self._build)

    def _build(self) -> list[NDArray[Any]]:
        """The documents in stream order, where each ends in the stream, and the order of the cuts."""
        random = np.random.RandomState(self._seed)

        def shuffled(values: NDArray[Any], last_epoch: int) -> NDArray[Any]:
            for part in np.split(values, [last_epoch] if self._apart else []):
                random.shuffle(part)
            return values

        # A length travels in the upper half of its document's id: looking it up later would miss the CPU's
        # cache each time. NumPy also shuffles 8-byte items faster than 4-byte ones, into the same order.
        stream = np.empty((self._epochs, len(self._ids)), np.int64)
        np.left_shift(self._documents.lengths[self._ids.start : self._ids.stop], 32, out=stream, dtype=np.int64)
        stream |= np.arange(self._ids.start, self._ids.stop, dtype=np.int32)
        ends = shuffled(stream.reshape(-1), stream.size - len(self._ids))
        order = ends.astype(np.int32)
        ends >>= 32
        cuts = np.arange(self._count, dtype=np.uint32 if 2**24 < self._count < 2**32 else np.int64)  # Small if many.
        return [order, ends.cumsum(out=ends), shuffled(cuts, max(self._early, 0))]
