"""Measuring a device's rates on a model's own shapes, and its links."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch

from megasp.kernels.gemm import accumulation_dtype
from megasp.kernels.onednn import default_gemms
from megasp.layout.loads import Load
from megasp.layout.stages import Device
from megasp.layout.tiles import AttentionMask
from megasp.model.decoder import Batch
from megasp.mpu.context import ParallelContext
from megasp.mpu.group import Group
from megasp.planner.profiles import Link, Links, Rates
from megasp.training.engine import Engine
from megasp.training.job import Job

_LEAST_SECONDS = 0.02  # A timing repeats its work until it lasts this long.
_BURST_SECONDS = 0.005  # Of products, between two exchanges.
_LEAST_SHARE = 0.01  # Of a measured time, for a part that is found by subtraction.

Work = Callable[[], object]


def measure_rates(job: Job, context: ParallelContext, seconds: float) -> Rates:
    """`job` has one layer on one rank. All parts take turns for `seconds`, so a drifting host slows them alike."""
    workload = job.pipeline.workload
    (load,) = workload.loads(replace(job.layout.stages[0], devices=(Device(on_gpu=context.device.type == "cuda"),)))
    narrow: dict[str, Any] = {name: max(getattr(load, name) // 4, 1) for name in ("queries", "keys", "up", "ffn")}
    loads = [
        own._replace(tokens=max(load.tokens * n // 4, 1)) for own in (load, load._replace(**narrow)) for n in (4, 1, 16)
    ]
    works = {str(n): _gemms(own, job.dtype, context.device) for n, own in enumerate(loads)} | _engine_parts(
        job, context
    )
    times = _in_turns(works, context.device, seconds)
    # Least squares on relative errors, for the seconds of a multiplication and of an operand's byte.
    flops = [6 * own.tokens * own.weights(1, 0) for own in loads]
    sizes = [3 * own.element_bytes * sum(own.tokens * (a + b) + a * b for a, b in own.gemms) for own in loads]
    rows = np.array([flops, sizes], float).T / np.array([times[str(n)] for n in range(len(loads))])[:, None]
    fitted = np.linalg.lstsq(rows / rows[0], np.ones(len(loads)), rcond=None)[0]
    fitted = np.maximum(fitted, _LEAST_SHARE)
    flop, byte = fitted / fitted.sum() / rows[0]
    rates = Rates(
        product_flops=1 / flop, operand_bytes=1 / byte, attention_flops=1, pointwise_bytes=1, logits=1, updates=1
    )

    def rest(part: str, known: float) -> float:
        return max(times[part] - known, _LEAST_SHARE * times[part])

    return rates.model_copy(
        update={
            "attention_flops": 7 * load.attended * workload.meetings / times["attention"],
            "pointwise_bytes": load.saved_bytes(False) / rest("layer", times["0"] + times["attention"]),
            "logits": load.tokens * load.vocab / rest("head", rates.head_gemm_seconds(load)),
            "updates": load.weights(1, workload.tables(True, True)) / times["update"],
        }
    )


def _gemms(load: Load, dtype: torch.dtype, device: torch.device) -> Work:
    """A layer's twelve."""
    gemms, operands = default_gemms(device, dtype), []
    for inputs, outputs in load.gemms:
        shapes = (load.tokens, inputs), (outputs, inputs), (load.tokens, outputs)
        x, weight, grad = (torch.randn(shape, dtype=dtype, device=device) for shape in shapes)
        operands.append((x, weight, grad, torch.zeros_like(weight, dtype=accumulation_dtype(dtype))))

    def work() -> None:
        for x, weight, grad, total in operands:
            gemms.forward(x, weight, None)
            gemms.backward(grad, weight)
            gemms.add_weight_gradient(total, grad, x)

    return work


