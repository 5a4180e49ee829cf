"""Describes a model as plain data: its parameters, how TP ranks shard them, and what each block costs.

Ownership, initialisation, checkpoints, the layer split, `--dry-run` and the planner all read these specs and no
tensors. So nothing in this package knows what attention or an MLP is. The blocks themselves are in `megasp.model`.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property, reduce
from operator import add
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from megasp.config.model import ModelConfig
from megasp.config.options import Options
from megasp.errors import ConfigError
from megasp.layout.block_costs import BlockCost, Gemm, RankShape, Traffic
from megasp.layout.boxes import Box, whole
from megasp.layout.carried import Carried, widths_by_cut
from megasp.layout.split import split
from megasp.layout.stages import Chunk, Layout, RankCoordinates, Stage
from megasp.layout.storage import Storage, encoded_name

if TYPE_CHECKING:
    from torch import nn

GEMM_ALIGNMENT = 128  # The widest alignment that GEMM kernels gain from.

# "residual" is normal with a deviation that shrinks with depth, for a linear that writes to the residual stream.
# "kaiming_uniform" is within 1 / sqrt of the last axis, as `nn.Linear` starts. "filter" is that for a depthwise
# convolution's [channels, 1, width]. "log_rate" is the logarithm of a rate of decay between 0.01 and 16.
InitName = Literal["normal", "residual", "kaiming_uniform", "filter", "log_rate", "ones", "zeros"]
Init = InitName | float
# How many layers there are of each of `ModelSpec.distinct_layers`. An estimate may hold fractions.
LayerCounts = tuple[float, ...]
# What one row of a micro-batch may hold. Each kind includes those before it.
#   padded  one sample, padded to --seq-length, since the result depends on the row's length
#   single  one sequence, in a row of any length
#   packed  several sequences, which `Batch.starts` keeps apart
#   trees   sequences that share their prefixes, as `Batch.parents` describes
RowKind = Literal["padded", "single", "packed", "trees"]
ROW_KINDS: tuple[RowKind, ...] = ("padded", "single", "packed", "trees")


@dataclass(frozen=True)
class Sharding:
    """How TP ranks divide an axis: in whole units, such as heads, and in proportion to the stage's `tp_shares`.

    With `experts_chosen`, the units are experts, which EP ranks divide instead. The ranks below are then EP ranks.
    """

    unit_name: str  # In the plural, for messages.
    units: int
    unit_size: int = 1  # Elements of the axis in one unit.
    alignment: int = 1  # Shards start on multiples of this many units, where that leaves the ranks' work even.
    units_per_group: int = 1  # For GQA: this many units read one slice of the axis, and all their ranks hold it.
    offset: int = 0  # Of the first element, where a stage has only a part of the axis.
    experts_chosen: int = 0  # By each token.

    def slices(self, stage: Stage, rank: int) -> range:
        """Return the slices of `unit_size` elements that a rank holds."""
        shares = (stage.ep_shares or stage.ep) if self.experts_chosen else (stage.tp_shares or stage.tp)
        own = split(self.units, shares, self.alignment)[rank]
        return range(own.start // self.units_per_group, -(-own.stop // self.units_per_group))

    def indices(self, stage: Stage, rank: int) -> range:
        """Return the elements of the axis that a rank holds."""
        own = self.slices(stage, rank)
        return range(self.offset + own.start * self.unit_size, self.offset + own.stop * self.unit_size)


@dataclass(frozen=True)
class TokenSharding(Sharding):
    """The sharding of a parameter with a row for each of `ids`. A rank holds those in its part of the vocabulary."""

    ids: tuple[int, ...] = ()  # Ascending.

    def indices(self, stage: Stage, rank: int) -> range:
        vocabulary = super().indices(stage, rank)
        return range(bisect_left(self.ids, vocabulary.start), bisect_left(self.ids, vocabulary.stop))

    def positions(self, stage: Stage, rank: int) -> list[int]:
        """Return where the rank's tokens are in its shard of the table."""
        vocabulary = super().indices(stage, rank)
        return [number - vocabulary.start for number in self.ids if number in vocabulary]


