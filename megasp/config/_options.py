"""The options of a training run, apart from the model. Names and defaults are Megatron-LM's."""

from pathlib import Path

from pydantic import Field, model_validator

from megasp.config._base import Section, at_most_one, flag
from megasp.config._data import DataConfig, TokenizerConfig
from megasp.config._device import DeviceConfig
from megasp.config._optimizer import OptimizerConfig, RateConfig
from megasp.config._parallel import ParallelConfig


class RunConfig(Section):
    """Run"""

    micro_batch_size: int | None = Field(
        default=None, gt=0, description="samples that a replica of the first stage takes at a time"
    )
    global_batch_size: int | None = Field(
        default=None, gt=0, description="samples in a step (default: the resumed run's, or one micro-batch a replica)"
    )
    train_iters: int | None = Field(default=None, gt=0, description="steps in the whole run")
    train_samples: int | None = Field(default=None, gt=0, description="the same, in samples")
    seed: int = Field(default=1234, ge=0, lt=2**32, description="for weights, dropout and sample order")
    eval_interval: int = Field(default=1000, gt=0, description="steps between validations")
    eval_iters: int = Field(default=100, ge=0, description="global batches in a validation")
    skip_train: bool = Field(default=False, description="only validate and test")
    exit_interval: int | None = Field(default=None, gt=0, description="save and exit at a multiple of this step")
    log_interval: int = Field(default=100, gt=0, description="steps between log lines")
    metrics_file: Path | None = Field(default=None, description="append JSON Lines to this file")
    dry_run: bool = Field(default=False, description="check everything, print the layout and exit")
    world_size: int | None = Field(default=None, gt=0, description="ranks that --dry-run assumes")

    @model_validator(mode="after")
    def _check(self) -> "RunConfig":
        at_most_one(self, "train_iters", "train_samples")
        if not (self.train_iters or self.train_samples or self.skip_train):
            raise ValueError("The run has no length. Give --train-iters or --train-samples.")
        if self.skip_train and not self.eval_iters:
            raise ValueError("--skip-train with --eval-iters 0 leaves nothing to do. Raise --eval-iters.")
        if self.world_size and not self.dry_run:
            raise ValueError("--world-size goes with --dry-run. A real run takes its size from torchrun.")
        return self


class TimingConfig(Section):
    """Where time goes"""

    log_throughput: bool = Field(default=False, description="log TFLOP/s and model FLOPs utilisation")
    peak_tflops: float | None = Field(
        default=None, gt=0, description="this node's rate for each device (default: its data sheet's, or measured)"
    )
    profile: bool = Field(default=False, description="write a Chrome trace of some steps")
    profile_step_start: int = Field(default=10, ge=0, description="steps before the trace starts")
    profile_step_end: int = Field(default=12, gt=0, description="steps before it ends")
    profile_ranks: list[int] = Field(default=[0], description="the ranks to trace (default: 0)")
    profile_dir: Path = Field(default=Path("profile"), description="folder for the traces (default: profile)")

    @model_validator(mode="after")
    def _check(self) -> "TimingConfig":
        if self.profile and self.profile_step_end <= self.profile_step_start:
            raise ValueError(f"--profile-step-end must be above --profile-step-start {self.profile_step_start}.")
        if not self.profile and (idle := sorted(name for name in self.model_fields_set if name.startswith("profile_"))):
            raise ValueError(f"{flag(idle[0])} has no effect without --profile. Add that, or drop the flag.")
        if self.peak_tflops and not self.log_throughput:
            raise ValueError("--peak-tflops has no effect without --log-throughput. Add that, or drop the flag.")
        return self


class CheckpointConfig(Section):
    """Checkpoints"""

    save: Path | None = Field(default=None, description="folder to save in")
    save_interval: int | None = Field(default=None, gt=0, description="steps between saves (default: only at the end)")
    load: str | None = Field(default=None, description="checkpoint to resume from")
    finetune: bool = Field(default=False, description="take only the weights of --load, and start at step 0")
    pretrained_checkpoint: str | None = Field(
        default=None, description="weights to start from while --load holds nothing"
    )
    use_checkpoint_args: bool = Field(
        default=False, description="take the model and tokenizer from the checkpoint; given flags win"
    )

    @model_validator(mode="after")
    def _check(self) -> "CheckpointConfig":
        if self.save_interval and not self.save:
            raise ValueError("--save-interval has nowhere to save. Give --save DIR.")
        for name in ("finetune", "use_checkpoint_args"):
            if getattr(self, name) and not (self.load or self.pretrained_checkpoint):
                raise ValueError(f"{flag(name)} needs a checkpoint. Give --load or --pretrained-checkpoint.")
        return self


class Options(Section):
    parallel: ParallelConfig
    device: DeviceConfig
    tokenizer: TokenizerConfig
    data: DataConfig
    optimizer: OptimizerConfig
    rate: RateConfig
    run: RunConfig
    timing: TimingConfig
    checkpoint: CheckpointConfig
