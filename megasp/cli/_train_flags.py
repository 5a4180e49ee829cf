"""Train a GPT or Llama model. Flags have Megatron-LM's names, meanings and defaults."""

from collections.abc import Sequence
from typing import Any

from megasp.cli._flags import Parser, build, fields_of
from megasp.config._model import ModelConfig
from megasp.config._options import Options

# Megatron's switches: what each means, and the model fields that it sets. Later ones win.
_SWITCHES: dict[str, tuple[str, dict[str, bool]]] = {
    "--group-query-attention": ("share KV heads among query heads", {"group_query_attention": True}),
    "--no-bias-gelu-fusion": ("exact GELU in place of the tanh form", {"tanh_gelu": False}),
    "--disable-bias-linear": (
        "no biases in the linears; as in Megatron, this also makes GELU exact",
        {"qkv_bias": False, "proj_bias": False, "mlp_bias": False, "tanh_gelu": False},
    ),
    "--add-qkv-bias": ("keep the biases of queries, keys and values", {"qkv_bias": True}),
}
_ALWAYS_ON = (
    "--use-distributed-optimizer",
    "--calculate-per-token-loss",
    "--use-mcore-models",
    "--use-flash-attn",
    "--overlap-grad-reduce",
    "--overlap-param-gather",
    "--use-pytorch-profiler",
)


def parse(argv: Sequence[str]) -> tuple[Options, dict[str, Any]]:
    """Return the options, and the model fields that flags set: a checkpoint may supply the others."""
    sections: dict[str, Any] = {name: field.annotation for name, field in Options.model_fields.items()}
    parser = Parser("train", __doc__, ModelConfig, *sections.values())
    for switch, (meaning, _) in _SWITCHES.items():
        parser.groups[ModelConfig].add_argument(switch, dest=switch, action="store_true", help=meaning)
    always = parser.add_argument_group("Always so, and accepted for Megatron's scripts")
    for switch in _ALWAYS_ON:
        always.add_argument(switch, action="store_true")
    given = parser.given(argv)
    model_flags = fields_of(ModelConfig, given)
    for switch, (_, fields) in _SWITCHES.items():
        model_flags |= fields if switch in given else {}
    return Options(**{name: build(section, given) for name, section in sections.items()}), model_flags
