"""A layout's step time and memory: the engine's loads and simulator, with each device's rates and links."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from megasp.layout.costs import Cost, Workload
from megasp.layout.loads import Load
from megasp.layout.reserved_memory import usable_bytes
from megasp.layout.stages import Chunk, Recompute, Stage
from megasp.pipeline.plan import Pipeline
from megasp.pipeline.simulator import Timeline
from megasp.planner.cluster import Cluster, DeviceType
from megasp.planner.profiles import Link

TICKS = 10**9  # The simulator's, in a second.
_HIDDEN = 0.5  # The share of a GPU's transfers inside a layer that runs behind products. A CPU does its own copying.
_FORWARD = 0.4  # The share of pointwise work that the forward pass does.


class LayerSeconds(NamedTuple):
    forward: float
    backward: float
    weights: float
    remade: float  # What `selective` adds to the backward pass.
    head: float  # With its gradients.


class StageTimes:
    """A stage's times for one micro-batch. Its ranks wait for each other, so the slowest counts."""

    def __init__(self, stage: Stage, workload: Workload, cluster: Cluster) -> None:
        self.stage, self._workload, self._cluster = stage, workload, cluster
        self.loads = workload.loads(stage)
        self.types = [cluster[name] for name in dict.fromkeys(str(load.device.type) for load in self.loads)]
        self._on_gpu = all(type.kind == "cuda" for type in self.types)
        self.layer = LayerSeconds(*map(max, zip(*map(self._layer, self.loads), strict=True)))

    def link(self, ranks: int) -> Link:
        """Between `ranks` consecutive ranks of the stage."""
        size = len(self.stage.ranks)
        inside = all(size <= t.per_node or t.per_node % ranks == 0 for t in self.types)
        spans_types = len(self.types) > 1 and ranks > min(self._runs)
        return slowest([type.inside_node if inside and not spans_types else type.between_nodes for type in self.types])

    @cached_property
    def _runs(self) -> list[int]:
        return [self.stage.devices.count(device) for device in dict.fromkeys(self.stage.devices)]

    def seconds(self, chunk: Chunk, recompute: Recompute) -> tuple[float, float, float]:
        """Forward, backward and weights."""
        layer, count = self.layer, len(chunk.layers)
        again = sum(map(len, recompute.replayed(chunk.layers))) * layer.forward
        again += count * layer.remade * (recompute.kind == "selective")
        head = chunk.head_passes(layer.head / 3)
        return (
            count * layer.forward + head[0],
            count * layer.backward + again + head[1],
            count * layer.weights + head[2],
        )

    def finish(self, layers: int, tables: float) -> float:
        """After the last pass: the gradients' sum, the update, and the weights' way back."""
        replicas, link, seconds = self.stage.replicas, self._between_replicas, 0.0
        for load in self.loads:
            weights = load.weights(layers, tables)
            moving = link.seconds(weights * (4 + load.element_bytes) * (replicas - 1) / replicas, 2 * (replicas - 1))
            if self._on_gpu:  # All but about a layer's worth can hide behind the last and the next pass.
                moving -= min(moving * layers / (layers + tables + 1), layers * sum(self.layer[:3]))
            seconds = max(seconds, moving + weights / replicas / self._type(load).rates.updates)
        return seconds

    @cached_property
    def _between_replicas(self) -> Link:
        return self.link(len(self.stage.ranks))

    def _type(self, load: Load) -> DeviceType:
        return self._cluster[str(load.device.type)]

    def _layer(self, load: Load) -> LayerSeconds:
        stage, rates, size = self.stage, self._type(load).rates, load.element_bytes
        linears, pointwise = rates.linears_seconds(load), load.saved_bytes(False) / rates.pointwise_bytes
        attention = 2 * load.attended * self._workload.meetings / rates.attention_flops
        exposed = 1 - _HIDDEN * self._on_gpu
        # A gather or a scatter. An all-reduce is one of each, and without it backward would gather twice more.
        shared = exposed * self.link(stage.tp).seconds(
            load.tokens * load.hidden * size * (1 - 1 / stage.tp), stage.tp - 1
        )
        link, others = self.link(stage.tp * stage.cp), stage.cp - 1
        if stage.cp_mode == "ulysses":
            moved = 2 * load.tokens * (load.queries + load.keys) * size * others / stage.cp
            there = back = exposed * link.seconds(moved, 4 * others)
        else:
            keys = 2 * load.tokens * load.keys * others
            there = max(0, link.seconds(keys * size, others) - self._on_gpu * attention)
            back = max(0, link.seconds(keys * (size + 4), 2 * others) - self._on_gpu * 2.5 * attention)
        return LayerSeconds(
            forward=linears + attention + _FORWARD * pointwise + 4 * shared + there,
            backward=linears
            + 2.5 * attention
            + (1 - _FORWARD) * pointwise
            + (4 + 2 * stage.sequence_parallel) * shared
            + back,
            weights=linears,
            remade=_FORWARD * pointwise / 2,
            head=rates.head_gemm_seconds(load) + load.tokens * load.vocab / rates.logits + 4 * shared,
        )


