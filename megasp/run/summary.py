"""Describes what a job will do, for the start of the log and for `--dry-run`."""

import math

from megasp.layout.display import describe_sharding, span, table, without_columns
from megasp.layout.split import split
from megasp.layout.stages import Stage
from megasp.run.job import Job

_COLUMNS = (
    "stage",
    "ranks",
    "tp",
    "cp",
    "dp",
    "sequence parallel",
    "layers",
    "heads",
    "samples",
    "recompute",
    "sharding",
    "on the host",
    "NCCL",
    "state",
    "activations",
    "peak",
    "idle",
)


def _mib(size: float) -> str:
    return f"{size / 2**20:,.1f} MiB"


def summary(job: Job) -> str:
    """Describe the job's model and batches, and tabulate each stage's ranks, work and memory."""
    parameters = sum(math.prod(param.shape) for param in job.spec.params.values())
    micro_batches = job.micro_batches
    origin = "random weights"
    if job.start:
        origin = f"{job.start.folder}" if job.start.progress else f"the weights in {job.start.folder}"
    timeline = job.pipeline.timeline(micro_batches)
    rows, uses_nccl = [], False
    for stage, stage_timeline in zip(job.layout.stages, timeline.stage_timelines, strict=True):
        need = max(job.memory.needs(stage), key=lambda need: need.total)
        rows.append(
            (
                *_row(job, stage),
                _mib(need.nccl),
                _mib(job.memory.pipeline.workload.state_bytes(stage)),
                _mib(job.memory.activation_bytes(stage)),
                _mib(need.reserved),
                f"{1 - stage_timeline.busy / timeline.time:.0%}",
            )
        )
        uses_nccl |= need.nccl > 0
    room = "; NCCL's buffers come on top of the peak" if uses_nccl else ""
    samples = f"{job.global_batch_size} sample" + "s" * (job.global_batch_size != 1)
    assumes_gpus = job.memory.on_gpus and job.options.run.dry_run and not job.options.device.device
    where = ", taken to be a GPU unless --device or the layout says cpu" if assumes_gpus else ""
    stages = job.layout.stages
    unused = {"sharding": all(describe_sharding(stage) == "optim" for stage in stages)}
    unused["on the host"] = job.options.run.skip_train or not any(stage.offload for stage in stages)
    unused["NCCL"] = not uses_nccl
    return "\n".join(
        [
            *([job.spec.origin] if job.spec.origin else []),
            f"{parameters:,} parameters in {job.options.device.dtype_name}{_trained(job, parameters)}, "
            f"starting at iteration {job.progress.iteration} from {origin}",
            f"each step takes {samples} of {job.options.data.seq_length} tokens, "
            f"{job.micro_batch_samples} at a time (micro-batches: {micro_batches}), by {job.pipeline.schedule}",
            f"memory is for each rank{where}; activations, peak and idle time are simulated{room}",
            table(without_columns([_COLUMNS, *rows], unused)),
        ]
    )


def _trained(job: Job, parameters: int) -> str:
    if not (job.adapter or job.options.finetuning.freeze):
        return ""
    trained = sum(math.prod(param.shape) for param in job.spec.params.values() if not param.frozen)
    lora = f", with LoRA on {len(job.spec.loras)} linears" if job.adapter else ""
    quantized = sum(math.prod(param.shape) for param in job.spec.params.values() if param.storage)
    in_nf4 = f"; {quantized:,} are frozen in NF4" if quantized else ""
    return f" ({trained:,} or {trained / parameters:.2%} are trained{lora}{in_nf4})"


def _row(job: Job, stage: Stage) -> tuple[str, ...]:
    heads = [len(part) for part in split(job.model_config.num_attention_heads, stage.tp_shares or stage.tp)]
    return (
        str(stage.index),
        span(stage.ranks),
        str(stage.tp),
        f"{stage.cp} {stage.cp_mode}" if stage.cp > 1 else "1",
        str(stage.dp) + _experts(job, stage),
        "yes" if stage.sequence_parallel else "no",
        ", ".join(span(chunk.layers) for chunk in stage.chunks) + _head(stage),
        _shares(heads) if stage.layers else "-",
        _shares([len(share) for share in stage.samples(job.micro_batch_samples)]),
        stage.recompute.kind,
        describe_sharding(stage),
        _mib(max(job.pipeline.workload.host_bytes(stage, rank) for rank in stage.ranks)) if stage.offload else "-",
    )


def _experts(job: Job, stage: Stage) -> str:
    if not (job.spec.has_experts and job.model_config.num_experts):
        return ""
    held = [len(part) for part in split(job.model_config.num_experts, stage.ep_shares or stage.ep)]
    return f", ep {stage.ep} with {_shares(held)} experts"


def _head(stage: Stage) -> str:
    return f" and {stage.head.fraction:.0%} of the head" if stage.head and not stage.head.whole else ""


def _shares(counts: list[int]) -> str:
    return str(counts[0]) if len(set(counts)) == 1 else f"{min(counts)} to {max(counts)}"
