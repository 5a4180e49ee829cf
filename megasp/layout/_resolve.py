"""From what the user wrote to a complete layout, or to the reason why there is none."""

from collections.abc import Sequence
from dataclasses import replace

from megasp.config._base import ConfigError, flag
from megasp.config._layout_file import LayoutFile, StageSpec, read_layout_file
from megasp.config._model import ModelConfig
from megasp.config._parallel import ParallelConfig
from megasp.layout._split import ranges_of
from megasp.layout._stages import Chunk, Layout, Recompute, Stage

_SIZE_FLAGS = {"tensor_model_parallel_size": "tp", "context_parallel_size": "cp", "ds_sequence_parallel_size": "cp"}


def requested_layout(config: ParallelConfig) -> LayoutFile:
    """The layout file, or the one that the uniform size flags stand for."""
    tp, pp = config.tensor_model_parallel_size, config.pipeline_model_parallel_size
    cp = config.context_parallel_size or config.ds_sequence_parallel_size
    if config.hetero_config is None:
        return LayoutFile(stages=[StageSpec(tp=tp or 1, cp=cp or 1)] * (pp or 1))
    file = read_layout_file(config.hetero_config)
    for name, key in _SIZE_FLAGS.items():
        size, sizes = getattr(config, name), [getattr(stage, key) for stage in file.stages]
        if size and set(sizes) != {size}:
            raise ConfigError(
                f"{flag(name)} {size} contradicts {config.hetero_config}, whose stages have {key} {sizes}. "
                "Drop the flag."
            )
    if config.ds_sequence_parallel_size and any(stage.cp_mode == "ring" for stage in file.stages):
        raise ConfigError(
            f"--ds-sequence-parallel-size means Ulysses, but {config.hetero_config} has `cp_mode: ring`. Drop the flag."
        )
    if pp and pp != len(file.stages):
        raise ConfigError(
            f"--pipeline-model-parallel-size {pp} contradicts {config.hetero_config}, which lists "
            f"{len(file.stages)} stages. Drop the flag."
        )
    return file


def resolve_ranks(specs: Sequence[StageSpec], world_size: int | None, config: ParallelConfig) -> Layout:
    """The stages, without their layers. `config` fills in what `specs` leaves open."""
    replicas = _replica_counts(specs, world_size)
    sizes = [spec.tp * spec.cp * dp for spec, dp in zip(specs, replicas, strict=True)]
    kind = "selective" if config.recompute_activations else config.recompute_granularity or "none"
    stages = []
    for index, (spec, ranks) in enumerate(zip(specs, ranges_of(sizes), strict=True)):
        sharded = config.sequence_parallel if spec.sequence_parallel is None else spec.sequence_parallel
        shape = spec.tp, spec.cp, replicas[index], spec.cp_mode or config.cp_mode, sharded and spec.tp > 1
        how = config.recompute_method == "block", config.recompute_num_layers or 1
        stages.append(Stage(index, ranks.start, *shape, Recompute(spec.recompute or kind, *how), spec.fp8))
    if (config.recompute_method or config.recompute_num_layers) and all(s.recompute.kind != "full" for s in stages):
        raise ConfigError(
            "--recompute-method and --recompute-num-layers go with --recompute-granularity full. Add it, or drop them."
        )
    return Layout(tuple(stages))


def with_layers(layout: Layout, stage_of: Sequence[int], counts: Sequence[int]) -> Layout:
    """Both lists are by chunk."""
    chunks = [Chunk(n, stage_of[n], layers, n == len(counts) - 1) for n, layers in enumerate(ranges_of(counts))]
    return Layout(tuple(replace(s, chunks=tuple(c for c in chunks if c.stage == s.index)) for s in layout.stages))


def resolve_batch(
    request: LayoutFile, config: ParallelConfig, world_size: int | None, micro_batch_size: int | None
) -> tuple[Layout, int]:
    """The stages without their layers, and the samples in a micro-batch."""
    ranks = resolve_ranks(request.stages, world_size, config)
    if not (size := request.micro_batch_size or micro_batch_size):
        raise ConfigError("--micro-batch-size is required.")
    return ranks, micro_batch_samples(ranks, size)


def micro_batch_samples(layout: Layout, micro_batch_size: int) -> int:
    """Samples in one pipeline micro-batch, over all the replicas of a stage."""
    first, widest = layout.stages[0], max(layout.stages, key=lambda stage: stage.dp)
    samples = micro_batch_size * first.dp
    if samples < widest.dp:
        raise ConfigError(
            f"A micro-batch has too few samples ({micro_batch_size} times the first stage's dp of {first.dp}) "
            f"for the {widest.dp} replicas of stages[{widest.index}]. "
            f"Use a micro-batch size of at least {-(-widest.dp // first.dp)}."
        )
    return samples


def _replica_counts(specs: Sequence[StageSpec], world_size: int | None) -> list[int]:
    counts = [spec.dp or 1 for spec in specs]
    needed = sum(spec.tp * spec.cp * dp for spec, dp in zip(specs, counts, strict=True))
    if world_size in (None, needed):
        return counts
    fixed = any(spec.dp for spec in specs)
    if not fixed and world_size % needed == 0:
        return [world_size // needed] * len(specs)
    terms = " + ".join(f"tp {s.tp}" + f" x cp {s.cp}" * (s.cp > 1) + (f" x dp {s.dp}" if s.dp else "") for s in specs)
    raise ConfigError(
        f"The layout needs {needed} ranks ({terms}){'' if fixed else ' or a multiple of that'}, but the job "
        f"has {world_size}. Launch it with torchrun --nproc-per-node {needed}, or change the sizes."
    )


def check_work(stage: Stage, model: ModelConfig, seq_length: int) -> None:
    shared = {"tokens in a sample": seq_length}
    if stage.layers:
        shared |= {"attention heads": model.num_attention_heads, "MLP columns": model.ffn_hidden_size}
    if stage.first or stage.last:
        shared |= {"vocabulary rows": model.vocab_size}
    for what, count in shared.items():
        if stage.tp > count:
            raise ConfigError(
                f"stages[{stage.index}] has tp {stage.tp}, but there are only {count} {what} to share out. "
                "Lower tp, or give the spare ranks to dp."
            )
    ranks = f"stages[{stage.index}] has tp {stage.tp} x cp {stage.cp}"
    if stage.tp * stage.cp > seq_length:
        raise ConfigError(f"{ranks}, but a sample has only {seq_length} tokens to share out. Lower cp.")
    if stage.layers and stage.cp_mode == "ulysses" and stage.tp * stage.cp > model.num_attention_heads:
        raise ConfigError(
            f"{ranks}, but Ulysses has only {model.num_attention_heads} attention heads to share out. "
            "Lower cp, or use ring attention: `cp_mode: ring`, or --cp-comm-type p2p."
        )
