"""Causal self-attention with grouped queries (GQA). TP ranks shard its heads, and CP ranks its tokens."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from megasp.errors import ConfigError
from megasp.kernels.gemm import accumulation_dtype
from megasp.kernels.tiles import AttentionMask, mean_keys_seen
from megasp.layout.block_costs import BlockCost, RankShape, Traffic
from megasp.layout.resolve import check_shares
from megasp.layout.specs import BlockSpec, ParamSpec, Sharding
from megasp.layout.split import ranges_of, split
from megasp.layout.stages import Stage
from megasp.model.blocks.norm import NormSpec
from megasp.model.context import BuildContext, ForwardContext
from megasp.model.rope import RopeSpec
from megasp.sequence.ring import Ring
from megasp.sequence.ulysses import Ulysses


@dataclass(frozen=True)
class AttentionSpec(BlockSpec):
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    qkv_bias: bool = False
    proj_bias: bool = False
    qk_norm: NormSpec | None = None  # Of each query and key head, before RoPE.
    qk_norm_across_heads: bool = False  # That norm spans all heads, as in OLMo 2. It must be an RMSNorm.
    rope: RopeSpec | None = None
    window: int | None = None  # A token sees itself and this many before it.
    softmax_scale: float | None = None  # In place of 1 / sqrt(head_size).
    dropout: float = 0.0

    @property
    def queries(self) -> Sharding:
        return Sharding("attention heads", self.heads, self.head_size)

    @property
    def keys(self) -> Sharding:
        """A rank holds the KV heads that its queries read, so one may be on several ranks."""
        return replace(self.queries, units_per_group=self.heads // self.kv_heads)

    def params(self) -> list[ParamSpec]:
        q_size, k_size = self.heads * self.head_size, self.kv_heads * self.head_size
        inputs = {"q": (q_size, self.queries), "k": (k_size, self.keys), "v": (k_size, self.keys)}
        params = [
            ParamSpec(f"{name}.weight", (size, self.hidden_size), "normal", sharding, fused_into="qkv.weight")
            for name, (size, sharding) in inputs.items()
        ]
        for name, (size, sharding) in inputs.items() if self.qkv_bias else ():
            params.append(ParamSpec(f"{name}.bias", (size,), "zeros", sharding, fused_into="qkv.bias"))
        for name in ("q", "k"):
            size, sharding = inputs[name]
            for param in self.qk_norm.params() if self.qk_norm else ():
                if self.qk_norm_across_heads:
                    params.append(replace(param, shape=(size,), sharding=sharding).under(f"{name}_norm."))
                else:  # Each rank applies it to its own heads.
                    params.append(replace(param, partial_grad=True).under(f"{name}_norm."))
        params.append(ParamSpec("proj.weight", (self.hidden_size, q_size), "residual", self.queries, axis=1))
        if self.proj_bias:
            params.append(ParamSpec("proj.bias", (self.hidden_size,), "zeros"))
        return params

    def cost(self, rank: RankShape) -> BlockCost:
        stage = rank.stage
        heads = len(self.queries.slices(stage, rank.tp_rank))
        q_elements = rank.num_tokens * heads * self.head_size
        k_elements = rank.num_tokens * len(self.keys.indices(stage, rank.tp_rank))
        attended = q_elements
        if stage.cp_mode == "ulysses":  # It trades its tokens for whole heads.
            own_heads = split(heads, stage.cp_shares or stage.cp)[rank.cp_rank]
            attended = rank.samples * rank.seq_length * len(own_heads) * self.head_size
        core = BlockCost(
            attention_macs=2
            * attended
            * mean_keys_seen(rank.seq_length, self.window),  # For scores, and for their sum.
            saved=q_elements + k_elements if self.qk_norm else 0,
            traffic=_cp_traffic(rank, q_elements, k_elements),
        )
        return super().cost(rank) + core

    def check(self, stage: Stage) -> None:
        if stage.cp_mode != "ulysses":
            return
        if stage.tp * stage.cp > self.heads:
            raise ConfigError(
                f"stages[{stage.index}] has tp {stage.tp} x cp {stage.cp}, but Ulysses has only {self.heads} attention "
                "heads to share out. Lower cp, or use ring attention: `cp_mode: ring`, or --cp-comm-type p2p."
            )
        for heads in split(self.heads, stage.tp_shares or stage.tp):
            check_shares(stage, "cp", "heads of a TP rank", split(len(heads), stage.cp_shares or stage.cp))

    def build(self, context: BuildContext) -> "Attention":
        return Attention(self, context)


def _cp_traffic(rank: RankShape, q_elements: int, k_elements: int) -> tuple[Traffic, ...]:
    peers = rank.stage.cp - 1
    if not peers:
        return ()
    if rank.stage.cp_mode == "ulysses":  # An all-to-all each for the queries, keys, values and outputs.
        size = 2 * (q_elements + k_elements) * rank.element_bytes * peers / rank.stage.cp
        return tuple(Traffic("cp", backward, size, messages=4 * peers) for backward in (False, True))
    passed = 2 * k_elements * peers  # In backward, their gradients follow in fp32.
    return (
        Traffic("cp", False, passed * rank.element_bytes, messages=peers, overlaps_attention=True),
        Traffic("cp", True, passed * (rank.element_bytes + 4), messages=2 * peers, overlaps_attention=True),
    )


class Attention(nn.Module):
    def __init__(self, spec: AttentionSpec, context: BuildContext) -> None:
        super().__init__()
        self.spec = spec
        self._stage, self._kernels, self._cp_group = context.stage, context.kernels, context.cp_group
        self.qkv = context.column_linear("qkv")
        self.proj = context.row_linear("proj", add_bias=False)
        self.output_bias = self.proj.bias
        self.norm_across_heads = _NormAcrossHeads(spec, context) if spec.qk_norm and spec.qk_norm_across_heads else None
        self._head_norms = None
        if spec.qk_norm and not spec.qk_norm_across_heads:
            self.q_norm, self.k_norm = (spec.qk_norm.build(context.under(name)) for name in ("q_norm.", "k_norm."))
            self._head_norms = self.q_norm.weights, self.k_norm.weights
        heads, kv_heads = (part.slices(context.stage, context.tp_group.rank) for part in (spec.queries, spec.keys))
        self._kv_heads = len(kv_heads)
        self._kv_head_of = [head // spec.keys.units_per_group - kv_heads.start for head in heads]
        # The kernels scale by 1 / sqrt(head_size), so the queries carry the rest.
        self._query_scale = 1.0 if spec.softmax_scale is None else spec.softmax_scale * spec.head_size**0.5

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        spec = self.spec
        qkv = self.qkv(x, context)  # [s, b, (n + 2 * KV heads) * d / t]
        if self.norm_across_heads:
            qkv = self.norm_across_heads(qkv, context)
        rotation = context.rotation(spec.rope) if spec.rope else None
        heads = qkv.unflatten(-1, (-1, spec.head_size))
        q, k, v = self._kernels.split_heads(heads, self._kv_heads, self._head_norms, rotation)
        del qkv, heads  # Backward may need neither.
        if self._query_scale != 1:
            q = q * self._query_scale
        if context.cache is not None:
            k, v = context.cache.extend(self, k, v)
        return self.proj(self._attend(q, k, v, context).flatten(2), context)  # [s/t, b, h]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, context: ForwardContext) -> Tensor:
        """All are [s, b, heads, d], with this CP rank's tokens."""
        stage, group, seq_length = self._stage, self._cp_group, context.batch.seq_length
        mask = AttentionMask(window=self.spec.window, starts=context.batch.starts)
        dropout = self.spec.dropout if self.training else 0.0
        if stage.cp > 1 and stage.cp_mode == "ring":
            ring = Ring(group, stage.positions(seq_length), self._kv_head_of, mask, self._kernels.backend)
            return ring.attend(q, k, v, dropout)
        # On one CP rank, Ulysses is plain attention.
        tokens = ranges_of(stage.lengths(seq_length)) if stage.cp > 1 else ()
        ulysses = Ulysses(
            group, head_axis=2, token_axis=0, tokens=[tokens] * 3, kv_head_of=self._kv_head_of, shares=stage.cp_shares
        )
        overlap = stage.cp > 1 and ulysses.overlap_pays(q, mask)
        return ulysses.attend(partial(self._kernels.attention, mask=mask, dropout=dropout), q, k, v, overlap)


