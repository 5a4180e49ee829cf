"""Joins the plans of all pools into what every rank must know of a step before it starts."""

from collections.abc import Sequence
from statistics import fmean
from typing import Literal, NamedTuple

_LEAST_EVEN = 0.75  # Of the mean time. With less work than that, a replica's fixed costs would pass for slowness.


class Report(NamedTuple):
    """One rank's account of its plan. It travels as JSON."""

    pool: int  # Its first column.
    checksum: int | None  # Of the pool's samples, or None if one could not be read.
    micro_batches: int  # 0 if it has no plan.
    time: float  # Its replica's work over that replica's speed.
    load: Sequence[int]  # Its replica's `Load` if it speaks for that replica, and otherwise zeros.


class Verdict(NamedTuple):
    """How all ranks run the step. Unless the `outcome` is "planned", each sample gets a row."""

    outcome: Literal["planned", "unplanned", "unreadable", "samples differ"]
    micro_batches: int = 0  # Of the fullest pool. Ranks share collectives, so the others add filler.
    load: Sequence[int] = ()  # The sum of the replicas' `Load`s.
    is_even: bool = True  # Every replica has enough to do for its time to show its speed.


def verdict_on(reports: Sequence[Report]) -> Verdict:
    """Decide on a step from all ranks' reports."""
    if any(own.checksum is None for own in reports):
        return Verdict("unreadable")
    if len({(own.pool, own.checksum) for own in reports}) > len({own.pool for own in reports}):
        return Verdict("samples differ")
    if not all(own.micro_batches for own in reports):
        return Verdict("unplanned")
    times = [own.time for own in reports]
    return Verdict(
        outcome="planned",
        micro_batches=max(own.micro_batches for own in reports),
        load=[sum(part) for part in zip(*(own.load for own in reports), strict=True)],
        is_even=min(times) >= _LEAST_EVEN * fmean(times),
    )
