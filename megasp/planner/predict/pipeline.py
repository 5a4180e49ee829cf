"""Predicts a pipeline's step time and memory, by running the engine's simulator on the stages' times in seconds."""

from collections.abc import Sequence
from typing import NamedTuple

from megasp.cost.costs import Cost
from megasp.cost.reserved_memory import MemoryNeed
from megasp.pipeline.plan import Pipeline
from megasp.pipeline.simulator import Timeline
from megasp.planner.predict.stage_times import StageTimes

TICKS_PER_SECOND = 10**9  # The simulator counts in integers.


class Score(NamedTuple):
    """Orders plans, the best first: those that fit by their time, and then the others by their memory."""

    memory: float  # The fullest rank's need over its usable memory, or its host's, or 1 if it fits.
    seconds: float

    @property
    def fits(self) -> bool:
        return self.memory <= 1


class HostNeed(NamedTuple):
    """What one GPU's rank needs of its host's memory, in bytes."""

    size: int
    usable: float
    device_type: str

    @property
    def fraction(self) -> float:
        return self.size / self.usable


class Prediction(NamedTuple):
    """One step of a pipeline on a cluster."""

    seconds: float
    memory: list[MemoryNeed]  # For each stage, of the rank that is nearest to its limit.
    peak_bytes: int  # Of tensors, over all ranks.
    costs: list[Cost]  # By chunk, in ticks.
    timeline: Timeline  # Of the first micro-batches, in ticks.
    host: HostNeed | None = None  # The one that is nearest to its limit, among those of known size.

    @property
    def fullest(self) -> MemoryNeed:
        """The rank that is nearest to its limit."""
        return max(self.memory, key=lambda memory: memory.fraction)

    @property
    def score(self) -> Score:
        return Score(max(1.0, self.fullest.fraction, self.host.fraction if self.host else 0), self.seconds)


def predict(
    pipeline: Pipeline, times: Sequence[StageTimes], micro_batches: int, engine_timeline: Timeline | None = None
) -> Prediction:
    """Predict a step of `pipeline`, from each stage's `times`.

    The engine places deferred weight gradients without knowing the devices' rates. So memory follows its timeline,
    where that is given.
    """
    workload = pipeline.workload
    stages = pipeline.layout.stages
    costs = _costs_in_ticks(pipeline, times)
    timeline, ticks = pipeline.quick_timeline(micro_batches, costs)
    optimizer = max(times[stage.index].optimizer_seconds(workload.contents(stage)) for stage in stages)
    seconds = ticks / TICKS_PER_SECOND + (optimizer + _tied_weight_seconds(pipeline, times))
    memory = []
    peak_bytes = 0
    for stage, activations in zip(stages, (engine_timeline or timeline).peak_memory, strict=True):
        needs = pipeline.memory_needs(stage, activations)
        memory.append(max(needs, key=lambda need: need.fraction))
        peak_bytes = max(peak_bytes, *(need.tensors for need in needs))
    return Prediction(seconds, memory, peak_bytes, costs, timeline)


def _costs_in_ticks(pipeline: Pipeline, times: Sequence[StageTimes]) -> list[Cost]:
    """Return the workload's costs, with times from the devices' rates, and with the delays between stages."""
    layout = pipeline.layout
    chunks, model = layout.chunks, pipeline.workload.model
    costs = []
    for chunk, cost in zip(chunks, pipeline.workload.costs(layout), strict=True):
        own = times[chunk.stage]
        neighbours = {
            (chunks[number].stage, model.width_out_of(chunks[min(number, chunk.number)]))
            for number in (chunk.number - 1, chunk.number + 1)
            if 0 <= number < len(chunks) and chunks[number].stage != chunk.stage
        }
        delay = max((_boundary_seconds(own, times[stage], width) for stage, width in neighbours), default=0.0)
        seconds = own.chunk_seconds(chunk, layout.stages[chunk.stage].recompute)
        forward, backward, wgrad = (max(1, round(TICKS_PER_SECOND * part)) for part in seconds)
        costs.append(
            Cost(forward, backward, wgrad, cost.saved_bytes, cost.deferred_bytes, round(TICKS_PER_SECOND * delay))
        )
    return costs


def _boundary_seconds(a: StageTimes, b: StageTimes, width: int) -> float:
    """Time the way of `width` features for each token between two stages. Each TP rank moves its own tokens."""
    shapes = [work.shape for work in a.ranks + b.ranks]
    size = max(shape.num_tokens * width * shape.element_bytes / shape.stage.tp for shape in shapes)
    return a.links.to(b.links).seconds(size)


def _tied_weight_seconds(pipeline: Pipeline, times: Sequence[StageTimes]) -> float:
    """Time a tied head on another stage, which sends its gradient to the embedding and gets the weights back."""
    head_is_apart = any(stage.head and not stage.first for stage in pipeline.layout.stages)
    model = pipeline.workload.model
    if model.head_is_frozen or not (model.head.tied and head_is_apart):
        return 0.0
    first, last = times[0], times[-1]
    elements = max(work.head_weights / work.shape.stage.replicas for work in first.ranks + last.ranks)
    return first.links.to(last.links).seconds(elements * (4 + pipeline.workload.element_bytes), messages=2)
