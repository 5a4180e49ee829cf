"""Plans for people: the printed comparison, and the layout file."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import yaml

from megasp.layout.display import span, table
from megasp.layout.stages import Stage
from megasp.planner.plans import Plan, Problem, devices_of

_GIB = 2**30


def describe(problem: Problem, plan: Plan) -> str:
    prediction, pipeline = plan.prediction, plan.pipeline
    rows = [("stage", "devices", "tp", "cp", "dp", "shares", "layers", "recompute", "GiB", "usable", "busy")]
    for stage, memory, stage_timeline in zip(
        pipeline.layout.stages, prediction.memory, prediction.timeline.stage_timelines, strict=True
    ):
        shares = [f"{axis} {_runs(own)}" for axis in ("tp", "cp", "dp") if (own := getattr(stage, f"{axis}_shares"))]
        sizes = str(stage.tp), f"{stage.cp} {stage.cp_mode}" if stage.cp > 1 else "1", str(stage.dp)
        work = "; ".join(shares) or "-", ", ".join(span(chunk.layers) for chunk in stage.chunks), stage.recompute.kind
        figures = _gib(memory.peak), _gib(memory.usable), f"{stage_timeline.busy / prediction.timeline.time:.0%}"
        rows.append((str(stage.index), _listed(devices_of([stage])), *sizes, *work, *figures))
    idle = Counter({name: type.number for name, type in problem.cluster.items()}) - devices_of(pipeline.layout.stages)
    return (
        f"{prediction.seconds:.4g} s a step, {problem.batch * problem.seq_length / prediction.seconds:,.0f} tokens a "
        f"second; {plan.micro_batches} x {pipeline.workload.samples} samples by {pipeline.schedule}"
        + f"; leave {_listed(idle)} out of the job" * bool(idle)
        + f"\n{table(rows)}"
    )


def compare(plan: Plan, uniform: Plan | None) -> str:
    if uniform is None or uniform.prediction.score[0] > 1:
        return "no uniform layout fits all of these devices"
    stages = uniform.pipeline.layout.stages
    return (
        f"that is {uniform.prediction.seconds / plan.prediction.seconds:.2f} times as fast as the best uniform layout: "
        f"tp {stages[0].tp} x cp {stages[0].cp} x dp {stages[0].dp} x pp {len(stages)}, "
        f"{uniform.prediction.seconds:.4g} s a step"
    )


def shortfall(problem: Problem, nearest: Plan) -> str:
    memory, devices = nearest.prediction.fullest, sum(type.number for type in problem.cluster.values())
    (whole,) = problem.workload(1).loads(
        Stage(0, 0, 1, 1, 1, "ring", False, nearest.pipeline.layout.stages[0].recompute)
    )
    state = whole.state_bytes(whole.weights(problem.model.num_layers, problem.workload(1).tables(True, True)))
    helps = [f"larger devices, or more: {math.ceil(devices * memory.peak / memory.usable)} at the least, by that ratio"]
    if state < 0.8 * memory.usable * devices:
        helps += ["a shorter --seq-length"] + ["--bf16"] * (problem.element_bytes == 4)
    return (
        f"No layout fits. The nearest needs {_gib(memory.peak)} GiB on a device of type {memory.type}, which is "
        f"{_gib(memory.peak - memory.usable)} GiB more than the {_gib(memory.usable)} that are usable. Weights, "
        f"gradients and Adam's state alone take {_gib(state)} GiB in all. What would help: {'; '.join(helps)}."
    )


def layout_text(plan: Plan) -> str:
    file = plan.file.model_dump(exclude_none=True)
    for stage in file["stages"]:
        stage["device"] = stage["device"] if len(stage["device"]) > 1 else stage["device"][0]
        for key, value in list(stage.items()):
            if key.endswith("_shares"):
                stage[key] = [int(share) if share.is_integer() else share for share in value]
            elif (key, value) in (("cp", 1), ("sequence_parallel", False)):
                del stage[key]
    predicted = {
        "step_seconds": float(f"{plan.prediction.seconds:.4g}"),
        "peak_memory_bytes": plan.prediction.peak_bytes,
    }
    devices, stages = file.pop("devices"), file.pop("stages")
    lines = [f"{key}: {value}" for key, value in file.items()]
    lines += ["devices:", *(f"  {_inline({name: spec})[1:-1]}" for name, spec in devices.items())]
    lines += ["stages:", *(f"  - {_inline(stage)}" for stage in stages), f"predicted: {_inline(predicted)}"]
    return "\n".join(lines) + "\n"


def _inline(value: Any) -> str:
    return yaml.safe_dump(value, default_flow_style=True, sort_keys=False, width=math.inf, allow_unicode=True).strip()


def _listed(counts: Counter[str]) -> str:
    return " + ".join(f"{count} {name}" for name, count in counts.items())


def _runs(shares: Sequence[float]) -> str:
    counted = ((share, len(list(run))) for share, run in groupby(shares))
    return ", ".join(f"{count} x " * (count > 1) + f"{share:g}" for share, count in counted)


def _gib(size: float) -> str:
    return f"{size / _GIB:,.1f}" if size >= _GIB else f"{size / _GIB:.3g}"
