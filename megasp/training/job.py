"""Everything about a run that one process can work out and check before any group is made."""

import time
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch

from megasp.checkpoint.checkpoint import Checkpoint, Progress
from megasp.checkpoint.index import Schedule
from megasp.config.base import ConfigError, validate
from megasp.config.model import ModelConfig
from megasp.config.optimizer import LRConfig
from megasp.config.options import Options, RunConfig
from megasp.data.datasets import Dataset, build_sets
from megasp.data.tokenizers import Tokenizer, build_tokenizer
from megasp.layout.costs import Workload
from megasp.layout.request import Request, requested_layout
from megasp.layout.resolve import resolve_batch
from megasp.layout.stages import Layout
from megasp.optim.lr_scheduler import LRScheduler
from megasp.pipeline.plan import Pipeline, plan_pipeline
from megasp.training.batch_sizes import BatchSizes
from megasp.training.checks import check_flags, check_micro_batches, check_profile
from megasp.training.fallback import Damaged
from megasp.training.model_flags import resolve_model
from megasp.training.start import check_order, check_tokenizer, find_start, resolve_schedule


@dataclass(frozen=True)
class Job:
    options: Options
    model: ModelConfig
    request: Request  # The layout as the user gave it.
    pipeline: Pipeline
    tokenizer: Tokenizer
    start: Checkpoint | None
    progress: Progress  # At the start.
    micro_batch_samples: int  # Over all the replicas of a stage.
    batch_sizes: BatchSizes
    iterations: int
    schedule: Schedule | None  # None with --skip-train, like `rate` and `train`.
    rate: LRScheduler | None
    train: Dataset | None
    valid_sets: tuple[Dataset, ...]
    test: Dataset | None
    started: float  # By `time.monotonic`.
    eval_samples: int | None  # In a validation or the test. None for a full pass.
    damaged: Damaged  # The saves that are newer than `start`, but damaged.
    model_flags: dict[str, Any]

    @property
    def valid(self) -> Dataset | None:
        """The only validation set, or the first."""
        return self.valid_sets[0] if self.valid_sets else None

    @property
    def layout(self) -> Layout:
        return self.pipeline.layout

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.options.device.dtype_name)

    @property
    def global_batch_size(self) -> int:
        """Of a schedule of sizes, the last."""
        return self.batch_sizes.last

    def batch_size(self, progress: Progress) -> int:
        """Samples in the step that follows `progress`."""
        return self.batch_sizes.at(progress.consumed_samples)

    def without(self, damaged: Damaged) -> "Job":
        """The same run, resumed from the save before those."""
        return replace(
            prepare_job(self.options, self.model_flags, self.layout.world_size, damaged), started=self.started
        )


def prepare_job(options: Options, model_flags: dict[str, Any], world_size: int | None, damaged: Damaged = ()) -> Job:
    """`world_size` None takes the size from the layout."""
    run, seq_length, started = options.run, options.data.seq_length, time.monotonic()
    request = requested_layout(options.parallel)
    check_flags(options)
    start, damaged = find_start(options.checkpoint, not run.skip_train, damaged)
    tokenizer = build_tokenizer(options.tokenizer, start.tokenizer if start else None)
    if start:
        check_tokenizer(tokenizer, start)
    model = resolve_model(model_flags, start, options.checkpoint.use_checkpoint_args, tokenizer.vocab_size)
    if seq_length > model.max_position_embeddings:
        raise ConfigError(
            f"--seq-length {seq_length} is above the model's {model.max_position_embeddings} positions. "
            "Lower it, or raise --max-position-embeddings."
        )
    ranks, samples = resolve_batch(request, options.parallel, world_size, run.micro_batch_size)
    progress = (start and start.progress) or Progress()
    batches = _batch_sizes(options, progress, samples)
    batch = batches.last
    check_micro_batches(max(size for _, size in batches.phases), samples)
    workload = Workload(model, seq_length, samples, options.device.element_bytes)
    pipeline = plan_pipeline(request, options.parallel, ranks, workload, -(-batch // samples))
    iterations, run_samples = _length(run, batches, progress)
    check_profile(options.timing, ranks.world_size, range(progress.iteration, iterations))
    eval_samples = None if run.full_pass else run.eval_iters * (run.eval_global_batch_size or batch)
    # A dataset's size decides its order. With --skip-train, nothing of the run's length may enter that.
    validations = 1 if run.skip_train else iterations // run.eval_interval + 1
    sizes = [0 if run.skip_train else run_samples, eval_samples and validations * eval_samples, eval_samples]
    trains, valid, tests = build_sets(options.data, sizes, tokenizer, model.vocab_size, run.seed)
    train, test = next(iter(trains), None), next(iter(tests), None)
    if not ((valid or test) if run.skip_train else train):
        wanted = "validation or test" if run.skip_train else "training"
        raise ConfigError(f"--split {options.data.split} leaves no {wanted} data. Give it a share.")
    schedule = rate = None
    if train:
        assert train.source is not None
        keys = {"order_key": train.samples.order_key, "tokens_key": train.source.tokens_key}
        check_order(progress, **keys)
        progress = progress.model_copy(update=keys)
        flags = options.learning_rate.model_dump(exclude_defaults=True)
        given = Schedule(flags=flags, global_batch_size=batch, run_samples=run_samples)
        schedule = resolve_schedule(given, start, options.checkpoint)
        options = options.model_copy(update={"learning_rate": validate(LRConfig, schedule.flags)})
        rate = LRScheduler(options.learning_rate, schedule.global_batch_size, schedule.run_samples)
    return Job(
        options=options,
        model=model,
        request=request,
        pipeline=pipeline,
        tokenizer=tokenizer,
        start=start,
        progress=progress,
        micro_batch_samples=samples,
        batch_sizes=batches,
        iterations=iterations,
        schedule=schedule,
        rate=rate,
        train=train,
        valid_sets=tuple(valid),
        test=test,
        started=started,
        eval_samples=eval_samples,
        damaged=damaged,
        model_flags=model_flags,
    )


def _batch_sizes(options: Options, progress: Progress, micro_batch_samples: int) -> BatchSizes:
    run = options.run
    if phases := run.batch_phases():
        return BatchSizes(tuple({tokens // options.data.seq_length: size for tokens, size in phases}.items()))
    resumed = 0 if run.skip_train else progress.batch_size
    batch = run.global_batch_size or resumed or micro_batch_samples  # A new layout must not change it.
    if resumed not in (0, batch):
        warnings.warn(
            f"The checkpoint was trained with --global-batch-size {progress.batch_size}, not {batch}. The learning "
            "rate follows the samples, so a warm-up or decay that is given in iterations moves.",
            stacklevel=1,
        )
    return BatchSizes(((0, batch),))


def _length(run: RunConfig, batches: BatchSizes, progress: Progress) -> tuple[int, int]:
    """The whole run's steps and samples."""
    done, consumed = progress.iteration, progress.consumed_samples
    if not run.train_samples:
        steps = run.train_iters or 0
        # After a change of batch size, the run ends at another sample than an unbroken one.
        return steps, max(batches.samples_after(0, steps), batches.samples_after(consumed, steps - done))
    if run.step_batch_size_schedule:  # Megatron finishes the last batch of a schedule, and drops it otherwise.
        left = batches.steps_to(consumed, run.train_samples)
        return done + left, batches.samples_after(consumed, left)
    if run.train_samples < batches.last:
        raise ConfigError(f"--train-samples {run.train_samples} is less than one batch of {batches.last}. Raise it.")
    return done + (run.train_samples - consumed) // batches.last, run.train_samples
