"""Plays the stages' orders against their costs. That places the weight gradients and the transfers."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megasp.layout.costs import Cost
from megasp.pipeline.schedules import Action, Compute, Receive, Send


class Room(NamedTuple):
    """How far a stage may put off its weight gradients."""

    passes: int  # The most that are begun and not finished.
    memory: float
    least_gap: float  # The shortest wait that one may fill, as a share of its own time.


@dataclass
class Lane:
    """One stage's timeline."""

    ends: dict[Compute, int] = field(default_factory=dict)  # In the order of running.
    now: int = 0
    busy: int = 0
    memory: int = 0
    peak_memory: int = 0
    open_passes: int = 0
    put_off: deque[Compute] = field(default_factory=deque)

    def run(self, compute: Compute, ready: int, time: int, memory: int) -> None:
        self.ends[compute] = self.now = max(self.now, ready) + time
        self.busy += time
        self.memory += memory
        self.peak_memory = max(self.peak_memory, self.memory)


@dataclass(frozen=True)
class Timeline:
    lanes: list[Lane]
    stage_of: Sequence[int]  # By chunk.

    @property
    def time(self) -> int:
        return max(lane.now for lane in self.lanes)

    def actions(self, stage: int) -> list[Action]:
        """The stage's passes, with a send after each and a receive posted before the pass that it arrives behind.

        All stages list their transfers in one order: by when the data is ready. So the earliest unfinished one always
        has both its ends, and nothing can deadlock, even if every transfer blocks its rank.
        """
        timed: list[tuple[tuple[int, int, int], Action]] = []
        for index, lane in enumerate(self.lanes):
            for compute, end in lane.ends.items():
                if index == stage:
                    timed.append(((end, index, 0), compute))
                if source := compute.source(len(self.stage_of)):
                    sender = self.stage_of[source.chunk]
                    if sender != index and stage in (sender, index):
                        transfer = Send(source, index) if stage == sender else Receive(source, sender)
                        timed.append(((self.lanes[sender].ends[source], sender, 1), transfer))
        actions: list[Action] = []
        for _, action in sorted(timed, key=lambda pair: pair[0]):
            # Weight gradients that follow their backward pass directly stay in it, and hide its collectives.
            if not (action[0] == "weights" and actions[-1] == ("backward", *action[1:])):
                actions.append(action)
        return actions


def simulate(
    orders: Sequence[Sequence[Compute]], stage_of: Sequence[int], costs: Sequence[Cost], rooms: Sequence[Room] | None
) -> Timeline:
    """With `rooms`, weight gradients wait until a stage would be idle or out of room."""
    lanes, queues = [Lane() for _ in orders], [deque(order) for order in orders]

    ends: list[dict[Any, int]] = [lane.ends for lane in lanes]

    def catch_up(lane: Lane) -> None:
        compute = lane.put_off.popleft()
        lane.run(compute, 0, costs[compute.chunk].weights, -costs[compute.chunk].put_off)
        lane.open_passes -= 1

    def advance(lane: Lane, compute: Compute, room: Room | None) -> bool:
        kind, micro_batch, chunk = compute
        forward, cost, source, ready = kind == "forward", costs[chunk], chunk + (1 if kind == "backward" else -1), 0
        if 0 <= source < len(costs):  # As `compute.source`, which is too slow for a search's inner loop.
            end = ends[stage_of[source]].get((kind, micro_batch, source))
            if end is None:
                return False
            ready = end + costs[source].delay * (stage_of[source] != stage_of[chunk])
        growth = cost.saved if forward else (cost.put_off if room else 0) - cost.saved
        while room and lane.put_off:
            full = lane.open_passes + forward > room.passes or lane.memory + growth > room.memory
            if not full and ready - lane.now < max(1, room.least_gap * costs[lane.put_off[0].chunk].weights):
                break
            catch_up(lane)
        if forward:
            lane.run(compute, ready, cost.forward, growth)
            lane.open_passes += 1
        elif room and lane.memory + growth <= room.memory:
            lane.run(compute, ready, cost.backward, growth)
            lane.put_off.append(Compute("weights", compute.micro_batch, compute.chunk))
        else:
            lane.run(compute, ready, cost.backward + cost.weights, -cost.saved)
            lane.open_passes -= 1
        return True

    while any(queues):
        left = sum(map(len, queues))
        for stage, (lane, queue) in enumerate(zip(lanes, queues, strict=True)):
            while queue and advance(lane, queue[0], rooms[stage] if rooms else None):
                queue.popleft()
        assert sum(map(len, queues)) < left, "the orders wait for each other"
    for lane in lanes:
        while lane.put_off:
            catch_up(lane)
    return Timeline(lanes, stage_of)
