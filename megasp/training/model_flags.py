"""The model that the flags and a checkpoint describe together. The planner uses this, so it imports no torch."""

from typing import TYPE_CHECKING, Any

from megasp.config.base import ConfigError, flag, validate
from megasp.config.model import ModelConfig
from megasp.layout.parameters import model_weights

if TYPE_CHECKING:
    from megasp.checkpoint.checkpoint import Checkpoint


def resolve_model(given: dict[str, Any], start: "Checkpoint | None", inherit: bool, tokenizer_size: int) -> ModelConfig:
    """Build the model from the flags that were `given`, over the checkpoint's if `inherit`."""
    given = dict(given)
    grouped = given.pop("group_query_attention", False)
    base = start.model.model_dump() if start and inherit else {}
    base.setdefault("vocab_size", start.model.vocab_size if start else tokenizer_size)
    if grouped:
        base.setdefault("num_query_groups", 1)
    model = validate(ModelConfig, base | given)
    if model.num_query_groups != model.num_attention_heads and not (grouped or inherit):
        raise ConfigError("--num-query-groups goes with --group-query-attention. Add that, or drop both.")
    for name, value in given.items():
        idle = ("rope_" in name or "rotary_" in name) and name not in model.function()
        if idle and value != ModelConfig.model_fields[name].default:
            needs = "--use-rope-scaling" if model.rotary_size else "--position-embedding-type rope"
            raise ConfigError(f"{flag(name)} has no effect without {needs}. Add that, or drop the flag.")
    if model.vocab_size < tokenizer_size:
        raise ConfigError(
            f"The tokenizer has {tokenizer_size} ids, but the model has only {model.vocab_size}. "
            + ("Use the checkpoint's own tokenizer." if start else "Drop --vocab-size, or raise it.")
        )
    if start:
        _check_fit(model, start, given, inherit)
    return model


def _check_fit(model: ModelConfig, start: "Checkpoint", given: dict[str, Any], inherit: bool) -> None:
    """A flag may change what the weights compute, but a default may not, and nothing may change their shapes."""
    ours, theirs = model.function(), start.model.function()
    shapes = [{name: weight.shape for name, weight in model_weights(m).items()} for m in (model, start.model)]
    differing = [name for name in ours if name in theirs and ours[name] != theirs[name]]
    if shapes[0] == shapes[1] and model.kv_channels == start.model.kv_channels:
        differing = [name for name in differing if name not in given]
    if differing:
        details = "; ".join(f"{name} is {theirs[name]} there and {ours[name]} here" for name in differing)
        advice = "Drop" if inherit else "Give --use-checkpoint-args, and drop"
        raise ConfigError(
            f"The model does not match {start.folder}: {details}. {advice} the flags that change the weights' shapes."
        )
