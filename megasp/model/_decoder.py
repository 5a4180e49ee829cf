"""One rank's part of the decoder. With one stage and one rank, it is the whole model."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megasp.layout._tiles import Sight
from megasp.model._layer import Blueprint, DropoutSite, KVCache, Layer, Norm, Pass
from megasp.model._rotary import rotation
from megasp.mpu._group import rows
from megasp.mpu._layers import VocabParallelEmbedding
from megasp.mpu._loss import CrossEntropy


class Batch(NamedTuple):
    """One replica's samples of a micro-batch, and one context rank's s tokens of them."""

    ids: Tensor  # [s, b]
    labels: Tensor  # [s, b], negative where a token does not count
    positions: Tensor  # [s, b or 1]
    seq_length: int  # Over all context ranks.
    dropout_keys: Tensor | None = None  # [s, b, 2]
    starts: tuple[tuple[int, ...], ...] | None = None  # As in `Sight`.


class Decoder(nn.Module):
    """Parameters are named as `layout` names them. They have no memory until `bind` gives them some."""

    def __init__(self, plan: Blueprint) -> None:
        super().__init__()
        model, stage = plan.model, plan.stage
        self.plan = plan
        if stage.first:
            self.embedding = VocabParallelEmbedding(model.vocab_size, model.hidden_size, **plan.sharing("vocab"))
            self.embedding_dropout = DropoutSite(plan, "embedding")
            if model.position_embedding_type == "learned_absolute":
                table = torch.empty(model.max_position_embeddings, model.hidden_size, device="meta")
                self.positions = nn.ParameterDict({"weight": nn.Parameter(table)})
        self.layers = nn.ModuleDict({str(number): Layer(plan, number) for number in stage.layers})
        if stage.last:
            self.final_norm = Norm(model, model.hidden_size)
            self.head = plan.column("vocab", bias=False)
            if model.tied and stage.first:
                self.head.weight = self.embedding.weight

    def bind(self, memory: Callable[[str, torch.Size], Tensor]) -> None:
        """Make each parameter a view of `memory(name, shape)`."""
        bound = {old: nn.Parameter(memory(name, old.shape)) for name, old in self.named_parameters()}
        for name, old in list(self.named_parameters(remove_duplicate=False)):
            module, _, attribute = name.rpartition(".")
            self.get_submodule(module).register_parameter(attribute, bound[old])

    def forward(self, x: Tensor | None, batch: Batch, cache: KVCache | None = None) -> Tensor:
        """Run this stage's layers on `x`, which is None on the first stage. Returns [s/t, b, h]."""
        model, stage = self.plan.model, self.plan.stage
        tokens = stage.tokens(len(batch.ids))
        mine = tokens[self.plan.group.rank] if stage.sequence_parallel else range(len(batch.ids))
        dtype = self.embedding.weight.dtype if x is None else x.dtype
        current = Pass(
            tokens=tokens,
            runs=stage.positions(batch.seq_length),
            sight=Sight(window=model.window, starts=batch.starts),
            rotation=rotation(model, batch.positions, dtype) if model.rotary_size else None,
            dropout_keys=None if batch.dropout_keys is None else rows(batch.dropout_keys, mine),
            cache=cache,
        )
        if x is None:
            x = self._embed(batch.ids, rows(batch.positions, mine), current)
        for layer in self.layers.values():
            x = layer(x, current)
        if cache:
            cache.length += len(batch.ids)
        assert x is not None
        return x

    def _embed(self, ids: Tensor, positions: Tensor, current: Pass) -> Tensor:
        x, mask = self.embedding(ids, current.tokens), self.embedding_dropout.mask(current)
        if self.plan.model.position_embedding_type == "learned_absolute":
            x = x + F.embedding(positions, self.positions["weight"])
        return x if mask is None else mask.apply(x)

    def logits(self, x: Tensor, seq_length: int) -> Tensor:
        """[s/t, b, h] -> [s, b, vocabulary/t]"""
        x = self.plan.kernels.norm(x, self.final_norm.weights())
        return self.head(x, self.plan.stage.tokens(seq_length))

    def losses(self, x: Tensor, labels: Tensor) -> Tensor:
        """[s/t, b, h] -> [s, b], equal on all tensor ranks."""
        logits = self.logits(x, len(labels))
        return CrossEntropy.apply(logits, labels, self.head.shard.start, self.plan.group, self.plan.kernels.softmax)
