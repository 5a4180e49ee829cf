"""What each rank of a stage has to do and to hold, for one micro-batch."""

from collections.abc import Iterable
from itertools import cycle, product
from typing import NamedTuple

from megasp.config.model import ModelConfig
from megasp.layout.ownership import MOST_IN_FLIGHT, default_bucket_size
from megasp.layout.parameters import shard_of
from megasp.layout.split import split
from megasp.layout.stages import Device, Stage


def piece_tokens(hidden_size: int, on_gpu: bool) -> int:
    """The output head takes this many at a time. Each piece reads the weight twice and adds to its gradient."""
    return max(4096 if on_gpu else 512, hidden_size // 4)


class Load(NamedTuple):
    """Counts are elements, unless they say bytes."""

    device: Device
    hidden: int
    element_bytes: int
    replicas: int
    tokens: int  # In its products.
    stream: int  # Between layers, where sequence parallelism shards the tokens.
    attended: int  # Queries' elements inside attention.
    queries: int  # The widths that follow are its shard's.
    keys: int
    up: int
    ffn: int
    vocab: int

    @property
    def gemms(self) -> tuple[tuple[int, int], ...]:
        """The inputs and outputs of a layer's linears."""
        hidden = self.hidden
        return (hidden, self.queries + 2 * self.keys), (self.queries, hidden), (hidden, self.up), (self.ffn, hidden)

    @property
    def inner(self) -> int:
        """Features between the linears."""
        return 2 * self.queries + 2 * self.keys + self.up + self.ffn

    @property
    def piece(self) -> int:
        """Tokens in a piece of the output head."""
        return -(-self.tokens // -(-self.tokens // piece_tokens(self.hidden, self.device.on_gpu)))

    def weights(self, layers: int, tables: float) -> int:
        """Without norms and biases."""
        return self.hidden * (layers * self.inner + round(tables * self.vocab))

    def state_bytes(self, weights: int) -> int:
        """Weights and gradients, and its slice of the masters and moments."""
        return weights * (self.element_bytes + 4) + weights * (8 if self.element_bytes == 4 else 12) // self.replicas

    def saved_bytes(self, selective: bool) -> int:
        """By a layer, for its backward pass."""
        remade = 2 * self.stream + self.tokens * self.ffn
        return (4 * self.stream + self.tokens * self.inner - selective * remade) * self.element_bytes

    def peak_bytes(self, weights: int, activations: int, head: float, replayed: int) -> int:
        """`head` is its share of the head, if it has the loss. `replayed` layers are computed again at a time."""
        whole = self.tokens * self.hidden
        scratch = (self.tokens * self.up + whole + self.stream) * self.element_bytes + replayed * self.saved_bytes(
            False
        )
        if head:
            scratch = max(
                scratch, (self.piece * round(head * self.vocab) + 2 * whole + self.stream) * self.element_bytes
            )
        # gloo needs room for the buckets that are arriving. The first is summed last, when the activations are gone.
        arriving = 0 if self.device.on_gpu else 4 * (self.replicas - 1) / self.replicas
        before_first = max(weights - max(default_bucket_size(weights), self.hidden * self.vocab), 0)
        early, late = (round(arriving * min(count, MOST_IN_FLIGHT)) for count in (before_first, weights))
        return self.state_bytes(weights) + max(activations + scratch + early, late)


def loads_of(model: ModelConfig, stage: Stage, seq_length: int, samples: int, element_bytes: int) -> list[Load]:
    """The distinct loads. Among like ranks with equal shares, the first has the most."""
    counts, lengths = [len(part) for part in stage.samples(samples)], stage.lengths(seq_length)
    cps, tps = (
        range(stage.cp) if stage.cp_shares else [0] * stage.cp,
        range(stage.tp) if stage.tp_shares else [0] * stage.tp,
    )
    places: Iterable[tuple[int, ...]] = product(counts, cps, tps)
    if len(stage.devices) == 1:
        places = product(*map(dict.fromkeys, (counts, cps, tps)))
    loads = []
    for device, (count, cp, tp) in dict.fromkeys(zip(cycle(stage.devices), places)):
        shard, tokens = shard_of(model, stage, tp), count * lengths[cp]
        held = count * len(stage.tokens(lengths[cp])[tp]) if stage.sequence_parallel else tokens
        attended = tokens * len(shard.heads)
        if stage.cp_mode == "ulysses":
            attended = count * seq_length * len(split(len(shard.heads), stage.cp_shares or stage.cp)[cp])
        hidden, size, ffn = model.hidden_size, model.kv_channels, len(shard.ffn)
        widths = len(shard.heads) * size, len(shard.kv_heads) * size, (1 + model.swiglu) * ffn, ffn, len(shard.vocab)
        loads.append(
            Load(device, hidden, element_bytes, stage.replicas, tokens, held * hidden, attended * size, *widths)
        )
    return loads
