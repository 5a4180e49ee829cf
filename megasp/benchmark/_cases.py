"""The benchmark's workloads, and who races whom."""

from collections.abc import Callable
from typing import Literal

import torch

from megasp.benchmark import _peers
from megasp.benchmark._plain_llama import check_plain
from megasp.benchmark._race import Contender, idle, ours
from megasp.config._base import ConfigError
from megasp.mpu._context import alone, connect
from megasp.mpu._group import Group
from megasp.training._job import Job

Case = Literal["single", "dp", "tp", "pp", "cp"]

_LLAMA = """--num-attention-heads 8 --group-query-attention --num-query-groups 4 --swiglu --normalization RMSNorm
--position-embedding-type rope --max-position-embeddings 16777216 --disable-bias-linear --hidden-dropout 0
--attention-dropout 0 --untie-embeddings-and-output-weights --tokenizer-type NullTokenizer --mock-data
--train-iters 1000 --eval-iters 0 --lr 3e-4"""
_SHORT = """--num-layers 4 --hidden-size 512 --ffn-hidden-size 1408 --vocab-size 8192 --seq-length 256
--micro-batch-size 2 --global-batch-size 16"""
_LONG = "--num-layers 2 --hidden-size 256 --vocab-size 1024 --seq-length 8192 --micro-batch-size 1"


def workload(case: Case) -> list[str]:
    return f"{_LLAMA} {_LONG if case == 'cp' else _SHORT}".split()


def line_up(
    case: Case, plan: Callable[[str, int], Job], world: Group, device: torch.device, compiled: bool
) -> tuple[Job, list[Contender]]:
    """`plan` makes the job from further flags and a number of ranks. `compiled` is for the peers."""
    ranks = world.size
    layouts = {
        "tp": f"--tensor-model-parallel-size {ranks} --sequence-parallel",
        "pp": f"--pipeline-model-parallel-size {ranks}",
    }
    if case in ("single", "cp"):
        job = plan("", 1)
        name = "megasp" if case == "single" else "one process"
        field = [ours(name, job, alone(job.layout, device)) if world.rank == 0 else idle(name)]
    else:
        job = plan(layouts.get(case, ""), ranks)
        field = [ours("megasp", job, connect(job.layout, device))]
    if case == "cp":
        for name, kind in {"Ulysses": "a2a", "ring": "p2p"}.items():
            sharded = plan(f"--context-parallel-size {ranks} --cp-comm-type {kind}", ranks)
            field.append(ours(name, sharded, connect(sharded.layout, device)))
        return job, field
    _check_even(case, job, ranks)
    if case == "single":
        field.append(_peers.single(job, device, compiled) if world.rank == 0 else idle("plain PyTorch"))
    elif case == "dp":
        field.append(_peers.ddp(job, device, compiled))
    elif case == "tp":
        field.append(_peers.dtensor(job, device, compiled))
    else:
        jobs = [plan(f"{layouts['pp']} --pipeline-schedule {schedule}", ranks) for schedule in ("1f1b", "zbv")]
        field += [_peers.pipeline(theirs, device, compiled) for theirs in jobs]
    return job, field


def _check_even(case: Case, job: Job, ranks: int) -> None:
    check_plain(job)
    model, batch = job.model, job.global_batch_size
    needs = {f"--global-batch-size {batch}": (batch, job.micro_batch_samples)}
    if case == "tp":
        sizes = model.num_query_groups, model.ffn_hidden_size, model.vocab_size, job.options.data.seq_length
        flags = "--num-query-groups", "--ffn-hidden-size", "--vocab-size", "--seq-length"
        needs |= {f"{flag} {size}": (size, ranks) for flag, size in zip(flags, sizes, strict=True)}
    for what, (size, divisor) in needs.items():
        if size % divisor:
            raise ConfigError(f"The peers need {what} to be a multiple of {divisor}. Change it.")
    if case == "pp" and batch // job.micro_batch_samples < ranks:
        raise ConfigError(f"The peers need a micro-batch for each of the {ranks} stages. Raise --global-batch-size.")
