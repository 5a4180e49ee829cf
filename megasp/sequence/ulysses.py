"""Ulysses: trade a share of the tokens for a share of the heads, attend, and trade back.

Query heads are split as evenly as they go, and a KV head goes only to the ranks whose queries read it.
`reads` gives each query head's KV head.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor

from megasp.config.base import ConfigError
from megasp.kernels.attention import equal_groups
from megasp.layout.split import Ranges, split
from megasp.layout.tiles import AttentionMask
from megasp.mpu.group import Group
from megasp.sequence.exchange import AllToAll, Cuts


class Ulysses(NamedTuple):
    group: Group
    head_dim: int
    token_dim: int
    tokens: Sequence[Ranges]  # Each rank's, of the queries, the keys and the values.
    reads: Sequence[int]
    shares: Sequence[float] = ()  # Of the query heads. Empty if they are equal.

    def attend(self, local: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, overlap: bool) -> Tensor:
        """With `overlap`, `local` runs on half of a rank's heads while the other half travels."""
        if self.group.size == 1:
            return local(q, *(equal_groups(x, self.reads, self.head_dim) for x in (k, v)))
        lots = self.lots(overlap)
        back = AllToAll(self.group, self.head_dim, self.token_dim, [Cuts(self.tokens[0], lots)])
        with closing(self.scatter(lots, q, k, v)) as arrivals:
            try:
                return back.receive_wholes([back.send_lot(lot, local(*qkv)) for lot, qkv in enumerate(arrivals)])[0]
            finally:
                back.settle()

    def overlap_pays(self, q: Tensor, mask: AttentionMask) -> bool:
        """For causal attention on [s/p, b, n, d]. It depends only on sizes that all ranks know, so they agree."""
        length = self.tokens[0][-1].stop
        half = length * q.shape[1:].numel() / (2 * self.group.size)  # The queries' elements in one lot.
        keys_seen = length / 2 if mask.window is None else min(length / 2, mask.window + 1)
        return self.group.overlaps(4 * half * keys_seen, 2 * half * q.element_size())

    def lots(self, overlap: bool) -> list[Ranges]:
        """Each rank's query heads, in one lot or two."""
        if len(self.reads) < self.group.size:
            raise ConfigError(
                f"Axis {self.head_dim} has {len(self.reads)} query heads, too few for {self.group.size} ranks to "
                "share. Check the axis, or use a smaller group."
            )
        heads = split(len(self.reads), self.shares or self.group.size)
        if not overlap or min(map(len, heads)) < 2:
            return [heads]
        middles = [self._middle(span) for span in heads]
        return [
            tuple(range(span.start, middle) for span, middle in zip(heads, middles, strict=True)),
            tuple(range(middle, span.stop) for span, middle in zip(heads, middles, strict=True)),
        ]

    def scatter(self, lots: list[Ranges], q: Tensor, k: Tensor, v: Tensor) -> Generator[tuple[Tensor, ...], None, None]:
        """Yield each lot's queries, keys and values, with all tokens and in equal groups."""
        kv_lots = [tuple(range(self.reads[span[0]], self.reads[span[-1]] + 1) for span in lot) for lot in lots]
        if len(lots) == 2:  # A KV head that both lots read travels with the first.
            kv_lots[1] = tuple(range(first.stop, second.stop) for first, second in zip(*kv_lots, strict=True))
        cuts = [Cuts(tokens, heads) for tokens, heads in zip(self.tokens, (lots, kv_lots, kv_lots), strict=True)]
        there = AllToAll(self.group, self.head_dim, self.token_dim, cuts)
        earlier: list[Tensor] = []
        for lot, ticket in enumerate(there.send_wholes(q, k, v)):
            q, *kv = there.receive_lot(lot, ticket)
            if not kv_lots[lot][self.group.rank]:  # The empty ones stay in the graph, or backward would skip them.
                kv = [torch.cat(pair, self.head_dim) for pair in zip(earlier, kv, strict=True)]
            earlier, reads = kv, [self.reads[head] for head in lots[lot][self.group.rank]]
            try:
                yield q, *(equal_groups(x, reads, self.head_dim) for x in kv)
            except GeneratorExit:
                there.settle()
                raise

    def _middle(self, heads: range) -> int:
        """Where to cut `heads` in two: between KV heads, unless all read the same one."""
        edges = [head for head in heads[1:] if self.reads[head] != self.reads[head - 1]]
        return min(edges or heads[1:], key=lambda edge: abs(2 * edge - heads.start - heads.stop))
