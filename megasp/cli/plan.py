"""Choose a layout for a cluster. Paste the training command's flags after these.

With --hetero-config, it predicts that layout's time and memory instead.
"""

import gc
import warnings
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from megasp.cli.pasted_flags import pasted
from megasp.config.base import ConfigError, Section, flag
from megasp.config.flags import Parser, build
from megasp.config.parallel import ParallelConfig
from megasp.layout.request import requested_layout
from megasp.planner.cluster import read_cluster
from megasp.planner.plans import Plan, Problem
from megasp.planner.report import compare, describe, layout_text, shortfall
from megasp.planner.search import Search

# A written layout overrides these flags, or does not concern them. It would contradict the others.
_HARMLESS = {"sequence_parallel", "cp_comm_type", "recompute_granularity", "recompute_activations"}
_HARMLESS |= {"distributed_backend", "hetero_current_device_type", "hetero_use_cpu_communication"}
_HARMLESS |= {"tp_comm_overlap", "no_head_sharing"}


class _Planning(Section):
    """Planning"""

    cluster: Path = Field(description="a YAML file that lists the devices")
    output: Path | None = Field(default=None, description="write the best layout here, for --hetero-config")
    picture: Path | None = Field(default=None, description="draw its ranks and timeline in this .png, .svg or .pdf")
    plans: int = Field(default=3, gt=0, le=20, description="how many plans to print")


def run(argv: Sequence[str]) -> None:
    own, training = Parser("plan", __doc__, _Planning).parse_known_args(argv)
    config = build(_Planning, vars(own))
    options, model, shape = pasted(training)
    parallel, batch = options.parallel, options.run.global_batch_size
    if phases := options.run.batch_phases():  # Most of the run has the last size.
        batch = phases[-1][1]
    if not batch:
        raise ConfigError("--global-batch-size is required: the planner chooses the micro-batch within it.")
    if config.output and config.output.resolve() == config.cluster.resolve():
        raise ConfigError(f"--output {config.output} would overwrite --cluster. Name another file.")
    if config.output and parallel.hetero_config:
        raise ConfigError("With --hetero-config, plan only predicts that layout. Drop it to search, or drop --output.")
    if config.picture:
        from megasp.planner.picture import check_picture, draw  # matplotlib is slow to import.

        check_picture(config.picture)
    cluster = read_cluster(config.cluster, shape)
    problem = Problem(model, shape.seq_length, batch, options.device.element_bytes, cluster)
    if parallel.hetero_config:
        plan = problem.judge(requested_layout(parallel), parallel, options.run.micro_batch_size)
        print(describe(problem, plan) + "\nit does not fit" * (plan.prediction.score[0] > 1))
    else:
        plan = _search(problem, parallel, config.plans)
    if guessed := [name for name, type in cluster.items() if not type.measured]:
        print(f"the speeds of {', '.join(guessed)} are estimates from data sheets; `megasp profile` measures them")
    for path in filter(None, (config.output, config.picture)):
        path.parent.mkdir(parents=True, exist_ok=True)
    if config.output:
        config.output.write_text(layout_text(plan), "utf-8")
        print(f"wrote the layout: --hetero-config {config.output}")
        if len({(spec.kind, spec.match) for spec in plan.file.devices.values()}) < len(plan.file.devices):
            print("its types cannot be told apart by name, so give each node --hetero-current-device-type")
    if config.picture:
        draw(plan, config.picture)
        print(f"wrote {config.picture}")


def _search(problem: Problem, parallel: ParallelConfig, count: int) -> Plan:
    if stale := sorted(map(flag, parallel.model_fields_set - _HARMLESS)):
        warnings.warn(f"The plan replaces {', '.join(stale)}. Drop that from the training command.", stacklevel=1)
    search = Search(problem)
    gc.disable()  # The search keeps millions of small objects, and collecting would only walk them again and again.
    try:
        plans, uniform = search.best(count), search.best_uniform()
    finally:
        gc.enable()
    if uniform and uniform.prediction.score < plans[0].prediction.score:
        plans = [uniform, *plans[: count - 1]]
    if plans[0].prediction.score[0] > 1:
        raise ConfigError(shortfall(problem, plans[0]))
    for number, plan in enumerate((own for own in plans if own.prediction.score[0] == 1), start=1):
        print(f"plan {number}: {describe(problem, plan)}\n{compare(plan, uniform)}\n")
    return plans[0]
