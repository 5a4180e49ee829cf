"""Declares the part of `ModelConfig` for layers that differ from each other or share values, as Gemma 4's do."""

from pydantic import Field

from megasp.config.base import WIDEST, Section


class LayerFields(Section):
    per_layer_input_size: int | None = Field(
        default=None, gt=0, le=WIDEST, description="give each layer an embedding of this width, which gates a branch"
    )
    num_kv_shared_layers: int = Field(
        default=0, ge=0, description="the last N layers reuse the keys and values of the last earlier one of their kind"
    )
    double_wide_mlp: bool = Field(default=False, description="give those layers twice the --ffn-hidden-size")
    global_kv_channels: int | None = Field(
        default=None, gt=0, le=WIDEST, description="size of a head in layers without a window (default: --kv-channels)"
    )
    global_num_query_groups: int | None = Field(
        default=None, gt=0, description="KV heads in those layers (default: --num-query-groups)"
    )
    global_keys_as_values: bool = Field(default=False, description="let one projection give their keys and values")
    value_norm: bool = Field(default=False, description="apply an RMSNorm without a gain to each value head")
    proportional_rotary_percent: float = Field(
        default=1.0, gt=0, le=1, description="turn only this share of RoPE's pairs, the fastest, at unchanged speeds"
    )
    layer_output_scale: bool = Field(
        default=False, description="multiply each layer's output by a stored number, which is not trained"
    )
    moe_beside_mlp: bool = Field(
        default=False, description="add the experts to the MLP, each with norms of its own, as Gemma 4 does"
    )
