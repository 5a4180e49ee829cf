"""Reads the training command's flags for `plan` and `profile`: pasted whole, or only those that size the work."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megasp.checkpoint.checkpoint import Checkpoint
from megasp.checkpoint.formats import holds_checkpoint, open_checkpoint
from megasp.checkpoint.resume.model_flags import resolve_model
from megasp.config.model import ModelConfig
from megasp.config.options import Options
from megasp.config.train_flags import parse
from megasp.data.tokenizers.build import build_tokenizer
from megasp.distillation.costs import with_top_k
from megasp.layout.specs import ModelSpec
from megasp.peft.finetuning import finetuning_start, resolve_finetuning
from megasp.planner.profiles import ModelShape
from megasp.profiler.measure import model_shape
from megasp.urls import place


def parse_training_flags(argv: Sequence[str]) -> tuple[Options, ModelConfig, ModelSpec, ModelShape]:
    """Return the options, the model and the spec that training would have. No data is read, and no weights."""
    options, model_flags = parse(argv)
    start = _defining_checkpoint(options, model_flags)
    start = start and (start if start.adapter else finetuning_start(replace(start, progress=None), options))
    tokenizer_size = 0 if start else options.tokenizer.vocab_size or build_tokenizer(options.tokenizer).vocab_size
    model = resolve_model(model_flags, start, options.checkpoint.use_checkpoint_args, tokenizer_size)
    spec = resolve_finetuning(options.finetuning, model, start)[0].for_pairs(options.objective.on_pairs)
    return options, model, with_top_k(spec, options.distillation), model_shape(options, model)


def _defining_checkpoint(options: Options, model_flags: dict[str, Any]) -> Checkpoint | None:
    """Open the checkpoint that training would start from, if the model is taken from it.

    That is so with --use-checkpoint-args, for a stored adapter, and for a model that runs on the layers of
    `transformers`. Where the flags describe the model, the checkpoint need not be on this machine.
    """
    config, lora = options.checkpoint, options.finetuning
    resumes = config.load and (holds_checkpoint(place(config.load)) or not config.pretrained_checkpoint)
    name = config.load if resumes else config.pretrained_checkpoint
    if name is None:
        return None
    needed = (
        config.use_checkpoint_args
        or lora.lora_load
        or config.model_impl == "transformers"
        or "num_layers" not in model_flags
    )
    if not (needed or holds_checkpoint(place(name))):
        return None
    start = open_checkpoint(name, impl=config.model_impl, lora_base=lora.lora_base, needs_weights=False)
    has_adapter = start.adapter or lora.lora_load
    return start if config.use_checkpoint_args or has_adapter or start.model.transformers_config is not None else None
