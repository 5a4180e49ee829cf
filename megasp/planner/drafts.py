"""A quick estimate of a pipeline, with no simulation, so that the search can look at very many."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from megasp.config.layout_file import RecomputeKind, StageSpec
from megasp.layout.costs import Workload
from megasp.layout.reserved_memory import usable_bytes
from megasp.planner.predict import StageTimes
from megasp.planner.shapes import StageShape

KINDS: tuple[RecomputeKind, ...] = ("none", "selective", "full")  # From the fastest to the leanest.
_BUBBLE = 0.5  # Of 1F1B's, as a guess at what the best schedule leaves.


class Candidate:
    """One shape of stage, at one size of micro-batch."""

    def __init__(self, shape: StageShape, spec: StageSpec, times: StageTimes, workload: Workload) -> None:
        self.shape, self.spec, self.times, self._workload = shape, spec, times, workload
        layer = times.layer
        whole = layer.forward + layer.backward + layer.weights
        self.layer_seconds = whole, whole + layer.remade, whole + layer.forward  # By `KINDS`.
        self._steps: dict[tuple[int, int, bool, bool], tuple[float, float]] = {}

    def with_layers(self, layers: int, ahead: int, first: bool, last: bool) -> tuple[float, float]:
        """How many times over it fills its memory, at least 1, and its time. It holds `ahead` micro-batches."""
        key = layers, ahead, first, last
        if key not in self._steps:
            for kind, seconds in zip(KINDS, self.layer_seconds, strict=True):
                fill = self.fill(kind, layers, first, last, ahead * layers, ahead)
                self._steps[key] = max(fill, 1.0), layers * seconds + last * self.times.layer.head
                if fill <= 1:
                    break
        return self._steps[key]

    def fill(self, kind: RecomputeKind, layers: int, first: bool, last: bool, held: int, passes: int) -> float:
        """The share of its memory in use, while `passes` passes of `held` layers in all await their backward."""
        tables, full, most = self._workload.tables(first, last), kind == "full", 0.0
        for load in self.times.loads:
            stream = load.stream * load.element_bytes
            activations = held * (stream if full else load.saved_bytes(kind == "selective")) + passes * stream
            peak = load.peak_bytes(load.weights(layers, tables), activations, last, full and layers > 0)
            most = max(most, peak / usable_bytes(load.device))
        return most


class Draft(NamedTuple):
    score: tuple[float, float]  # As `Prediction.score`.
    least_seconds: float  # Without any bubble.
    stages: tuple[Candidate, ...]
    layers: tuple[int, ...]
    workload: Workload
    micro_batches: int
    fixed: bool  # The layers may not move.


def draft(
    stages: Sequence[Candidate], workload: Workload, micro_batches: int, layers: Sequence[int] | None = None
) -> Draft:
    """Unless they are given, each layer goes to the stage that would then be the fastest of those that fit."""
    count = len(stages)
    places = [(min(micro_batches, count - index), index == 0, index == count - 1) for index in range(count)]
    counts = list(layers or (int(not (first or last)) for _, first, last in places))
    if count == 1:
        counts = [workload.model.num_layers]
    heap = [(stage.with_layers(counts[n] + 1, *places[n]), n) for n, stage in enumerate(stages)]
    heapq.heapify(heap)
    for _ in range(workload.model.num_layers - sum(counts)):
        n = heap[0][1]
        counts[n] += 1
        heapq.heapreplace(heap, (stages[n].with_layers(counts[n] + 1, *places[n]), n))
    rows = list(zip(stages, counts, places, strict=True))
    fills, times = zip(*(stage.with_layers(own, *place) for stage, own, place in rows), strict=True)
    finish = max(stage.times.finish(own, workload.tables(*place[1:])) for stage, own, place in rows)
    least = micro_batches * max(times) + finish
    score = max(fills), least + _BUBBLE * (sum(times) - max(times))
    return Draft(score, least, tuple(stages), tuple(counts), workload, micro_batches, layers is not None)
