"""Hugging Face's `config.json` to and from our model, for gpt2, llama, mistral, qwen2 and qwen3."""

import warnings
from pathlib import Path
from typing import Any

from megasp.config.base import ConfigError, validate
from megasp.config.model import ModelConfig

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
_GPT2_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
# What a family takes for a key that is absent. A key that is null takes the default above.
_LLAMA_ABSENT = {"vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_QWEN_ABSENT = _LLAMA_ABSENT | {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768}
_QWEN_ABSENT |= {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_ABSENT: dict[str, dict[str, Any]] = {
    "gpt2": {},
    "llama": _LLAMA_ABSENT | {"intermediate_size": 11008, "max_position_embeddings": 2048},
    "mistral": _LLAMA_ABSENT
    | {"intermediate_size": 14336, "max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN_ABSENT,
    "qwen3": _QWEN_ABSENT | {"head_dim": 128},
}
_LLAMA3_SCALING = {
    "rope_scaling_factor": "factor",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
    "rope_original_context": "original_max_position_embeddings",
}
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_python_tanh", "gelu_accurate")
_EXACT_GELUS = ("gelu", "gelu_python")
# The values that we can run, of the keys that change a family's arithmetic. The first is their default.
_SUPPORTED: dict[str, tuple[object, ...]] = {"is_causal": (True,), "quantization_config": (None, {})}
_GPT2_SUPPORTED = _SUPPORTED | {
    "activation_function": (*_TANH_GELUS, *_EXACT_GELUS),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}
_LLAMA_SUPPORTED = _SUPPORTED | {
    "hidden_act": ("silu", "swish"),
    "rope_type": ("default", "llama3"),
    "partial_rotary_factor": (1,),
}
_ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")


def import_config(config: dict[str, Any], path: Path | str) -> ModelConfig:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in ARCHITECTURES:
        raise ConfigError(f"{path}: model_type is {family!r}, but megasp converts {', '.join(ARCHITECTURES)}.")
    config = _ABSENT[family] | config
    if family == "gpt2":
        config |= {key: config[alias] for alias, key in _GPT2_ALIASES.items() if alias in config}
    else:
        config |= _rope_settings(config, path)
    config = {key: value for key, value in config.items() if value is not None}
    if not config.get("initializer_range"):  # The weights are loaded, so 0 does no harm there.
        config.pop("initializer_range", None)
    for key, supported in (_GPT2_SUPPORTED if family == "gpt2" else _LLAMA_SUPPORTED).items():
        if config.get(key, supported[0]) not in supported:
            raise ConfigError(
                f"{path}: {key} is {config[key]!r:.60}, which megasp lacks. "
                f"It runs models with {' or '.join(map(repr, supported))} there."
            )
    table = _GPT2 if family == "gpt2" else _LLAMA
    values = {ours: config.get(theirs, default) for ours, (theirs, default) in table.items()}
    values["untie_embeddings_and_output_weights"] = not config.get("tie_word_embeddings", family == "gpt2")
    if family == "gpt2":
        values["tanh_gelu"] = config.get("activation_function") not in _EXACT_GELUS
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
        }
        if config.get("rope_type") == "llama3":
            values["use_rope_scaling"] = True
            values |= {ours: config.get(theirs) for ours, theirs in _LLAMA3_SCALING.items()}

    def name(place: tuple[int | str, ...]) -> str:
        return f"{path}: {table.get(str(place[0]), place)[0]}" if place else str(path)

    model = validate(ModelConfig, {key: value for key, value in values.items() if value is not None}, name)
    window = _window(config, model, path)  # It counts the token itself.
    return model.model_copy(update={"window_size": (window - 1, 0)}) if window else model


def _rope_settings(config: dict[str, Any], path: Path | str) -> dict[str, Any]:
    """As keys of the config itself. transformers 4 writes rope_theta and rope_scaling, and 5 rope_parameters."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(key) or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise ConfigError(f"{path}: {key} is {rope!r:.60}, but megasp reads one set of settings for all layers.")
    kind = rope.get("rope_type", rope.get("type"))
    unscaled = kind in ("linear", "yarn") and rope.get("factor") == 1 and rope.get("attention_factor") in (None, 1)
    if unscaled or kind == "dynamic":  # That acts only beyond max_position_embeddings, where megasp never goes.
        kind = "default"
    context = "original_max_position_embeddings"
    original = config.get(context) or rope.get(context) or config["max_position_embeddings"]
    return rope | {"rope_type": kind, context: original}


def _window(config: dict[str, Any], model: ModelConfig, path: Path | str) -> int | None:
    """The sliding window of all layers. GPT-2 and Llama have none, whatever their config says."""
    family, window = config["model_type"], config.get("sliding_window")
    is_qwen = family.startswith("qwen")
    if window is None or not (family == "mistral" or (is_qwen and config.get("use_sliding_window"))):
        return None
    first = config.get("max_window_layers", 0) if is_qwen else 0  # The first layer that has it.
    if type(window) is not int or window < 1 or type(first) is not int:
        raise ConfigError(
            f"{path}: sliding_window is {window!r:.60} from layer {first!r:.60} on, but should be a number of "
            "tokens, or null."
        )
    if kinds := config.get("layer_types"):
        sliding, full = "sliding_attention" in kinds, "full_attention" in kinds
    else:
        sliding, full = first < model.num_layers, first > 0
    if sliding and full and window < model.max_position_embeddings:  # A wider one hides nothing.
        key = "layer_types" if kinds else "max_window_layers"
        raise ConfigError(f"{path}: {key} mixes full_attention and sliding_attention, which megasp lacks.")
    return window if sliding and not full else None


def amend_config(config: dict[str, Any], model: ModelConfig) -> dict[str, Any] | None:
    """An imported `config`, with what has changed since in the function. None if its family cannot have that."""
    family = config["model_type"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The import gave them.
        imported = import_config(config, family)
        recipe = {name: getattr(imported, name) for name in ("hidden_dropout", "attention_dropout", "init_method_std")}
        before, after = _describe(imported, family), _describe(model.model_copy(update=recipe), family)
        changed = [key for key in before | after if before.get(key) != after.get(key)]
        amended = {key: value for key, value in config.items() if key not in changed}
        amended |= {key: after[key] for key in changed if key in after}
        if any(key in _ROPE_KEYS for key in changed):  # The old form could override the new.
            amended = {key: value for key, value in amended.items() if key not in _ROPE_KEYS}
            amended |= {key: after[key] for key in _ROPE_KEYS if key in after}
        if "sliding_window" in changed:
            amended.pop("layer_types", None)
        try:
            return None if _misfits(amended, model) else amended
        except ConfigError:
            return None


def _misfits(config: dict[str, Any], model: ModelConfig) -> list[str]:
    got = import_config(config, config["model_type"]).function()
    return [f"{key} = {value}" for key, value in model.function().items() if got.get(key, value) != value]


def export_config(model: ModelConfig) -> dict[str, Any]:
    """The config of the first family that computes the same function."""
    misfits = {}
    for family in ARCHITECTURES:
        config = _describe(model, family)
        try:
            misfits[family] = _misfits(config, model)
        except ConfigError:
            continue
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
    if family != "llama":
        config["sliding_window"] = None if model.window is None else model.window + 1
    if family.startswith("qwen") and model.window is not None:
        config |= {"use_sliding_window": True, "max_window_layers": 0}
    if family == "llama":
        config["mlp_bias"] = model.mlp_bias
    if model.use_rope_scaling:  # In the form of transformers 4, which 5 reads too.
        scaling = {theirs: getattr(model, ours) for ours, theirs in _LLAMA3_SCALING.items()}
        config["rope_scaling"] = {"rope_type": "llama3", **scaling}
    return config
