"""`--verify`: three steps of a shrunken model on the run's ranks, layout and kernels, against one plain process.

Each step is checked from the weights that it really started with, so rounding does not pile up, and the update's
limit stays tight in any precision.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from megasp.checkpoint.checkpoint import Checkpoint, Progress
from megasp.config.base import ConfigError
from megasp.config.device import DeviceConfig
from megasp.config.model import ModelConfig
from megasp.data.datasets import Dataset
from megasp.layout.boxes import whole, within
from megasp.layout.display import table
from megasp.layout.resolve import check_work, with_layers
from megasp.mpu.context import ParallelContext
from megasp.optim.buffers import views
from megasp.training.engine import Engine
from megasp.training.job import Job
from megasp.training.reference import Weights, mean_loss, random_weights

_STEPS = 3
_LR, _DECOUPLED_LR = 1e-3, 2e-3
_LOSS_SCALE = 1024.0  # Fixed, so that no step is skipped.
_LIMITS = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.1, "fp8": 0.5}  # Sound 16-bit runs use up to 40%.
_UPDATE_LIMIT = 1e-3  # A master near 1 is rounded by 6e-8, in a step of about `_LR`.
_PLAIN_SAMPLES = 16  # At a time.
_BUCKET_SIZE = 2**15  # Several for each layer, so that sums start behind the backward pass, as in a real run.


class _Error(NamedTuple):
    what: str
    size: float  # Relative.
    where: str


def verify(job: Job, context: ParallelContext) -> None:
    samples = _samples(job)
    _keep_overlap(job, context)
    job = _shrunken(job, samples)
    world, model = context.world, job.model
    engine = Engine(job, replace(context, layout=job.layout), job.dtype, _BUCKET_SIZE)
    kernels = engine.describe()
    errors = world.all_gather_json(list(_compare(job, engine, context, samples)), context.device)
    found = sorted((_Error(*error) for own in errors for error in own), key=lambda error: error.size)
    worst = {error.what: error for error in found}
    limits = _limits(job.options.device)
    if world.rank == 0:
        rows = [(what, f"{worst[what].size:.1e}", f"{limit:.0e}", worst[what].where) for what, limit in limits.items()]
        print(
            f"{kernels}\n{_STEPS} steps of {samples} samples of {job.options.data.seq_length} tokens, on "
            f"{model.num_layers} layers of hidden size {model.hidden_size}, without attention dropout\n"
            + table([("", "largest error", "limit", "where"), *rows]),
            flush=True,
        )
    if failed := next((worst[what] for what, limit in limits.items() if worst[what].size > limit), None):
        raise ConfigError(
            f"--verify failed: the error in {failed.what} is {failed.size:.1e} at {failed.where}. Do not train like "
            "this. To find the cause, try again with --no-compile, with PyTorch's kernels, and on a simpler layout."
        )
    if world.rank == 0:
        print("verified: this layout and these kernels match one plain process", flush=True)


def _keep_overlap(job: Job, context: ParallelContext) -> None:
    """Small sizes never repay moving data in pieces. So force that on the groups where the run's own sizes may."""
    workload = job.pipeline.workload
    loads = workload.loads(context.place.stage)
    tokens, size = max(load.tokens for load in loads), workload.element_bytes
    piece = tokens * job.model.hidden_size / context.tensor.size
    widest = max(max(load.up, load.queries + 2 * load.keys) for load in loads)
    half = max(load.attended for load in loads) / 2
    pieces = (
        (context.tensor, 2 * piece * widest, piece * size),
        (context.cp, 2 * half * workload.meetings, 2 * half * size),
    )
    for group, flops, sent_bytes in pieces:
        if group.size > 1:
            group.overlap = group.overlap._replace(forced=group.overlaps(flops, sent_bytes))


def _limits(config: DeviceConfig) -> dict[str, float]:
    limit = _LIMITS["fp8" if config.fp8_format else config.dtype_name]
    # A vector has few elements, and each is a sum that mostly cancels, so its error varies more.
    gradients = {"matrices' gradients": limit, "vectors' gradients": min(3 * limit, 0.7)}
    return {"loss": limit / 10, **gradients, "gradient norm": limit / 3, "update": _UPDATE_LIMIT, "replicas": 0.0}


