"""Stages and their ranks.

Stages take consecutive ranks, with `tp` varying fastest, then `cp`. For `[{tp: 2, cp: 2}, {cp: 2, dp: 2}]`:

    rank      0  1  2  3  4  5  6  7
    stage     0  0  0  0  1  1  1  1
    dp_rank   0  0  0  0  0  0  1  1
    cp_rank   0  0  1  1  0  1  0  1
    tp_rank   0  1  0  1  0  0  0  0
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple

from megasp.config.layout_file import ContextMode, RecomputeKind
from megasp.layout.boxes import Box
from megasp.layout.split import Ranges, rows_of, split, zigzag

Shares = tuple[float, ...]


class HeadShare(NamedTuple):
    """One chunk's rows of the output head. The model's last chunks share it by vocabulary, each on its own stage."""

    shares: Shares = (1,)
    place: int = 0  # In `shares`.

    @property
    def fraction(self) -> float:
        return self.shares[self.place] / sum(self.shares)

    @property
    def whole(self) -> bool:
        return len(self.shares) == 1


class Chunk(NamedTuple):
    """A run of layers that a stage takes in one pass. The first has the embedding, and the last the loss."""

    number: int  # In the model's order.
    stage: int
    layers: range
    last: bool
    head: HeadShare | None

    @property
    def has_final_norm(self) -> bool:
        return self.head is not None and self.head.place == 0

    def head_passes(self, whole: float) -> tuple[float, float, float]:
        """What the head adds to its forward, backward and weight passes, if one GEMM of all its rows costs `whole`."""
        own = whole * self.head.fraction if self.head else 0
        return (3 * own, 0, 0) if self.last else (own, own, own)  # With the loss at hand, backward need not wait.


class Recompute(NamedTuple):
    kind: RecomputeKind = "none"
    block: bool = False  # With `full`: only a chunk's first `layers` layers, in place of all in runs of that many.
    layers: int = 1

    @property
    def at_a_time(self) -> int:
        """Layers that one replay makes again."""
        return 0 if self.kind != "full" else 1 if self.block else self.layers

    def replayed(self, layers: range) -> list[range]:
        """The runs of a chunk's `layers` that keep only their input. They come first."""
        if self.kind != "full":
            return []
        size, layers = self.at_a_time, layers[: self.layers] if self.block else layers
        return [layers[first : first + size] for first in range(0, len(layers), size)]


class Device(NamedTuple):
    type: str | None = None  # None takes any.
    speed: float = 1.0  # Over that of the layout's fastest type.
    memory: float = math.inf  # Bytes.
    on_gpu: bool = True


@dataclass(frozen=True)
class Stage:
    index: int
    first_rank: int
    tp: int
    cp: int
    dp: int
    cp_mode: ContextMode
    sequence_parallel: bool
    recompute: Recompute
    fp8: bool | None = None  # None follows the flags.
    tp_shares: Shares = ()  # Empty if they are equal.
    cp_shares: Shares = ()
    dp_shares: Shares = ()
    devices: tuple[Device, ...] = (Device(),)  # One for all ranks, or one for each.
    chunks: tuple[Chunk, ...] = ()
    tp_overlap: bool | None = None  # Sequence parallelism's ring. None leaves it to the sizes.

    @property
    def layers(self) -> list[int]:
        return [layer for chunk in self.chunks for layer in chunk.layers]

    @property
    def first(self) -> bool:
        """It holds the embedding."""
        return self.index == 0

    @property
    def last(self) -> bool:
        """It computes the loss."""
        return any(chunk.last for chunk in self.chunks)

    @property
    def head(self) -> HeadShare | None:
        return self.chunks[-1].head if self.chunks else None

    @property
    def reads_tokens(self) -> bool:
        """It needs the samples' ids or labels."""
        return self.first or self.head is not None

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.tp * self.replicas)

    @property
    def replicas(self) -> int:
        """Ranks that hold the same weights."""
        return self.cp * self.dp

    def place(self, rank: int) -> "RankCoordinates":
        copy, tp_rank = divmod(rank - self.first_rank, self.tp)
        return RankCoordinates(self, *divmod(copy, self.cp), tp_rank)

    def device_of(self, rank: int) -> Device:
        return self.devices[(rank - self.first_rank) % len(self.devices)]

    def groups(self, *axes: Literal["dp", "cp", "tp"]) -> list[list[int]]:
        """The groups of ranks that differ only along `axes`."""
        groups = defaultdict(list)
        for rank in self.ranks:
            coordinates = zip(("dp", "cp", "tp"), self.place(rank)[1:], strict=True)
            groups[tuple(value for axis, value in coordinates if axis not in axes)].append(rank)
        return list(groups.values())

    def positions(self, seq_length: int) -> tuple[Ranges, ...]:
        """The runs of the sequence that each context rank holds."""
        if self.cp_mode == "ring":
            return zigzag(seq_length, self.cp_shares or self.cp)
        return tuple((run,) for run in split(seq_length, self.cp_shares or self.cp))

    def lengths(self, seq_length: int) -> list[int]:
        """How many tokens each context rank holds."""
        return [sum(map(len, runs)) for runs in self.positions(seq_length)]

    def tokens(self, length: int) -> Ranges:
        """Each tensor rank's part of a context rank's `length` tokens."""
        return split(length, self.tp_shares or self.tp)

    def samples(self, count: int) -> Ranges:
        """Each replica's part of a micro-batch of `count` samples."""
        return split(count, self.dp_shares or self.dp)

    def boundary(self, seq_length: int, samples: int) -> dict[int, list[Box]]:
        """The (position, sample) boxes that each rank sends and receives.

        Tensor ranks move disjoint tokens even without sequence parallelism, so that each element
        crosses a boundary once.
        """
        parts = [
            rows_of(runs, rows) for runs in self.positions(seq_length) for rows in self.tokens(sum(map(len, runs)))
        ]
        boxes: list[list[Box]] = [[(run, share) for run in part] for share in self.samples(samples) for part in parts]
        return dict(zip(self.ranks, boxes, strict=True))


class RankCoordinates(NamedTuple):
    """Where a rank sits."""

    stage: Stage
    dp_rank: int
    cp_rank: int
    tp_rank: int


@dataclass(frozen=True)
class Layout:
    stages: tuple[Stage, ...]

    @property
    def world_size(self) -> int:
        return self.stages[-1].ranks.stop

    @property
    def chunks(self) -> list[Chunk]:
        return sorted((chunk for stage in self.stages for chunk in stage.chunks), key=lambda chunk: chunk.number)

    def place(self, rank: int) -> RankCoordinates:
        return next(stage for stage in self.stages if rank in stage.ranks).place(rank)

    def groups(self, *axes: Literal["dp", "cp", "tp"]) -> list[list[int]]:
        return [group for stage in self.stages for group in stage.groups(*axes)]

    def pipeline_groups(self) -> list[list[int]]:
        """Partition the world into as many groups as can each hold a rank of every stage."""
        count = min(len(stage.ranks) for stage in self.stages)
        return [
            [stage.ranks[i] for stage in self.stages for i in split(len(stage.ranks), count)[group]]
            for group in range(count)
        ]
