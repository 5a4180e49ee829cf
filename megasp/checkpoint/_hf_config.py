"""Hugging Face's `config.json` to and from our model, for gpt2, llama, mistral, qwen2 and qwen3."""

import warnings
from pathlib import Path
from typing import Any

from megasp.config._base import ConfigError, validate
from megasp.config._model import ModelConfig

ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}

# Our field -> (their key, their default). None leaves it to our default, or to our error.
_GPT2 = {
    "num_layers": ("n_layer", 12),
    "hidden_size": ("n_embd", 768),
    "num_attention_heads": ("n_head", 12),
    "ffn_hidden_size": ("n_inner", None),
    "vocab_size": ("vocab_size", 50257),
    "max_position_embeddings": ("n_positions", 1024),
    "norm_epsilon": ("layer_norm_epsilon", 1e-5),
    "hidden_dropout": ("resid_pdrop", 0.1),
    "attention_dropout": ("attn_pdrop", 0.1),
    "init_method_std": ("initializer_range", 0.02),
}
_LLAMA = {
    "num_layers": ("num_hidden_layers", None),
    "hidden_size": ("hidden_size", None),
    "num_attention_heads": ("num_attention_heads", None),
    "num_query_groups": ("num_key_value_heads", None),
    "kv_channels": ("head_dim", None),
    "ffn_hidden_size": ("intermediate_size", None),
    "vocab_size": ("vocab_size", None),
    "max_position_embeddings": ("max_position_embeddings", None),
    "norm_epsilon": ("rms_norm_eps", 1e-6),
    "rotary_base": ("rope_theta", 10000.0),
    "attention_dropout": ("attention_dropout", 0.0),
    "init_method_std": ("initializer_range", 0.02),
}
_LLAMA3_SCALING = {
    "rope_scaling_factor": "factor",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
    "rope_original_context": "original_max_position_embeddings",
}
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
# The values that we can run, of the keys that change the arithmetic. The first is their default.
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "activation_function": (*_TANH_GELUS, "gelu"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "hidden_act": ("silu", "swish"),
    "rope_type": ("default", "llama3"),
    "partial_rotary_factor": (1,),
    "use_sliding_window": (False,),
    "quantization_config": (None,),
}


def import_config(config: dict[str, Any], path: Path | str) -> ModelConfig:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in ARCHITECTURES:
        raise ConfigError(f"{path}: model_type is {family!r}, but megasp converts {', '.join(ARCHITECTURES)}.")
    window = config.get("sliding_window", 4096) if family == "mistral" else None  # It counts the token itself.
    if window is not None and not (isinstance(window, int) and window > 0):
        raise ConfigError(f"{path}: sliding_window is {window!r:.60}, but should be a number of tokens, or null.")
    if family == "mistral" and (kinds := set(config.get("layer_types") or ())):
        if len(kinds) > 1:
            raise ConfigError(f"{path}: layer_types mixes {' and '.join(sorted(kinds))}, which megasp lacks.")
        window = None if kinds == {"full_attention"} else window
    # transformers 4 writes rope_theta and rope_scaling, and 5 writes rope_parameters.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    config = {**config, "rope_type": rope.get("type"), **rope}
    config = {key: value for key, value in config.items() if value is not None}
    for key, supported in _SUPPORTED.items():
        if config.get(key, supported[0]) not in supported:
            raise ConfigError(
                f"{path}: {key} is {config[key]!r:.60}, which megasp lacks. "
                f"It runs models with {' or '.join(map(repr, supported))} there."
            )
    table = _GPT2 if family == "gpt2" else _LLAMA
    values = {ours: config.get(theirs, default) for ours, (theirs, default) in table.items()}
    values["untie_embeddings_and_output_weights"] = not config.get("tie_word_embeddings", family == "gpt2")
    if family == "gpt2":
        values["tanh_gelu"] = config.get("activation_function") != "gelu"
        if config.get("embd_pdrop", 0.1) != values["hidden_dropout"]:
            warnings.warn(f"{path}: megasp has one hidden dropout, so resid_pdrop replaces embd_pdrop.", stacklevel=1)
    else:
        attention_bias = family in ("llama", "qwen3") and config.get("attention_bias", False)
        values |= {
            "position_embedding_type": "rope",
            "normalization": "RMSNorm",
            "swiglu": True,
            "hidden_dropout": 0.0,
            "qkv_bias": attention_bias or family == "qwen2",
            "proj_bias": attention_bias,
            "mlp_bias": family == "llama" and config.get("mlp_bias", False),
            "qk_layernorm": family == "qwen3",
            "window_size": window and (window - 1, 0),
        }
        if family == "mistral":
            values["num_query_groups"] = config.get("num_key_value_heads", 8)
        if family == "qwen3":
            values["kv_channels"] = config.get("head_dim", 128)
        if config.get("rope_type") == "llama3":
            values["use_rope_scaling"] = True
            values |= {ours: config.get(theirs) for ours, theirs in _LLAMA3_SCALING.items()}

    def name(place: tuple[int | str, ...]) -> str:
        return f"{path}: {table.get(str(place[0]), place)[0]}" if place else str(path)

    return validate(ModelConfig, {key: value for key, value in values.items() if value is not None}, name)


def export_config(model: ModelConfig) -> dict[str, Any]:
    """The config of the first family that computes the same function."""
    wanted, misfits = model.function(), {}
    for family in ARCHITECTURES:
        config = _describe(model, family)
        try:
            got = import_config(config, family).function()
        except ConfigError:
            continue
        misfits[family] = [f"{key} = {value}" for key, value in wanted.items() if got.get(key, value) != value]
        if family == "llama" and model.hidden_size % model.num_attention_heads:
            misfits[family].append("a hidden size that the heads do not divide")
        if not misfits[family]:
            return config
    nearest = min(misfits, key=lambda family: len(misfits[family]), default=None)
    detail = f" The nearest, {nearest}, cannot have {', '.join(misfits[nearest])}." if nearest else ""
    raise ConfigError(
        f"None of Hugging Face's {', '.join(ARCHITECTURES)} describes this model.{detail} Use --saver megasp."
    )


def _describe(model: ModelConfig, family: str) -> dict[str, Any]:
    config: dict[str, Any] = {"model_type": family, "architectures": [ARCHITECTURES[family]]}
    table = _GPT2 if family == "gpt2" else _LLAMA
    config |= {theirs: getattr(model, ours) for ours, (theirs, _) in table.items()}
    config["tie_word_embeddings"] = model.tied
    if family == "gpt2":
        activation = _TANH_GELUS[0] if model.tanh_gelu else "gelu"
        return config | {"activation_function": activation, "embd_pdrop": model.hidden_dropout}
    config["hidden_act"] = "silu"
    if family in ("llama", "qwen3"):
        config["attention_bias"] = model.proj_bias
    if family == "mistral":
        config["sliding_window"] = None if model.window is None else model.window + 1
    if family == "llama":
        config["mlp_bias"] = model.mlp_bias
    if model.use_rope_scaling:  # In the form of transformers 4, which 5 reads too.
        scaling = {theirs: getattr(model, ours) for ours, theirs in _LLAMA3_SCALING.items()}
        config["rope_scaling"] = {"rope_type": "llama3", **scaling}
    return config