def _samples(job: Job) -> int:
    """Enough to fill the pipeline, and a short last micro-batch."""
    return min(job.global_batch_size, len(job.layout.stages) * job.micro_batch_samples + 1)


def _shrunken(job: Job, samples: int) -> Job:
    """The same ranks, heads, chunks and micro-batch, with up to two layers a chunk and small widths."""
    chunks, options = job.layout.chunks, job.options
    layers = [min(len(chunk.layers), 2) for chunk in chunks]
    head = next(chunk.head.shares for chunk in chunks if chunk.head)
    layout = with_layers(job.layout, [chunk.stage for chunk in chunks], layers, head)
    for length in (64 * 2**power for power in count()):  # It ends, since the run's own heads fit the layout.
        model = _narrowed(job.model, sum(layers), length)
        try:
            check_work(layout, model, length)
            break
        except ConfigError:
            continue
    sections = {
        "data": options.data.model_copy(update={"seq_length": length}),
        "device": options.device.model_copy(update={"loss_scale": _LOSS_SCALE if options.device.fp16 else None}),
    }
    weights = {name: weight * _gain(name, weight, model) for name, weight in random_weights(model).items()}
    start = Checkpoint(Path(), model, {"weight": lambda name, box: _box(weights[name], box)})
    workload = replace(job.pipeline.workload, model=model, seq_length=length)
    return replace(
        job,
        options=options.model_copy(update=sections),
        model=model,
        pipeline=replace(job.pipeline, layout=layout, workload=workload),
        start=start,
        train=_random_documents(job, model.vocab_size, _STEPS * samples, length),
    )