@dataclass(frozen=True)
class ParamSpec:
    """A logical parameter: the tensor that one process would hold, and that a checkpoint stores.

    A parameter with no `sharding` is replicated on the TP ranks. The engine sums the replicas' gradients when each is
    only one term: always under sequence parallelism, and otherwise if `partial_grad` says so. Set that for a
    replicated parameter that acts between a column-parallel and a row-parallel linear.
    """

    name: str
    shape: tuple[int, ...]
    init: Init = "normal"
    sharding: Sharding | None = None
    axis: int = 0  # The sharded axis.
    partial_grad: bool = False
    fused_into: str | None = None  # Parameters with one such name are stacked by rows, for a single GEMM.
    frozen: bool = False  # It is saved, but has no gradient or optimizer state.
    frozen_in_fp32: bool = True  # If it is frozen, it stays in fp32 in a 16-bit run.
    unfused: bool = False  # It has a tensor of its own despite `fused_into`, whose members are not all frozen alike.
    is_router: bool = False  # It is the `weight` of a module that reports its rows' `expert_loads`.
    storage: Storage | None = None  # Of a frozen weight that ranks hold quantized.

    @property
    def tensor_name(self) -> str:
        """The name of the `nn.Parameter` that holds it."""
        return self.name if self.unfused else self.fused_into or self.name

    @property
    def is_expert(self) -> bool:
        return bool(self.sharding and self.sharding.experts_chosen)

    @property
    def stays_in_fp32(self) -> bool:
        return self.frozen and self.frozen_in_fp32

    def as_frozen(self) -> "ParamSpec":
        """Return this parameter, not trained. It keeps the type that its block computes with."""
        return self if self.frozen else replace(self, frozen=True, frozen_in_fp32=False)

    def quantized(self, storage: Storage) -> "ParamSpec":
        """Return this parameter, frozen and held in `storage`."""
        return replace(self.as_frozen(), storage=storage)

    @property
    def stored(self) -> "ParamSpec":
        """The logical tensor of which a rank's buffer holds a box: this one, or the words of a quantized weight."""
        if self.storage is None:
            return self
        return replace(_Words(**vars(self)), name=encoded_name(self.name), fused_into=self.tensor_name, unfused=False)

    @property
    def decays(self) -> bool:
        """Whether weight decay applies. Gains and biases are exempt."""
        return len(self.shape) > 1 and not self.name.endswith("bias")

    def box(self, stage: Stage, rank: int) -> Box:
        """Return the part that a TP rank holds or, of experts, an EP rank."""
        box = list(whole(self.shape))
        if self.sharding:
            box[self.axis] = self.sharding.indices(stage, rank)
        return tuple(box)

    def under(self, prefix: str) -> "ParamSpec":
        """Return this parameter with `prefix` before its names."""
        return replace(self, name=prefix + self.name, fused_into=self.fused_into and prefix + self.fused_into)


class _Words(ParamSpec):
    """The words of a quantized weight. They are divided as the weight is, so `shape` and `sharding` stay its own."""

    def box(self, stage: Stage, rank: int) -> Box:
        assert self.storage is not None
        return self.storage.words(super().box(stage, rank))


class BufferKind(NamedTuple):
    """Parameters with one set of replicas and one treatment. Each kind has a flat buffer of its own."""

    experts: bool = False  # EP ranks shard them, in place of TP ranks.
    frozen: bool = False  # It has the weights alone, with no gradients or optimizer state. Owners only save them.
    fp32: bool = False  # They are frozen, and a 16-bit run does not round them.
    quantized: bool = False  # They are frozen, and its elements are the 32-bit words of their `Storage`.

    @staticmethod
    def of(param: ParamSpec) -> "BufferKind":
        """Return the kind of buffer that `param` is in."""
        return BufferKind(param.is_expert, param.frozen, param.stays_in_fp32, param.storage is not None)

    def shard_of(self, place: RankCoordinates) -> int:
        """Return a rank's index among those that hold different parts of such parameters."""
        return place.ep_rank if self.experts else place.tp_rank


