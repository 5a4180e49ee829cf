"""One rank's model, optimizer and pipeline, and the training step that joins them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from megasp.checkpoint.checkpoint import Progress
from megasp.data.dataset import Dataset
from megasp.errors import DataError
from megasp.kernels.rng import stream
from megasp.layout.boxes import Piece, WeightSource
from megasp.layout.ownership import ParamGroup, plan_ownership
from megasp.optim.adamw import AdamW
from megasp.optim.buffers import GradBuffer, WeightBuffer
from megasp.optim.loss_scale import LossScale
from megasp.pipeline.plan import actions
from megasp.training.evaluator import Evaluator


class Step(NamedTuple):
    """The result of a training step, which is the same on all ranks."""

    loss: float  # The language model's, without `loss_terms`.
    grad_norm: float
    lr: float
    loss_scale: float
    rescaled: bool  # It was skipped to lower the loss scale, which is no sign of divergence.
    loss_terms: dict[str, float]
    statistics: dict[str, float]  # Those that flags ask for.
    flags: frozenset[str]  # The `SharedFlags` that were raised.

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


class Engine(Evaluator):
    """An `Evaluator` with gradients and an optimizer. `_step` is the whole of a training step."""

    def _load_dense(
        self, sources: dict[str, WeightSource], dtype: torch.dtype, bucket_size: int | None
    ) -> WeightBuffer:
        job, context = self._job, self._context
        ownership = plan_ownership(job.spec, job.layout, context.world.rank, bucket_size)
        self.buffers = GradBuffer(ownership, context, dtype)
        self.optimizer = AdamW(job.options.optimizer, job.spec, self.buffers, self._kernels.adamw)
        self._loss_scale = LossScale(job.options.device)
        self._wait_for_weights = self.buffers.finish_param_sync
        with self._reading_together():
            self.optimizer.load(sources)
        self.optimizer.publish()
        return self.buffers

    def state(self) -> dict[str, list[tuple[Piece, Tensor]]]:
        """What this rank adds to a checkpoint, by kind. The tensors are views that follow the training."""
        job, state = self._job, self.optimizer.pieces_by_kind()
        if self._frozen:
            ownership = plan_ownership(job.spec, job.layout, self._context.world.rank, group=ParamGroup.FROZEN)
            state["weight"] += self._frozen.pieces(ownership.owned)
        return state

    def advance(self, progress: Progress) -> tuple[Step, Progress]:
        """Take the run's next step. The host waits for the device once, to read the results."""
        job, scaling = self._job, self._loss_scale
        assert job.train is not None
        assert job.lr_scheduler is not None
        lr = job.lr_scheduler(progress.updated_samples)
        results = self._step(job.train, progress, lr, job.lr_scheduler.decoupled(progress.updated_samples))
        local_statistics = self._statistics()
        if local_statistics:
            summed = self._context.world.all_reduce(torch.stack([*local_statistics.values()])).wait()
            results = torch.cat([results, summed])

        values = iter(results.tolist())
        loss, grad_norm = next(values), next(values)
        loss_terms = {name: next(values) for name in job.spec.loss_terms}
        flags = self._raised_flags([next(values) for _ in self.shared_flags.conditions])
        statistics = {name: next(values) for name in local_statistics}
        if "params_norm" in statistics:
            statistics["params_norm"] **= 0.5

        # No scale mends a loss that is itself not finite.
        rescaled = not math.isfinite(grad_norm) and math.isfinite(loss) and scaling.can_fall(progress.loss_scale)
        step = Step(loss, grad_norm, lr, scaling.value(progress.loss_scale), rescaled, loss_terms, statistics, flags)
        progress = progress.model_copy(update={"loss_scale": scaling.after(progress.loss_scale, step.skipped)})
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
        results = self._step(dataset, progress, lr, decoupled_lr, samples)
        if self.batches.error:
            raise DataError(self.batches.error)
        return results[:2]

    def _step(
        self, dataset: Dataset, progress: Progress, lr: float, decoupled_lr: float | None, samples: int | None = None
    ) -> Tensor:
        """Returns [loss, gradient norm, *loss terms, *the sums of the shared flags]."""
        job, first = self._job, progress.consumed_samples
        indices = range(first, first + (samples or job.batch_size(progress)))
        micro_batches = self.batches.start(dataset, indices, dropout=True)
        # The loss is a mean over the scored tokens, whose count no rank knows yet. So divide by all tokens now, and
        # correct that in the update.
        divisor = len(indices) * job.options.data.seq_length / self._loss_scale.value(progress.loss_scale)

        self._set_training(True)
        self.buffers.start_step(micro_batches)
        schedule = actions(job.pipeline, self._stage.index, micro_batches, True)
        with self._seeded_attention_dropout(first):
            totals = self._executor.run(schedule, self.batches.take, self.buffers, 1 / divisor)

        with record_function("sum gradients"):
            self.buffers.finish_grad_sync()
            squared_norm = self.optimizer.squared_grad_norm()
            if self.batches.error:  # Then no rank updates.
                squared_norm.fill_(math.inf)
            local = torch.cat([squared_norm[None], totals, self.shared_flags.local(totals)])
            sums = self._context.world.all_reduce(local).wait()

        with record_function("update"):
            squared_norm, loss, scored = sums[:3]
            scored = scored.clamp(min=1)
            norm = squared_norm.sqrt() * divisor / scored
            self.optimizer.step(progress.updates + 1, lr, divisor / scored, norm, decoupled_lr)
            self._kernels.after_update()
        loss_terms, flags = sums[3 : 1 + len(totals)], sums[1 + len(totals) :]
        return torch.cat([(loss / scored)[None], norm[None], loss_terms / scored, flags])

    @contextmanager
    def _seeded_attention_dropout(self, first_sample: int) -> Iterator[None]:
        """It draws from torch's generator. Seeded for each step, that needs no saving. The caller's state is kept."""
        if not self._job.model.attention_dropout:
            yield
            return
        device, rank = self._context.device, self._context.world.rank
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(stream(self._job.options.run.seed, "attention", first_sample, rank).integers(2**63))
            yield

    def _statistics(self) -> dict[str, Tensor]:
        """This rank's terms of the sums that flags ask for."""
        run, statistics = self._job.options.run, {}
        if run.log_num_zeros_in_grad:
            statistics["num_zeros"] = self.optimizer.count_zeros()
        if run.log_params_norm:
            statistics["params_norm"] = self.optimizer.squared_weight_norm()
        return statistics
