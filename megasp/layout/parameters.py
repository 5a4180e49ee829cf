"""The model's logical weights, and the box of each that a tensor rank holds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from megasp.config.model import ModelConfig
from megasp.layout.boxes import Box, whole
from megasp.layout.split import split
from megasp.layout.stages import HeadShare, Stage

EMBEDDING = "embedding.weight"
TILE = 128  # The widest alignment that matrix kernels gain from.

Cut = Literal["queries", "keys", "ffn", "vocab", "head"]
Init = Literal["normal", "residual", "ones", "zeros"]


class Shard(NamedTuple):
    """A tensor rank's share of the model."""

    heads: range
    kv_heads: range  # Those that its heads read. A group that straddles two ranks is held by both.
    ffn: range
    vocab: range  # Rows of the embedding.
    head: range  # Rows of the output head.
    head_size: int

    def indices(self, cut: Cut) -> range:
        if cut in ("ffn", "vocab", "head"):
            return getattr(self, cut)
        heads = self.heads if cut == "queries" else self.kv_heads
        return range(heads.start * self.head_size, heads.stop * self.head_size)


def shard_of(model: ModelConfig, stage: Stage, tp_rank: int) -> Shard:
    shares = stage.tp_shares or stage.tp
    heads = split(model.num_attention_heads, shares)[tp_rank]
    group = model.num_attention_heads // model.num_query_groups
    rows = head_rows(model, stage)
    own_rows = split(len(rows), shares, TILE)[tp_rank]
    return Shard(
        heads=heads,
        kv_heads=range(heads.start // group, -(-heads.stop // group)),
        ffn=split(model.ffn_hidden_size, shares, TILE)[tp_rank],
        vocab=split(model.vocab_size, shares, TILE)[tp_rank],
        head=rows[own_rows.start : own_rows.stop],
        head_size=model.kv_channels,
    )


def head_rows(model: ModelConfig, stage: Stage) -> range:
    """The stage's rows of the output head."""
    head = stage.head
    return split(model.vocab_size, head.shares, TILE)[head.place] if head else range(0)


def ties_in_place(model: ModelConfig, stage: Stage) -> bool:
    """Whether the stage's embedding is also its output head. A tied head is otherwise a copy of its rows."""
    return model.tied and stage.first and stage.head is not None and stage.head.whole


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    init: Init
    parameter: str  # The decoder's parameter that holds it. Fused ones stack their weights' rows in order.
    cut: Cut | None = None  # What tensor ranks share out; None if each holds all of it.
    axis: int = 0
    per_head: bool = False  # Held whole, but each rank applies it to its own heads only.

    def box(self, shard: Shard) -> Box:
        box = list(whole(self.shape))
        if self.cut:
            box[self.axis] = shard.indices(self.cut)
        return tuple(box)


def model_weights(model: ModelConfig) -> dict[str, Weight]:
    """Every weight once, by name."""
    return {weight.name: weight for weight in _weights(model, range(model.num_layers), True, HeadShare())}


def stage_weights(model: ModelConfig, stage: Stage) -> list[Weight]:
    """The stage's weights, in the order of use."""
    return list(_weights(model, stage.layers, stage.first, stage.head))


def _weights(model: ModelConfig, layers: Iterable[int], first: bool, head: HeadShare | None) -> Iterator[Weight]:
    embedding = Weight(EMBEDDING, (model.vocab_size, model.hidden_size), "normal", EMBEDDING, "vocab")
    if first:
        yield embedding
        if model.position_embedding_type == "learned_absolute":
            shape = (model.max_position_embeddings, model.hidden_size)
            yield Weight("positions.weight", shape, "normal", "positions.weight")
    for layer in layers:
        yield from _layer_weights(model, f"layers.{layer}")
    if head:
        if head.place == 0:
            yield from _norm(model, "final_norm", model.hidden_size)
        rows = replace(embedding, parameter="head.weight", cut="vocab" if head.whole else "head")
        if not model.tied:
            yield replace(rows, name="head.weight")
        elif not (first and head.whole):
            yield rows


def _layer_weights(model: ModelConfig, layer: str) -> Iterator[Weight]:
    hidden, ffn = model.hidden_size, model.ffn_hidden_size
    queries, keys = (n * model.kv_channels for n in (model.num_attention_heads, model.num_query_groups))

    def column(module: str, fused: str, parts: dict[str, tuple[int, Cut]], bias: bool) -> Iterator[Weight]:
        for name, (rows, cut) in parts.items():
            yield Weight(f"{module}.{name}.weight", (rows, hidden), "normal", f"{module}.{fused}.weight", cut)
        for name, (rows, cut) in parts.items() if bias else ():
            yield Weight(f"{module}.{name}.bias", (rows,), "zeros", f"{module}.{fused}.bias", cut)

    def row(module: str, columns: int, cut: Cut, bias: bool) -> Iterator[Weight]:
        yield Weight(f"{module}.weight", (hidden, columns), "residual", f"{module}.weight", cut, axis=1)
        if bias:
            yield Weight(f"{module}.bias", (hidden,), "zeros", f"{module}.bias")

    yield from _norm(model, f"{layer}.attention_norm", hidden)
    qkv: dict[str, tuple[int, Cut]] = {"q": (queries, "queries"), "k": (keys, "keys"), "v": (keys, "keys")}
    yield from column(f"{layer}.attention", "qkv", qkv, model.qkv_bias)
    for name in ("q_norm", "k_norm") if model.qk_layernorm else ():
        yield from _norm(model, f"{layer}.attention.{name}", model.kv_channels, per_head=True)
    yield from row(f"{layer}.attention.proj", queries, "queries", model.proj_bias)
    yield from _norm(model, f"{layer}.mlp_norm", hidden)
    inputs = ("gate", "up") if model.swiglu else ("up",)
    yield from column(f"{layer}.mlp", "up", dict.fromkeys(inputs, (ffn, "ffn")), model.mlp_bias)
    yield from row(f"{layer}.mlp.down", ffn, "ffn", model.mlp_bias)


def _norm(model: ModelConfig, module: str, size: int, per_head: bool = False) -> Iterator[Weight]:
    yield Weight(f"{module}.weight", (size,), "ones", f"{module}.weight", per_head=per_head)
    if model.normalization == "LayerNorm":
        yield Weight(f"{module}.bias", (size,), "zeros", f"{module}.bias", per_head=per_head)
