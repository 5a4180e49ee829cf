"""Measure a device on a model's shapes, for the planner. Paste the training command's flags after these.

Under torchrun it measures the links too, and each node writes its own --output.
"""

import os
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from pydantic import Field

from megasp.cli.pasted_flags import pasted
from megasp.config.base import Section
from megasp.config.data import DataConfig, TokenizerConfig
from megasp.config.flags import Parser, build
from megasp.config.layout_file import DeviceKind
from megasp.config.model import ModelConfig
from megasp.config.optimizer import LRConfig
from megasp.config.options import CheckpointConfig, Options, RunConfig, TimingConfig
from megasp.config.parallel import ParallelConfig
from megasp.mpu.context import alone, choose_device, device_names, join, launched_world_size
from megasp.mpu.group import Group
from megasp.mpu.store_exchange import gather_and_decide, launcher_store
from megasp.planner.measure import measure_links, measure_rates
from megasp.planner.profiles import PROFILE_VERSION, Links, Profile
from megasp.training.job import Job, prepare_job
from megasp.training.memory import keep_freed_memory

# The most that is measured, by kind of device: a layer's weights, the head's, and a micro-batch's tokens.
_LIMITS = {"cuda": (2**28, 2**27, 4096), "cpu": (2**24, 2**23, 512)}


class _Profiling(Section):
    """Profiling"""

    output: Path = Field(description="the JSON file to write, for a cluster file's `profile`")
    seconds: float = Field(default=40, gt=0, description="how long to measure")


def run(argv: Sequence[str]) -> None:
    own, training = Parser("profile", __doc__, _Profiling).parse_known_args(argv)
    config = build(_Profiling, vars(own))
    options, model, shape = pasted(training)
    backend, joined = options.parallel.distributed_backend, dist.is_initialized()
    device = choose_device(options.device.device, shared=backend == "gloo")
    kind: DeviceKind = "cuda" if device.type == "cuda" else "cpu"
    config.output.parent.mkdir(parents=True, exist_ok=True)
    job, links = _sample_job(options, model, kind), Links()
    keep_freed_memory(device)
    if launched_world_size() > 1:
        if not joined:
            timeout, size = timedelta(minutes=options.device.distributed_timeout_minutes), launched_world_size()
            store, rank = launcher_store(timeout)
            on_nccl, store = gather_and_decide(store, rank, size, kind == "cuda" and backend != "gloo", all, timeout)
            join(device, "nccl" if on_nccl else "gloo", timeout, store=store, rank=rank, world_size=size)
        world = Group(dist.group.WORLD)
        size = job.micro_batch_samples * shape.seq_length * model.hidden_size * options.device.element_bytes
        links = measure_links(world, device, max(2**20, *world.all_gather_sizes(size, device)))
        world.barrier(device)
    rates = measure_rates(job, alone(job.layout, device), config.seconds)
    if dist.is_initialized() and not joined:
        dist.destroy_process_group()
    if int(os.environ.get("LOCAL_RANK", 0)) == 0:
        about: dict[str, Any] = {
            "name": device_names()[kind],
            "kind": kind,
            "memory_gb": round(_memory_bytes(device) / 2**30, 1),
        }
        profile = Profile(
            format="megasp-profile", version=PROFILE_VERSION, shape=shape, rates=rates, links=links, **about
        )
        config.output.write_text(profile.model_dump_json(indent=2) + "\n", "utf-8")
        print(f"{profile.name} multiplies at {rates.product_flops / 1e9:,.0f} GFLOP/s; wrote {config.output}")


def _sample_job(options: Options, model: ModelConfig, kind: DeviceKind) -> Job:
    """One layer and a head, narrowed as tensor parallelism would narrow them if they are large."""
    layer, head, tokens = _LIMITS[kind]
    hidden, length = model.hidden_size, min(options.data.seq_length, 8 * tokens)
    parts = -(-hidden * (4 * model.num_attention_heads * model.kv_channels + 3 * model.ffn_hidden_size) // layer)
    groups = max(model.num_query_groups // parts, 1)
    sizes = {
        "num_layers": 1,
        "num_query_groups": groups,
        "num_attention_heads": groups * model.num_attention_heads // model.num_query_groups,
        "ffn_hidden_size": min(model.ffn_hidden_size, -(-model.ffn_hidden_size // parts // 128) * 128 or 128),
        "vocab_size": min(model.vocab_size, max(head // hidden // 128, 1) * 128),
        "max_position_embeddings": length,
    }
    sections = {
        "parallel": ParallelConfig(),
        "tokenizer": TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=sizes["vocab_size"]),
        "data": DataConfig(seq_length=length, mock_data=True),
        "learning_rate": LRConfig(lr=0),
        "run": RunConfig(micro_batch_size=max(tokens // length, 1), train_iters=1, eval_iters=0),
        "timing": TimingConfig(),
        "checkpoint": CheckpointConfig(),
    }
    flags = model.function() | sizes | {"group_query_attention": True}
    flags |= {"hidden_dropout": model.hidden_dropout, "attention_dropout": model.attention_dropout}
    return prepare_job(options.model_copy(update=sections), flags, 1)


def _memory_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