DENSE = BufferKind()


def local_shapes(
    params: Iterable[ParamSpec], stage: Stage, tp_rank: int, ep_rank: int = 0
) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the tensors in which a rank holds `params`, by `tensor_name`."""
    shapes: dict[str, tuple[int, ...]] = {}
    for param in params:
        rows, *rest = map(len, param.box(stage, ep_rank if param.is_expert else tp_rank))
        earlier_rows = shapes.get(param.tensor_name, (0,))[0]
        shapes[param.tensor_name] = (earlier_rows + rows, *rest)
    return shapes


class BlockSpec(ABC):
    """A submodule of a model, such as an MLP, a norm or a layer.

    Subclasses are frozen dataclasses, so that equal layers are costed once.
    """

    loss_terms: tuple[str, ...] = ()  # The names that its module passes to `ForwardContext.add_loss`.
    backward_reads_weights = True  # If an embedding's does not, ZeRO-3 saves its all-gather.

    @abstractmethod
    def params(self) -> Sequence[ParamSpec]:
        """Return the block's parameters in the order of use, with names relative to the block."""

    @abstractmethod
    def build(self, context: Any) -> "nn.Module":
        """Build the block's module for one rank, whose `megasp.model.BuildContext` is `context`.

        The module is called with the activation and a `ForwardContext`. Its input and output are [tokens, samples,
        hidden size], with only this rank's tokens under context or sequence parallelism.
        """

    def cost(self, rank: RankShape) -> BlockCost:
        """Estimate one micro-batch on one rank. By default, each matrix is a linear that runs once for each token."""
        matrices = self.local_matrices(rank)
        costs = [_linear_cost(param, shape, rank) for param, shape in matrices if len(shape) == 2]
        return reduce(add, costs) if costs else BlockCost()

    def check(self, stage: Stage) -> None:  # noqa: B027 (Most blocks run anywhere.)
        """Raise `ConfigError` if the block cannot run on `stage`."""

    @property
    def row_kind(self) -> RowKind:
        """The most that a row may hold for this block and for the blocks among its fields.

        A user's block may mix tokens in a way that knows nothing of segments. So it gets one sequence a row, unless
        its class sets this attribute.
        """
        own: RowKind = "trees" if type(self).__module__.startswith("megasp.") else "single"
        return min([own, *(block.row_kind for block in _blocks_in(self))], key=ROW_KINDS.index)

    @property
    def reads(self) -> tuple[Carried, ...]:
        """The vectors that its module takes from `ForwardContext.read`. By default, those of the blocks in it."""
        return tuple(carried for block in _blocks_in(self) for carried in block.reads)

    @property
    def writes(self) -> tuple[Carried, ...]:
        """The vectors that its module hands to later layers by `ForwardContext.write`, with the same default."""
        return tuple(carried for block in _blocks_in(self) for carried in block.writes)

    def with_block(self, name: str, block: "BlockSpec") -> "BlockSpec":
        """Return this layer with another block in its sublayer `name`."""
        raise ConfigError(f"A {type(self).__name__} has no sublayer {name!r}. Replace the whole layer.")

    def local_matrices(self, rank: RankShape) -> list[tuple[ParamSpec, tuple[int, ...]]]:
        """Return the tensors that count in an estimate, each with one of its parameters and its shape on a rank.

        Vectors, such as gains and biases, are too small to count.
        """
        stage = rank.stage
        key = stage.tp_shares or stage.tp, rank.tp_rank, stage.ep_shares or stage.ep, rank.ep_rank
        if key not in self._local_matrices:
            matrices = [param for param in self.params() if len(param.shape) > 1 + param.is_expert]
            by_tensor = {param.tensor_name: param for param in matrices}
            shapes = local_shapes(matrices, stage, rank.tp_rank, rank.ep_rank)
            self._local_matrices[key] = [(by_tensor[name], shape) for name, shape in shapes.items()]
        return self._local_matrices[key]

    @cached_property
    def _local_matrices(self) -> dict[object, list[tuple[ParamSpec, tuple[int, ...]]]]:
        """The planner asks for the same shards thousands of times."""
        return {}

    @property
    def is_trained(self) -> bool:
        """Whether any of its parameters is trained."""
        return not all(param.frozen for param in self.params())

    @cached_property
    def sharded_units(self) -> list[tuple[str, int]]:
        """The name and the number of each kind of unit that TP ranks divide."""
        shardings = [param.sharding for param in self.params() if param.sharding and not param.is_expert]
        return list(dict.fromkeys((sharding.unit_name, sharding.units) for sharding in shardings))


