"""Joins the plans of all pools into what every rank must know of a step before it starts."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

_LEAST_EVEN = 0.75  # Of the mean time. With less work than that, a replica's fixed costs would pass for slowness.


class Report(NamedTuple):
    """What some ranks say of their plans. Its size does not depend on their number, and it travels as JSON."""

    ranks: int
    unreadable: bool  # One of them could not read a sample.
    # The sum of their checksums, less that of each pool's first rank once for each of the pool's ranks. Over all ranks
    # it is 0 if each pool has made one plan of the same samples.
    discord: int
    fewest_micro_batches: int  # 0 if one of them has no plan.
    micro_batches: int  # The most. Ranks share collectives, so the others add filler.
    least_time: float  # A rank's time is its replica's work over that replica's speed.
    total_time: float
    load: Sequence[int]  # The sum of the `Load`s of the replicas that they speak for.

    @classmethod
    def joined(cls, reports: Sequence[Sequence[object]]) -> "Report":
        """Join the reports of disjoint sets of ranks."""
        ranks, unreadable, discord, fewest, most, least_time, total_time, loads = zip(*reports, strict=True)
        load = [sum(part) for part in zip(*loads, strict=True)]
        return cls(
            sum(ranks), any(unreadable), sum(discord), min(fewest), max(most), min(least_time), sum(total_time), load
        )

    @property
    def outcome(self) -> Literal["planned", "unplanned", "unreadable", "samples differ"]:
        """How the step runs, given the report of all ranks. Unless it is "planned", each sample gets a row."""
        if self.unreadable:
            return "unreadable"
        if self.discord:
            return "samples differ"
        return "planned" if self.fewest_micro_batches else "unplanned"

    @property
    def is_even(self) -> bool:
        """Whether every replica has enough to do for its time to show its speed."""
        return self.least_time >= _LEAST_EVEN * self.total_time / self.ranks
