"""The ways to make a stage out of some devices."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, product
from typing import Any, NamedTuple

from megasp.config.layout_file import ContextMode, StageSpec
from megasp.layout.split import split

Pool = tuple[tuple[str, int], ...]  # Device types and their counts, in the order of the ranks.


class StageShape(NamedTuple):
    pool: Pool
    tp: int
    cp: int = 1
    cp_mode: ContextMode = "ring"
    even: bool = False  # Unlike devices take equal shares.

    @property
    def dp(self) -> int:
        return size_of(self.pool) // (self.tp * self.cp)

    def spec(self, speeds: Mapping[str, float], samples: int, heads: int) -> StageSpec:
        """Unlike devices differ along the outermost axis, and take shares of it by speed."""
        names = [name for name, count in self.pool for _ in range(count if len(self.pool) > 1 else 1)]
        values: dict[str, Any] = {"device": names, "tp": self.tp, "cp": self.cp, "dp": self.dp}
        if len(self.pool) > 1 and not self.even:
            rates = [speeds[name] for name in names[:: self.inner]]
            if self.dp > 1:
                values["dp_shares"] = _deal(samples, rates)
            else:  # No rank may fall below one head.
                least = sum(rates) / heads if self.cp == 1 or self.cp_mode == "ulysses" else 0
                values["cp_shares" if self.cp > 1 else "tp_shares"] = [
                    round(max(r, least) / max(rates), 3) for r in rates
                ]
        return StageSpec(**values, sequence_parallel=self.tp > 1, cp_mode=self.cp_mode if self.cp > 1 else None)

    @property
    def inner(self) -> int:
        """Ranks in one step along the outermost axis."""
        return self.tp * self.cp if self.dp > 1 else self.tp if self.cp > 1 else 1


def size_of(pool: Pool) -> int:
    return sum(count for _, count in pool)


def divisors(number: int) -> list[int]:
    low = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*low, *(number // d for d in low)})


def inner_sizes(tps: Sequence[int], cps: Sequence[int]) -> Iterator[tuple[int, int, ContextMode]]:
    for tp, cp in product(tps, cps):
        yield tp, cp, "ring"
        if cp > 1:
            yield tp, cp, "ulysses"


def shapes_of(pool: Pool) -> list[StageShape]:
    """All of them."""
    total = size_of(pool)
    sizes = (size for size in inner_sizes(divisors(total), divisors(total)) if total % (size[0] * size[1]) == 0)
    shapes = (StageShape(pool, *size) for size in sizes)
    return [shape for shape in shapes if all(count % shape.inner == 0 for _, count in pool)]


def every_staging(pool: Pool) -> Iterator[tuple[StageShape, ...]]:
    """Every pipeline over some or all of `pool`."""
    for counts in product(*(range(count + 1) for _, count in pool)):
        if taken := tuple((name, count) for (name, _), count in zip(pool, counts, strict=True) if count):
            left = tuple((name, total - count) for (name, total), count in zip(pool, counts, strict=True))
            rests = [(), *every_staging(left)]
            yield from ((shape, *rest) for shape in shapes_of(taken) for rest in rests)


def cut(pool: Pool, stages: int, tp: int, cp: int, mode: ContextMode) -> tuple[StageShape, ...]:
    """Stages that each take their part of every type, in whole replicas. Empty if that cannot be done."""
    if any(count < stages * tp * cp for _, count in pool):
        return ()
    parts = [[(name, len(part) * tp * cp) for part in split(count // (tp * cp), stages)] for name, count in pool]
    return tuple(StageShape(own, tp, cp, mode) for own in zip(*parts, strict=True))


def uniform(pool: Pool, stages: int, tp: int, cp: int, mode: ContextMode) -> tuple[StageShape, ...]:
    """What an engine that takes all devices as equal would do. Empty if the sizes do not divide."""
    total = size_of(pool)
    if total % (stages * tp * cp):
        return ()
    names = [name for name, count in pool for _ in range(count)]
    parts = (groupby(names[part.start : part.stop]) for part in split(total, stages))
    return tuple(StageShape(tuple((name, len(list(run))) for name, run in part), tp, cp, mode, True) for part in parts)


def _deal(samples: int, speeds: Sequence[float]) -> list[int]:
    """The counts, of one at least, that let the last replica finish soonest."""
    spare = max(samples - len(speeds), 0) / sum(speeds)
    counts = [max(1, int(spare * speed)) for speed in speeds]
    while (left := samples - sum(counts)) > 0:
        ends = [(count + 1) / speed for count, speed in zip(counts, speeds, strict=True)]
        soonest = min(ends)
        for index in [index for index, end in enumerate(ends) if end == soonest][:left]:
            counts[index] += 1
    return counts