def _blocks_in(holder: Any) -> Iterator[BlockSpec]:
    """Yield the outermost blocks in a dataclass's fields or in a tuple."""
    values = [getattr(holder, own.name) for own in fields(holder)] if is_dataclass(holder) else holder
    for value in values if isinstance(values, list | tuple) else ():
        yield from [value] if isinstance(value, BlockSpec) else _blocks_in(value)


def gemm_of(weight: ParamSpec, local_shape: tuple[int, ...], rank: RankShape) -> Gemm:
    """Return the GEMM of a matrix that runs once for each token, or of experts' matrices under even routing."""
    *groups, outputs, inputs = local_shape
    if weight.sharding and weight.is_expert:
        rows = rank.ep_tokens * weight.sharding.experts_chosen * groups[0] / weight.sharding.units
        return Gemm(math.ceil(rows), inputs, outputs, groups[0])
    return Gemm(rank.num_tokens if weight.sharding else rank.local_tokens, inputs, outputs)


def _linear_cost(weight: ParamSpec, local_shape: tuple[int, ...], rank: RankShape) -> BlockCost:
    """Estimate a linear. Of its input and output, the one that is not the residual stream counts as saved."""
    gemm = gemm_of(weight, local_shape, rank)
    traffic: tuple[Traffic, ...] = ()
    if weight.sharding is None:
        width = gemm.outputs if gemm.inputs == rank.hidden_size else gemm.inputs
    elif weight.axis == 0:  # Column-parallel. With sequence parallelism, backward gathers the input again.
        width = gemm.outputs
        traffic = rank.tp_traffic(forward=1, backward=2 if rank.stage.sequence_parallel else 1)
    else:  # Row-parallel.
        width = gemm.inputs
        traffic = rank.tp_traffic(forward=1, backward=1)
    return BlockCost(gemms=(gemm,), saved=gemm.rows * width, scratch=gemm.rows * width, traffic=traffic)


@dataclass(frozen=True)
class LoraSpec:
    """y += scale * B A dropout(x), for one linear of Hugging Face's.

    That linear may be several of our weights, as GPT-2's query, key and value are. They share A, and each has its own
    rows of B.
    """

    weights: tuple[str, ...]
    rank: int
    scale: float
    dropout: float = 0.0
    transposed: bool = False  # The weight is [inputs, outputs].

    @property
    def a_name(self) -> str:
        return factor_name(self.weights[0], "A")

    @property
    def b_names(self) -> list[str]:
        return [factor_name(weight, "B") for weight in self.weights]

    def factors(self, weights: Sequence[ParamSpec]) -> list[ParamSpec]:
        """Return A, and then B for each of `weights`. The factor on the sharded side is sharded with the weight."""
        first, output_axis = weights[0], int(self.transposed)
        if first.is_expert:  # Each expert has factors of its own.
            experts, outputs, inputs = first.shape
            return [
                ParamSpec(self.a_name, (experts, self.rank, inputs), "kaiming_uniform", first.sharding),
                ParamSpec(self.b_names[0], (experts, outputs, self.rank), "zeros", first.sharding),
            ]
        row_parallel = first.sharding is not None and first.axis == 1
        # The As of a fused linear read one input, unless each has a dropout mask of its own.
        fused_into = factor_name(first.tensor_name, "A") if first.fused_into and not self.dropout else None
        a_shape = (self.rank, first.shape[1 - output_axis])
        a_sharding = first.sharding if row_parallel else None
        factors = [ParamSpec(self.a_name, a_shape, "kaiming_uniform", a_sharding, axis=1, fused_into=fused_into)]
        for name, weight in zip(self.b_names, weights, strict=True):
            # In a row-parallel linear, B multiplies each rank's partial sum.
            sharding = None if row_parallel else weight.sharding
            shape = (weight.shape[output_axis], self.rank)
            factors.append(ParamSpec(name, shape, "zeros", sharding, partial_grad=row_parallel))
        return factors

    def renamed(self, old_prefix: str, new_prefix: str) -> "LoraSpec":
        return replace(self, weights=tuple(new_prefix + name.removeprefix(old_prefix) for name in self.weights))


