"""One transformer layer. Shapes: s tokens, b samples, h hidden size, t tensor ranks, d head size."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megasp.config.model import ModelConfig
from megasp.kernels.fusible_ops import NormWeights, Rotation
from megasp.kernels.provider import Kernels
from megasp.kernels.rng import DropoutMask, column_keys
from megasp.layout.parameters import Cut, Shard, shard_of
from megasp.layout.split import Ranges
from megasp.layout.stages import Stage
from megasp.layout.tiles import AttentionMask
from megasp.model.recompute import remade_by
from megasp.mpu.group import Group
from megasp.mpu.layers import ColumnParallelLinear, RowParallelLinear
from megasp.sequence.ring import Ring
from megasp.sequence.ulysses import Ulysses


@dataclass(frozen=True)
class BuildContext:
    """What a rank's modules are built from. Their parameters start on the meta device."""

    model: ModelConfig
    stage: Stage
    group: Group  # The tensor ranks.
    cp: Group
    device: torch.device
    kernels: Kernels
    seed: int

    @property
    def shard(self) -> Shard:
        return shard_of(self.model, self.stage, self.group.rank)

    def sharing(self, *cuts: Cut) -> dict[str, Any]:
        """Arguments for a parallel layer whose shared axis is `cuts`, side by side."""
        shards = [shard_of(self.model, self.stage, rank) for rank in range(self.group.size)]
        return {
            "shard_sizes": [sum(len(shard.indices(cut)) for cut in cuts) for shard in shards],
            "sequence_parallel": self.stage.sequence_parallel,
            "group": self.group,
            "device": "meta",
        }

    def column(self, *cuts: Cut, bias: bool) -> ColumnParallelLinear:
        sharing = self.sharing(*cuts)
        return ColumnParallelLinear(self.model.hidden_size, sum(sharing["shard_sizes"]), bias=bias, **sharing)

    def row(self, cut: Cut, bias: bool) -> RowParallelLinear:
        sharing = self.sharing(cut)
        sizes = sum(sharing["shard_sizes"]), self.model.hidden_size
        return RowParallelLinear(*sizes, bias=bias, skip_bias_add=True, **sharing)


