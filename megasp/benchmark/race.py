"""Contenders take the machine in turns, so that a noisy host slows all alike."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from megasp.benchmark.measures import added_bytes, seconds
from megasp.config.base import ConfigError
from megasp.kernels.peak_flops import data_sheet_flops, measured_flops
from megasp.layout.display import table
from megasp.mpu.context import ParallelContext
from megasp.mpu.group import Group
from megasp.training.engine import Engine
from megasp.training.job import Job
from megasp.training.memory import keep_freed_memory

_CHECKED_STEPS = 2  # The second step's loss checks the first one's gradients.


class Contender(NamedTuple):
    name: str
    step: Callable[[], float]  # Trains on the next batch, and returns the loss.
    state: Callable[[], Iterable[Tensor]]  # What it keeps between steps.
    ranks: int


def idle(name: str) -> Contender:
    """On the other ranks, while the first runs one process."""
    return Contender(name, lambda: 0.0, tuple, 1)


def ours(name: str, job: Job, context: ParallelContext) -> Contender:
    engine, progress = Engine(job, context, job.dtype), job.progress

    def step() -> float:
        nonlocal progress
        assert job.train is not None
        loss = engine.step(job.train, progress, job.options.learning_rate.lr or 0.0)[0]
        engine.buffers.finish_param_sync()  # Otherwise the next contender would pay for them.
        progress = progress.after_step(job.global_batch_size, skipped=False)
        return loss.item()

    def state() -> list[Tensor]:
        moments = [tensor for tensors in engine.optimizer.state.values() for tensor in tensors]
        return [engine.buffers.weights, engine.buffers.grads, *moments]

    return Contender(name, step, state, context.world.size)


def race(job: Job, field: Sequence[Contender], world: Group, device: torch.device, rounds: int) -> str:
    """Return the table of results. Speeds are against the first contender's."""
    keep_freed_memory(device)  # For the peers too.
    losses = {c.name: world.all_gather_json([c.step() for _ in range(_CHECKED_STEPS)], device)[0] for c in field}
    tolerance = 1e-2 if job.options.device.bf16 else 1e-4
    for loss in losses.values():
        if not all(math.isclose(*pair, rel_tol=tolerance) for pair in zip(loss, losses[field[0].name], strict=True)):
            raise ConfigError(f"The contenders' losses differ: {losses}. If attention dropout is on, turn it off.")
    times: list[list[float]] = [[] for _ in field]
    ceilings = []
    for _ in range(rounds):
        for contender, own in zip(field, times, strict=True):
            world.barrier(device)
            own.append(max(world.all_gather_json(seconds(contender.step, device), device)))
        ceilings.append(median(world.all_gather_json(measured_flops(device, job.dtype), device)))
    flops = job.pipeline.workload.flops_per_token * job.global_batch_size * job.options.data.seq_length
    rows: list[tuple[str, ...]] = [("", "s a step", "speed", "of the ceiling", "peak MiB", "added by a step")]
    for contender, own in zip(field, times, strict=True):
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in contender.state()}
        added = added_bytes(contender.step, device)
        peak, added = (max(world.all_gather_sizes(size, device)) for size in (sum(storages.values()) + added, added))
        speed = median(first / time for first, time in zip(times[0], own, strict=True))
        share = flops / median(own) / (median(ceilings) * contender.ranks)
        figures = f"{median(own):.3f}", f"{speed:.2f}", f"{share:.0%}", f"{peak / 2**20:.1f}", f"{added / 2**20:.1f}"
        rows.append((contender.name, *figures))
    if sheet := data_sheet_flops(device, job.dtype):
        shares = (f"{flops / median(own) / sheet / c.ranks:.1%}" for c, own in zip(field, times, strict=True))
        rows = [(*row, share) for row, share in zip(rows, (f"of {sheet / 1e12:.0f} TFLOP/s", *shares), strict=True)]
    return f"{table(rows)}\nthe losses agree; a device's ceiling is {median(ceilings) / 1e9:,.0f} GFLOP/s"
