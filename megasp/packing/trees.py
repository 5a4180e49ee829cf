"""Measures sets of documents that share prefixes, and cuts large trees into pieces that fit a row."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from megasp.packing.costs import SequenceCosts
from megasp.packing.documents import Document
from megasp.packing.forest import Forest
from megasp.packing.placement import Row

# Attention may gather each branch's ancestors. So a row stands for at most this many times its capacity in tokens.
_MOST_SHARING = 16


class Piece(NamedTuple):
    """Documents that go into one slot together."""

    members: Row
    size: int  # The room that they take, in tokens.
    cost: float


class Trees:
    """Measures sets of documents, in which a shared node counts once. `members` index `documents`."""

    def __init__(self, documents: Sequence[Document], forest: Forest, costs: SequenceCosts) -> None:
        self.documents, self.forest, self.costs = documents, forest, costs
        self._lengths = [node.length for node in forest.nodes]
        ends, begins = [node.end for node in forest.nodes], [node.begin for node in forest.nodes]
        self._costs: list[float] = (costs.prefix(ends) - costs.prefix(begins)).tolist()

    def nodes(self, members: Iterable[int]) -> set[int]:
        return {node for member in members for node in self.forest.paths[member]}

    def tokens(self, members: Iterable[int]) -> int:
        """Count the positions that these documents take in one row."""
        return sum(self._lengths[node] for node in self.nodes(members))

    def unshared_tokens(self, members: Iterable[int]) -> int:
        return sum(self.documents[member].length for member in members)

    def cost(self, members: Iterable[int]) -> float:
        return sum(self._costs[node] for node in self.nodes(members))

    def piece(self, members: Iterable[int]) -> Piece:
        """Measure documents that are to lie in one row."""
        members = tuple(members)
        size = max(self.tokens(members), self.unshared_tokens(members) // _MOST_SHARING)
        return Piece(members, size, self.cost(members))

    def pieces(self, units: Sequence[Row], limit: int) -> list[Piece]:
        """Join the units that share nodes, into pieces of up to `limit` tokens. Each piece repeats its prefix."""
        groups: list[list[int]] = []
        held: set[int] = set()  # The nodes of the last group.
        tokens = unshared_tokens = 0
        for unit in sorted(units, key=lambda unit: self.forest.paths[unit[0]]):
            nodes = self.nodes(unit)
            tokens += sum(self._lengths[node] for node in nodes - held)
            unshared_tokens += self.unshared_tokens(unit)
            if held.isdisjoint(nodes) or max(tokens, unshared_tokens // _MOST_SHARING) > limit:
                groups.append([])
                held, tokens, unshared_tokens = set(), self.tokens(unit), self.unshared_tokens(unit)
            groups[-1] += unit
            held |= nodes
        return [self.piece(group) for group in groups]

    def by_root(self, members: Iterable[int]) -> list[Row]:
        """Divide documents into their trees."""
        in_order = sorted(members, key=self.forest.paths.__getitem__)
        return [tuple(run) for _, run in groupby(in_order, lambda member: self.forest.paths[member][0])]
