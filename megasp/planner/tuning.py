"""From drafts to plans: the schedule, each chunk's layers and each stage's recomputation, by simulation."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple, get_args

from megasp.config.layout_file import ScheduleName, StageSpec
from megasp.config.parallel import ParallelConfig
from megasp.layout.layer_split import Counts, LayerSplitRules, layer_split_rules
from megasp.layout.request import Request
from megasp.layout.resolve import with_layers
from megasp.layout.stages import Layout, Recompute
from megasp.pipeline.plan import Budget, Pipeline, climb, sampled
from megasp.pipeline.schedules import pass_orders
from megasp.planner.drafts import KINDS, Draft
from megasp.planner.plans import Plan, Problem
from megasp.planner.predict import Prediction, predict

_LEAST_GAIN = 0.995  # Below that, the plainer schedule stays.


class Trial(NamedTuple):
    prediction: Prediction
    pipeline: Pipeline
    draft: Draft
    depth: LayerSplitRules
    counts: Counts

    @property
    def score(self) -> tuple[float, float]:
        fill, seconds = self.prediction.score
        return fill, seconds / _LEAST_GAIN ** (self.pipeline.schedule != "1f1b")


def tune(problem: Problem, drafts: Sequence[Draft], count: int, passes: int) -> list[Plan]:
    """The best `count`, with no two that differ only in their micro-batch or their order of stages.

    It simulates `passes` passes on new drafts, and then as many on moving layers.
    """
    trials: list[Trial] = []
    budget = Budget(passes)

    def leaders() -> list[Trial]:
        best: dict[object, Trial] = {}
        for trial in sorted(trials, key=lambda trial: trial.score):
            best.setdefault(frozenset(Counter(stage.shape for stage in trial.draft.stages).items()), trial)
        return list(best.values())[:count]

    def hopeless(draft: Draft) -> bool:
        # Another schedule moves the head to another stage, which may balance a little better.
        return len(bar) == count and (draft.score[0], 0.9 * draft.least_seconds) > bar[-1].score

    bar: list[Trial] = []
    for draft in sorted(drafts, key=lambda draft: draft.score):
        if budget.left > 0 and not hopeless(draft):
            for schedule in get_args(ScheduleName)[: None if len(draft.stages) > 1 else 1]:
                trials.append(_first_trial(draft, schedule))
                budget.spend(trials[-1].pipeline, draft.micro_batches)
            bar = leaders()
    budget = Budget(passes)
    for trial in sorted(trials, key=lambda trial: trial.score):
        if budget.left > 0 and not hopeless(trial.draft):
            trials.append(_climbed(trial, budget))
            bar = leaders()
    files = [problem.written([stage.spec for stage in trial.draft.stages], trial.pipeline) for trial in bar]
    with warnings.catch_warnings():  # The engine's advice on a schedule is for those who chose it by hand.
        warnings.simplefilter("ignore")
        return [problem.judge(Request(file)) for file in files]


def _first_trial(draft: Draft, schedule: ScheduleName) -> Trial:
    specs = [StageSpec(layers=count if draft.fixed else None) for count in draft.layers]
    depth = layer_split_rules(specs, schedule, ParallelConfig(), sum(draft.layers))
    totals = list(draft.layers)
    if schedule == "zbv" and not draft.fixed:  # The head moves to the first stage, so layers move the other way.
        ends = draft.stages[0], draft.stages[-1]
        moved = min(totals[0], max(round(ends[0].times.layer.head / ends[0].layer_seconds[0]), not totals[-1]))
        totals[0], totals[-1] = totals[0] - moved, totals[-1] + moved
    counts = depth.spread(totals)
    return trial_of(draft, schedule, depth, counts) if depth.allows(counts) else _first_trial(draft, "1f1b")


def _climbed(start: Trial, budget: Budget) -> Trial:
    tried = {start.counts: start}

    def judge(counts: Counts) -> tuple[tuple[float, float], list[int]]:
        if counts not in tried:
            tried[counts] = trial_of(start.draft, start.pipeline.schedule, start.depth, counts)
            budget.spend(start.pipeline, start.draft.micro_batches)
        prediction = tried[counts].prediction
        if prediction.score[0] > 1:  # Move layers off the fullest stages first.
            return prediction.score, [round(1000 * own.peak / own.usable) for own in prediction.memory]
        return prediction.score, [stage_timeline.busy for stage_timeline in prediction.timeline.stage_timelines]

    return tried[climb(start.depth, start.counts, judge, budget)]


def trial_of(draft: Draft, schedule: ScheduleName, depth: LayerSplitRules, counts: Counts) -> Trial:
    """Each stage recomputes as little as its memory allows."""
    firsts = accumulate((len(own.times.stage.ranks) for own in draft.stages), initial=0)
    placed = (replace(own.times.stage, index=n, first_rank=next(firsts)) for n, own in enumerate(draft.stages))
    stages = list(with_layers(Layout(tuple(placed)), depth.stages, counts).stages)
    waiting = _waiting(schedule, len(stages), len(counts) // len(stages), sampled(len(stages), draft.micro_batches))
    for stage, own in zip(stages, draft.stages, strict=True):
        sizes = [len(chunk.layers) for chunk in stage.chunks]
        held = max((sum(map(int.__mul__, passes, sizes)), sum(passes)) for passes in waiting[stage.index])
        fits = (kind for kind in KINDS if own.fill(kind, sum(sizes), stage.first, stage.last, *held) <= 1)
        stages[stage.index] = replace(stage, recompute=Recompute(next(fits, "full")))
    pipeline = Pipeline(Layout(tuple(stages)), schedule, draft.workload)
    return Trial(
        predict(pipeline, [own.times for own in draft.stages], draft.micro_batches), pipeline, draft, depth, counts
    )


@cache
def _waiting(schedule: ScheduleName, stages: int, chunks: int, micro_batches: int) -> list[set[tuple[int, ...]]]:
    """For each stage, the counts of its chunks' passes that await their backward pass, whenever they peak."""
    found = []
    for order in pass_orders(schedule, stages, chunks, micro_batches):
        counts, peaks = [0] * chunks, set()
        for compute, following in pairwise(order):
            counts[compute.chunk // stages] += 1 if compute.kind == "forward" else -1
            if (compute.kind, following.kind) == ("forward", "backward"):
                peaks.add(tuple(counts))
        found.append(peaks)
    return found
