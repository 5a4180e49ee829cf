"""Cutting the model's depth into chunks, and dealing them to the stages. With two chunks a stage:

chunk         0  1  2  3  4  5
interleaved   0  1  2  0  1  2     stages
zbv           0  1  2  2  1  0
"""

from collections.abc import Sequence
from dataclasses import dataclass

from megasp.config._base import ConfigError
from megasp.config._layout_file import ScheduleName, StageSpec
from megasp.config._parallel import ParallelConfig
from megasp.layout._split import split

Counts = tuple[int, ...]  # Layers in each chunk, in the model's order.


@dataclass(frozen=True)
class Depth:
    """The chunks' stages, and what the user has fixed of their layers."""

    stages: tuple[int, ...]
    totals: tuple[int | None, ...]  # By stage.
    fixed: tuple[int | None, ...]  # By chunk.

    def chunks_of(self, stage: int) -> list[int]:
        return [chunk for chunk, owner in enumerate(self.stages) if owner == stage]

    def least(self, stage: int) -> int:
        """A stage with neither the embedding nor the head needs a layer to have any work."""
        return int(stage not in (self.stages[0], self.stages[-1]))

    def allows(self, counts: Counts) -> bool:
        totals = [sum(counts[chunk] for chunk in self.chunks_of(stage)) for stage in range(len(self.totals))]
        return (
            all(count >= 0 and fixed in (None, count) for count, fixed in zip(counts, self.fixed, strict=True))
            and all(wanted in (None, total) for wanted, total in zip(self.totals, totals, strict=True))
            and all(total >= self.least(stage) for stage, total in enumerate(totals))
        )

    def balanced(self, layers: int, speeds: Sequence[float], head: float) -> Counts:
        """The counts that leave the slowest stage the least work. `head` is the output head's cost, in layers."""
        totals = [self.least(stage) if total is None else total for stage, total in enumerate(self.totals)]
        open_stages = [stage for stage, total in enumerate(self.totals) if total is None]
        for stage, total in enumerate(totals):
            if total < self.least(stage):
                raise ConfigError(
                    f"stages[{stage}].layers is 0, which leaves it no work: it holds neither the embedding nor the "
                    "output head. Give it a layer, or remove it."
                )
        spare = layers - sum(totals)
        if spare < 0 or (spare and not open_stages):
            raise ConfigError(
                f"The stages take {'at least ' * bool(open_stages)}{sum(totals)} layers "
                f"({' + '.join(map(str, totals))}), but the model has {layers}. "
                "Change the stages or their `layers`, or leave `layers` out to have them balanced."
            )
        for _ in range(spare):  # Layers cost alike, so the greedy choice is the best.
            totals[min(open_stages, key=lambda s: (totals[s] + 1 + head * (s == self.stages[-1])) / speeds[s])] += 1
        return self.spread(totals)

    def spread(self, totals: Sequence[int]) -> Counts:
        """Each stage's layers, shared evenly among its chunks unless the user has fixed those."""
        counts = [0] * len(self.stages)
        for stage, total in enumerate(totals):
            chunks = self.chunks_of(stage)
            for chunk, part in zip(chunks, split(total, len(chunks)), strict=True):
                counts[chunk] = len(part) if (fixed := self.fixed[chunk]) is None else fixed
        return tuple(counts)


def plan_depth(specs: Sequence[StageSpec], schedule: ScheduleName, config: ParallelConfig, layers: int) -> Depth:
    lists = [spec.chunks for spec in specs]
    count, source = config.num_virtual_stages_per_pipeline_rank, "--num-virtual-stages-per-pipeline-rank"
    if size := config.num_layers_per_virtual_pipeline_stage:
        count, source = layers // (size * len(specs)), "--num-layers-per-virtual-pipeline-stage"
        agree = all(spec.chunks in (None, [size] * count) and spec.layers in (None, size * count) for spec in specs)
        if layers % (size * len(specs)) or not agree:
            raise ConfigError(
                f"{source} {size} does not cut {layers} layers into equally many chunks of that size on each of "
                f"{len(specs)} stages{'' if agree else ' as the layout file has them'}. "
                "Use --num-virtual-stages-per-pipeline-rank, or `chunks` in a layout file."
            )
        lists = [[size] * count] * len(specs)
    for index, (spec, own) in enumerate(zip(specs, lists, strict=True)):
        if own and count is None:
            count, source = len(own), f"stages[{index}].chunks"
        if own and len(own) != count:
            raise ConfigError(f"stages[{index}].chunks lists {len(own)}, but {source} gives {count}. Make them agree.")
        if own and spec.layers not in (None, sum(own)):
            raise ConfigError(
                f"stages[{index}].layers is {spec.layers}, but its chunks are {own}. Drop one of the two."
            )
    usual = 2 if schedule in ("interleaved", "zbv") else 1
    if count not in (None, usual) and schedule != "interleaved":
        raise ConfigError(
            f"{source} sets a stage's chunks to {count}, but the schedule {schedule} takes {usual}. "
            "Use --pipeline-schedule interleaved, or drop it."
        )
    if count and count > max(usual, layers):
        raise ConfigError(f"{source} sets a stage's chunks to {count}, but there are only {layers} layers. Lower it.")
    order = range(len(specs))
    stages = (*order, *reversed(order)) if schedule == "zbv" else (*order,) * (count or usual)
    fixed = tuple(own[chunk // len(specs)] if (own := lists[stage]) else None for chunk, stage in enumerate(stages))
    return Depth(stages, tuple(sum(own) if own else s.layers for s, own in zip(specs, lists, strict=True)), fixed)
