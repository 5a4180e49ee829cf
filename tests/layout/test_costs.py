"""What a step communicates, saves and waits for."""

from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megasp.model.layer import ForwardContext
from ranks import run_ranks
from support import GPT, LLAMA, layout_flags, start_engine, words
from torch.utils._python_dispatch import TorchDispatchMode

from megasp.kernels.rng import token_keys
from megasp.layout.tiles import AttentionMask
from megasp.model.rope import rotation

SIZES = """--hidden-size 128 --num-attention-heads 8 --kv-channels 16 --ffn-hidden-size 384 --seq-length 64
--max-position-embeddings 64 --mock-data --sequence-parallel"""
MODELS = {"gpt": f"{GPT} {SIZES} --hidden-dropout 0.1", "llama": f"{LLAMA} {SIZES} --num-query-groups 4"}


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function.name()] += 1
        return function(*args, **(kwargs or {}))


def one_layer(flags):
    """On a rank: the context, and a function that runs a layer's forward pass."""
    argv = words(flags, f"--tensor-model-parallel-size {dist.get_world_size()}")
    job, context, engine = start_engine(argv, torch.float32)
    tokens = context.place.stage.tokens(64)
    length, model = len(tokens[context.tensor.rank]), job.model
    keys = torch.tensor(token_keys(0, 0, length))[:, None].repeat(1, 4, 1) if model.hidden_dropout else None
    turns = rotation(model, torch.arange(64)[:, None], torch.float32) if model.rotary_size else None
    current = ForwardContext(tokens, ((range(64),),), (range(64),), AttentionMask(), turns, keys, None)
    x = torch.randn(length, 4, 128, requires_grad=True)
    return context, engine, lambda: engine.decoder.layers["0"](x, current)


def _collectives(flags):
    context, _, forward = one_layer(flags)
    spies = {
        name: mock.Mock(wraps=getattr(context.tensor, name)) for name in ("all_gather", "reduce_scatter", "all_reduce")
    }
    with Operators() as by_transfers:  # On gloo, each is a ring of transfers.
        forward()
    context.tensor.prefers_collectives = True
    with mock.patch.multiple(context.tensor, **spies), Operators() as by_collectives:
        forward()
    calls = [{op: n for op, n in m.counts.items() if op.startswith("c10d")} for m in (by_transfers, by_collectives)]
    return {name: spy.call_count for name, spy in spies.items()}, *calls


@pytest.mark.parametrize("model", MODELS)
def test_a_layer_makes_two_all_gathers_and_two_reduce_scatters(model):
    for ours, on_gloo, as_on_nccl in run_ranks(2, _collectives, MODELS[model]):
        assert ours == {"all_gather": 2, "reduce_scatter": 2, "all_reduce": 0}
        assert on_gloo == {"c10d::send": 4, "c10d::recv_": 4}
        assert as_on_nccl == {"c10d::_allgather_base_": 2, "c10d::_reduce_scatter_base_": 2}


def _saved_bytes(flags):
    _, engine, forward = one_layer(flags)
    storages = {}

    def pack(tensor):  # A view keeps its whole storage alive.
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    storages.pop(engine.buffers.weights.data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("model", MODELS)
def test_saved_activations_shrink_with_tp(model):
    (alone,) = run_ranks(1, _saved_bytes, MODELS[model])
    assert alone > 64 * 4 * 128 * 4 * 10
    for tp in (2, 4):
        assert max(run_ranks(tp, _saved_bytes, MODELS[model])) <= 1.05 / tp * alone


def _host_reads(argv):
    job, _, engine = start_engine(argv, torch.bfloat16)
    reads = dict.fromkeys(["item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__"], mock.DEFAULT)
    with Operators() as operators, mock.patch.multiple(torch.Tensor, **reads) as spies:
        engine.step(job.train, job.progress, 1e-3)
    assert operators.counts["aten::_fused_adamw_"]
    assert not any(spy.called for spy in spies.values())
    return operators.counts.keys() & {"aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select"}


def test_the_host_reads_no_tensor_inside_a_step(tmp_path):
    argv = words(GPT, "--mock-data --hidden-dropout 0.1 --attention-dropout 0.1 --eod-mask-loss --sequence-parallel")
    argv += words("--reset-position-ids --reset-attention-mask")
    argv += layout_flags(tmp_path, "[{tp: 2, dp: 2}, {cp: 2, layers: 1}, {cp: 2, cp_mode: ulysses, layers: 1}]")
    assert run_ranks(8, _host_reads, argv) == [set()] * 8
