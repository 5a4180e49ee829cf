"""Converts Hugging Face's `config.json` to and from `ModelConfig`, for any family."""

from megasp.config.base import validate
from megasp.config.model import RECIPE_FIELDS, ModelConfig
from megasp.errors import ConfigError
from megasp.families.family import Family, HFConfig
from megasp.families.registry import families, family_of, spec_name
from megasp.urls import Place

_ROPE_KEYS = ("rope_theta", "rope_local_base_freq", "rope_scaling", "rope_parameters", "partial_rotary_factor")
_SHARED_WITH_TEXT = ("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype")


def native_family(config: HFConfig, path: Place | str) -> Family:
    if family := family_of(config.get("model_type")):
        return family
    raise ConfigError(
        f"{path}: model_type is {config.get('model_type')!r}, but megasp has its own blocks only for "
        f"{', '.join(sorted(family.model_type for family in families()))}. Use --model-impl transformers."
    )


def text_config(config: HFConfig, path: Place | str) -> HFConfig:
    """Return the config itself or, of a native family's multimodal model, that of its text model alone."""
    family = native_family(config, path)
    if config["model_type"] == family.model_type or family.multimodal is None:
        return config
    text = inner_config(config, path, family.model_type)
    return {key: value for key, value in text.items() if key not in family.multimodal.unread_keys}


def inner_config(config: HFConfig, path: Place | str, default_type: str) -> HFConfig:
    """Return a multimodal model's `text_config` as a config of its own, with the outer keys that apply to it."""
    if not isinstance(text := config.get("text_config") or {}, dict):
        raise ConfigError(f"{path}: text_config should be an object. Repair the file or fetch it again.")
    shared = {key: config[key] for key in (*_SHARED_WITH_TEXT, "quantization_config") if config.get(key) is not None}
    text = {"model_type": default_type} | text | shared
    family = family_of(text["model_type"])
    return text | {"architectures": [family.architecture]} if family else text


def import_config(config: HFConfig, path: Place | str) -> ModelConfig:
    """Read the model that the content of a config.json describes. `path` names the config in messages."""
    family = native_family(config, path)
    try:
        config = family.normalised(text_config(config, path))
        fields = family.read(config)
    except ConfigError as error:
        advice = " Or use --model-impl transformers." if "own blocks lack" in str(error) else ""
        raise ConfigError(f"{path}: {error}{advice}") from None
    if spec := type(family).spec:
        fields["spec"] = spec_name(spec)

    def key_at(place: tuple[int | str, ...]) -> str:
        return f"{path}: {family.keys.get(str(place[0]), place[0])}" if place else str(path)

    model = validate(ModelConfig, {name: value for name, value in fields.items() if value is not None}, key_at)
    return model.model_copy(update=family.balance_fields(config, model))


def as_exported(model: ModelConfig) -> ModelConfig:
    """Return `model` with the expert bias that every family with sigmoid scores has.

    One of zeros leaves the function as it is.
    """
    has_sigmoid = bool(model.num_experts) and model.moe_router_score_function == "sigmoid"
    return model.model_copy(update={"moe_router_enable_expert_bias": True}) if has_sigmoid else model


def export_config(model: ModelConfig) -> HFConfig:
    """Return the config of the first family that computes the same function."""
    model, misfits = as_exported(model), {}
    for family in families():
        if not family.is_candidate(model):
            continue
        config = family.write(model)
        try:
            misfits[family.model_type] = [
                *_mismatched_fields(config, model),
                *filter(None, [family.export_unsupported_reason(model)]),
            ]
        except ConfigError:
            continue
        if not misfits[family.model_type]:
            return config
    nearest = min(misfits, key=lambda model_type: len(misfits[model_type]), default=None)
    detail = f" The nearest, {nearest}, cannot have {', '.join(misfits[nearest])}." if nearest else ""
    raise ConfigError(
        f"No family of Hugging Face's that megasp knows describes this model.{detail} Use --saver megasp."
    )


def amend_config(config: HFConfig, model: ModelConfig) -> HFConfig | None:
    """Write into an imported `config` what has changed since in the model's function.

    Return None if it cannot express that.
    """
    if (family := family_of(config["model_type"])) is None:
        return None
    imported = import_config(config, family.model_type)
    recipe = {name: getattr(imported, name) for name in RECIPE_FIELDS}
    before, after = family.write(imported), family.write(model.model_copy(update=recipe))
    changed = {key for key in before | after if before.get(key) != after.get(key)}
    if not changed.isdisjoint(_ROPE_KEYS):  # An older form that stayed could override the new one.
        changed.update(_ROPE_KEYS)
    if "sliding_window" in changed:
        changed.add("layer_types")
    amended = {key: value for key, value in config.items() if key not in changed}
    amended |= {key: value for key, value in after.items() if key in changed}
    try:
        return None if _mismatched_fields(amended, model) else amended
    except ConfigError:
        return None


def _mismatched_fields(config: HFConfig, model: ModelConfig) -> list[str]:
    described = import_config(config, config["model_type"]).architecture_fields()
    return [
        f"{name} = {value}"
        for name, value in model.architecture_fields().items()
        if described.get(name, value) != value
    ]
