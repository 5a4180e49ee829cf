"""The spec of the decoder that the model flags describe: GPT-2, Llama and their relatives."""

import math
from dataclasses import replace

from megasp.config.model import ModelConfig
from megasp.kernels.experts.routing import RoutingRule
from megasp.layout.specs import BlockSpec, HeadSpec, ModelSpec
from megasp.model.blocks.attention import AttentionSpec
from megasp.model.blocks.embedding import EmbeddingSpec
from megasp.model.blocks.gated_delta_net import GatedDeltaNetSpec
from megasp.model.blocks.latent_attention import LatentAttentionSpec
from megasp.model.blocks.layer import LayerSpec, SublayerSpec
from megasp.model.blocks.mlp import MLPSpec
from megasp.model.blocks.moe import MoESpec
from megasp.model.blocks.norm import NormSpec
from megasp.model.blocks.router import RouterSpec
from megasp.model.rope import LinearScaling, Llama3Scaling, LongRopeScaling, RopeScaling, RopeSpec, YarnScaling


def gpt_spec(config: ModelConfig) -> ModelSpec:
    """Build the spec that the model flags describe.

    A function for --spec usually starts from it, and replaces some blocks.
    """
    sparse = config.sparse_layers(config.num_layers)
    kinds = list(zip(config.layer_windows, config.layers_with_rope, config.linear_layers, sparse, strict=True))
    layers = {kind: _layer(config, *kind) for kind in set(kinds)}
    multiplier = config.embedding_multiplier * (math.sqrt(config.hidden_size) if config.scale_embeddings else 1)
    embedding = EmbeddingSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        positions=0 if config.rotary_size else config.max_position_embeddings,
        multiplier=multiplier,
        rounded_multiplier=config.scale_embeddings,
        padding_id=config.embedding_padding_id,
        dropout=(config.embedding_dropout_rate or config.hidden_dropout) if config.embedding_dropout else 0.0,
    )
    return ModelSpec(
        hidden_size=config.hidden_size,
        vocab_size=config.vocab_size,
        embedding=embedding,
        layers=tuple(layers[kind] for kind in kinds),
        final_norm=_norm(config, config.hidden_size),
        head=HeadSpec(tied=config.tied, scale=1 / config.logits_scaling, softcap=config.final_logit_softcapping),
        init_std=config.init_method_std,
    )


def rope_spec(config: ModelConfig, sliding: bool = False) -> RopeSpec:
    """Return the RoPE of a layer with full attention, or of one with a `sliding` window."""
    if sliding and config.window_rotary_base:
        return RopeSpec(config.rotary_size, config.window_rotary_base)
    return RopeSpec(config.rotary_size, config.rotary_base, _rope_scaling(config), config.rope_amplitude)


def _layer(config: ModelConfig, window: int | None, has_rope: bool, is_linear: bool, is_sparse: bool) -> LayerSpec:
    rope = rope_spec(config, sliding=window is not None) if has_rope else None
    softmax_attention = _latent_attention if config.multi_latent_attention else _attention
    attention = _gated_delta_net(config) if is_linear else softmax_attention(config, window, rope)
    mlp = _experts(config) if is_sparse else _mlp(config, config.ffn_hidden_size)
    norm = _norm(config, config.hidden_size)
    sublayers = (
        SublayerSpec(
            name=name,
            block=block,
            pre_norm=None if config.norm_placement == "post" else norm,
            post_norm=None if config.norm_placement == "pre" else norm,
            multiplier=config.residual_multiplier,
            dropout=config.hidden_dropout,
        )
        for name, block in (("attention", attention), ("mlp", mlp))
    )
    return LayerSpec(tuple(sublayers))


def _attention(config: ModelConfig, window: int | None, rope: RopeSpec | None) -> BlockSpec:
    return AttentionSpec(
        hidden_size=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_query_groups,
        head_size=config.kv_channels,
        qkv_bias=config.qkv_bias,
        proj_bias=config.proj_bias,
        qk_norm=_norm(config, config.kv_channels) if config.qk_layernorm else None,
        qk_norm_across_heads=config.qk_norm_across_heads,
        rope=rope,
        window=window,
        softmax_scale=config.custom_softmax_scale,
        dropout=config.attention_dropout,
        softmax_type=config.softmax_type,
        output_gate=config.attention_output_gate,
    )


