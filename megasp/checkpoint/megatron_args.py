"""The arguments that a Megatron checkpoint stores, to and from our model."""

import warnings
from pathlib import Path
from typing import Any

from megasp.config.base import validate
from megasp.config.model import ModelConfig
from megasp.errors import ConfigError

# Stored under our field's name, and given by the flag of that name.
_SAME = (
    "num_layers",
    "hidden_size",
    "ffn_hidden_size",
    "num_attention_heads",
    "num_query_groups",
    "kv_channels",
    "max_position_embeddings",
    "position_embedding_type",
    "rotary_base",
    "rotary_percent",
    "use_rope_scaling",
    "rope_scaling_factor",
    "normalization",
    "norm_epsilon",
    "swiglu",
    "qk_layernorm",
    "window_size",
    "window_attn_skip_freq",
    "no_rope_freq",
    "rotary_scaling_factor",
    "yarn_original_max_position_embeddings",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_correction_range_round_to_int",
    "mscale",
    "mscale_all_dim",
    "untie_embeddings_and_output_weights",
    "hidden_dropout",
    "attention_dropout",
    "init_method_std",
)
# The arguments that switch on a feature which we lack.
_LACKED = {
    "num_experts": "experts",
    "multi_latent_attention": "multi-latent attention",
    "experimental_attention_variant": "another kind of attention",
    "linear_attention_type": "linear attention",
    "attention_output_gate": "gated attention",
    "softmax_scale": "a custom attention scale",
    "qk_l2_norm": "L2 norms on queries and keys",
    "rotary_interleaved": "interleaved rotary channels",
    "squared_relu": "squared ReLU",
    "quick_geglu": "quick GeGLU",
    "glu_linear_offset": "an offset in the gated MLP",
    "activation_func_clamp_value": "a clamped activation",
    "apply_residual_connection_post_layernorm": "residuals taken after the norm",
    "enable_mhc_connections": "hyper-connections",
    "use_mup": "muP's multipliers",
    "mtp_num_layers": "multi-token prediction",
    "is_hybrid_model": "Mamba layers",
    "hybrid_layer_pattern": "Mamba layers",
    "hybrid_override_pattern": "Mamba layers",
    "heterogeneous_layers_config_path": "layers of different shapes",
    "heterogeneous_layers_config_encoded_json": "layers of different shapes",
    "spec": "a custom layer spec",
    "use_legacy_models": "the models from before megatron-core",
    "retro_add_retriever": "a retriever",
}
# The values that we can run, of the arguments that choose among several. The first is their default.
_SUPPORTED = {
    "position_embedding_type": ("learned_absolute", "rope", "yarn"),
    "softmax_type": ("vanilla",),
    "ckpt_format": ("torch_dist", "torch"),
}


def import_args(args: dict[str, Any], vocab_size: int, path: Path | str) -> ModelConfig:
    args = {name: value for name, value in args.items() if value is not None}
    for name, feature in _LACKED.items():
        if args.get(name):
            raise ConfigError(f"{path} was trained with {feature} ({name} is {args[name]!r:.60}), which megasp lacks.")
    for name, supported in _SUPPORTED.items():
        if args.get(name, supported[0]) not in supported:
            raise ConfigError(
                f"{path}: {name} is {args[name]!r:.60}, which megasp lacks. It reads {' or '.join(supported)}."
            )
    values = {name: args[name] for name in _SAME if name in args}
    if "layernorm_epsilon" in args:  # The newer name.
        values["norm_epsilon"] = args["layernorm_epsilon"]
    if args.get("position_embedding_type") != "yarn":  # Megatron's YaRN does not read it.
        values["rotary_seq_len_interpolation_factor"] = args.get("rotary_seq_len_interpolation_factor", 1)
    if args.get("use_rotary_position_embeddings"):
        values["position_embedding_type"] = "rope"
    if not args.get("group_query_attention"):  # Then the count is stored as 1, and not used.
        values.pop("num_query_groups", None)
    if args.get("use_rope_scaling") and args.get("rope_scaling_factor", 8) != 8:
        warnings.warn(
            f"{path} has a rope_scaling_factor of {args['rope_scaling_factor']}. Some versions of Megatron's "
            "pretrain_gpt.py do not pass it to the model, which then uses 8. Check that yours does.",
            stacklevel=1,
        )
    bias = args.get("add_bias_linear", True)
    values |= {
        "vocab_size": vocab_size,
        "qkv_bias": bias or args.get("add_qkv_bias", False),
        "proj_bias": bias,
        "mlp_bias": bias,
        # The fused kernel and Transformer Engine's have the tanh form, and the unfused GELU is exact.
        "tanh_gelu": (bias and args.get("bias_gelu_fusion", True)) or args.get("use_te_activation_func", False),
    }
    return validate(ModelConfig, values, lambda place: f"{path}: {place[0]}" if place else str(path))


def export_args(model: ModelConfig) -> dict[str, Any]:
    """The arguments with which Megatron computes the same function."""
    if not model.is_builtin:
        kind = "blocks of its own" if model.spec else "the layers of transformers"
        raise ConfigError(f"This model has {kind}, which Megatron lacks. Use --saver hf or --saver megasp.")
    unused = {name for name in model.unused_fields() if name.startswith(("yarn_", "mscale", "rotary_scaling"))}
    unused |= {name for name in ("window_attn_skip_freq", "no_rope_freq") if getattr(model, name) is None}
    args = {name: getattr(model, name) for name in _SAME if name not in unused} | {
        "rotary_base": round(model.rotary_base),
        "group_query_attention": model.num_query_groups != model.num_attention_heads,
        "add_bias_linear": model.mlp_bias,
        "add_qkv_bias": model.qkv_bias,
        "bias_gelu_fusion": model.tanh_gelu and model.mlp_bias,
        "layernorm_epsilon": model.norm_epsilon,
    }
    if model.rope_scaling == "linear":
        args["rotary_seq_len_interpolation_factor"] = round(model.rotary_seq_len_interpolation_factor) or 1
    got = import_args(args, model.vocab_size, "The export").architecture_fields()
    if misfits := [
        f"{name} = {value}" for name, value in model.architecture_fields().items() if got.get(name, value) != value
    ]:
        raise ConfigError(
            f"Megatron's flags cannot describe this model: with its other settings, they cannot give "
            f"{', '.join(misfits)}. Use --saver hf or --saver megasp."
        )
    return args
