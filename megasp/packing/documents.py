"""Cuts samples into documents: the sequences that attend only to themselves."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megasp.data.dataset import Sample


class Document(NamedTuple):
    """The tokens from `start` to `stop` of the dataset's sample `number`."""

    number: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


def documents_of(samples: Mapping[int, Sample], splits: bool, keeps_tails: bool) -> Iterator[Document]:
    """Yield the documents that must be computed, in the order of `samples`.

    Args:
        splits: A sample's documents do not see each other. Otherwise the whole sample is one.
        keeps_tails: Keep what follows a document's last scored token, although no label depends on it.
    """
    for number, sample in samples.items():
        scored = np.flatnonzero(sample.labels >= 0)
        edges = (0, *(sample.document_starts if splits else ()), len(sample.labels))
        scored_before = np.searchsorted(scored, edges).tolist()
        for (start, stop), count in zip(pairwise(edges), scored_before[1:], strict=True):
            if not keeps_tails:
                stop = int(scored[count - 1]) + 1 if count else 0
            if stop > start:
                yield Document(number, start, stop)


def sharing_keys(document: Document, sample: Sample) -> NDArray[np.int64]:
    """Return a key for each token. Two documents may share their positions for as long as their keys agree.

    A position has one label, so the key holds the token and what follows it. A branch thus starts one token before
    the texts differ. Where a token is not scored, the next input stands in for its label.
    """
    ids, labels = sample.input_ids[document.start : document.stop], sample.labels[document.start : document.stop]
    following = np.where(labels >= 0, labels, np.append(ids[1:], -1))
    return ids.astype(np.int64) << 32 | following + 1
