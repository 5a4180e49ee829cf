"""The `ModelSpec` of a `transformers` model: its own modules, and megasp's output head."""

import math
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from megasp.config.model import ModelConfig
from megasp.families.family import HFConfig
from megasp.layout.specs import HeadSpec, ModelSpec, ParamSpec
from megasp.transformers_model.backends import choose_backends
from megasp.transformers_model.comparison import Comparison
from megasp.transformers_model.library import Backends, Unsupported, describe, for_training, quiet, size_of
from megasp.transformers_model.module_spec import ModuleSpec
from megasp.transformers_model.placeholders import as_layer_output, placeholder_model, replace_forward
from megasp.transformers_model.stage import TransformersStage
from megasp.transformers_model.structure import Structure, layer_input, structure_of

_EXPERTS_CHOSEN_KEYS = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_top_k", "moe_k")


def transformers_spec(config: ModelConfig) -> ModelSpec:
    """Raises `Unsupported` for a model whose stages would not compute what its own forward pass does."""
    assert config.transformers_config is not None
    structure = structure_of(config.transformers_config)
    _check_miniature(structure)
    settings = for_training(config.transformers_config, config.attention_dropout)
    return _spec(settings, structure, config.num_attention_heads, config.kv_channels)


def miniature_comparison(structure: Structure) -> Comparison:
    """For more checks than `transformers_spec` makes."""
    return Comparison(_spec(structure.miniature, structure), structure)


@lru_cache(maxsize=8)
def _check_miniature(structure: Structure) -> None:
    comparison = miniature_comparison(structure)
    comparison.check_own_forward()
    comparison.check_stages()


def _spec(settings: HFConfig, structure: Structure, heads: int = 0, head_size: int = 0) -> ModelSpec:
    """For the model or its miniature. The heads only enter attention's cost."""
    model = placeholder_model(settings, Backends(), torch.device("cpu"), torch.float32)
    head = model.get_submodule(structure.head)
    embedding_name, head_name, bias_name = f"{structure.embedding}.weight", f"{structure.head}.weight", None
    if head.bias is not None:
        bias_name = structure.aliases.get(f"{structure.head}.bias", f"{structure.head}.bias")

    before: list[ParamSpec] = []
    after: list[ParamSpec] = []
    layers: list[list[ParamSpec]] = [[] for _ in structure.output_lengths]
    for name, tensor in model.state_dict().items():
        if name in structure.aliases or name in (head_name, bias_name):
            continue
        block, local_name = after if name in structure.after_layers else before, name
        if name.startswith(f"{structure.layers}."):
            number, _, local_name = name.removeprefix(f"{structure.layers}.").partition(".")
            block = layers[int(number)]
        if not tensor.is_floating_point():
            raise Unsupported(settings, f"it stores {name} as {tensor.dtype}, and checkpoints hold only floats")
        block.append(ParamSpec(local_name, tuple(tensor.shape) or (1,), frozen=name not in structure.trained))

    backends, text_config = choose_backends(structure), model.config.get_text_config()
    experts_chosen = size_of(text_config, *_EXPERTS_CHOSEN_KEYS) or 0
    layer_specs = (
        ModuleSpec(
            own_params=tuple(params),
            attention_heads=heads if number in structure.attention_layers else 0,
            head_size=head_size,
            keeps_scores=backends.attention == "eager",
            experts_chosen=experts_chosen,
        )
        for number, params in enumerate(layers)
    )
    scale, softcap = _logit_transform(model, structure, settings)
    return ModelSpec(
        hidden_size=head.in_features,
        vocab_size=head.out_features,
        embedding=ModuleSpec(tuple(before)),
        layers=tuple(layer_specs),
        final_norm=ModuleSpec(tuple(after)),
        head=HeadSpec(head_name, head_name in structure.aliases, bias_name, scale, softcap),
        embedding_name=embedding_name,
        layer_prefix=structure.layers,
        final_norm_prefix="",
        build_stage=partial(TransformersStage, settings=settings, structure=structure, backends=backends),
    )


def _logit_transform(model: Any, structure: Structure, settings: HFConfig) -> tuple[float, float | None]:
    """The scale and the cap that the placeholder `model` applies after its head, found by feeding it known values.

    They may depend on the widths, so the miniature cannot tell.
    """
    head = model.get_submodule(structure.head)
    for number, layer in enumerate(model.get_submodule(structure.layers)):
        replace_forward(layer, partial(_pass_through, number, structure))
    tiny, huge = 2.0**-20, 2.0**40
    values = torch.linspace(-50, 50, head.out_features, dtype=torch.float64).repeat(1, 3, 1)
    values[0, 0], values[0, 1] = tiny, huge
    replace_forward(head, lambda _: values.clone())
    try:
        with torch.no_grad(), quiet():
            logits = model(input_ids=torch.zeros(1, 3, dtype=torch.int64), use_cache=False).logits.double()
    except Exception as error:
        raise Unsupported(settings, f"its layers pass on more than one activation ({describe(error)})") from error
    scale = float(f"{logits[0, 0, 0].item() / tiny:.12g}")  # Without rounding errors, so that 1 is exactly 1.
    limit = logits[0, 1, 0].item()
    softcap = None if math.isclose(limit, scale * huge, rel_tol=1e-5) else limit
    expected = softcap * torch.tanh(values * scale / softcap) if softcap else values * scale
    if logits.shape != values.shape or not torch.allclose(logits, expected, rtol=1e-5, atol=1e-6):
        raise Unsupported(settings, "it changes its logits by more than a scale and a soft cap")
    return scale, softcap


def _pass_through(number: int, structure: Structure, *args: Any, **kwargs: Any) -> Tensor:
    return as_layer_output(layer_input(args, kwargs), number, structure)
