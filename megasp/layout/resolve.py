"""From what the user wrote to a complete layout, or to the reason why there is none."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

from megasp.config.base import ConfigError
from megasp.config.layout_file import DeviceSpec, StageSpec
from megasp.config.parallel import ParallelConfig
from megasp.config.yaml_files import MOST_RANKS
from megasp.layout.parameters import head_rows
from megasp.layout.specs import ModelSpec
from megasp.layout.request import Request
from megasp.layout.split import Ranges, ranges_of, split
from megasp.layout.stages import Chunk, Device, HeadShare, Layout, Recompute, Shares, Stage


def resolve_ranks(
    specs: Sequence[StageSpec],
    world_size: int | None,
    config: ParallelConfig,
    types: Mapping[str, DeviceSpec] | None = None,
) -> Layout:
    """The stages, without their layers. `config` fills in what `specs` leaves open."""
    replicas = _replica_counts(specs, world_size)
    sizes = [spec.tp * spec.cp * dp for spec, dp in zip(specs, replicas, strict=True)]
    if sum(sizes) > MOST_RANKS:
        raise ConfigError(f"The layout has {sum(sizes):,} ranks, and the limit is {MOST_RANKS:,}. Lower its sizes.")
    kind = "selective" if config.recompute_activations else config.recompute_granularity or "none"
    fastest = max((spec.speed or 1 for spec in (types or {}).values()), default=1)
    devices = {
        name: Device(name, (spec.speed or 1) / fastest, (spec.memory_gb or math.inf) * 2**30, spec.kind != "cpu")
        for name, spec in (types or {}).items()
    }
    stages = []
    for index, (spec, ranks) in enumerate(zip(specs, ranges_of(sizes), strict=True)):
        sharded = config.sequence_parallel if spec.sequence_parallel is None else spec.sequence_parallel
        shape = spec.tp, spec.cp, replicas[index], spec.cp_mode or config.cp_mode, sharded and spec.tp > 1
        how = Recompute(spec.recompute or kind, config.recompute_method == "block", config.recompute_num_layers or 1)
        tp, cp, dp = (_shares(spec, index, *axis) for axis in zip(("tp", "cp", "dp"), shape[:3], strict=True))
        if spec.device and len(spec.device) not in (1, len(ranks)):
            raise ConfigError(
                f"stages[{index}].device lists {len(spec.device)} types, but the stage has {len(ranks)} ranks. "
                "Give one type, or one for each rank."
            )
        own = tuple(devices.get(name) or Device(name) for name in spec.device or ()) or (Device(),)
        stages.append(
            Stage(index, ranks.start, *shape, how, spec.fp8, tp, cp, dp, own, tp_overlap=config.tp_comm_overlap)
        )
    if (config.recompute_method or config.recompute_num_layers) and all(s.recompute.kind != "full" for s in stages):
        raise ConfigError(
            "--recompute-method and --recompute-num-layers go with --recompute-granularity full. Add it, or drop them."
        )
    if config.tp_comm_overlap and not any(stage.sequence_parallel for stage in stages):
        warnings.warn("--tp-comm-overlap has no effect, since no stage has sequence parallelism.", stacklevel=1)
    return Layout(tuple(stages))


def _shares(spec: StageSpec, index: int, axis: str, size: int) -> Shares:
    shares = tuple(getattr(spec, f"{axis}_shares") or ())
    if shares and len(shares) != size:
        raise ConfigError(
            f"stages[{index}].{axis}_shares lists {len(shares)}, but its {axis} is {size}. Give one for each rank."
        )
    return shares if len(set(shares)) > 1 else ()


def with_layers(layout: Layout, stage_of: Sequence[int], counts: Sequence[int], head: Shares = (1,)) -> Layout:
    """Both lists are by chunk. `head` has the last chunks' shares of the output head."""
    heads = [None] * (len(counts) - len(head)) + [HeadShare(head, place) for place in range(len(head))]
    chunks = [
        Chunk(n, stage_of[n], layers, n == len(counts) - 1, heads[n]) for n, layers in enumerate(ranges_of(counts))
    ]
    return Layout(tuple(replace(s, chunks=tuple(c for c in chunks if c.stage == s.index)) for s in layout.stages))


