"""Declares the flags for parallelism, activation recomputation, sharding and offload."""

from pathlib import Path
from typing import Literal

from pydantic import Field, model_validator

from megasp.config.base import at_most_one
from megasp.config.files.flagscale import HeteroConfig
from megasp.config.files.layout_file import ContextMode, LayoutFile, ScheduleName, ShardingStrategy
from megasp.config.files.yaml_files import MAX_STAGES, MOST_RANKS


class ParallelConfig(HeteroConfig):
    """Layout"""

    tensor_model_parallel_size: int | None = Field(
        default=None, gt=0, le=MOST_RANKS, description="ranks that share each layer (default: 1)"
    )
    pipeline_model_parallel_size: int | None = Field(
        default=None, gt=0, le=MAX_STAGES, description="pipeline stages (default: 1)"
    )
    sequence_parallel: bool = Field(
        default=False, description="shard the sequence over the TP ranks between the linear layers"
    )
    tp_comm_overlap: bool | None = Field(
        default=None,
        description="overlap TP communication with the GEMMs in a ring (default: for large GEMMs and on slow links)",
    )
    context_parallel_size: int | None = Field(
        default=None,
        gt=0,
        le=MOST_RANKS,
        description="ranks that share each sample's tokens, in attention too (default: 1)",
    )
    expert_model_parallel_size: int = Field(
        default=1, gt=0, le=MOST_RANKS, description="how many of a stage's ranks share out one copy of the experts"
    )
    cp_comm_type: Literal["p2p", "a2a"] | None = Field(
        default=None, description="context parallelism: p2p is ring attention (the default), and a2a is Ulysses"
    )
    hetero_config: Path | None = Field(
        default=None, description="a YAML file that gives each stage its own parallel sizes"
    )
    stages: LayoutFile | None = None  # What a run file has in place of --hetero-config.
    distributed_backend: Literal["nccl", "gloo"] | None = Field(
        default=None,
        description="for GPUs (default: nccl); with gloo, ranks may share one",
    )
    pipeline_schedule: ScheduleName | None = Field(
        default=None, description="order of a pipeline's work (default: zero-bubble where that is faster, else 1f1b)"
    )
    num_virtual_stages_per_pipeline_rank: int | None = Field(
        default=None, gt=0, description="interleave this many chunks on each stage"
    )
    num_layers_per_virtual_pipeline_stage: int | None = Field(
        default=None, gt=0, description="interleave chunks of this many layers"
    )
    no_head_sharing: bool = Field(
        default=False, description="keep the output head on one stage, even where sharing it would balance the stages"
    )
    recompute_granularity: Literal["selective", "full"] | None = Field(
        default=None, description="save memory by recomputing norms and activations, or whole layers"
    )
    recompute_method: Literal["uniform", "block"] | None = Field(
        default=None, description="full: all layers in runs of N (the default), or only a chunk's first N"
    )
    recompute_num_layers: int | None = Field(default=None, gt=0, description="the N of --recompute-method (default: 1)")
    auto_layout: bool = Field(default=False, description="measure the job's devices and links, and plan its layout")
    rebalance: bool = Field(default=False, description="move work between ranks when their speeds change")
    data_parallel_sharding_strategy: Literal["no_shard", "optim", "optim_grads", "optim_grads_params"] | None = Field(
        default=None, description="what replicas shard: optim is ZeRO-1 (the default, and no_shard too), then 2 and 3"
    )
    num_distributed_optimizer_instances: int = Field(
        default=1, gt=0, le=MOST_RANKS, description="shard gradients and weights within so many groups, such as nodes"
    )
    optimizer_cpu_offload: bool = Field(
        default=False, description="keep the master weights and moments in host memory, and update them there"
    )
    optimizer_offload_fraction: float | None = Field(
        default=None, ge=0, le=1, description="the part of the optimizer's state that is offloaded (default: 1)"
    )

    @property
    def cp_mode(self) -> ContextMode:
        """The kind of context parallelism that the flags choose."""
        return "ulysses" if self.cp_comm_type == "a2a" else "ring"

    @property
    def sharding(self) -> ShardingStrategy:
        """The strategy that the flags choose. The optimizer's state is always sharded."""
        strategy = self.data_parallel_sharding_strategy
        return "optim" if strategy is None or strategy == "no_shard" else strategy

    @model_validator(mode="after")
    def _check(self) -> "ParallelConfig":
        at_most_one(self, "num_virtual_stages_per_pipeline_rank", "num_layers_per_virtual_pipeline_stage")
        at_most_one(self, "hetero_config", "hetero_process_meshes", "process_meshes")
        if self.stages and (self.hetero_config or self.auto_layout or self.meshes_layout()):
            raise ValueError("`stages` excludes --hetero-config, --auto-layout and FlagScale's meshes. Keep one.")
        if (self.enable_hetero or self.hetero_mode) and not (self.hetero_config or self.stages or self.meshes_layout()):
            raise ValueError("--enable-hetero has no stages. Give --hetero-process-meshes or --hetero-config.")
        return self
