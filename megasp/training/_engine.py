"""One rank's model, optimizer and pipeline, and the step that joins them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from megasp.checkpoint._checkpoint import Progress
from megasp.data._datasets import Dataset
from megasp.kernels._random import stream
from megasp.layout._owners import plan_ownership
from megasp.model._decoder import Decoder
from megasp.model._init import initial_weights
from megasp.model._layer import Blueprint
from megasp.mpu._context import ParallelContext
from megasp.optim._adamw import AdamW
from megasp.optim._buffers import FlatBuffers
from megasp.optim._loss_scale import LossScale
from megasp.pipeline._executor import Executor
from megasp.pipeline._plan import actions
from megasp.training._batches import MicroBatches
from megasp.training._job import Job
from megasp.training._providers import choose_kernels, describe_kernels


class Step(NamedTuple):
    loss: float
    grad_norm: float
    lr: float
    loss_scale: float = 1.0
    rescaled: bool = False  # It was skipped to lower the loss scale, which is no sign of divergence.

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


class Engine:
    def __init__(self, job: Job, context: ParallelContext, dtype: torch.dtype, bucket_size: int | None = None) -> None:
        options, stage = job.options, context.place.stage
        self._job, self._context = job, context
        self._stage, self.batches = stage.index, MicroBatches(job, context)
        self._kernels = kernels = choose_kernels(options.device, context, dtype)
        plan = Blueprint(job.model, stage, context.tensor, context.cp, context.device, kernels, options.run.seed)
        self.decoder = Decoder(plan)
        ownership = plan_ownership(job.model, job.layout, context.world.rank, bucket_size)
        self.buffers = FlatBuffers(self.decoder, ownership, context, dtype)
        self.optimizer = AdamW(options.optimizer, self.buffers, kernels.adamw)
        self._loss_scale = LossScale(options.device)
        self.optimizer.load(
            job.start.sources if job.start else {"weight": initial_weights(job.model, options.run.seed)}
        )
        shape = options.data.seq_length, job.micro_batch_samples, job.model.hidden_size
        self._executor = Executor(self.decoder, context, shape, dtype)

    def describe(self) -> str:
        """What computes on each stage. All ranks must call this."""
        return describe_kernels(self._kernels, self._context)

    def advance(self, progress: Progress) -> tuple[Step, Progress]:
        """Take the run's next step, and wait for the device once."""
        job = self._job
        assert job.train is not None
        assert job.rate is not None
        lr, scaling, state = job.rate(progress.updated_samples), self._loss_scale, progress.loss_scale
        loss, grad_norm = self.step(job.train, progress, lr, job.rate.decoupled(progress.updated_samples)).tolist()
        # No scale mends a loss that is itself not finite.
        rescaled = not math.isfinite(grad_norm) and math.isfinite(loss) and scaling.can_fall(state)
        step = Step(loss, grad_norm, lr, scaling.value(state), rescaled)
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
            self.buffers.collect_gradients()
            square = self.optimizer.squared_grad_norm()
            loss, scored, square = world.all_reduce(torch.cat([totals, square[None]])).wait()
        with record_function("update"):
            scored = scored.clamp(min=1)
            norm = square.sqrt() * divisor / scored
            self.optimizer.step(progress.updates + 1, lr, divisor / scored, norm, decoupled_lr)
            self._kernels.after_update()
        return torch.stack([loss / scored, norm])

    @torch.no_grad()
    def evaluate(self, dataset: Dataset, numbers: range) -> float:
        """The mean loss of the scored tokens in the samples `numbers`."""
        count = self.batches.start(dataset, numbers, dropout=False)
        self.decoder.eval()
        totals = self._executor.run(actions(self._job.pipeline, self._stage, count, False), self.batches.take)
        self._kernels.after_evaluation()
        loss, scored = self._context.world.all_reduce(totals).wait().tolist()
        return loss / max(scored, 1)
