"""A plan's picture: its ranks by stage, and its pipeline's timeline."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from megasp.config.base import ConfigError
from megasp.planner.plans import Plan
from megasp.planner.predict import TICKS

_TYPE_COLOURS = ("#7b68ae", "#c9a227", "#5f9ea0", "#b5654d", "#8c8c8c", "#d16ba5")
# For a stage's first and second chunk.
_PASS_COLOURS = {
    "forward": ("#3b7dd8", "#9cc1f2"),
    "backward": ("#2e9e5b", "#9bd9b3"),
    "weights": ("#e8892b", "#f6c896"),
}
_PASS_NAMES = {"forward": "forward", "backward": "backward", "weights": "weight gradients, put off"}


def check_picture(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ConfigError(f"--picture {path} does not say what kind of picture it is. End it in .png, .svg or .pdf.")


def draw(plan: Plan, path: Path) -> None:
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        stages = len(plan.pipeline.layout.stages)
        figure = Figure((13, 2.2 + 0.8 * stages), layout="constrained")
        ranks, timeline = figure.subplots(2, 1)
        _draw_ranks(ranks, plan)
        _draw_timeline(timeline, plan)
        for axes in (ranks, timeline):
            axes.set_ylim(stages - 0.5, -0.5)
            axes.spines[["top", "right", "left"]].set_visible(False)
        figure.savefig(path, dpi=110)


def _draw_ranks(axes: Axes, plan: Plan) -> None:
    stages, labels = plan.pipeline.layout.stages, []
    types = dict.fromkeys(device.type for stage in stages for device in stage.devices)
    colours = dict(zip(types, _TYPE_COLOURS, strict=False))
    widest = max(len(stage.ranks) for stage in stages)
    for stage, memory in zip(stages, plan.prediction.memory, strict=True):
        gaps = [0.12 * (n % stage.tp == 0 and widest <= 128) for n in range(len(stage.ranks))]  # Between tensor groups.
        cells = [(n + gap, 1 - gap) for n, gap in enumerate(gaps)]
        faces = [colours[stage.device_of(rank).type] for rank in stage.ranks]
        edges = "white" if widest <= 128 else faces
        axes.broken_barh(cells, (stage.index - 0.4, 0.8), facecolors=faces, edgecolors=edges, linewidth=0.4)
        for (left, width), rank in zip(cells if widest <= 40 else [], stage.ranks, strict=False):
            axes.text(left + width / 2, stage.index, str(rank), ha="center", va="center", color="white")
        sizes = " x ".join(f"{axis} {size}" for axis in ("tp", "cp", "dp") if (size := getattr(stage, axis)) > 1)
        work = f"{len(stage.layers)} layers, {memory.peak / memory.usable:.0%} of memory"
        labels.append(f"stage {stage.index}: {sizes or 'one rank'}\n{work}")
    axes.set_yticks(range(len(stages)), labels)
    axes.set(xlim=(0, widest), xticks=[], title=f"{plan.pipeline.layout.world_size} ranks")
    axes.spines["bottom"].set_visible(False)
    _legend(axes, {str(name): colour for name, colour in colours.items()})


def _draw_timeline(axes: Axes, plan: Plan) -> None:
    played, costs = plan.prediction.timeline, plan.prediction.costs
    shown = 1 + max(compute.micro_batch for compute in played.stage_timelines[0].ends)
    for stage, stage_timeline in enumerate(played.stage_timelines):
        bars, faces = [], []
        for compute, end in stage_timeline.ends.items():
            cost = costs[compute.chunk]
            whole = compute.kind == "backward" and compute._replace(kind="weights") not in stage_timeline.ends
            length = getattr(cost, compute.kind) + whole * cost.weights
            bars.append(((end - length) / TICKS, length / TICKS))
            faces.append(_PASS_COLOURS[compute.kind][compute.chunk // len(played.stage_timelines) % 2])
            if length > played.time / 70:
                axes.text((end - length / 2) / TICKS, stage, str(compute.micro_batch), ha="center", va="center")
        edges = "white" if len(bars) <= 120 else faces  # Among more, edges would look like idle time.
        axes.broken_barh(bars, (stage - 0.4, 0.8), facecolors=faces, edgecolors=edges, linewidth=0.4)
    axes.set_yticks(range(len(played.stage_timelines)), [f"stage {n}" for n in range(len(played.stage_timelines))])
    part = f"{shown} of its {plan.micro_batches}" if shown < plan.micro_batches else f"its {shown}"
    title = f"{plan.pipeline.schedule}: {plan.prediction.seconds:.3g} s a step, drawn for {part} micro-batches"
    axes.set(xlim=(0, played.time / TICKS), xlabel="seconds", title=title)
    kinds = dict.fromkeys(compute.kind for stage_timeline in played.stage_timelines for compute in stage_timeline.ends)
    names = {_PASS_NAMES[kind]: _PASS_COLOURS[kind][0] for kind in kinds}
    _legend(
        axes,
        names
        | ({"paler: second chunk": _PASS_COLOURS["forward"][1]} if len(costs) > len(played.stage_timelines) else {}),
    )


def _legend(axes: Axes, colours: dict[str, str]) -> None:
    patches = [Patch(color=colour) for colour in colours.values()]
    axes.legend(patches, list(colours), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
