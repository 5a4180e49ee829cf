"""One rank's part of the decoder. With one stage and one rank, it is the whole model."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megasp.layout.parameters import ties_in_place
from megasp.layout.split import ranges_of
from megasp.layout.stages import Chunk
from megasp.layout.tiles import AttentionMask
from megasp.model.layer import BuildContext, DropoutSite, ForwardContext, KVCache, Layer, Norm
from megasp.model.recompute import replayed
from megasp.model.rope import rotation
from megasp.mpu.group import rows
from megasp.mpu.layers import VocabParallelEmbedding
from megasp.mpu.output_head import HeadShard

Module = TypeVar("Module", bound=nn.Module)


class Batch(NamedTuple):
    """One replica's samples of a micro-batch, and one context rank's s tokens of them."""

    ids: Tensor  # [s, b]
    labels: Tensor  # [s, b], negative where a token does not count
    positions: Tensor  # [s, b or 1]
    seq_length: int  # Over all context ranks.
    dropout_keys: Tensor | None = None  # [s, b, 2]
    starts: tuple[tuple[int, ...], ...] | None = None  # As in `AttentionMask`.


class Decoder(nn.Module):
    """Parameters are named as `layout` names them. They have no memory until `bind` gives them some."""

    def __init__(self, plan: BuildContext) -> None:
        super().__init__()
        model, stage = plan.model, plan.stage
        self.plan = plan
        self.before_use: Callable[[nn.Module], None] = lambda _: None  # Lets its weights arrive just in time.
        if stage.first:
            self.embedding = VocabParallelEmbedding(model.vocab_size, model.hidden_size, **plan.sharing("vocab"))
            self.embedding_dropout = DropoutSite(plan, "embedding")
            if model.position_embedding_type == "learned_absolute":
                table = torch.empty(model.max_position_embeddings, model.hidden_size, device="meta")
                self.positions = nn.ParameterDict({"weight": nn.Parameter(table)})
        self.layers = nn.ModuleDict({str(number): Layer(plan, number) for number in stage.layers})
        if stage.head:
            self.final_norm = Norm(model, model.hidden_size) if stage.head.place == 0 else None
            self.head = plan.column("head", bias=False)
            if ties_in_place(model, stage):
                self.head.weight = self.embedding.weight
        self._first_id = plan.shard.head.start

    def bind(self, memory: Callable[[str, torch.Size], Tensor]) -> None:
        """Make each parameter a view of `memory(name, shape)`."""
        bound = {old: nn.Parameter(memory(name, old.shape)) for name, old in self.named_parameters()}
        for name, old in list(self.named_parameters(remove_duplicate=False)):
            module, _, attribute = name.rpartition(".")
            self.get_submodule(module).register_parameter(attribute, bound[old])

    def forward(
        self, x: Tensor | None, batch: Batch, cache: KVCache | None = None, chunk: Chunk | None = None
    ) -> Tensor:
        """Run a chunk, by default the stage's first, on `x`, which is None for the model's first. Gives [s/t, b, h]."""
        model, stage = self.plan.model, self.plan.stage
        numbers, tokens = (chunk or stage.chunks[0]).layers, stage.tokens(len(batch.ids))
        mine = tokens[self.plan.group.rank] if stage.sequence_parallel else range(len(batch.ids))
        dtype = self.embedding.weight.dtype if x is None else x.dtype
        current = ForwardContext(
            tokens=tokens,
            runs=stage.positions(batch.seq_length),
            joined=ranges_of(stage.lengths(batch.seq_length)),
            attention_mask=AttentionMask(window=model.window, starts=batch.starts),
            rotation=rotation(model, batch.positions, dtype) if model.rotary_size and numbers else None,
            dropout_keys=None if batch.dropout_keys is None else rows(batch.dropout_keys, mine),
            cache=cache,
        )
        if x is None:
            x = self._embed(batch.ids, rows(batch.positions, mine), current)
        runs = stage.recompute.replayed(numbers) if torch.is_grad_enabled() else []
        for run in runs:
            x = replayed([self._use(self.layers[str(n)]) for n in run], x, current, model.attention_dropout > 0)
        for number in numbers[sum(map(len, runs)) :]:
            x = self._use(self.layers[str(number)])(x, current)
        if cache:
            cache.length += len(batch.ids)
        assert x is not None
        return x

    def _use(self, module: Module) -> Module:
        self.before_use(module)
        return module

    def _embed(self, ids: Tensor, positions: Tensor, current: ForwardContext) -> Tensor:
        x, mask = self._use(self.embedding)(ids, current.tokens), self.embedding_dropout.mask(current)
        if self.plan.model.position_embedding_type == "learned_absolute":
            x = x + F.embedding(positions, self._use(self.positions)["weight"])
        return x if mask is None else mask.apply(x)

    def logits(self, x: Tensor, seq_length: int) -> Tensor:
        """[s/t, b, h] -> [s, b, vocabulary/t]"""
        return self.head(self.before_head(x, seq_length)[0], self.plan.stage.tokens(seq_length))

    def before_head(self, x: Tensor, length: int) -> tuple[Tensor, HeadShard]:
        """The head's input, from `x` of [s/t, b, h], and this rank's shard of the head for `length` tokens."""
        plan, stage = self.plan, self.plan.stage
        if self.final_norm:
            x = plan.kernels.norm(x, self._use(self.final_norm).weights())
        tokens = stage.tokens(length) if stage.sequence_parallel else None
        return x, HeadShard(self._use(self.head).weight, self._first_id, plan.group, tokens, plan.kernels)
