"""Stages and their ranks.

Stages take consecutive ranks, with `tp` varying fastest. For `[{tp: 2, dp: 2}, {tp: 1, dp: 2}]`:

    rank      0  1  2  3  4  5
    stage     0  0  0  0  1  1
    dp_rank   0  0  1  1  0  1
    tp_rank   0  1  0  1  0  0
"""

from dataclasses import dataclass
from typing import NamedTuple

from megasp.layout._boxes import Box
from megasp.layout._split import Ranges, split


@dataclass(frozen=True)
class Stage:
    index: int
    first_rank: int
    tp: int
    dp: int
    sequence_parallel: bool
    layers: range
    last: bool

    @property
    def first(self) -> bool:
        return self.index == 0

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.tp * self.dp)

    def tensor_groups(self) -> list[range]:
        return [self.ranks[replica * self.tp :][: self.tp] for replica in range(self.dp)]

    def data_groups(self) -> list[range]:
        return [self.ranks[tp_rank :: self.tp] for tp_rank in range(self.tp)]

    def tokens(self, seq_length: int) -> Ranges:
        """Each tensor rank's part of the sequence."""
        return split(seq_length, self.tp)

    def samples(self, count: int) -> Ranges:
        """Each replica's part of a micro-batch of `count` samples."""
        return split(count, self.dp)

    def boundary(self, seq_length: int, samples: int) -> dict[int, Box]:
        """The (token, sample) box that each rank sends and receives.

        Tensor ranks move disjoint tokens even without sequence parallelism, so that each element
        crosses a boundary once.
        """
        tokens, shares = self.tokens(seq_length), self.samples(samples)
        return {rank: (tokens[i % self.tp], shares[i // self.tp]) for i, rank in enumerate(self.ranks)}


class Place(NamedTuple):
    """Where a rank sits."""

    stage: Stage
    dp_rank: int
    tp_rank: int


@dataclass(frozen=True)
class Layout:
    stages: tuple[Stage, ...]

    @property
    def world_size(self) -> int:
        return self.stages[-1].ranks.stop

    def place(self, rank: int) -> Place:
        stage = next(stage for stage in self.stages if rank in stage.ranks)
        return Place(stage, *divmod(rank - stage.first_rank, stage.tp))

    def pipeline_groups(self) -> list[list[int]]:
        """Partition the world into as many groups as can each hold a rank of every stage."""
        count = min(len(stage.ranks) for stage in self.stages)
        return [
            [stage.ranks[i] for stage in self.stages for i in split(len(stage.ranks), count)[group]]
            for group in range(count)
        ]
