"""One rank's model, optimizer and pipeline, and the step that joins them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from megasp.checkpoint.checkpoint import Progress
from megasp.checkpoint.index import DamagedSave
from megasp.config.base import ConfigError
from megasp.data.datasets import Dataset
from megasp.kernels.rng import stream
from megasp.layout.ownership import plan_buffer, plan_ownership
from megasp.model.decoder import Decoder
from megasp.model.init import WeightSource, initial_weights
from megasp.model.layer import BuildContext
from megasp.mpu.context import ParallelContext
from megasp.optim.adamw import AdamW
from megasp.optim.buffers import FlatBuffers, views
from megasp.optim.loss_scale import LossScale
from megasp.pipeline.executor import Executor
from megasp.pipeline.plan import actions
from megasp.training.batches import MicroBatches
from megasp.training.job import Job
from megasp.training.providers import choose_kernels, describe_kernels
from megasp.training.shared_flags import SharedFlags

_UNREADABLE = "a sample cannot be read"


class DataFault(ConfigError):
    """A sample could not be read. All ranks raise it together, with their state as it was before the step."""


class Step(NamedTuple):
    loss: float
    grad_norm: float
    lr: float
    loss_scale: float
    rescaled: bool  # It was skipped to lower the loss scale, which is no sign of divergence.
    statistics: dict[str, float]  # Those that flags ask for.
    carried: frozenset[str]  # Of the poll's questions.

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


class Score(NamedTuple):
    summed_loss: float = 0.0
    tokens: int = 0  # That were scored.
    carried: frozenset[str] = frozenset()  # Of the poll's questions.

    @property
    def loss(self) -> float:
        return self.summed_loss / max(self.tokens, 1)


class Evaluator:
    """Runs forward passes. It holds the weights alone: no gradients, masters or moments."""

    def __init__(self, job: Job, context: ParallelContext, dtype: torch.dtype, bucket_size: int | None = None) -> None:
        options, stage = job.options, context.place.stage
        self._job, self._context = job, context
        self._stage, self.batches = stage.index, MicroBatches(job, context)
        self.shared_flags = SharedFlags()
        self.shared_flags.questions[_UNREADABLE] = lambda: self.batches.fault
        self._kernels = kernels = choose_kernels(options.device, context, dtype)
        plan = BuildContext(job.model, stage, context.tensor, context.cp, context.device, kernels, options.run.seed)
        self.decoder = Decoder(plan)
        sources = job.start.sources if job.start else {"weight": initial_weights(job.model, options.run.seed)}
        self._load(sources, dtype, bucket_size)
        shape = options.data.seq_length, job.micro_batch_samples, job.model.hidden_size
        self._executor = Executor(self.decoder, context, shape, dtype)

    def describe(self) -> str:
        """What computes on each stage. All ranks must call this."""
        return describe_kernels(self._kernels, self._context)

    def evaluate(self, dataset: Dataset, numbers: range) -> float:
        """The mean loss of the scored tokens in the samples `numbers`."""
        return self.score(dataset, numbers).loss

    @torch.no_grad()
    def score(self, dataset: Dataset, numbers: range) -> Score:
        """One pass through the pipeline with the samples `numbers`."""
        count = self.batches.start(dataset, numbers, dropout=False)
        self.decoder.eval()
        totals = self._executor.run(actions(self._job.pipeline, self._stage, count, False), self.batches.take)
        self._kernels.after_evaluation()
        sums = self._context.world.all_reduce(torch.cat([totals, self.shared_flags.votes(totals)])).wait()
        loss, scored, *counts = sums.tolist()
        return Score(loss, round(scored), self._carried(counts))

    def _load(self, sources: dict[str, WeightSource], dtype: torch.dtype, bucket_size: int | None) -> None:
        """Give the decoder its weights. With no owners to send them, each rank reads all that it holds."""
        place = self._context.place
        plan = plan_buffer(self._job.model, place.stage, place.tp_rank, bucket_size)
        weights = torch.zeros(plan.size, device=self._context.device, dtype=dtype)
        self.decoder.bind(lambda name, shape: weights[plan.offsets[name] :][: shape.numel()].view(shape).data)
        with self._reading_together():
            for segment, held in zip(plan.segments, views(weights, plan.segments), strict=True):
                held.copy_(sources["weight"](segment.name, segment.box))

    @contextmanager
    def _reading_together(self) -> Iterator[None]:
        """If any rank finds the save damaged, all raise that, and so all can go on with another."""
        fault = None
        try:
            yield
        except DamagedSave as error:
            fault = error.fault
        if self._job.start:
            votes = torch.tensor([float(fault is not None)], device=self._context.device)
            if round(self._context.world.all_reduce(votes).wait().item()):
                raise DamagedSave(self._first(fault))

    def _carried(self, counts: list[float]) -> frozenset[str]:
        carried = self.shared_flags.carried(counts)
        if _UNREADABLE in carried:
            raise DataFault(self._first(self.batches.fault))
        return carried

    def _first(self, fault: str | None) -> str:
        """That of the first rank that has one."""
        return next(filter(None, self._context.world.all_gather_json(fault, self._context.device)))


class Engine(Evaluator):
    """Trains too."""

    def _load(self, sources: dict[str, WeightSource], dtype: torch.dtype, bucket_size: int | None) -> None:
        job, context = self._job, self._context
        ownership = plan_ownership(job.model, job.layout, context.world.rank, bucket_size)
        self.buffers = FlatBuffers(self.decoder, ownership, context, dtype)
        self.optimizer = AdamW(job.options.optimizer, self.buffers, self._kernels.adamw)
        self._loss_scale = LossScale(job.options.device)
        with self._reading_together():
            self.optimizer.load(sources)
        self.optimizer.publish()

    def advance(self, progress: Progress) -> tuple[Step, Progress]:
        """Take the run's next step, and wait for the device once."""
        job = self._job
        assert job.train is not None
        assert job.rate is not None
        lr, scaling, state = job.rate(progress.updated_samples), self._loss_scale, progress.loss_scale
        figures = self._step(job.train, progress, lr, job.rate.decoupled(progress.updated_samples))
        statistics = self._statistics()
        if statistics:
            figures = torch.cat([figures, self._context.world.all_reduce(torch.stack([*statistics.values()])).wait()])
        loss, grad_norm, *others = figures.tolist()
        questions = len(self.shared_flags.questions)
        carried, sums = self._carried(others[:questions]), dict(zip(statistics, others[questions:], strict=True))
        if "params_norm" in sums:
            sums["params_norm"] **= 0.5
        # No scale mends a loss that is itself not finite.
        rescaled = not math.isfinite(grad_norm) and math.isfinite(loss) and scaling.can_fall(state)
        step = Step(loss, grad_norm, lr, scaling.value(state), rescaled, sums, carried)
        progress = progress.model_copy(update={"loss_scale": scaling.after(state, step.skipped)})
        return step, progress.after_step(job.batch_size(progress), step.skipped)

    def step(
        self,
        dataset: Dataset,
        progress: Progress,
        lr: float,
        decoupled_lr: float | None = None,
        samples: int | None = None,
    ) -> Tensor:
        """Train on the next global batch, or `samples`. Returns [loss, gradient norm], without waiting for them."""
        figures = self._step(dataset, progress, lr, decoupled_lr, samples)
        if self.batches.fault:
            raise ConfigError(self.batches.fault)
        return figures[:2]

    def _step(
        self, dataset: Dataset, progress: Progress, lr: float, decoupled_lr: float | None, samples: int | None = None
    ) -> Tensor:
        """[loss, gradient norm, *the poll's counts]"""
        job, world = self._job, self._context.world
        numbers = range(progress.consumed_samples, progress.consumed_samples + (samples or job.batch_size(progress)))
        if job.model.attention_dropout:  # It draws from torch's generator. Seeded here, that needs no saving.
            torch.manual_seed(stream(job.options.run.seed, "attention", numbers.start, world.rank).integers(2**63))
        count = self.batches.start(dataset, numbers, dropout=True)
        # No rank knows the count of scored tokens yet. Divide by all tokens now, and correct that below.
        divisor = len(numbers) * job.options.data.seq_length / self._loss_scale.value(progress.loss_scale)
        self.decoder.train()
        self.buffers.start_step(count)
        totals = self._executor.run(actions(job.pipeline, self._stage, count, True), self.batches.take, 1 / divisor)
        with record_function("sum gradients"):
            self.buffers.finish_grad_sync()
            square = self.optimizer.squared_grad_norm()
            if self.batches.fault:  # Then no rank updates.
                square.fill_(math.inf)
            sums = world.all_reduce(torch.cat([totals, square[None], self.shared_flags.votes(totals)])).wait()
        with record_function("update"):
            loss, scored, square = sums[:3]
            scored = scored.clamp(min=1)
            norm = square.sqrt() * divisor / scored
            self.optimizer.step(progress.updates + 1, lr, divisor / scored, norm, decoupled_lr)
            self._kernels.after_update()
        return torch.cat([(loss / scored)[None], norm[None], sums[3:]])

    def _statistics(self) -> dict[str, Tensor]:
        """This rank's terms of the sums that flags ask for."""
        run, statistics = self._job.options.run, {}
        if run.log_num_zeros_in_grad:
            statistics["num_zeros"] = self.optimizer.count_zeros()
        if run.log_params_norm:
            statistics["params_norm"] = self.optimizer.squared_weight_norm()
        return statistics
