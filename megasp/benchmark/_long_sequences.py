"""Ulysses and ring attention on all ranks, beside one process on the first."""

import math
from collections.abc import Callable, Sequence
from statistics import median

from megasp.benchmark._measures import added_bytes, seconds
from megasp.config._base import ConfigError
from megasp.mpu._context import ParallelContext, choose_device, connect
from megasp.training._engine import Engine
from megasp.training._job import Job
from megasp.training._memory import keep_freed_memory

_Step = Callable[[], float]


def compare(alone: Job, sharded: Sequence[Job], rounds: int) -> None:
    """Take the contenders in turns, so that a noisy host slows all alike. `sharded` has one job for each mode."""
    device = choose_device(alone.options.device.device)
    contexts = [connect(job.layout, device) for job in sharded]
    world = contexts[0].world
    steps = {"one process": _step(alone, ParallelContext(alone.layout, device)) if world.rank == 0 else lambda: 0.0}
    for job, context in zip(sharded, contexts, strict=True):
        steps[f"{context.place.stage.cp_mode}, cp {world.size}"] = _step(job, context)
    keep_freed_memory(device)
    losses = [world.all_gather_json(step(), device)[0] for step in steps.values()]
    if not all(math.isclose(loss, losses[0], rel_tol=1e-2 if alone.options.device.bf16 else 1e-5) for loss in losses):
        raise ConfigError(f"The contenders' losses differ: {losses}. If attention dropout is on, turn it off.")
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            world.barrier(device)
            times[name].append(seconds(step, device))
    peaks = {name: max(world.all_gather_sizes(added_bytes(step, device), device)) for name, step in steps.items()}
    if world.rank == 0:
        print(f"{alone.options.data.seq_length:,} tokens, loss {losses[0]:.5f}, medians of {rounds} rounds")
        print(f"{'':16}{'s a step':>10}{'speed':>8}{'activations, MiB':>19}{'share':>8}")
        for name, own in times.items():
            speed = median(base / time for base, time in zip(times["one process"], own, strict=True))
            share = peaks[name] / peaks["one process"]
            print(f"{name:16}{median(own):10.3f}{speed:8.2f}{peaks[name] / 2**20:19.1f}{share:8.3f}")


def _step(job: Job, context: ParallelContext) -> _Step:
    engine, data = Engine(job, context, job.dtype), job.train
    assert data is not None
    return lambda: engine.step(data, job.progress, lr=0.0)[0].item()