def _engine_parts(job: Job, context: ParallelContext) -> dict[str, Work]:
    engine, model, device = Engine(job, context, job.dtype), job.model, context.device
    length, samples = job.options.data.seq_length, job.micro_batch_samples
    assert job.train is not None
    engine.batches.start(job.train, range(samples), dropout=True)
    batch: Batch = engine.batches.take()
    make = partial(torch.randn, length, samples, dtype=job.dtype, device=device, requires_grad=True)
    x, heads = make(model.hidden_size), (model.num_attention_heads, model.num_query_groups, model.num_query_groups)
    q, k, v = (make(count, model.kv_channels) for count in heads)

    def attention() -> None:
        out = engine.decoder.plan.kernels.attention(
            q, k, v, AttentionMask(window=model.window), model.attention_dropout
        )
        torch.autograd.grad(out, (q, k, v), q)

    def head() -> None:
        out, shard = engine.decoder.before_head(x, length)
        out.backward(shard.losses(out, batch.labels, 1.0).input_grad)

    def update() -> None:
        engine.buffers.start_step(0)
        norm = engine.optimizer.squared_grad_norm()
        engine.optimizer.step(1, 0.0, norm + 1, norm)

    return {
        "layer": lambda: engine.decoder(x, batch).backward(x),
        "attention": attention,
        "head": head,
        "update": update,
    }


def _seconds(work: Work, device: torch.device, repeats: int) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.zeros(1, device=device).item()  # That waits for the device.
    return (time.perf_counter() - started) / repeats


def _in_turns(works: Mapping[str, Work], device: torch.device, seconds: float) -> dict[str, float]:
    for work in works.values():
        _seconds(work, device, 1)  # It compiles, and fills caches.
    deadline = time.monotonic() + seconds
    repeats = {name: int(_LEAST_SECONDS / _seconds(work, device, 1)) + 1 for name, work in works.items()}
    times: dict[str, list[float]] = defaultdict(list)
    while not times or time.monotonic() < deadline:
        for name, work in works.items():
            times[name].append(_seconds(work, device, repeats[name]))
    # Other load only ever adds time, and may stay on one core for long. So the quiet rounds count.
    return {name: float(np.quantile(own, 0.1)) for name, own in times.items()}


def measure_links(world: Group, device: torch.device, size: int) -> Links:
    """All ranks exchange at once, round their node and then round the nodes. `size` is in bytes."""
    nodes = world.all_gather_json(int(os.environ.get("GROUP_RANK", 0)), device)
    local = [nodes[:rank].count(node) for rank, node in enumerate(nodes)]
    found = {}
    for name, keys in (("inside_node", nodes), ("between_nodes", local)):
        ring = [rank for rank, key in enumerate(keys) if key == keys[world.rank]]
        if len(set(keys)) < len(keys):
            after, before = (ring[(ring.index(world.rank) + step) % len(ring)] for step in (1, -1))
            small, large = (_exchange_seconds(world, device, after, before, own) for own in (4096, size))
            if len(ring) > 1:
                found[name] = Link(gb_per_second=size / max(large - small, large / 4) / 1e9, latency_us=small * 1e6)
    return Links(**found)


def _exchange_seconds(world: Group, device: torch.device, after: int, before: int, size: int) -> float:
    """What an exchange adds to a burst of products. Back to back, exchanges are faster than they are in training."""
    sent, received = torch.zeros(2, size // 4, device=device)
    square = torch.ones((1024, 1024) if device.type == "cuda" else (128, 128), device=device)
    product = partial(torch.mm, square, square)
    count = int(_BURST_SECONDS / min(_seconds(product, device, 50) for _ in range(3))) + 1

    def burst(exchange: bool) -> None:
        for _ in range(count):
            product()
        if exchange:
            world.exchange([(after, sent)], [(before, received)], add=True).wait()

    def slowest(exchange: bool) -> float:
        return max(world.all_gather_json(_seconds(partial(burst, exchange), device, 5), device))

    return max(median(slowest(True) - slowest(False) for _ in range(15)), 1e-6)