def slowest(links: Sequence[Link]) -> Link:
    return min(links, key=lambda link: link.gb_per_second)


def link_between(a: StageTimes, b: StageTimes) -> Link:
    types = a.types + b.types
    one_node = all(type is types[0] for type in types) and types[0].number == types[0].per_node
    return slowest([type.inside_node if one_node else type.between_nodes for type in types])


class Memory(NamedTuple):
    """Of the rank of a stage that is nearest to its limit. In bytes."""

    peak: int
    usable: float
    type: str


class Prediction(NamedTuple):
    seconds: float
    memory: list[Memory]  # By stage.
    peak_bytes: int  # Over all ranks.
    costs: list[Cost]
    timeline: Timeline  # Of the first micro-batches, in ticks.

    @property
    def fullest(self) -> Memory:
        return max(self.memory, key=lambda memory: memory.peak / memory.usable)

    @property
    def score(self) -> tuple[float, float]:
        """Plans that fit come first, by time."""
        return max(1.0, self.fullest.peak / self.fullest.usable), self.seconds


def predict(
    pipeline: Pipeline, times: Sequence[StageTimes], micro_batches: int, engines: Timeline | None = None
) -> Prediction:
    """Memory follows `engines`, the engine's own placing of the weight gradients, if that is given."""
    layout, workload = pipeline.layout, pipeline.workload
    chunks, costs = layout.chunks, []
    for chunk, cost in zip(chunks, workload.costs(layout), strict=True):
        own, delay = times[chunk.stage], 0.0
        for other in {c.stage for c in chunks[max(chunk.number - 1, 0) : chunk.number + 2]} - {chunk.stage}:
            size = max(load.tokens * load.hidden / t.stage.tp for t in (own, times[other]) for load in t.loads)
            delay = max(delay, link_between(own, times[other]).seconds(size * workload.element_bytes))
        seconds = own.seconds(chunk, layout.stages[chunk.stage].recompute)
        forward, backward, weights = (max(1, round(TICKS * part)) for part in seconds)
        costs.append(Cost(forward, backward, weights, cost.saved, cost.deferred, round(TICKS * delay)))
    played, ticks = pipeline.sample(micro_batches, costs)
    pairs = list(zip(layout.stages, times, strict=True))
    finish = max(own.finish(len(stage.layers), workload.tables_of(stage)) for stage, own in pairs)
    if workload.model.tied and any(stage.head and not stage.first for stage in layout.stages):
        table = max(load.weights(0, 1) / load.replicas for own in (times[0], times[-1]) for load in own.loads)
        finish += link_between(times[0], times[-1]).seconds(table * (4 + workload.element_bytes), 2)
    stage_timelines = (engines or played).stage_timelines
    peaks = [
        workload.peaks(stage, stage_timeline.peak_memory)
        for stage, stage_timeline in zip(layout.stages, stage_timelines, strict=True)
    ]
    memory = [
        max(
            (Memory(peak, usable_bytes(load.device), str(load.device.type)) for peak, load in own),
            key=lambda m: m.peak / m.usable,
        )
        for own in peaks
    ]
    return Prediction(ticks / TICKS + finish, memory, max(peak for own in peaks for peak, _ in own), costs, played)
