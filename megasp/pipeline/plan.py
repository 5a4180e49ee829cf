"""Choosing the schedule and the layers' split by simulation. It is pure arithmetic, so all ranks choose alike."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import permutations, takewhile
from statistics import fmean

from megasp.config.base import ConfigError
from megasp.config.layout_file import ScheduleName
from megasp.config.parallel import ParallelConfig
from megasp.layout.costs import Cost, Workload
from megasp.layout.layer_split import Counts, LayerSplitRules, layer_split_rules
from megasp.layout.request import Request
from megasp.layout.resolve import check_work, with_layers
from megasp.layout.stages import Layout
from megasp.pipeline.schedules import Action, defers_weight_gradients, pass_orders
from megasp.pipeline.simulator import DeferralLimits, Timeline, simulate

_LEAST_GAPS = (0.5, 1.0, 0.0)  # No one rule for filling waits is best on all unequal stages.
_SEARCH_PASSES = 150_000  # A search ends once it has simulated this many.
_LEAST_GAIN = 1.05  # For a shared head. The simulator does not see what its further transfers cost.
_MOST_GROWTH = 1.05  # Of the fullest rank's memory, for the same.


def timeline(
    schedule: ScheduleName,
    stage_of: Sequence[int],
    costs: Sequence[Cost],
    micro_batches: int,
    memory: Sequence[float],
    least_gaps: Sequence[float] = _LEAST_GAPS,
) -> Timeline:
    """`memory` is how much each stage may fill by putting off weight gradients."""
    orders = pass_orders(schedule, len(memory), len(costs) // len(memory), micro_batches)
    if not defers_weight_gradients(schedule):
        return simulate(orders, stage_of, costs, None)
    tries = (
        simulate(orders, stage_of, costs, [DeferralLimits(len(costs), most, gap) for most in memory])
        for gap in least_gaps
    )
    return min(tries, key=lambda tried: tried.time)


@dataclass(frozen=True)
class Pipeline:
    layout: Layout
    schedule: ScheduleName
    workload: Workload
    frugal: bool = False  # A stage that recomputes in full is short of memory, and puts nothing off.

    def timeline(self, micro_batches: int) -> Timeline:
        """What the engine runs."""
        if micro_batches not in self._timelines:
            self._timelines[micro_batches] = self._play(micro_batches, self.workload.costs(self.layout), _LEAST_GAPS)
        return self._timelines[micro_batches]

    def peak_bytes(self, micro_batches: int) -> list[int]:
        """Of tensors, on each stage's fullest rank."""
        pairs = zip(self.layout.stages, self.timeline(micro_batches).stage_timelines, strict=True)
        return [
            max(peak for peak, _ in self.workload.peaks(stage, stage_timeline.peak_memory))
            for stage, stage_timeline in pairs
        ]

    @cached_property
    def _timelines(self) -> dict[int, Timeline]:
        return {}

    def sample(self, micro_batches: int, costs: Sequence[Cost]) -> tuple[Timeline, int]:
        """A timeline of the first micro-batches, and the whole step's time: the others add the busiest stage's work."""
        simulated = sampled(len(self.layout.stages), micro_batches)
        played = self._play(simulated, costs, _LEAST_GAPS[:1])
        return played, played.time + (micro_batches - simulated) * max(
            stage_timeline.busy for stage_timeline in played.stage_timelines
        ) // simulated

    def _play(self, micro_batches: int, costs: Sequence[Cost], least_gaps: Sequence[float]) -> Timeline:
        """A stage puts weight gradients off while it has room, and needs no more than the fullest does under 1F1B."""
        stages = self.layout.stages
        state = [self.workload.state_bytes(stage) for stage in stages]
        ahead = [min(micro_batches, len(stages) - stage.index) for stage in stages]
        saved = [sum(costs[chunk.number].saved for chunk in stage.chunks) for stage in stages]
        if len(costs) > len(stages):  # With two chunks, every stage holds as many micro-batches as 1F1B's first.
            ahead = ahead[:1] * len(stages)
        fullest = max(own + count * size for own, count, size in zip(state, ahead, saved, strict=True))
        rooms = [
            0 if self.frugal and stage.recompute.kind == "full" else min(fullest - own, self.workload.activation_budget(stage))
            for stage, own in zip(stages, state, strict=True)
        ]
        stage_of = [chunk.stage for chunk in self.layout.chunks]
        return timeline(self.schedule, stage_of, costs, micro_batches, rooms, least_gaps)