def _narrowed(model: ModelConfig, layers: int, size: int) -> ModelConfig:
    """Widths are fixed where the layout allows, even for a smaller model: the limits hold for those."""
    values: dict[str, Any] = {"hidden_size": 128, "max_position_embeddings": size}
    values["kv_channels"] = max(model.kv_channels, 16)  # It decides which attention kernel runs.
    values |= {"ffn_hidden_size": 4 * size, "vocab_size": 4 * size + 1}
    if model.kv_channels < 16 and model.rotary_percent < 1:
        values["rotary_percent"] = 0.5
    if model.window is not None:
        values["window_size"] = min(model.window, size // 3), 0
    return model.model_copy(update=values | {"num_layers": layers, "attention_dropout": 0.0})


def _gain(name: str, weight: Tensor, model: ModelConfig) -> float:
    """Matrices keep their inputs' size, and branches add up to the embedding's, so that no depth amplifies rounding."""
    depth = 3 * (2 * model.num_layers) ** 0.5 if ".proj." in name or ".down." in name else 1
    return (4 / weight.shape[1] ** 0.5 if weight.ndim == 2 else 1) / depth


def _random_documents(job: Job, vocab_size: int, samples: int, length: int) -> Dataset:
    random, eod, data = np.random.default_rng(0), vocab_size - 1, job.options.data
    ids = random.integers(vocab_size, size=(samples, length + 1))
    ids[random.random(ids.shape) < 2 / length] = eod
    packed = data.reset_attention_mask or data.reset_position_ids
    return Dataset(cast(Any, ids), masked_input=eod if data.eod_mask_loss else None, eod=eod if packed else None)


def _box(tensor: Tensor, box: Any) -> Tensor:
    return tensor[within(box, whole(tensor.shape))]


def _compare(job: Job, engine: Engine, context: ParallelContext, samples: int) -> Iterator[_Error]:
    """Every rank checks its copies of the weights, and rank 0 is also the plain process."""
    assert job.train is not None
    shapes, optimizer = {name: weight.shape for name, weight in random_weights(job.model).items()}, engine.optimizer

    def assembled(owned: Sequence[Tensor]) -> Weights:
        flat = torch.zeros(sum(shape.numel() for shape in shapes.values()), device=context.device)
        parts = flat.split([shape.numel() for shape in shapes.values()])
        tensors = {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
        for (name, box), values in zip(optimizer.pieces, owned, strict=True):
            _box(tensors[name], box).copy_(values)
        context.world.all_reduce(flat).wait()
        return tensors

    masters, progress = assembled(optimizer.state["weight"]), Progress()
    decoupled_lr = None if job.options.learning_rate.decoupled_lr is None else _DECOUPLED_LR
    plain = _Plain(job, masters, decoupled_lr) if context.world.rank == 0 else None
    for step in range(_STEPS):
        loss, norm = engine.step(job.train, progress, _LR, decoupled_lr, samples).tolist()
        progress = progress.after_step(samples, skipped=False)
        engine.buffers.finish_param_sync()
        grads, masters = assembled(optimizer.grads), assembled(optimizer.state["weight"])
        segments = engine.buffers.ownership.buffer.segments
        for segment, held in zip(segments, views(engine.buffers.weights, segments), strict=True):
            error = _distance(held, _box(masters[segment.name], segment.box).to(held.dtype))
            yield _Error(
                "replicas", error, f"step {step + 1}, {segment.name} on rank {context.world.rank}" * (error > 0)
            )
        if plain:
            for what, error, name in plain.check(
                range(step * samples, (step + 1) * samples), loss, norm, grads, masters
            ):
                yield _Error(what, error, f"step {step + 1}" + f", {name}" * bool(name))


def _distance(got: Tensor | float, expected: Tensor, least: float = 1e-30) -> float:
    """Relative to `expected`, or to a tensor whose elements are of size `least` if that is more."""
    size = max(expected.double().norm().item(), least * expected.numel() ** 0.5)
    distance = (got - expected.double()).norm().item() / size
    return distance if math.isfinite(distance) else math.inf


class _Plain:
    """The plain model in float64, and PyTorch's AdamW."""

    def __init__(self, job: Job, masters: Weights, decoupled_lr: float | None) -> None:
        self._job, self._masters = job, {name: master.double() for name, master in masters.items()}
        config, rates = job.options.optimizer, dict.fromkeys(("embedding.weight", "head.weight"), decoupled_lr)
        groups = [
            {"params": [master], "lr": rates.get(name) or _LR, "weight_decay": config.weight_decay * (master.ndim > 1)}
            for name, master in self._masters.items()
        ]
        self._adamw = torch.optim.AdamW(groups, betas=(config.adam_beta1, config.adam_beta2), eps=config.adam_eps)

    def check(self, numbers: range, loss: float, norm: float, grads: Weights, masters: Weights) -> Iterator[_Error]:
        """Takes the results of the engine's step on the samples `numbers`. Its gradients are clipped."""
        weights = {
            name: m.to(self._job.dtype).to(m.dtype, copy=True).requires_grad_() for name, m in self._masters.items()
        }
        yield _Error("loss", _distance(loss, self._backward(weights, numbers)), "")
        clip = self._job.options.optimizer.clip_grad or math.inf
        plain_norm = torch.nn.utils.clip_grad_norm_(weights.values(), clip)
        yield _Error("gradient norm", _distance(norm, plain_norm), "")
        plain = {name: cast(Tensor, weight.grad) for name, weight in weights.items()}
        usual = min(plain_norm.item(), clip) / sum(weight.numel() for weight in weights.values()) ** 0.5
        before = {name: master.clone() for name, master in self._masters.items()}
        for name in weights:
            # A key bias's terms cancel to nothing. So a bias counts against its weight, which sums terms of their size.
            least = max(plain[name.replace(".bias", ".weight")].square().mean().sqrt().item(), usual / 100)
            kind = "matrices'" if plain[name].ndim > 1 else "vectors'"
            yield _Error(f"{kind} gradients", _distance(grads[name], plain[name], least), name)
            self._masters[name].grad = grads[name].double()
        self._adamw.step()
        for name, master in self._masters.items():
            yield _Error("update", _distance(masters[name] - before[name], master - before[name], _LR / 2), name)
            master.copy_(masters[name])

    def _backward(self, weights: Weights, numbers: range) -> Tensor:
        job, data = self._job, self._job.train
        assert data is not None
        lots = [numbers[first : first + _PLAIN_SAMPLES] for first in range(0, len(numbers), _PLAIN_SAMPLES)]
        scored, losses = [sum(int((data[number][1] >= 0).sum()) for number in lot) for lot in lots], []
        for lot, tokens in zip(lots, scored, strict=True):
            with weights["embedding.weight"].device:
                loss = mean_loss(job.model, weights, data, lot, job.options.run.seed, job.options.data)
            (loss := loss * tokens / max(sum(scored), 1)).backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()
