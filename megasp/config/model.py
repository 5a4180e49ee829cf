"""The model's definition. Checkpoints store it, so a new field needs a default that changes nothing."""

import re
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from megasp.config.base import Section
from megasp.config.data import MOST_IDS, MOST_POSITIONS

_MOST_LAYERS = 10_000
_MOST_HEADS = 2**16
_WIDEST = 2**24


def _default_ffn_size(values: dict[str, Any]) -> int:
    width = 4 * values.get("hidden_size", 1)
    return max(64, width * 2 // 3 // 64 * 64) if values["swiglu"] else width


def _default_head_size(values: dict[str, Any]) -> int:
    return values.get("hidden_size", 1) // values.get("num_attention_heads", 1)


class ModelConfig(Section):
    """Model"""

    num_layers: int = Field(gt=0, le=_MOST_LAYERS, description="transformer layers")
    hidden_size: int = Field(gt=0, le=_WIDEST, description="width of the residual stream")
    num_attention_heads: int = Field(gt=0, le=_MOST_HEADS, description="query heads")
    num_query_groups: int = Field(
        default_factory=lambda values: values.get("num_attention_heads", 1),
        gt=0,
        description="KV heads, with --group-query-attention",
    )
    kv_channels: int = Field(
        default_factory=_default_head_size,
        gt=0,
        le=_WIDEST,
        description="size of a head (default: hidden size / heads)",
    )
    swiglu: bool = Field(default=False, description="a gated SiLU MLP in place of GELU")
    ffn_hidden_size: int = Field(
        default_factory=_default_ffn_size,
        gt=0,
        le=_WIDEST,
        description="MLP width (default: 4 x hidden size, or two thirds of that with --swiglu)",
    )
    vocab_size: int = Field(gt=0, le=MOST_IDS, description="rows of the embedding (default: the tokenizer's size)")
    max_position_embeddings: int = Field(gt=0, le=MOST_POSITIONS, description="the longest sequence")
    position_embedding_type: Literal["learned_absolute", "rope"] = Field(
        default="learned_absolute", description="how the model sees positions"
    )
    rotary_base: float = Field(default=10000.0, gt=0, description="base of the rotary frequencies")
    rotary_percent: float = Field(default=1.0, gt=0, le=1, description="share of each head that is rotated")
    use_rope_scaling: bool = Field(default=False, description="stretch the low frequencies as Llama 3 does")
    rope_scaling_factor: float = Field(default=8.0, gt=0, description="how far they are stretched")
    rope_low_freq_factor: float = Field(
        default=1.0, gt=0, description="turns in the original context below which the stretch is full"
    )
    rope_high_freq_factor: float = Field(
        default=4.0, gt=0, description="turns in the original context above which there is none"
    )
    rope_original_context: int = Field(default=8192, gt=0, description="the context before stretching")
    normalization: Literal["LayerNorm", "RMSNorm"] = Field(default="LayerNorm", description="kind of norm")
    norm_epsilon: float = Field(default=1e-5, gt=0, description="added to the norms' variance")
    qk_layernorm: bool = Field(default=False, description="normalise each query and key head")
    window_size: tuple[int, int] | None = Field(
        default=None, description="a sliding window: with N,0 a token sees itself and the N before it"
    )
    untie_embeddings_and_output_weights: bool = Field(
        default=False, description="give the output head weights of its own"
    )
    hidden_dropout: float = Field(
        default=0.1, ge=0, lt=1, description="dropout on the embeddings and on each residual branch"
    )
    attention_dropout: float = Field(default=0.1, ge=0, lt=1, description="dropout on attention weights")
    init_method_std: float = Field(default=0.02, gt=0, description="standard deviation of initial weights")
    # Megatron's switches set these several at a time, so they have no description and no flag.
    qkv_bias: bool = True
    proj_bias: bool = True
    mlp_bias: bool = True
    tanh_gelu: bool = True

    @property
    def tied(self) -> bool:
        return not self.untie_embeddings_and_output_weights

    @property
    def rotary_size(self) -> int:
        """Channels of each head that are rotated."""
        return int(self.kv_channels * self.rotary_percent) if self.position_embedding_type == "rope" else 0

    @property
    def window(self) -> int | None:
        """The most earlier tokens that a token sees."""
        return self.window_size[0] if self.window_size else None

    def function(self) -> dict[str, Any]:
        """The fields that decide what a given set of weights computes."""
        unused = {"hidden_dropout", "attention_dropout", "init_method_std"}
        if self.swiglu:
            unused.add("tanh_gelu")
        if self.rotary_size:
            unused.add("max_position_embeddings")
        else:
            unused |= {"rotary_base", "rotary_percent", "use_rope_scaling"}
        if not (self.rotary_size and self.use_rope_scaling):
            unused |= {name for name in type(self).model_fields if name.startswith("rope_")}
        return self.model_dump(exclude=unused)

    @field_validator("window_size", mode="before")
    @classmethod
    def _read_window(cls, value: Any) -> Any:
        if value is None:
            return None
        if not (found := re.fullmatch(r"[(\[]? *(\d+) *, *0 *[)\]]?", str(value))):
            raise ValueError(f"{value} is not a causal window. Write N,0 for a token and the N before it.")
        return int(found[1]), 0

    @model_validator(mode="after")
    def _check(self) -> "ModelConfig":
        heads = self.num_attention_heads
        if self.hidden_size % heads and "kv_channels" not in self.model_fields_set:
            raise ValueError(
                f"--hidden-size {self.hidden_size} is not a multiple of {heads} heads, so the size of a head "
                "is unclear. Give it with --kv-channels."
            )
        if heads % self.num_query_groups:
            raise ValueError(
                f"{heads} query heads do not fall into {self.num_query_groups} equal groups. "
                "Make --num-query-groups a divisor of --num-attention-heads."
            )
        if self.position_embedding_type == "rope" and (self.rotary_size % 2 or not self.rotary_size):
            raise ValueError(
                f"Rotary positions turn pairs of channels, but {self.rotary_size} of each head's would be "
                "rotated. Change --kv-channels or --rotary-percent."
            )
        if self.rope_high_freq_factor <= self.rope_low_freq_factor:
            raise ValueError("--rope-high-freq-factor must be above --rope-low-freq-factor.")
        return self