def resolve_batch(
    request: Request, config: ParallelConfig, world_size: int | None, micro_batch_size: int | None
) -> tuple[Layout, int]:
    """The stages without their layers, and the samples in a pipeline micro-batch, over all of a stage's replicas."""
    layout = resolve_ranks(request.file.stages, world_size, config, request.file.devices)
    if not (size := request.file.micro_batch_size or micro_batch_size):
        raise ConfigError("--micro-batch-size is required.")
    first = layout.stages[0].dp
    for stage in layout.stages:
        if not all(stage.samples(size * first)):
            # At `enough`, even the smallest share is a whole sample. Remainders may get there sooner.
            shares = [s.dp_shares or (1,) * s.dp for s in layout.stages]
            enough = max(math.ceil(sum(own) / min(own) / first) for own in shares) + 1
            sizes = range(size + 1, min(enough, size + 64))
            works = next((n for n in sizes if all(all(s.samples(n * first)) for s in layout.stages)), enough)
            raise ConfigError(
                f"A micro-batch has too few samples ({size} times the first stage's dp of {first}) for the {stage.dp} "
                f"replicas of stages[{stage.index}]{' and their dp_shares' * bool(stage.dp_shares)}. "
                f"Use a micro-batch size of at least {works}."
            )
    return layout, size * first


def _replica_counts(specs: Sequence[StageSpec], world_size: int | None) -> list[int]:
    counts = [spec.dp or 1 for spec in specs]
    needed = sum(spec.tp * spec.cp * dp for spec, dp in zip(specs, counts, strict=True))
    if world_size in (None, needed):
        return counts
    fixed = any(spec.dp for spec in specs)
    if not fixed and world_size % needed == 0:
        return [world_size // needed] * len(specs)
    terms = " + ".join(
        f"tp {s.tp}"
        + f" x cp {s.cp}" * (s.cp > 1)
        + f" x dp {s.dp}" * bool(s.dp)
        + f" on {' and '.join(dict.fromkeys(s.device or ()))}" * bool(s.device)
        for s in specs
    )
    raise ConfigError(
        f"The layout needs {needed} ranks ({terms}){'' if fixed else ' or a multiple of that'}, but the job "
        f"has {world_size}. Launch that many (on one node, torchrun --nproc-per-node {needed}), "
        "or change the sizes."
    )


def check_work(layout: Layout, model: ModelSpec, seq_length: int) -> None:
    """Every rank needs some of everything that its stage shards."""
    for stage in layout.stages:
        _check_stage(stage, model, seq_length)


def _check_stage(stage: Stage, model: ModelSpec, seq_length: int) -> None:
    layer_counts = model.counts_of(stage.layers)
    blocks = [layer for layer, count in zip(model.distinct_layers, layer_counts, strict=True) if count]
    if stage.first:
        blocks.append(model.embedding)
    if stage.head:
        blocks.append(model.final_norm)
    sharded = {("tokens in a sample", seq_length): None}
    for block in blocks:
        sharded |= {(param.sharding.unit_name, param.sharding.units): None for param in block.params() if param.sharding}
    if stage.head:
        sharded["vocabulary rows" if stage.head.whole else "rows in its head_share", len(head_rows(model, stage))] = None
    for what, count in sharded:
        if stage.tp > count:
            raise ConfigError(
                f"stages[{stage.index}] has tp {stage.tp}, but there are only {count} {what} to share out. "
                "Lower tp, or give the spare ranks to dp."
            )
    if stage.tp * stage.cp > seq_length:
        raise ConfigError(
            f"stages[{stage.index}] has tp {stage.tp} x cp {stage.cp}, but a sample has only {seq_length} tokens to "
            "share out. Lower cp."
        )
    for what, count in sharded:
        check_shares(stage, "tp", what, split(count, stage.tp_shares or stage.tp))
    check_shares(stage, "cp", "tokens in a sample", ranges_of(stage.lengths(seq_length)))
    for length in stage.lengths(seq_length):
        check_shares(stage, "tp", "tokens of a context rank", stage.tokens(length))
    for block in blocks:
        block.check(stage)


def check_shares(stage: Stage, axis: str, what: str, parts: Ranges) -> None:
    """Refuse a split of `what` among the ranks of `axis` that leaves one with nothing."""
    if not all(parts):
        raise ConfigError(
            f"stages[{stage.index}]'s shares leave a {axis} rank with none of the {parts[-1].stop} {what}. "
            f"Even out tp_shares or cp_shares, or lower {axis}."
        )
