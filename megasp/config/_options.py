"""The options of a training run, apart from the model. Names and defaults are Megatron-LM's."""

from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator, model_validator

from megasp.config._base import Section, flag
from megasp.config._layout_file import ContextMode, ScheduleName

TokenizerType = Literal[
    "HuggingFaceTokenizer",
    "SentencePieceTokenizer",
    "GPTSentencePieceTokenizer",
    "Llama2Tokenizer",
    "GPT2BPETokenizer",
    "NullTokenizer",
]


def _at_most_one(section: Section, *names: str) -> None:
    given = [flag(name) for name in names if getattr(section, name)]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} exclude each other. Keep one.")


class ParallelConfig(Section):
    """Layout"""

    tensor_model_parallel_size: int | None = Field(
        default=None, gt=0, description="ranks that share each layer (default: 1)"
    )
    pipeline_model_parallel_size: int | None = Field(default=None, gt=0, description="pipeline stages (default: 1)")
    sequence_parallel: bool = Field(
        default=False, description="shard the sequence over the tensor ranks between the linears"
    )
    context_parallel_size: int | None = Field(
        default=None, gt=0, description="ranks that share each sample's tokens, in attention too (default: 1)"
    )
    cp_comm_type: Literal["p2p", "a2a"] | None = Field(
        default=None, description="how they attend: p2p is ring attention (the default), and a2a is Ulysses"
    )
    ds_sequence_parallel_size: int | None = Field(
        default=None, gt=0, description="DeepSpeed's name for --context-parallel-size with Ulysses"
    )
    hetero_config: Path | None = Field(default=None, description="a YAML file that sizes each stage")
    pipeline_schedule: ScheduleName | None = Field(
        default=None, description="order of a pipeline's work (default: zero-bubble where that is faster, else 1f1b)"
    )
    num_virtual_stages_per_pipeline_rank: int | None = Field(
        default=None, gt=0, description="interleave this many chunks on each stage"
    )
    num_layers_per_virtual_pipeline_stage: int | None = Field(
        default=None, gt=0, description="interleave chunks of this many layers"
    )
    recompute_granularity: Literal["selective", "full"] | None = Field(
        default=None, description="save memory by computing again: norms and activations, or whole layers"
    )
    recompute_activations: bool = Field(default=False, description="the same as --recompute-granularity selective")
    recompute_method: Literal["uniform", "block"] | None = Field(
        default=None, description="full: all layers in runs of N (the default), or only a chunk's first N"
    )
    recompute_num_layers: int | None = Field(default=None, gt=0, description="that N (default: 1)")

    @field_validator("ds_sequence_parallel_size")
    @classmethod
    def _one_is_off(cls, size: int | None) -> int | None:
        return None if size == 1 else size

    @property
    def cp_mode(self) -> ContextMode:
        return "ulysses" if self.cp_comm_type == "a2a" or self.ds_sequence_parallel_size else "ring"

    @model_validator(mode="after")
    def _check(self) -> "ParallelConfig":
        _at_most_one(self, "num_virtual_stages_per_pipeline_rank", "num_layers_per_virtual_pipeline_stage")
        if self.recompute_activations and self.recompute_granularity == "full":
            raise ValueError("--recompute-activations means selective, not --recompute-granularity full. Keep one.")
        size = self.ds_sequence_parallel_size
        if size and (self.cp_comm_type == "p2p" or self.context_parallel_size not in (None, size)):
            raise ValueError(
                f"--ds-sequence-parallel-size {size} means --context-parallel-size {size} --cp-comm-type a2a, which "
                "the other flags contradict. Keep one form."
            )
        return self


class DeviceConfig(Section):
    """Device and precision"""

    device: Literal["cpu", "cuda"] | None = Field(default=None, description="default: cuda where there is one")
    bf16: bool = Field(default=False, description="compute in bfloat16, with fp32 masters and gradients")
    compile: bool | None = Field(default=None, description="torch.compile the regions between products (default: off)")
    distributed_timeout_minutes: float = Field(default=10, gt=0, description="longest wait for other ranks")


