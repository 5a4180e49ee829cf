"""Lists the flags that belong to a run, and that a resume keeps unless it is given them.

They change what is computed. Those that only choose speed, files or reports are left out, and so are the model's and
the learning rate's, which a resume checks.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from megasp.config.base import Section, validate
from megasp.config.optimizer import OptimizerConfig
from megasp.config.options import Options
from megasp.errors import ConfigError
from megasp.urls import Place

# By section of `Options`. A flag comes after those that it needs.
_KEPT = {
    "optimizer": tuple(OptimizerConfig.model_fields),
    "device": (
        *("bf16", "fp16", "loss_scale", "initial_loss_scale", "min_loss_scale", "loss_scale_window", "hysteresis"),
        *("fp8_format", "fp8_recipe", "fp8_margin", "fp8_amax_history_len", "fp8_amax_compute_algo"),
    ),
    "run": ("seed", "step_batch_size_schedule"),
    "data": (
        *("objective", "split", "dataloader_type", "eod_mask_loss", "reset_position_ids", "reset_attention_mask"),
        *("shuffle_split", "json_keys"),
        *("sft_overlong", "sft_unscored", "sft_ignore_fields", "no_sft_packing", "chat_template_kwargs"),
    ),
    "objective": ("objective", "preference_beta", "simpo_gamma", "preference_sft_weight"),
    "distillation": ("logits_load_dir", "logits_load_kd_loss_alpha"),
    "tokenizer": ("tokenizer_hf_include_special_tokens",),
    "finetuning": ("freeze",),
}
# A resume takes these from its save too, in other ways.
_ALSO_SUPPLIED = {
    "run": ("global_batch_size",),
    "data": ("chat_template",),
    "finetuning": (
        *("lora_rank", "lora_alpha", "lora_dropout", "lora_target_modules", "lora_modules_to_save"),
        *("lora_trainable_tokens", "lora_load", "quantize_base"),
    ),
}


def given_settings(options: Options) -> list[str]:
    """List the flags that are given with other values than their defaults, and that a resume would supply."""
    return [
        name
        for key, names in (*_KEPT.items(), *_ALSO_SUPPLIED.items())
        for name in getattr(options, key).model_dump(include=set(names), exclude_defaults=True)
    ]


def kept_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the kept flags from `values`, which are by field name."""
    return {name: values[name] for names in _KEPT.values() for name in names if name in values}


def settings_of(options: Options) -> dict[str, Any]:
    """Return the kept flags of a run. Defaults are included, since a later release may have others."""
    values = {name: getattr(getattr(options, section), name) for section, names in _KEPT.items() for name in names}
    return {name: str(value) if isinstance(value, Place) else value for name, value in values.items()}


def with_settings(options: Options, saved: Mapping[str, Any]) -> Options:
    """Fill the flags that were not given from `saved`. A given flag also wins over the saved ones that it excludes."""
    sections = {}
    for key, names in _KEPT.items():
        section: Section = getattr(options, key)
        for name in names:
            if name in saved and name not in section.model_fields_set and saved[name] != getattr(section, name):
                with suppress(ConfigError):
                    section = validate(type(section), section.model_dump(exclude_unset=True) | {name: saved[name]})
        sections[key] = section
    return options.model_copy(update=sections)
