"""Everything about a run that one process can work out and check before any group is made."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch

from megasp.checkpoint._checkpoint import Checkpoint, Progress
from megasp.config._base import ConfigError
from megasp.config._model import ModelConfig
from megasp.config._options import Options
from megasp.data._datasets import Dataset, build_datasets
from megasp.data._tokenizers import Tokenizer, build_tokenizer
from megasp.layout._costs import Workload
from megasp.layout._resolve import requested_layout, resolve_batch
from megasp.layout._stages import Layout
from megasp.optim._rate import RateSchedule
from megasp.pipeline._plan import Pipeline, plan_pipeline
from megasp.training._checks import check_flags, check_profile
from megasp.training._start import check_tokenizer, find_start, resolve_model


@dataclass(frozen=True)
class Job:
    options: Options
    model: ModelConfig
    pipeline: Pipeline
    tokenizer: Tokenizer
    start: Checkpoint | None
    progress: Progress  # At the start.
    micro_batch_samples: int  # Over all the replicas of a stage.
    global_batch_size: int
    iterations: int
    rate: RateSchedule | None  # None with --skip-train, like `train`.
    train: Dataset | None
    valid: Dataset | None
    test: Dataset | None

    @property
    def layout(self) -> Layout:
        return self.pipeline.layout

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.options.device.dtype_name)

    def batch_size(self, progress: Progress) -> int:
        """Samples in the step that follows `progress`."""
        return self.global_batch_size


def prepare_job(options: Options, model_flags: dict[str, Any], world_size: int | None) -> Job:
    """`world_size` None takes the size from the layout."""
    run, seq_length = options.run, options.data.seq_length
    request = requested_layout(options.parallel)
    check_flags(options)
    start = find_start(options.checkpoint)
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
    batch = run.global_batch_size or progress.batch_size or samples  # A new layout must not change the batch.
    if progress.batch_size not in (0, batch) and not run.skip_train:
        warnings.warn(
            f"The checkpoint was trained with --global-batch-size {progress.batch_size}, not {batch}. The learning "
            "rate follows the samples, so a warm-up or decay that is given in iterations moves.",
            stacklevel=1,
        )
    workload = Workload(model, seq_length, samples, options.device.element_bytes)
    pipeline = plan_pipeline(request, options.parallel, ranks, workload, -(-batch // samples))
    if run.train_samples:
        iterations = progress.iteration + (run.train_samples - progress.consumed_samples) // batch
        if run.train_samples < batch:
            raise ConfigError(f"--train-samples {run.train_samples} is less than one batch of {batch}. Raise it.")
    else:
        iterations = run.train_iters or 0
    check_profile(options.timing, ranks.world_size, range(progress.iteration, iterations))
    # After a change of batch size, the run ends at another sample than iterations * batch.
    run_samples = run.train_samples or max(
        iterations * batch, progress.consumed_samples + (iterations - progress.iteration) * batch
    )
    held_out = run.eval_iters * batch
    sizes = [0 if run.skip_train else run_samples, (iterations // run.eval_interval + 1) * held_out, held_out]
    train, valid, test = build_datasets(options.data, sizes, tokenizer, model.vocab_size, run.seed)
    if not ((valid or test) if run.skip_train else train):
        wanted = "validation or test" if run.skip_train else "training"
        raise ConfigError(f"--split {options.data.split} leaves no {wanted} data. Give it a share.")
    if train:
        if progress.order_key not in ("", train.samples.order_key):
            warnings.warn(
                "The samples are in another order than when the checkpoint was saved, so some will repeat and some "
                "will be missed. The order depends on the data, --split, --seq-length, --seed and the number of "
                "epochs that the run needs.",
                stacklevel=1,
            )
        progress = progress.model_copy(update={"order_key": train.samples.order_key})
    rate = RateSchedule(options.rate, batch, run_samples) if train else None
    return Job(
        options, model, pipeline, tokenizer, start, progress, samples, batch, iterations, rate, train, valid, test
    )