class TokenizerConfig(Section):
    """Tokenizer"""

    tokenizer_type: TokenizerType | None = Field(default=None, description="kind of tokenizer")
    tokenizer_model: str | None = Field(
        default=None, description="a SentencePiece file, or a Hugging Face folder, tokenizer.json or hub name"
    )
    vocab_file: Path | None = Field(default=None, description="GPT2BPETokenizer's vocab.json")
    merge_file: Path | None = Field(default=None, description="GPT2BPETokenizer's merges.txt")
    vocab_size: int | None = Field(default=None, gt=0, description="NullTokenizer's number of ids")
    tokenizer_hf_include_special_tokens: bool | None = Field(
        default=None,
        description="let a Hugging Face tokenizer add its own tokens, such as a leading BOS (default: to prompts only)",
    )

    @model_validator(mode="after")
    def _check(self) -> "TokenizerConfig":
        if self.tokenizer_hf_include_special_tokens and self.tokenizer_type not in (None, "HuggingFaceTokenizer"):
            raise ValueError(f"--tokenizer-hf-include-special-tokens does nothing for {self.tokenizer_type}. Drop it.")
        return self


class DataConfig(Section):
    """Data"""

    seq_length: int = Field(gt=0, description="tokens in a sample")
    data_path: list[str] = Field(default=[], description="PREFIX..., or WEIGHT PREFIX pairs to blend")
    mock_data: bool = Field(default=False, description="train on generated tokens")
    split: str = Field(default="969,30,1", description="shares of training, validation and test documents")
    eod_mask_loss: bool = Field(default=False, description="do not score the token after a document's end")
    reset_position_ids: bool = Field(default=False, description="count positions from each document's start")
    reset_attention_mask: bool = Field(default=False, description="let a token see only its own document")
    data_cache_path: Path | None = Field(
        default=None, description="keep sample orders in this folder, where ranks share them"
    )

    @model_validator(mode="after")
    def _check(self) -> "DataConfig":
        _at_most_one(self, "data_path", "mock_data")
        if not (self.data_path or self.mock_data):
            raise ValueError("There is nothing to train on. Give --data-path PREFIX or --mock-data.")
        return self


class OptimizerConfig(Section):
    """AdamW"""

    weight_decay: float = Field(default=0.01, ge=0, description="decay of all but norms and biases")
    adam_beta1: float = Field(default=0.9, ge=0, lt=1, description="decay of the first moment")
    adam_beta2: float = Field(default=0.999, ge=0, lt=1, description="decay of the second moment")
    adam_eps: float = Field(default=1e-8, gt=0, description="added to the update's denominator")
    clip_grad: float = Field(default=1.0, ge=0, description="largest gradient norm; 0 for no limit")


class RateConfig(Section):
    """Learning rate"""

    lr: float | None = Field(default=None, ge=0, description="peak rate")
    min_lr: float = Field(default=0.0, ge=0, description="rate at the end of the decay")
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"] = Field(
        default="linear", description="shape of the decay"
    )
    lr_decay_iters: int | None = Field(default=None, gt=0, description="end of the decay (default: the run's)")
    lr_decay_samples: int | None = Field(default=None, gt=0, description="the same, in samples")
    lr_warmup_iters: int = Field(default=0, ge=0, description="length of the linear warm-up")
    lr_warmup_samples: int = Field(default=0, ge=0, description="the same, in samples")
    lr_warmup_fraction: float = Field(default=0.0, ge=0, lt=1, description="the same, as a share of the decay")
    lr_warmup_init: float = Field(default=0.0, ge=0, description="rate at the start of the warm-up")
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine", "minus_sqrt"] = Field(
        default="exponential", description="shape of WSD's tail"
    )
    lr_wsd_decay_iters: int | None = Field(default=None, gt=0, description="length of WSD's tail")
    lr_wsd_decay_samples: int | None = Field(default=None, gt=0, description="the same, in samples")

    @model_validator(mode="after")
    def _check(self) -> "RateConfig":
        _at_most_one(self, "lr_decay_iters", "lr_decay_samples")
        _at_most_one(self, "lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction")
        _at_most_one(self, "lr_wsd_decay_iters", "lr_wsd_decay_samples")
        if (self.lr_decay_style == "WSD") != bool(self.lr_wsd_decay_iters or self.lr_wsd_decay_samples):
            raise ValueError(
                "--lr-decay-style WSD goes with --lr-wsd-decay-iters or --lr-wsd-decay-samples. Give both or neither."
            )
        if "lr_wsd_decay_style" in self.model_fields_set and self.lr_decay_style != "WSD":
            raise ValueError("--lr-wsd-decay-style has no effect without --lr-decay-style WSD. Add that, or drop it.")
        for name in ("min_lr", "lr_warmup_init"):
            if self.lr is not None and getattr(self, name) > self.lr:
                raise ValueError(f"{flag(name)} {getattr(self, name)} is above --lr {self.lr}. Lower it.")
        return self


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
        _at_most_one(self, "train_iters", "train_samples")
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