@dataclass
class KVCache:
    """The keys and values of the positions so far, for generation."""

    capacity: int
    length: int = 0
    layers: dict[nn.Module, Tensor] = field(default_factory=dict)

    def extend(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self.layers:
            self.layers[layer] = k.new_empty(2, self.capacity, *k.shape[1:])
        keys, values = self.layers[layer][:, : self.length + len(k)]
        keys[self.length :], values[self.length :] = k, v
        return keys, values


class ForwardContext(NamedTuple):
    """What the layers share in one forward pass."""

    tokens: Ranges  # Each tensor rank's, under sequence parallelism.
    runs: tuple[Ranges, ...]  # Each context rank's positions.
    joined: Ranges  # Each context rank's rows, if all lie end to end.
    attention_mask: AttentionMask
    rotation: Rotation | None
    dropout_keys: Tensor | None  # For this rank's tokens. None turns hidden dropout off.
    cache: KVCache | None


class Norm(nn.Module):
    def __init__(self, model: ModelConfig, size: int) -> None:
        super().__init__()
        self.epsilon = model.norm_epsilon
        self.weight = nn.Parameter(torch.empty(size, device="meta"))
        self.bias = nn.Parameter(torch.empty(size, device="meta")) if model.normalization == "LayerNorm" else None

    def weights(self) -> NormWeights:
        return NormWeights(self.weight, self.bias, self.epsilon)


class DropoutSite:
    def __init__(self, plan: BuildContext, name: str) -> None:
        self._columns = column_keys(plan.seed, name, plan.model.hidden_size).to(plan.device)
        self._rate = plan.model.hidden_dropout

    def mask(self, current: ForwardContext) -> DropoutMask | None:
        keys = current.dropout_keys
        return None if keys is None else DropoutMask(keys, self._columns, self._rate)


class Attention(nn.Module):
    def __init__(self, plan: BuildContext) -> None:
        super().__init__()
        model, shard = plan.model, plan.shard
        self.config, self.kernels, self.kv_heads = model, plan.kernels, len(shard.kv_heads)
        self.qkv = plan.column("queries", "keys", "keys", bias=model.qkv_bias)
        if model.qk_layernorm:
            self.q_norm, self.k_norm = Norm(model, model.kv_channels), Norm(model, model.kv_channels)
        self.proj = plan.row("queries", bias=model.proj_bias)
        self.cp, self.ring = plan.cp, plan.stage.cp > 1 and plan.stage.cp_mode == "ring"
        self.cp_shares = plan.stage.cp_shares
        group = model.num_attention_heads // model.num_query_groups
        self.reads = [head // group - shard.kv_heads.start for head in shard.heads]

    def forward(self, qkv: Tensor, current: ForwardContext) -> Tensor:
        """Takes the output of `self.qkv`."""
        qkv = qkv.unflatten(-1, (-1, self.config.kv_channels))  # [s, b, heads, d]
        norms = (self.q_norm.weights(), self.k_norm.weights()) if self.config.qk_layernorm else None
        q, k, v = self.kernels.split_heads(qkv, self.kv_heads, norms, current.rotation)
        if current.cache is not None:
            k, v = current.cache.extend(self, k, v)
        dropout = self.config.attention_dropout if self.training else 0.0
        if self.ring:
            out = Ring(self.cp, current.runs, self.reads, current.attention_mask, self.kernels.backend).attend(
                q, k, v, dropout
            )
        else:  # On one context rank, Ulysses is plain attention.
            local = partial(self.kernels.attention, mask=current.attention_mask, dropout=dropout)
            ulysses = Ulysses(self.cp, 2, 0, [current.joined] * 3, self.reads, self.cp_shares)
            overlap = self.cp.size > 1 and ulysses.overlap_pays(q, current.attention_mask)
            out = ulysses.attend(local, q, k, v, overlap)
        return self.proj(out.flatten(2), current.tokens)  # [s/t, b, h]


class MLP(nn.Module):
    def __init__(self, plan: BuildContext) -> None:
        super().__init__()
        gelu = partial(F.gelu, approximate="tanh" if plan.model.tanh_gelu else "none")
        self.activation: Callable[[Tensor], Tensor] = plan.kernels.swiglu if plan.model.swiglu else gelu
        cuts: list[Cut] = ["ffn", "ffn"] if plan.model.swiglu else ["ffn"]
        self.up = plan.column(*cuts, bias=plan.model.mlp_bias)  # With SwiGLU: [gate; up].
        self.down = plan.row("ffn", bias=plan.model.mlp_bias)


class Layer(nn.Module):
    def __init__(self, plan: BuildContext, number: int) -> None:
        super().__init__()
        self.kernels, self.selective = plan.kernels, plan.stage.recompute.kind == "selective"
        self.attention_norm = Norm(plan.model, plan.model.hidden_size)
        self.attention = Attention(plan)
        self.attention_dropout = DropoutSite(plan, f"layers.{number}.attention")
        self.mlp_norm = Norm(plan.model, plan.model.hidden_size)
        self.mlp = MLP(plan)
        self.mlp_dropout = DropoutSite(plan, f"layers.{number}.mlp")
        for linear in (self.attention.qkv, self.attention.proj, self.mlp.up, self.mlp.down):
            linear._gemms, linear._saves_cast = plan.kernels.gemms(), not self.selective

    def forward(self, x: Tensor, current: ForwardContext) -> Tensor:
        kernels, attention, mlp = self.kernels, self.attention, self.mlp
        first, second = self.attention_norm.weights(), self.mlp_norm.weights()

        def linear(module: nn.Module, x: Tensor, make: Callable[[], Tensor]) -> Tensor:
            with remade_by(make, self.selective):
                return module(x, current.tokens)

        qkv = linear(attention.qkv, kernels.norm(x, first), partial(kernels.norm, x, first))  # [s, b, heads * d / t]
        branch, mask = attention(qkv, current), self.attention_dropout.mask(current)  # [s/t, b, h]
        x, normed = kernels.residual_norm(x, branch, attention.proj.bias, mask, second)
        wide = linear(mlp.up, normed, partial(kernels.norm, x, second))  # [s, b, ffn/t]
        del qkv, branch, normed  # Backward may need none of them.
        branch = linear(mlp.down, mlp.activation(wide), partial(mlp.activation, wide))  # [s/t, b, h]
        return kernels.residual(x, branch, mlp.down.bias, self.mlp_dropout.mask(current))
