"""The owner rule: every weight element has holders, and exactly one of them owns it.

A rank keeps its weights in one flat buffer, laid out alike on its data and context replicas. Gradients reach
their owner in two hops, and new weights go back the same way:

1. Between replicas. Each bucket of the buffer is reduce-scattered, so a rank is left with the sums
   for one slice of it. The boxes in its slices are its *parts*.
2. Between buffers. Norms, straddling KV heads and tied embeddings are in several buffers. The first
   buffer to hold an element is its home, and the others' parts are added onto the home's.

So an element's owner is the replica whose slice of the home buffer holds it.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from megasp.config.model import ModelConfig
from megasp.layout.boxes import Box, Piece, Route, Transfer, flat_boxes, numel, transfers
from megasp.layout.parameters import EMBEDDING, Shard, Weight, shard_of, stage_weights
from megasp.layout.split import Ranges, split
from megasp.layout.stages import Layout, Stage

BUCKET_SIZE = 2**24  # Elements. Larger messages are no faster on any link.
MOST_IN_FLIGHT = 2 * BUCKET_SIZE  # Of gradients that gloo is summing, unless two buckets are more.
_LEAST_BUCKETS, _SMALLEST_BUCKET = 16, 2**18
_ALIGNMENT = 64  # Elements. Parameters and slices start on multiples of it, for vector loads.


class Role(Enum):
    PRIMARY = auto()
    PARTIAL = auto()  # Its gradient is one term of the sum.
    DUPLICATE = auto()  # Its gradient equals the home's, so it only receives the new weights.


class Segment(NamedTuple):
    """A box that lies row by row at `offset` in a flat buffer."""

    name: str
    box: Box
    offset: int
    role: Role


@dataclass(frozen=True)
class BufferPlan:
    """The flat buffer of one tensor rank of one stage."""

    offsets: dict[str, int]  # By parameter.
    segments: list[Segment]
    buckets: list[range]
    replicas: int

    @property
    def size(self) -> int:
        return self.buckets[-1].stop if self.buckets else 0

    def slices(self, bucket: range) -> Ranges:
        """Each replica's slice, counted from the bucket's start."""
        return split(len(bucket), self.replicas)

    def parts(self, names: set[str] | None = None) -> list[list[Segment]]:
        """Each replica's parts, of the weights `names` or of all."""
        parts: list[list[Segment]] = [[] for _ in range(self.replicas)]
        starts = [bucket.start for bucket in self.buckets]
        for name, box, offset, role in self.segments:
            if names is not None and name not in names:
                continue
            bucket = self.buckets[bisect_right(starts, offset) - 1]
            width, position, end = len(bucket) // self.replicas, offset, offset + numel(box)
            while position < end:
                replica = (position - bucket.start) // width
                stop = min(end, bucket.start + (replica + 1) * width)
                for part in flat_boxes(box, range(position - offset, stop - offset)):
                    parts[replica].append(Segment(name, part, position, role))
                    position += numel(part)
        return parts


@dataclass(frozen=True)
class Ownership:
    """One rank's side of the rule. Transfers count pieces in `parts`."""

    buffer: BufferPlan
    parts: list[Segment]
    collect: Route  # Adds partial gradients onto their owners.
    publish: Route  # Copies the owners' weights to the other buffers.


def default_bucket_size(weights: int) -> int:
    """The last bucket's sum and the first one's weights overlap with nothing, so a small model takes small buckets."""
    return min(max(weights // _LEAST_BUCKETS, _SMALLEST_BUCKET), BUCKET_SIZE)


def plan_buffer(model: ModelConfig, stage: Stage, tp_rank: int, bucket_size: int | None = None) -> BufferPlan:
    shard, weights = shard_of(model, stage, tp_rank), stage_weights(model, stage)
    bucket_size = bucket_size or default_bucket_size(sum(numel(weight.box(shard)) for weight in weights))
    before = shard_of(model, stage, tp_rank - 1) if tp_rank else None
    offsets: dict[str, int] = {}
    segments, buckets = [], []
    start = end = 0
    for weight in weights:
        if weight.parameter not in offsets:
            if end - start >= bucket_size:
                buckets.append(range(start, _round_up(end, _ALIGNMENT * stage.replicas)))
                start = end = buckets[-1].stop
            offsets[weight.parameter] = end = _round_up(end, _ALIGNMENT)
        for box, role in _cells(weight, stage, shard, before):
            segments.append(Segment(weight.name, box, end, role))
            end += numel(box)
    buckets.append(range(start, _round_up(end, _ALIGNMENT * stage.replicas)))
    return BufferPlan(offsets, segments, buckets, stage.replicas)


def plan_ownership(model: ModelConfig, layout: Layout, rank: int, bucket_size: int | None = None) -> Ownership:
    stage, dp_rank, cp_rank, tp_rank = layout.place(rank)
    ends = {other for other in layout.stages if other.first or other.head}
    related = ends if model.tied and stage in ends else {stage}
    plans = {(s, t): plan_buffer(model, s, t, bucket_size) for s in related for t in range(s.tp)}
    shared = {part.name for plan in plans.values() for part in plan.segments if part.role is not Role.PRIMARY}
    theirs = {
        other.ranks[replica * other.tp + t]: parts
        for (other, t), plan in plans.items()
        for replica, parts in enumerate(plan.parts(shared))
    }
    buffer = plans[stage, tp_rank]
    mine = buffer.parts()[dp_rank * stage.cp + cp_rank]

    def between(my_roles: Sequence[Role], their_roles: Sequence[Role]) -> list[Transfer]:
        chosen = [index for index, part in enumerate(mine) if part.role in my_roles]
        found = transfers(
            [Piece(mine[index].name, mine[index].box) for index in chosen],
            {peer: [Piece(p.name, p.box) for p in parts if p.role in their_roles] for peer, parts in theirs.items()},
        )
        return [transfer._replace(piece=chosen[transfer.piece]) for transfer in found]

    primary, partial, secondary = [Role.PRIMARY], [Role.PARTIAL], [Role.PARTIAL, Role.DUPLICATE]
    collect = Route(sends=between(partial, primary), receives=between(primary, partial))
    publish = Route(sends=between(primary, secondary), receives=between(secondary, primary))
    return Ownership(buffer, mine, collect, publish)


def _cells(weight: Weight, stage: Stage, shard: Shard, before: Shard | None) -> Iterator[tuple[Box, Role]]:
    """Cut a rank's box where its role changes. `before` is the previous tensor rank's shard."""
    box = weight.box(shard)
    if weight.name == EMBEDDING and weight.parameter != EMBEDDING:  # A tied head's copy.
        yield box, Role.PARTIAL
    elif before and weight.cut is None:
        yield box, Role.PARTIAL if stage.sequence_parallel or weight.per_head else Role.DUPLICATE
    elif before and weight.cut == "keys":
        straddling = before.indices("keys").stop - box[0].start
        for rows, role in ((box[0][:straddling], Role.PARTIAL), (box[0][straddling:], Role.PRIMARY)):
            if rows:
                yield (rows, *box[1:]), role
    else:
        yield box, Role.PRIMARY


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