def _gated_delta_net(config: ModelConfig) -> BlockSpec:
    return GatedDeltaNetSpec(
        hidden_size=config.hidden_size,
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        conv_width=config.linear_conv_kernel_dim,
        norm_epsilon=config.norm_epsilon,
    )


def _latent_attention(config: ModelConfig, window: int | None, rope: RopeSpec | None) -> BlockSpec:
    norm = replace(_norm(config, config.kv_lora_rank), epsilon=config.latent_norm_epsilon or config.norm_epsilon)
    return LatentAttentionSpec(
        hidden_size=config.hidden_size,
        heads=config.num_attention_heads,
        q_rank=config.q_lora_rank,
        kv_rank=config.kv_lora_rank,
        content_size=config.qk_head_dim,
        position_size=config.qk_pos_emb_head_dim,
        value_size=config.v_head_dim,
        down_bias=config.latent_down_bias,
        proj_bias=config.proj_bias,
        latent_norm=norm if config.qk_layernorm else None,
        rope=rope,
        rope_interleaved=config.latent_rope_interleaved,
        window=window,
        softmax_scale=config.custom_softmax_scale,
        dropout=config.attention_dropout,
        softmax_type=config.softmax_type,
    )


def _mlp(config: ModelConfig, width: int) -> MLPSpec:
    return MLPSpec(
        hidden_size=config.hidden_size,
        ffn_size=width,
        activation=config.glu_activation if config.swiglu else "gelu_tanh" if config.tanh_gelu else "gelu",
        gated=config.swiglu,
        bias=config.mlp_bias,
        limit=config.activation_func_clamp_value,
        up_offset=config.glu_linear_offset,
    )


def _experts(config: ModelConfig) -> MoESpec:
    assert config.num_experts is not None
    rule = RoutingRule(
        top_k=config.moe_router_topk,
        sigmoid=config.moe_router_score_function == "sigmoid",
        renormalises=config.renormalises_experts,
        scale=config.moe_router_topk_scaling_factor,
        group_limit=config.group_limit,
    )
    router = RouterSpec(
        hidden_size=config.hidden_size,
        experts=config.num_experts,
        rule=rule,
        bias=config.mlp_bias,
        expert_bias=config.moe_router_enable_expert_bias,
        fp64=config.moe_router_dtype == "fp64",
        seq_aux_loss=config.balance_coefficient("seq_aux_loss"),
        aux_loss=config.balance_coefficient("aux_loss"),
        z_loss=config.moe_z_loss_coeff,
        force_balance=config.moe_router_force_load_balancing,
    )
    shared_width = config.moe_shared_expert_intermediate_size
    return MoESpec(
        router=router,
        expert=_mlp(config, config.moe_ffn_hidden_size or config.ffn_hidden_size),
        shared=_mlp(config, shared_width) if shared_width else None,
        shared_gate=bool(shared_width) and config.moe_shared_expert_gate,
    )


def _norm(config: ModelConfig, size: int) -> NormSpec:
    return NormSpec(size, config.normalization, config.norm_epsilon, config.zero_centered_norms)


def _rope_scaling(config: ModelConfig) -> RopeScaling | None:
    match config.rope_scaling:
        case "linear":
            return LinearScaling(config.rotary_seq_len_interpolation_factor)
        case "llama3":
            return Llama3Scaling(
                factor=config.rope_scaling_factor,
                original_context=config.rope_original_context,
                low_freq_factor=config.rope_low_freq_factor,
                high_freq_factor=config.rope_high_freq_factor,
            )
        case "yarn":
            return YarnScaling(
                factor=config.rotary_scaling_factor,
                original_context=config.yarn_original_max_position_embeddings,
                beta_fast=config.yarn_beta_fast,
                beta_slow=config.yarn_beta_slow,
                truncate=config.yarn_correction_range_round_to_int is not False,
            )
        case "longrope":
            short, long = tuple(config.longrope_short_factors), tuple(config.longrope_long_factors)
            return LongRopeScaling(config.rope_original_context, short, long)
    return None
