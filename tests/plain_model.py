"""A plain one-process model, written from the definitions. It shares only the dropout masks with the engine."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megasp.config.data import DataConfig
from megasp.config.model import ModelConfig
from megasp.data.datasets import Dataset
from megasp.kernels.rng import DropoutMask, column_keys, token_keys

Weights = dict[str, Tensor]


def random_weights(config: ModelConfig, seed: int = 0) -> Weights:
    """Float64 weights, with norm gains and biases away from their defaults."""
    hidden, ffn = config.hidden_size, config.ffn_hidden_size
    queries, keys = config.num_attention_heads * config.kv_channels, config.num_query_groups * config.kv_channels
    shapes: dict[str, tuple[int, ...]] = {"embedding.weight": (config.vocab_size, hidden)}

    def add(name: str, shape: tuple[int, ...], bias: bool) -> None:
        shapes[f"{name}.weight"] = shape
        if bias:
            shapes[f"{name}.bias"] = shape[:1]

    centred = config.normalization == "LayerNorm"
    if config.position_embedding_type == "learned_absolute":
        add("positions", (config.max_position_embeddings, hidden), False)
    for layer in (f"layers.{number}" for number in range(config.num_layers)):
        add(f"{layer}.attention_norm", (hidden,), centred)
        for name, rows in {"q": queries, "k": keys, "v": keys}.items():
            add(f"{layer}.attention.{name}", (rows, hidden), config.qkv_bias)
        for name in ("q_norm", "k_norm") if config.qk_layernorm else ():
            add(f"{layer}.attention.{name}", (config.kv_channels,), centred)
        add(f"{layer}.attention.proj", (hidden, queries), config.proj_bias)
        add(f"{layer}.mlp_norm", (hidden,), centred)
        for name in ("gate", "up") if config.swiglu else ("up",):
            add(f"{layer}.mlp.{name}", (ffn, hidden), config.mlp_bias)
        add(f"{layer}.mlp.down", (hidden, ffn), config.mlp_bias)
    add("final_norm", (hidden,), centred)
    if config.untie_embeddings_and_output_weights:
        add("head", (config.vocab_size, hidden), False)
    generator = torch.Generator().manual_seed(seed)
    return {
        name: name.endswith("norm.weight") + 0.2 * torch.randn(shape, generator=generator, dtype=torch.float64)
        for name, shape in shapes.items()
    }


def visible(
    samples: int,
    length: int,
    causal: bool = True,
    window: int | None = None,
    starts: Sequence[Sequence[int]] | None = None,
) -> Tensor:
    """[sample, query, key]"""
    position = torch.arange(length)
    behind = position[:, None] - position
    document = torch.stack([sum((position >= s for s in own), position * 0) for own in starts or [()] * samples])
    seen = document[:, :, None] == document[:, None]
    return seen & (behind >= (0 if causal else -length)) & (behind <= (length if window is None else window))


def attend(q: Tensor, k: Tensor, v: Tensor, seen: Tensor) -> Tensor:
    """All [s, b, heads, d]."""
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("qbnd,kbnd->bnqk", q, k) / math.sqrt(q.shape[-1])
    return torch.einsum("bnqk,kbnd->qbnd", scores.masked_fill(~seen[:, None], -math.inf).softmax(-1), v)


def logits(
    config: ModelConfig,
    weights: Weights,
    ids: Tensor,
    dropout: Callable[[str, Tensor], Tensor] = lambda site, x: x,
    data: DataConfig | None = None,
) -> Tensor:
    """`ids` is [b, s]. With the `data` options, documents are packed. The last id ends one."""
    length, eod = ids.shape[1], config.vocab_size - 1
    starts = [[position for position in range(1, length) if sample[position - 1] == eod] for sample in ids.tolist()]
    resets = starts if data and data.reset_position_ids else [[]] * len(ids)
    positions = torch.tensor([[p - max(s for s in [0, *own] if s <= p) for p in range(length)] for own in resets])
    window = config.window_size[0] if config.window_size else None
    seen = visible(len(ids), length, True, window, starts if data and data.reset_attention_mask else None)

    def linear(name: str, x: Tensor) -> Tensor:
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name: str, x: Tensor) -> Tensor:
        if config.normalization == "LayerNorm":
            x = x - x.mean(-1, keepdim=True)
        x = x / (x.square().mean(-1, keepdim=True) + config.norm_epsilon).sqrt()
        return x * weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)

    def attention(name: str, x: Tensor) -> Tensor:
        q, k, v = (linear(f"{name}.{p}", x).unflatten(-1, (-1, config.kv_channels)).transpose(1, 2) for p in "qkv")
        if config.qk_layernorm:
            q, k = norm(f"{name}.q_norm", q), norm(f"{name}.k_norm", k)
        if config.position_embedding_type == "rope":
            q, k = _rotate(config, q, positions), _rotate(config, k, positions)
        out = attend(q.movedim(2, 0), k.movedim(2, 0), v.movedim(2, 0), seen)
        return linear(f"{name}.proj", out.transpose(0, 1).flatten(2))

    def mlp(name: str, x: Tensor) -> Tensor:
        if config.swiglu:
            return linear(f"{name}.down", F.silu(linear(f"{name}.gate", x)) * linear(f"{name}.up", x))
        return linear(
            f"{name}.down", F.gelu(linear(f"{name}.up", x), approximate="tanh" if config.tanh_gelu else "none")
        )

    x = weights["embedding.weight"][ids]
    if config.position_embedding_type == "learned_absolute":
        x = x + weights["positions.weight"][positions]
    x = dropout("embedding", x)
    for layer in (f"layers.{number}" for number in range(config.num_layers)):
        x = x + dropout(f"{layer}.attention", attention(f"{layer}.attention", norm(f"{layer}.attention_norm", x)))
        x = x + dropout(f"{layer}.mlp", mlp(f"{layer}.mlp", norm(f"{layer}.mlp_norm", x)))
    return norm("final_norm", x) @ weights.get("head.weight", weights["embedding.weight"]).T


def _rotate(config: ModelConfig, x: Tensor, positions: Tensor) -> Tensor:
    """Channels i and i + half are one complex number, which each position turns further."""
    half = int(config.kv_channels * config.rotary_percent) // 2
    frequencies = []
    for pair in range(half):
        frequency = config.rotary_base ** (-pair / half)
        if config.use_rope_scaling:
            turns = config.rope_original_context * frequency / (2 * math.pi)
            stretched = frequency / config.rope_scaling_factor
            edges = [config.rope_low_freq_factor, config.rope_high_freq_factor]
            frequency = np.interp(turns, edges, [stretched, frequency])
        frequencies.append(frequency)
    angles = positions[:, None, :, None] * torch.tensor(frequencies, dtype=torch.float64)
    turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], dim=-1)


def mean_loss(
    config: ModelConfig,
    weights: Weights,
    dataset: Dataset,
    numbers: Sequence[int],
    seed: int | None = None,
    data: DataConfig | None = None,
) -> Tensor:
    """With a `seed`, hidden dropout is on."""
    ids, labels = (torch.tensor(np.stack(column)) for column in zip(*(dataset[n] for n in numbers), strict=True))

    def dropout(site: str, x: Tensor) -> Tensor:
        if seed is None or not config.hidden_dropout:
            return x
        keys = torch.tensor(np.stack([token_keys(seed, number, ids.shape[1]) for number in numbers]))
        return DropoutMask(keys, column_keys(seed, site, config.hidden_size).to(x.device), config.hidden_dropout).apply(
            x
        )

    total = F.cross_entropy(
        logits(config, weights, ids, dropout, data).flatten(0, 1), labels.flatten(), reduction="sum"
    )
    return total / (labels >= 0).sum().clamp(min=1)
