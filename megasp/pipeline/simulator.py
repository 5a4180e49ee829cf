"""Plays the stages' orders against their costs. That places the weight gradients and the transfers."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megasp.layout.costs import Cost
from megasp.pipeline.schedules import Action, Compute, Receive, Send


class DeferralLimits(NamedTuple):
    """How far a stage may put off its weight gradients."""

    passes: int  # The most that are begun and not finished.
    memory: float
    least_gap: float  # The shortest wait that one may fill, as a share of its own time.


@dataclass
class StageTimeline:
    """One stage's timeline."""

    ends: dict[Compute, int] = field(default_factory=dict)  # In the order of running.
    now: int = 0
    busy: int = 0
    memory: int = 0
    peak_memory: int = 0
    open_passes: int = 0
    deferred: deque[Compute] = field(default_factory=deque)

    def run(self, compute: Compute, ready: int, time: int, memory: int) -> None:
        self.ends[compute] = self.now = max(self.now, ready) + time
        self.busy += time
        self.memory += memory
        self.peak_memory = max(self.peak_memory, self.memory)


@dataclass(frozen=True)
class Timeline:
    stage_timelines: list[StageTimeline]
    stage_of: Sequence[int]  # By chunk.

    @property
    def time(self) -> int:
        return max(timeline.now for timeline in self.stage_timelines)

    def actions(self, stage: int) -> list[Action]:
        """The stage's passes, with a send after each and a receive posted before the pass that it arrives behind.

        All stages list their transfers in one order: by when the data is ready. So the earliest unfinished one always
        has both its ends, and nothing can deadlock, even if every transfer blocks its rank.
        """
        timed: list[tuple[tuple[int, int, int], Action]] = []
        for index, timeline in enumerate(self.stage_timelines):
            for compute, end in timeline.ends.items():
                if index == stage:
                    timed.append(((end, index, 0), compute))
                if source := compute.source(len(self.stage_of)):
                    sender = self.stage_of[source.chunk]
                    if sender != index and stage in (sender, index):
                        transfer = Send(source, index) if stage == sender else Receive(source, sender)
                        timed.append(((self.stage_timelines[sender].ends[source], sender, 1), transfer))
        actions: list[Action] = []
        for _, action in sorted(timed, key=lambda pair: pair[0]):
            # Weight gradients that follow their backward pass directly stay in it, and hide its collectives.
            if not (action[0] == "weights" and actions[-1] == ("backward", *action[1:])):
                actions.append(action)
        return actions


def simulate(
    orders: Sequence[Sequence[Compute]],
    stage_of: Sequence[int],
    costs: Sequence[Cost],
    all_limits: Sequence[DeferralLimits] | None,
) -> Timeline:
    """With `all_limits`, weight gradients wait until a stage would be idle or out of room."""
    stage_timelines, queues = [StageTimeline() for _ in orders], [deque(order) for order in orders]

    ends: list[dict[Any, int]] = [timeline.ends for timeline in stage_timelines]

    def catch_up(timeline: StageTimeline) -> None:
        compute = timeline.deferred.popleft()
        timeline.run(compute, 0, costs[compute.chunk].weights, -costs[compute.chunk].deferred)
        timeline.open_passes -= 1

    def advance(timeline: StageTimeline, compute: Compute, limits: DeferralLimits | None) -> bool:
        kind, micro_batch, chunk = compute
        forward, cost, source, ready = kind == "forward", costs[chunk], chunk + (1 if kind == "backward" else -1), 0
        if 0 <= source < len(costs):  # As `compute.source`, which is too slow for a search's inner loop.
            end = ends[stage_of[source]].get((kind, micro_batch, source))
            if end is None:
                return False
            ready = end + costs[source].delay * (stage_of[source] != stage_of[chunk])
        growth = cost.saved if forward else (cost.deferred if limits else 0) - cost.saved
        while limits and timeline.deferred:
            full = timeline.open_passes + forward > limits.passes or timeline.memory + growth > limits.memory
            if not full and ready - timeline.now < max(1, limits.least_gap * costs[timeline.deferred[0].chunk].weights):
                break
            catch_up(timeline)
        if forward:
            timeline.run(compute, ready, cost.forward, growth)
            timeline.open_passes += 1
        elif limits and timeline.memory + growth <= limits.memory:
            timeline.run(compute, ready, cost.backward, growth)
            timeline.deferred.append(Compute("weights", compute.micro_batch, compute.chunk))
        else:
            timeline.run(compute, ready, cost.backward + cost.weights, -cost.saved)
            timeline.open_passes -= 1
        return True

    while any(queues):
        left = sum(map(len, queues))
        for stage, (timeline, queue) in enumerate(zip(stage_timelines, queues, strict=True)):
            while queue and advance(timeline, queue[0], all_limits[stage] if all_limits else None):
                queue.popleft()
        assert sum(map(len, queues)) < left, "the orders wait for each other"
    for timeline in stage_timelines:
        while timeline.deferred:
            catch_up(timeline)
    return Timeline(stage_timelines, stage_of)