@dataclass(frozen=True)
class TokenRowsSpec:
    """Rows of a frozen embedding or head that LoRA trains. They are a parameter of their own."""

    table: str
    ids: tuple[int, ...]  # Ascending.
    frozen: bool = False

    def sharding(self, rows: range) -> TokenSharding:
        """Return how TP ranks divide them on a stage that has these `rows` of the table."""
        return TokenSharding(**vars(vocab_sharding(len(rows), rows.start)), ids=self.ids)

    def param(self, width: int, rows: range) -> ParamSpec:
        """Return their parameter on such a stage, for a table of this `width`."""
        param = ParamSpec(token_rows_name(self.table), (len(self.ids), width), sharding=self.sharding(rows))
        return param.as_frozen() if self.frozen else param


@dataclass(frozen=True)
class HeadSpec:
    """The output head: logits = softcap * tanh(scale * (x @ weight.T + bias) / softcap), fused with the loss."""

    name: str = "head.weight"
    tied: bool = False  # Its weight is the embedding's.
    bias_name: str | None = None
    scale: float = 1.0
    softcap: float | None = None
    frozen: bool = False  # A tied weight follows the embedding instead.
    bias_frozen: bool = False
    top_k: int = 0  # Under distillation, a teacher's entries for each token. Only the estimates read it.
    scores_pairs: bool = False  # Its loss couples a sample's two sequences, so its last chunk runs forward twice.


class Prediction(NamedTuple):
    """Multi-token prediction. Its layers are part of the final norm's block, and run only in training."""

    depths: int = 0
    loss_factor: float = 0.0  # Of the mean of their losses.
    like: int = 0  # The number of the layer of which each depth has a copy.


