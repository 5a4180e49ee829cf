"""What a job will do: printed at start-up, and all that `--dry-run` prints."""

import math
from typing import NamedTuple

import torch

from megasp.layout.display import span, table
from megasp.layout.parameters import model_weights, shard_of
from megasp.layout.reserved_memory import NCCL_BYTES, reserved_bytes
from megasp.layout.stages import Device, Stage
from megasp.training.job import Job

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
    "state",
    "activations",
    "peak",
    "idle",
)


class Need(NamedTuple):
    """The memory that some ranks of a stage need, in bytes."""

    peak: int  # What the allocator reserves on a GPU, and the tensors on a CPU.
    beside: int  # For NCCL.
    device: Device


def needs(job: Job, stage: Stage) -> list[Need]:
    """A dry run may be for other machines, so it assumes GPUs unless it is told otherwise."""
    asked = job.options.device.device
    has_gpus = asked == "cuda" or (asked is None and (job.options.run.dry_run or torch.cuda.is_available()))
    activations = job.pipeline.timeline(_micro_batches(job)).stage_timelines[stage.index].peak_memory
    return [
        Need(reserved_bytes(peak, activations), NCCL_BYTES * (job.layout.world_size > 1), load.device)
        if has_gpus and load.device.on_gpu
        else Need(peak, 0, load.device)
        for peak, load in job.pipeline.workload.peaks(stage, activations)
    ]


def shortfall(job: Job) -> str | None:
    """Why a stage does not fit the `memory_gb` of its devices, if one does not."""
    for stage in job.layout.stages:
        for peak, beside, device in needs(job, stage):
            if peak + beside > device.memory:
                return (
                    f"stages[{stage.index}] does not fit: a rank needs {(peak + beside) / 2**30:.3g} GiB of memory, "
                    f"but a {device.type} has {device.memory / 2**30:g}. Give it fewer layers, more ranks, "
                    "`recompute` or a smaller micro-batch, or let `megasp plan` choose."
                )
    return None


def _micro_batches(job: Job) -> int:
    return -(-job.global_batch_size // job.micro_batch_samples)


def _mib(size: float) -> str:
    return f"{size / 2**20:,.1f} MiB"


def summary(job: Job) -> str:
    parameters = sum(math.prod(weight.shape) for weight in model_weights(job.model).values())
    micro_batches = _micro_batches(job)
    origin = "random weights"
    if job.start:
        origin = f"{job.start.folder}" if job.start.progress else f"the weights in {job.start.folder}"
    played = job.pipeline.timeline(micro_batches)
    rows, beside = [], 0
    for stage, stage_timeline in zip(job.layout.stages, played.stage_timelines, strict=True):
        need = max(needs(job, stage), key=lambda need: need.peak)
        rows.append(
            (
                *_row(job, stage),
                _mib(stage_timeline.peak_memory),
                _mib(need.peak),
                f"{1 - stage_timeline.busy / played.time:.0%}",
            )
        )
        beside = max(beside, need.beside)
    room = f"; leave {beside / 2**30:g} GiB of a GPU beside its peak for NCCL" * bool(beside)
    return "\n".join(
        [
            f"{parameters:,} parameters in {job.options.device.dtype_name}, "
            f"starting at iteration {job.progress.iteration} from {origin}",
            f"each step takes {job.global_batch_size} samples of {job.options.data.seq_length} tokens, "
            f"{job.micro_batch_samples} at a time (micro-batches: {micro_batches}), by {job.pipeline.schedule}",
            f"memory is for each rank; activations, peak and idle time are simulated{room}",
            table([_COLUMNS, *rows]),
        ]
    )


def _row(job: Job, stage: Stage) -> tuple[str, ...]:
    heads = [len(shard_of(job.model, stage, rank).heads) for rank in range(stage.tp)]
    return (
        str(stage.index),
        span(stage.ranks),
        str(stage.tp),
        f"{stage.cp} {stage.cp_mode}" if stage.cp > 1 else "1",
        str(stage.dp),
        "yes" if stage.sequence_parallel else "no",
        ", ".join(span(chunk.layers) for chunk in stage.chunks) + _head(stage),
        _shares(heads) if stage.layers else "-",
        _shares([len(share) for share in stage.samples(job.micro_batch_samples)]),
        stage.recompute.kind,
        _mib(job.pipeline.workload.state_bytes(stage)),
    )


def _head(stage: Stage) -> str:
    return f" and {stage.head.fraction:.0%} of the head" if stage.head and not stage.head.whole else ""


def _shares(counts: list[int]) -> str:
    return str(counts[0]) if len(set(counts)) == 1 else f"{min(counts)} to {max(counts)}"
