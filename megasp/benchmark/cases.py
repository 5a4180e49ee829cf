"""The benchmark's workloads, and who races whom."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Literal

import torch

from megasp.benchmark import peers
from megasp.benchmark.plain_llama import check_plain
from megasp.benchmark.race import Contender, idle, ours
from megasp.config.base import ConfigError
from megasp.mpu.context import alone, connect
from megasp.mpu.group import Group
from megasp.training.job import Job

Case = Literal["single", "dp", "tp", "pp", "cp", "llama-1b"]
ALONE = ("single", "llama-1b")  # Cases of one process.

_LLAMA = """--group-query-attention --swiglu --normalization RMSNorm --position-embedding-type rope
--max-position-embeddings 16777216 --disable-bias-linear --hidden-dropout 0 --attention-dropout 0
--tokenizer-type NullTokenizer --mock-data --train-iters 1000 --eval-iters 0 --lr 3e-4"""
_1B = """--num-layers 16 --hidden-size 2048 --ffn-hidden-size 8192 --num-attention-heads 32 --num-query-groups 8
--vocab-size 128256 --rotary-base 500000 --seq-length 4096 --micro-batch-size 2 --global-batch-size 16 --bf16"""
_SHORT = "--hidden-size 512 --ffn-hidden-size 1408 --vocab-size 8192 --seq-length 256 --micro-batch-size 2"
_LONG = "--num-layers 2 --hidden-size 256 --vocab-size 1024 --seq-length 8192 --micro-batch-size 1"


def workload(case: Case, ranks: int) -> list[str]:
    """From four ranks on, the model and the batch grow with the ranks, so that every case fits them."""
    if case == "llama-1b":
        return f"{_LLAMA} {_1B}".split()
    sizes = f"--num-attention-heads {max(8, 2 * ranks)} --num-query-groups {max(4, ranks)}"
    grown = f"{_SHORT} --num-layers {max(4, 2 * ranks)} --global-batch-size {max(16, 4 * ranks)}"
    return f"{_LLAMA} --untie-embeddings-and-output-weights {sizes} {_LONG if case == 'cp' else grown}".split()


def plan_case(case: Case, plan: Callable[[str, int], Job], ranks: int) -> list[Job]:
    """Our job, and then the others'. `plan` makes one from further flags and a number of ranks."""
    if case == "cp":
        modes = (f"--context-parallel-size {ranks} --cp-comm-type {kind}" for kind in ("a2a", "p2p"))
        return [plan("", 1), *(plan(mode, ranks) for mode in modes)]
    flags = {
        "tp": f"--tensor-model-parallel-size {ranks} --sequence-parallel",
        "pp": f"--pipeline-model-parallel-size {ranks}",
    }.get(case, "")
    job = plan(flags, 1 if case in ALONE else ranks)
    _check_even(case, job, ranks)
    if case == "pp":
        return [
            job,
            *(plan(f"{flags} --pipeline-schedule {schedule} --no-head-sharing", ranks) for schedule in ("1f1b", "zbv")),
        ]
    return [job, job]


def line_up(case: Case, jobs: list[Job], world: Group, device: torch.device, compiled: bool) -> list[Contender]:
    """`compiled` is for the peers."""

    def megasp(name: str, job: Job) -> Contender:
        if job.layout.world_size > 1:
            return ours(name, job, connect(job.layout, device))
        return ours(name, job, alone(job.layout, device)) if world.rank == 0 else idle(name)

    if case == "cp":
        return [megasp(*pair) for pair in zip(("one process", "Ulysses", "ring"), jobs, strict=True)]
    if case in ALONE and world.rank > 0:
        return [idle("megasp"), idle("peer")]
    trainers = {
        "single": peers.single,
        "dp": peers.ddp,
        "tp": peers.dtensor,
        "pp": peers.pipeline,
    }
    peer = (trainers | {"llama-1b": peers.transformers})[case]
    return [megasp("megasp", jobs[0]), *(peer(job, device, compiled) for job in jobs[1:])]


def _check_even(case: Case, job: Job, ranks: int) -> None:
    check_plain(job)
    if job.options.device.fp16:
        raise ConfigError("The peers have no loss scale, so they cannot follow --fp16. Use --bf16.")
    if case == "llama-1b" and not find_spec("transformers"):
        raise ConfigError("--cases llama-1b races transformers, which is not installed. Run: pip install transformers")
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