class _NormAcrossHeads(nn.Module):
    """RMSNorm of all queries together, and of all keys. The TP ranks add up their heads' squares."""

    def __init__(self, spec: AttentionSpec, context: BuildContext) -> None:
        super().__init__()
        assert spec.qk_norm is not None
        self.q_weight, self.k_weight = context.parameter("q_norm.weight"), context.parameter("k_norm.weight")
        self._norm = spec.qk_norm
        self._sizes = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        stage, rank = context.stage, context.tp_group.rank
        # A KV head that the rank before holds too must count once.
        self._counted_before = (
            spec.keys.indices(stage, rank - 1).stop - spec.keys.indices(stage, rank).start if rank else 0
        )
        self._mean_squares, self._normalise = context.kernels.fuse(_mean_squares), context.kernels.fuse(_normalise)

    def forward(self, qkv: Tensor, context: ForwardContext) -> Tensor:
        q_stop = len(self.q_weight)
        keys = (q_stop + self._counted_before, q_stop + len(self.k_weight))
        mean_squares = context.sum_over_tp(self._mean_squares(qkv, q_stop, keys, self._sizes))
        gains = self.q_weight, self.k_weight
        return self._normalise(qkv, mean_squares, gains, self._norm.epsilon, self._norm.zero_centered)


def _mean_squares(qkv: Tensor, q_stop: int, keys: tuple[int, int], sizes: tuple[int, int]) -> Tensor:
    """This rank's terms of the queries' and the keys' mean squares, as [2, s, b, 1]."""
    parts = qkv[..., :q_stop], qkv[..., keys[0] : keys[1]]
    squares = [part.to(accumulation_dtype(qkv.dtype)).square().sum(-1, keepdim=True) for part in parts]
    return torch.stack([squares[0] / sizes[0], squares[1] / sizes[1]])


def _normalise(
    qkv: Tensor, mean_squares: Tensor, gains: tuple[Tensor, Tensor], epsilon: float, zero_centered: bool
) -> Tensor:
    q, k, v = qkv.split([len(gains[0]), len(gains[1]), len(gains[1])], dim=-1)
    scales = (mean_squares + epsilon).rsqrt()
    q = q * scales[0] * (gains[0].to(scales.dtype) + zero_centered)
    k = k * scales[1] * (gains[1].to(scales.dtype) + zero_centered)
    return torch.cat([q.to(v.dtype), k.to(v.dtype), v], dim=-1)
