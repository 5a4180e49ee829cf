"""Measure the speed and memory of context parallelism on all of torchrun's ranks, beside one process.

The model is a small Llama on 8,192 tokens. Any training flag changes it, such as --seq-length or --bf16.
"""

from collections.abc import Sequence

import torch.distributed as dist
from pydantic import Field

from megasp.benchmark._long_sequences import compare
from megasp.cli._flags import Parser, build
from megasp.cli._train import parse
from megasp.config._base import ConfigError, Section
from megasp.mpu._context import launched_world_size
from megasp.training._job import prepare_job

_WORKLOAD = """--num-layers 2 --hidden-size 256 --num-attention-heads 8 --group-query-attention --num-query-groups 4
--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear --hidden-dropout 0
--attention-dropout 0 --untie-embeddings-and-output-weights --tokenizer-type NullTokenizer --vocab-size 1024 --mock-data
--seq-length 8192 --max-position-embeddings 16777216 --micro-batch-size 1 --train-iters 1 --eval-iters 0 --lr 0"""


class _Benchmark(Section):
    """Benchmark"""

    rounds: int = Field(default=7, gt=0, description="timed steps of each contender")


def run(argv: Sequence[str]) -> None:
    own, training = Parser("benchmark", __doc__, _Benchmark).parse_known_args(argv)
    rounds, ranks = build(_Benchmark, vars(own)).rounds, launched_world_size()
    if ranks == 1:
        raise ConfigError("The benchmark needs several ranks. Launch it with torchrun --nproc-per-node 2.")
    flags = [*_WORKLOAD.split(), *training]
    modes = ([*flags, "--context-parallel-size", str(ranks), "--cp-comm-type", mode] for mode in ("a2a", "p2p"))
    joined = dist.is_initialized()
    compare(prepare_job(*parse(flags), 1), [prepare_job(*parse(mode), ranks) for mode in modes], rounds)
    if not joined:
        dist.destroy_process_group()