def sampled(stages: int, micro_batches: int) -> int:
    return min(micro_batches, 4 * stages)


@lru_cache(maxsize=4)
def actions(pipeline: Pipeline, stage: int, micro_batches: int, training: bool) -> list[Action]:
    if training:
        return pipeline.timeline(micro_batches).actions(stage)
    # At equal costs, no stage runs ahead and fills the next one's memory with inputs.
    stages, chunks = len(pipeline.layout.stages), pipeline.layout.chunks
    orders = pass_orders(pipeline.schedule, stages, len(chunks) // stages, micro_batches)
    forwards = [[compute for compute in order if compute.kind == "forward"] for order in orders]
    return simulate(forwards, [chunk.stage for chunk in chunks], [Cost(1, 1, 1)] * len(chunks), None).actions(stage)


def plan_pipeline(
    request: Request, config: ParallelConfig, ranks: Layout, workload: Workload, micro_batches: int
) -> Pipeline:
    """Give the stages of `ranks` their layers. With no schedule named, take `zero-bubble` where it is faster."""
    virtual = config.num_layers_per_virtual_pipeline_stage or config.num_virtual_stages_per_pipeline_rank
    chunked = virtual or any(spec.chunks for spec in request.file.stages)
    named = request.file.pipeline_schedule or config.pipeline_schedule or ("interleaved" if chunked else None)
    layers = len(workload.model.layers)
    depth = layer_split_rules(request.file.stages, named or "1f1b", config, layers)
    blank = Pipeline(ranks, named or "zero-bubble", workload, not named)
    counts = _balanced(blank, depth)
    check_work(with_layers(ranks, depth.stages, counts, depth.head), workload.model, workload.seq_length)
    fastest = _fastest(blank, depth, counts, micro_batches, Budget(_SEARCH_PASSES))
    check_work(fastest.layout, workload.model, workload.seq_length)  # A stage may have gained its first layer.
    if config.pipeline_schedule not in (None, named):
        warnings.warn(f"The layout file's pipeline_schedule, {named}, wins over --pipeline-schedule.", stacklevel=1)
    if named == "interleaved" and micro_batches % len(ranks.stages):
        fault = f"{micro_batches} micro-batches are no multiple of {len(ranks.stages)} stages"
        warnings.warn(f"{fault}, so interleaved gains less or nothing. Change the batch, or use zbv.", stacklevel=1)
    plain = replace(fastest, schedule="1f1b")
    if not named and plain.timeline(micro_batches).time <= fastest.timeline(micro_batches).time:
        fastest = plain
    chosen = any(spec.head_share for spec in request.file.stages) or any(total is not None for total in depth.totals)
    if chosen or config.no_head_sharing:
        return fastest
    # Under zbv, every stage has a chunk at the model's end.
    depth = depth if named else layer_split_rules(request.file.stages, "zbv", config, layers)
    return _with_shared_head(fastest, replace(blank, schedule=named or "zbv"), depth, micro_batches)


def _speeds(layout: Layout) -> list[float]:
    return [sum(stage.device_of(rank).speed for rank in stage.ranks) for stage in layout.stages]


def _head_in_layers(workload: Workload) -> float:
    return workload.head_macs / workload.layer_macs


def _balanced(blank: Pipeline, depth: LayerSplitRules) -> Counts:
    return depth.balanced(len(blank.workload.model.layers), _speeds(blank.layout), _head_in_layers(blank.workload))


def _with_shared_head(best: Pipeline, blank: Pipeline, depth: LayerSplitRules, micro_batches: int) -> Pipeline:
    """The head divides far more finely than layers do. Share it out where that is clearly faster than `best`."""
    workload, stages, before = blank.workload, len(depth.totals), best.timeline(micro_batches)
    busy = [stage_timeline.busy for stage_timeline in before.stage_timelines]
    if max(busy) < _LEAST_GAIN * fmean(busy):
        return best
    fullest, budget = max(best.peak_bytes(micro_batches)), Budget(_SEARCH_PASSES // 2)
    time_to_beat = before.time / _LEAST_GAIN
    for holders in sorted({min(2**power, stages) for power in range(1, stages.bit_length() + 1)}):
        shared = depth.sharing((1,) * holders)
        try:
            tried = _fastest(blank, shared, _balanced(blank, shared), micro_batches, budget, choose_shares=True)
            check_work(tried.layout, workload.model, workload.seq_length)
        except ConfigError:  # There are too few layers or rows to go round.
            continue
        played = tried.timeline(micro_batches)
        evener = max(stage_timeline.busy for stage_timeline in played.stage_timelines) * _LEAST_GAIN <= max(busy)
        if evener and played.time <= time_to_beat and _fits(tried, micro_batches, fullest):
            best, time_to_beat = tried, played.time
    return best


def _fits(pipeline: Pipeline, micro_batches: int, fullest: int) -> bool:
    """In each stage's memory or, where that is not known, in about `fullest` bytes."""
    stage_timelines, peaks = pipeline.timeline(micro_batches).stage_timelines, pipeline.peak_bytes(micro_batches)
    rooms = map(pipeline.workload.activation_budget, pipeline.layout.stages)
    return all(
        stage_timeline.peak_memory <= room if room < math.inf else peak <= _MOST_GROWTH * fullest
        for stage_timeline, peak, room in zip(stage_timelines, peaks, rooms, strict=True)
    )


def _fastest(
    blank: Pipeline,
    depth: LayerSplitRules,
    counts: Counts,
    micro_batches: int,
    budget: "Budget",
    choose_shares: bool = False,
) -> Pipeline:
    speeds, head = _speeds(blank.layout), _head_in_layers(blank.workload)

    def pipeline(counts: Counts) -> Pipeline:
        shares = depth.even_head_shares(counts, speeds, head) if choose_shares else depth.head
        return replace(blank, layout=with_layers(blank.layout, depth.stages, counts, shares))

    def judge(counts: Counts) -> tuple[tuple[float, ...], list[int]]:
        tried = pipeline(counts)
        budget.spend(tried, micro_batches)
        played, time = tried.sample(micro_batches, tried.workload.costs(tried.layout))
        return (time,), [stage_timeline.busy for stage_timeline in played.stage_timelines]

    return pipeline(climb(depth, counts, judge, budget))


@dataclass
class Budget:
    """Passes that may still be simulated. Unlike a clock, it ends a search at the same place on every rank."""

    left: int

    def spend(self, pipeline: Pipeline, micro_batches: int) -> None:
        passes = 2 * sampled(len(pipeline.layout.stages), micro_batches) + 20  # A chunk's costs take as long as 20.
        self.left -= len(pipeline.layout.chunks) * passes


def climb(
    depth: LayerSplitRules,
    counts: Counts,
    judge: Callable[[Counts], tuple[tuple[float, ...], list[int]]],
    budget: Budget,
) -> Counts:
    """Move one layer at a time, for as long as that lowers the score. `judge` also says how loaded each stage is."""
    best, work = judge(counts)
    improved = len(depth.totals) > 1
    while improved:
        improved = False
        for moved in takewhile(lambda _: budget.left > 0, _moves(depth, counts, work)):
            score, moved_work = judge(moved)
            if score < best:
                counts, best, work, improved = moved, score, moved_work, True
                break
    return counts


def _moves(depth: LayerSplitRules, counts: Counts, work: Sequence[int]) -> Iterator[Counts]:
    """The allowed moves of one layer, from busy stages to idle ones first."""
    pairs = permutations(range(len(counts)), 2)
    for source, target in sorted(pairs, key=lambda pair: work[depth.stages[pair[1]]] - work[depth.stages[pair[0]]]):
        moved = tuple(count - (chunk == source) + (chunk == target) for chunk, count in enumerate(counts))
        if depth.allows(moved):
            yield moved