@dataclass(frozen=True)
class ModelSpec:
    """A decoder: an embedding, layers that may differ from each other, a final norm and the output head."""

    hidden_size: int
    vocab_size: int
    embedding: BlockSpec
    layers: tuple[BlockSpec, ...]
    final_norm: BlockSpec
    head: HeadSpec
    init_std: float = 0.02
    embedding_name: str = "embedding.weight"  # Among the embedding block's parameters, the table of tokens.
    layer_prefix: str = "layers"
    final_norm_prefix: str = "final_norm."
    build_stage: Callable[[Any], Any] | None = None  # In place of the `Decoder` that runs the blocks in turn.
    loras: tuple[LoraSpec, ...] = ()  # `layout/finetuning.py` adds these, with their factors among the parameters.
    token_rows: tuple[TokenRowsSpec, ...] = ()  # And these.
    prediction: Prediction = Prediction()  # noqa: RUF009 (It is immutable.)
    idle_params: tuple[ParamSpec, ...] = ()  # Checkpoints carry these along, and no device holds them.
    # What the engine asks about a model. The defaults hold for megasp's own blocks.
    reads_tokens: bool = False  # Its layers may read a batch's ids, labels or dropout keys, so every stage loads them.
    defers_wgrad: bool = True  # Its large weight gradients bypass autograd, so a deferred one takes no memory.
    has_blocks: bool = True  # Each layer can be built alone, and narrowed through the model's flags.
    dense_attention: bool = False  # It computes all scores of a row, masked or not, so packing only adds work.
    origin: str = ""  # For the run's summary: where its layers come from, if not from megasp.

    def check_run(self, config: ModelConfig, options: Options, layout: Layout) -> None:
        """Raise `ConfigError` if the model as a whole cannot follow these options on this layout."""

    def packing_obstacle(self, seq_length: int) -> str | None:
        """Return why the model cannot keep a sample's documents apart, or None if it can."""
        return None

    def row_kind(self, seq_length: int) -> RowKind:
        """Return the most that a row may hold, in a pass without dropout, with the same result for each sequence."""
        blocks = (self.embedding, *self.distinct_layers, self.final_norm)
        return min((block.row_kind for block in blocks), key=ROW_KINDS.index)

    def miniature_config(self, config: ModelConfig, layers: int) -> ModelConfig | None:
        """Return a small config with so many layers, or None if lowering the sizes in `config` gives one."""
        return None

    def with_block(self, name: str, block: BlockSpec) -> "ModelSpec":
        """Return this model with another block in each layer's sublayer `name`, such as "attention" or "mlp"."""
        return replace(self, layers=tuple(layer.with_block(name, block) for layer in self.layers))

    def layer_params(self, number: int) -> list[ParamSpec]:
        """Return one layer's parameters, under their full names."""
        return [param.under(f"{self.layer_prefix}.{number}.") for param in self.layers[number].params()]

    def layer_of(self, name: str) -> int | None:
        """Return the number of the layer that has the parameter `name`, if it is in one."""
        if not name.startswith(f"{self.layer_prefix}."):
            return None
        return int(name.removeprefix(f"{self.layer_prefix}.").partition(".")[0])

    def final_norm_params(self) -> list[ParamSpec]:
        """Return the final norm's parameters, under their full names."""
        return [param.under(self.final_norm_prefix) for param in self.final_norm.params()]

    def head_params(self, rows: range) -> list[ParamSpec]:
        """List the parameters of these `rows` of the head. A tied head is the embedding's weight in another tensor."""
        sharding = vocab_sharding(len(rows), rows.start)
        shape = (self.vocab_size, self.hidden_size)
        weight = ParamSpec(self.head_table, shape, sharding=sharding, fused_into=self.head.name)
        params = [weight.as_frozen() if self.head_is_frozen else weight]
        if self.head.bias_name:
            bias = ParamSpec(self.head.bias_name, (self.vocab_size,), "zeros", sharding)
            params.append(bias.as_frozen() if self.head.bias_frozen else bias)
        if trained := self.token_rows_of(self.head_table):
            params.append(replace(trained.param(self.hidden_size, rows), fused_into=token_rows_name(self.head.name)))
        return params

    @property
    def head_table(self) -> str:
        """The name of the logical parameter that is the head's weight."""
        return self.embedding_name if self.head.tied else self.head.name

    def token_rows_of(self, table: str) -> TokenRowsSpec | None:
        """Return the rows that LoRA trains of the embedding's or the head's weight."""
        return next((rows for rows in self.token_rows if rows.table == table), None)

    def is_tied_replica(self, param: ParamSpec) -> bool:
        """Whether `param` is a tied head's copy of a parameter that the embedding owns."""
        return self.head.tied and param.fused_into in (self.head.name, token_rows_name(self.head.name))

    @cached_property
    def vocabulary_names(self) -> tuple[str, ...]:
        """The names that the weights of the embedding and the head may have. --decoupled-lr applies to these."""
        tables = self.embedding_name, self.head.name
        return (*tables, *map(token_rows_name, tables))

    @cached_property
    def head_is_frozen(self) -> bool:
        """Whether the head's weight is frozen."""
        if self.head.tied:
            return any(param.frozen for param in self.embedding.params() if param.name == self.embedding_name)
        return self.head.frozen

    @cached_property
    def first_trained_layer(self) -> int:
        """Where the backward pass ends: -1 for the embedding, or the number of layers if it ends after them."""
        if self.embedding.is_trained:
            return -1
        return next((number for number, layer in enumerate(self.layers) if layer.is_trained), len(self.layers))

    @cached_property
    def head_gradients(self) -> tuple[bool, bool]:
        """Whether the head computes its input's gradient, and whether it computes its weight's."""
        return self.first_trained_layer < len(self.layers) or self.final_norm.is_trained, not self.head_is_frozen

    def decoded_places(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, range]:
        """Place a layer's quantized tensors, which have these `shapes`, in the buffer that all are decoded into.

        A linear uses its weight at once, so all start at one place. But a module of `transformers` needs all its stacks
        of experts while it runs, so those lie side by side, before the linears.
        """
        places, end = {}, 0
        for name, shape in shapes.items():
            if len(shape) > 2 and not self.has_blocks:
                places[name] = range(end, end + math.prod(shape))
                end += math.ceil(math.prod(shape) / GEMM_ALIGNMENT) * GEMM_ALIGNMENT
        return {name: range(end, end + math.prod(shape)) for name, shape in shapes.items()} | places

    def for_pairs(self, on_pairs: bool) -> "ModelSpec":
        """Return the spec with the costs of a preference loss, if the run is `on_pairs`."""
        return replace(self, head=replace(self.head, scores_pairs=True)) if on_pairs else self

    def repeated_head_share(self, chunk: Chunk) -> float:
        """Return the share of the head's rows whose logits `chunk` computes a second time in training."""
        return chunk.head.fraction if self.head.scores_pairs and chunk.last and chunk.head else 0.0

    @cached_property
    def carried(self) -> list[dict[str, int]]:
        """The widths of the tensors that go with the activation into each layer, and into the final norm, by key."""
        return widths_by_cut(self.embedding, self.layers, self.final_norm)

    def carried_into(self, chunk: Chunk) -> dict[str, int]:
        """Return the widths of the tensors that follow the activation, on its last axis, in the input of `chunk`."""
        is_past_the_norm = chunk.head is not None and not chunk.has_final_norm
        return {} if chunk.number == 0 or is_past_the_norm else self.carried[chunk.layers.start]

    def carried_out_of(self, chunk: Chunk) -> dict[str, int]:
        """Return the same for the output of `chunk`."""
        return {} if chunk.head else self.carried[chunk.layers.stop]

    def width_out_of(self, chunk: Chunk, training: bool = True) -> int:
        """Count each token's features in the output of `chunk`.

        Before the final norm, those are the activation and the carried vectors. After it, they are the states for the
        head: the model's own and, in training, that of each MTP layer.
        """
        if chunk.head:
            return self.hidden_size * (1 + self.prediction.depths if training else 1)
        return self.hidden_size + sum(self.carried_out_of(chunk).values())

    def runs_backward(self, chunk: Chunk) -> bool:
        """Whether there is a trained weight in `chunk` or before it."""
        return chunk.layers.stop > self.first_trained_layer or chunk.head is not None

    @cached_property
    def params(self) -> dict[str, ParamSpec]:
        """Every logical parameter once, by name."""
        layers = [param for number in range(len(self.layers)) for param in self.layer_params(number)]
        head = [param for param in self.head_params(range(self.vocab_size)) if not self.is_tied_replica(param)]
        return {param.name: param for param in [*self.embedding.params(), *layers, *self.final_norm_params(), *head]}

    @cached_property
    def stored_params(self) -> dict[str, ParamSpec]:
        """Every logical parameter that a checkpoint has, by name."""
        return self.params | {param.name: param for param in self.idle_params}

    @cached_property
    def params_by_tensor(self) -> dict[str, list[ParamSpec]]:
        """Every logical parameter once, grouped by `ParamSpec.tensor_name`."""
        tensors: dict[str, list[ParamSpec]] = {}
        for param in self.params.values():
            tensors.setdefault(param.tensor_name, []).append(param)
        return tensors

    @cached_property
    def buffer_kinds(self) -> list[BufferKind]:
        """The kinds of its flat buffers, in one order on all ranks. The first is always `DENSE`, even if empty."""
        return sorted({DENSE, *map(BufferKind.of, self.params.values())})

    @cached_property
    def shardable_kinds(self) -> set[BufferKind]:
        """The kinds of buffers that ZeRO-2 and ZeRO-3 apply to.

        Sharding LoRA's factors would add collectives and save next to nothing, while all of them are smaller than one
        layer. The fp32 kind has tensors that change in place, or that a model reads outside their layer.
        """
        kinds = {kind for kind in self.buffer_kinds if not kind.fp32}
        if not self.loras:
            return kinds
        trained = sum(math.prod(param.shape) for param in self.params.values() if not param.frozen)
        layer = max(sum(math.prod(param.shape) for param in layer.params()) for layer in self.distinct_layers)
        return {kind for kind in kinds if kind.frozen or trained > layer}

    @cached_property
    def has_experts(self) -> bool:
        """Whether EP ranks have anything to share out."""
        return any(param.is_expert for layer in self.distinct_layers for param in layer.params())

    @cached_property
    def routers(self) -> dict[str, int]:
        """The prefix of each router's parameters, and its number of experts."""
        return {name.removesuffix("weight"): own.shape[0] for name, own in self.params.items() if own.is_router}

    @cached_property
    def loras_by_weight(self) -> dict[str, LoraSpec]:
        """The LoRA update of each logical parameter that has one."""
        return {name: lora for lora in self.loras for name in lora.weights}

    @cached_property
    def loss_terms(self) -> tuple[str, ...]:
        """The names of all the blocks' loss terms."""
        blocks = (self.embedding, *self.distinct_layers, self.final_norm)
        return tuple(dict.fromkeys(name for block in blocks for name in block.loss_terms))

    @cached_property
    def distinct_layers(self) -> tuple[BlockSpec, ...]:
        """One layer of each kind, in the order in which the kinds first occur."""
        return tuple(dict.fromkeys(self.layers))

    def counts_of(self, layers: Sequence[int]) -> LayerCounts:
        """Count the layers with these numbers by kind."""
        if len(self.distinct_layers) == 1:
            return (len(layers),)
        kinds = [self.layer_kinds[number] for number in layers]
        return tuple(kinds.count(kind) for kind in range(len(self.distinct_layers)))

    def prediction_layers_of(self, chunk: Chunk) -> list[int]:
        """Return, for each MTP layer that `chunk` runs, the number of the layer that costs as much."""
        return [self.prediction.like] * self.prediction.depths if chunk.has_final_norm else []

    def average_counts(self, layers: float) -> LayerCounts:
        """Count so many average layers by kind, before it is known which ones a stage gets."""
        return tuple(layers * share for share in self._share_of_kind)

    @cached_property
    def layer_kinds(self) -> list[int]:
        """Each layer's index in `distinct_layers`."""
        kinds = {layer: kind for kind, layer in enumerate(self.distinct_layers)}
        return [kinds[layer] for layer in self.layers]

    @cached_property
    def _share_of_kind(self) -> list[float]:
        return [count / len(self.layers) for count in self.counts_of(range(len(self.layers)))]

    def __hash__(self) -> int:
        """Hash only the sizes. Schedules are cached by their model, and hashing every layer would slow each step."""
        return hash((self.hidden_size, self.vocab_size, len(self.layers)))


def vocab_sharding(rows: int, first_row: int = 0) -> Sharding:
    """Return how TP ranks divide `rows` rows of the embedding or the output head, starting at `first_row`."""
    return Sharding("vocabulary rows", rows, alignment=GEMM_ALIGNMENT, offset=first_row)


def factor_name(weight: str, factor: str) -> str:
    """Return the name of LoRA's factor A or B, for a linear's weight."""
    return f"{weight.removesuffix('weight')}lora_{factor}.weight"


def token_rows_name(table: str) -> str:
    """Return the name of the parameter with those rows of the embedding or the head that LoRA trains."""
    return f"{table.removesuffix('weight')}lora_rows.weight"
