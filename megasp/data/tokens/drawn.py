"""Draws a split's documents from all over a token file, for --shuffle-split."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from megasp.data.split_order import split_order
from megasp.data.tokens.indexed import IndexedDataset


class DrawnPart(IndexedDataset):
    """The part of `whole` that the positions `share` of a seeded order name, as a dataset in its stored order.

    The order is of documents. With a `block`, it is of runs of so many tokens, for a file with too few documents.
    """

    def __init__(self, whole: IndexedDataset, share: tuple[float, float], seed: int, block: int | None) -> None:
        # All of these are positions in the file's tokens.
        sequence_edges = np.concatenate([[0], whole.lengths.cumsum(dtype=np.int64)])
        document_edges = sequence_edges[whole.boundaries]
        unit_edges = np.append(np.arange(0, len(whole.tokens), block), len(whole.tokens)) if block else document_edges

        units = len(unit_edges) - 1
        is_drawn = np.zeros(units, bool)
        is_drawn[split_order(units, seed)[round(share[0] * units) : round(share[1] * units)]] = True
        cuts = unit_edges[1:-1][is_drawn[1:] != is_drawn[:-1]]  # A sequence is cut only where the split changes.
        edges = np.union1d(sequence_edges, cuts)
        kept = np.flatnonzero(is_drawn[unit_edges.searchsorted(edges[:-1], side="right") - 1])

        self.name, self.tokens = whole.name, whole.tokens
        self._starts = edges[kept]
        self.lengths = np.diff(edges)[kept].astype(np.int32)
        begins_document = np.isin(self._starts, document_edges) | np.isin(self._starts, cuts)
        self.boundaries = np.append(np.flatnonzero(begins_document), len(kept))

    def read(self, sequence: int, start: int, stop: int) -> NDArray[Any]:
        first = int(self._starts[sequence])
        return self.tokens[first + start : first + stop]
