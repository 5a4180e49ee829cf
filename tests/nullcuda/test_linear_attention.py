"""Gated DeltaNet on a GPU: PyTorch's chunks, and a stand-in for flash-linear-attention."""

import sys
from types import SimpleNamespace

import pytest
from rehearsals import LLAMA, rehearse

pytestmark = pytest.mark.timeout(1200)

HYBRID = f"""{LLAMA} --bf16 --num-layers 2 --hidden-size 1024 --num-attention-heads 8 --num-query-groups 2
--kv-channels 256 --rotary-percent 0.25 --qk-layernorm --zero-centered-norms --attention-output-gate
--experimental-attention-variant gdn --linear-attention-freq 2 --vocab-size 1024 --seq-length 512 --micro-batch-size 1
--global-batch-size 2 --train-iters 3 --reset-attention-mask --reset-position-ids --context-parallel-size 2
--no-compile"""


def _hide_library():
    sys.modules["fla"] = None


def _add_library():
    def chunk_gated_delta_rule(q, k, v, g, beta, scale, initial_state, output_final_state):
        assert all(x.is_cuda and x.is_contiguous() and x.shape[:2] == q.shape[:2] for x in (q, k, v, g, beta))
        assert (q.itemsize, g.itemsize) == (2, 4)
        out = v * (g.to(v.dtype) * beta).unsqueeze(-1) + (q * k).sum()
        return out, out.sum(1, dtype=g.dtype).unsqueeze(2).repeat(1, 1, k.shape[-1], 1)

    sys.modules["fla"] = SimpleNamespace(__version__="0.6.2")
    sys.modules["fla.ops.gated_delta_rule"] = SimpleNamespace(chunk_gated_delta_rule=chunk_gated_delta_rule)


def test_packed_rows_on_two_context_ranks_stall_the_host_no_more_than_softmax_layers():
    (softmax,) = rehearse(HYBRID, "--linear-attention-freq 1")
    (chunked,), (library,) = (rehearse(HYBRID, prepare=prepare) for prepare in (_hide_library, _add_library))
    assert "flash-linear-attention for the delta rule" in library.log
    assert "for the delta rule" not in chunked.log
    assert chunked.steps[-1]["syncs"] == library.steps[-1]["syncs"] == softmax.steps[-1]["syncs"] == 1
