"""What a job will do: printed at start-up, and all that `--dry-run` prints."""

import math

from megasp.layout._display import span, table
from megasp.layout._stages import Stage
from megasp.layout._weights import model_weights, shard_of
from megasp.training._job import Job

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
    "idle",
)


def summary(job: Job) -> str:
    parameters = sum(math.prod(weight.shape) for weight in model_weights(job.model).values())
    micro_batches = -(-job.global_batch_size // job.micro_batch_samples)
    origin = "random weights"
    if job.start:
        origin = f"{job.start.folder}" if job.start.progress else f"the weights in {job.start.folder}"
    played = job.pipeline.timeline(micro_batches)
    rows = [
        (*_row(job, stage), f"{lane.peak_memory / 2**20:,.1f} MiB", f"{1 - lane.busy / played.time:.0%}")
        for stage, lane in zip(job.layout.stages, played.lanes, strict=True)
    ]
    return "\n".join(
        [
            f"{parameters:,} parameters in {job.options.device.dtype_name}, "
            f"starting at iteration {job.progress.iteration} from {origin}",
            f"each step takes {job.global_batch_size} samples of {job.options.data.seq_length} tokens, "
            f"{job.micro_batch_samples} at a time (micro-batches: {micro_batches}), by {job.pipeline.schedule}",
            "memory is for each rank; activations and idle time are simulated",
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
        ", ".join(span(chunk.layers) for chunk in stage.chunks),
        _shares(heads) if stage.layers else "-",
        _shares([len(share) for share in stage.samples(job.micro_batch_samples)]),
        stage.recompute.kind,
        f"{job.pipeline.workload.state_bytes(stage) / 2**20:,.1f} MiB",
    )


def _shares(counts: list[int]) -> str:
    return str(counts[0]) if len(set(counts)) == 1 else f"{min(counts)} to {max(counts)}"
