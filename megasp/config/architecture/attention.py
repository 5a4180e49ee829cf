"""Declares the part of `ModelConfig` for sinks and for latent, gated and linear attention, under Megatron's names."""

from typing import Literal

from pydantic import Field, field_validator

from megasp.config.architecture.layer_patterns import LayerPattern
from megasp.config.base import WIDEST, Section

SoftmaxType = Literal["vanilla", "off-by-one", "learnable"]

_LATENT_FIELDS = (
    *("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"),
    *("latent_down_bias", "latent_norm_epsilon", "latent_rope_interleaved"),
)
DELTA_NET_SIZES = (
    *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    "linear_conv_kernel_dim",
)


class AttentionFields(Section):
    softmax_type: SoftmaxType = Field(
        default="vanilla", description="add an attention sink to each head's softmax: a logit of 0, or a learned one"
    )
    multi_latent_attention: bool = Field(
        default=False, description="DeepSeek's attention (MLA), in which --qk-layernorm normalises the latents"
    )
    q_lora_rank: int | None = Field(
        default=None, gt=0, le=WIDEST, description="width of MLA's latent of the queries (default: they have none)"
    )
    kv_lora_rank: int = Field(default=32, gt=0, le=WIDEST, description="width of its latent of the keys and values")
    qk_head_dim: int = Field(
        default=128, gt=0, le=WIDEST, description="channels of its query and key heads that RoPE leaves alone"
    )
    qk_pos_emb_head_dim: int = Field(default=64, gt=0, le=WIDEST, description="their further channels, for RoPE")
    v_head_dim: int = Field(default=128, gt=0, le=WIDEST, description="size of its value heads")
    rope_type: Literal["rope", "yarn"] | None = Field(
        default=None, description="whether MLA reads YaRN's flags, such as --rotary-scaling-factor (default: yarn)"
    )
    attention_output_gate: bool = Field(
        default=False, description="multiply each head's output by a sigmoid gate, which is projected with its query"
    )
    experimental_attention_variant: Literal["gated_delta_net", "gdn"] | None = Field(
        default=None, description="use Gated DeltaNet, under either name, in the layers of --linear-attention-freq"
    )
    linear_attention_freq: LayerPattern | None = Field(
        default=None, description="softmax attention only in every Nth layer, or where a list such as [1,1,1,0]*8 has 0"
    )
    linear_num_key_heads: int = Field(default=16, gt=0, le=WIDEST, description="Gated DeltaNet's query and key heads")
    linear_num_value_heads: int = Field(
        default=32, gt=0, le=WIDEST, description="its value heads, a multiple of those; each has a state"
    )
    linear_key_head_dim: int = Field(default=128, gt=0, le=WIDEST, description="size of its query and key heads")
    linear_value_head_dim: int = Field(default=128, gt=0, le=WIDEST, description="size of its value heads")
    linear_conv_kernel_dim: int = Field(default=4, gt=0, le=64, description="tokens that its convolution spans")
    # Only a Hugging Face config sets these, where it differs from Megatron's MLA.
    latent_down_bias: bool = False  # On the projections to the latents. MLA does not read `qkv_bias`.
    latent_norm_epsilon: float | None = Field(default=None, gt=0)  # In place of `norm_epsilon`, for the latents' norms.
    latent_rope_interleaved: bool = True  # RoPE pairs neighbouring channels.

    @property
    def latent_reads_yarn(self) -> bool:
        return self.multi_latent_attention and self.rope_type != "rope"

    def unused_attention_fields(self) -> dict[str, str]:
        """Map each of these fields that has no effect in this model to the flag that would give it one."""
        unused = {}
        if not self.experimental_attention_variant:
            unused = dict.fromkeys((*DELTA_NET_SIZES, "linear_attention_freq"), "--experimental-attention-variant gdn")
        if not self.multi_latent_attention:
            return unused | dict.fromkeys(_LATENT_FIELDS, "--multi-latent-attention")
        return unused | {"qkv_bias": "no --multi-latent-attention"}

    def check_linear_attention(self) -> None:
        """Raise `ValueError` if the flags of Gated DeltaNet describe no model."""
        if not self.experimental_attention_variant:
            return
        if self.linear_attention_freq is None:
            raise ValueError(
                "--experimental-attention-variant needs its layers. Give --linear-attention-freq; Qwen3.5 has 4."
            )
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError(
                f"{self.linear_num_value_heads} value heads do not fall into {self.linear_num_key_heads} equal groups. "
                "Make --linear-num-key-heads a divisor of --linear-num-value-heads."
            )

    @field_validator("experimental_attention_variant")
    @classmethod
    def _use_the_long_name(cls, variant: str | None) -> str | None:
        return variant and "gated_delta_net"
