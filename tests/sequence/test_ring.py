"""The ring's messages, and its calls of cuDNN and FlashAttention through stand-ins."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fake_libraries import CudnnOnCpu
from random_trees import dense, random_trees
from ranks import run_ranks
from reference import attend
from torch.testing import assert_close

from megasp.comm.group import Group
from megasp.kernels.attention import accumulators, cudnn
from megasp.kernels.attention.tiles import AttentionMask
from megasp.layout.split import zigzag
from megasp.sequence.ring import Ring

LENGTH = 29
MASKS = AttentionMask(), AttentionMask(window=12), AttentionMask(window=2), AttentionMask(starts=((1, 2, 20), (7,)))
MASKS += random_trees(0, 2, LENGTH, 9), random_trees(1, 2, LENGTH, 9, window=6)


def _on_cuda_kernels():
    """Compare this rank's results with the reference's. Return the calls of each kernel, for each mask."""
    group, calls = Group(dist.group.WORLD), []
    runs = zigzag(LENGTH, (3, 2, 2))
    mine = [position for run in runs[group.rank] for position in run]
    for mask in MASKS:
        for samples, kv_head_of in ((2, [0, 0, 1, 1]), (2, [0, 1, 1]), (1, [0])):
            generator, kv_heads = torch.Generator().manual_seed(0), kv_head_of[-1] + 1
            heads = len(kv_head_of), kv_heads, kv_heads, len(kv_head_of)
            *qkv, grad = (torch.randn(LENGTH, samples, n, 8, generator=generator).double() for n in heads)
            q, k, v = (x.requires_grad_() for x in qkv)
            own_mask = AttentionMask(*mask[:2], *(by_sample and by_sample[:samples] for by_sample in mask[2:]))
            whole = attend(q, k[:, :, kv_head_of], v[:, :, kv_head_of], dense(samples, LENGTH, own_mask))
            expected = [x[mine] for x in (whole, *torch.autograd.grad(whole, qkv, grad))]
            shards = [x.detach()[mine].requires_grad_() for x in qkv]
            with (
                mock.patch.object(accumulators, "tile_kernel", lambda *_: cudnn.CudnnTiles(0.0, 8, "auto")),
                mock.patch.object(cudnn, "cudnn_takes", lambda *_: True),
                CudnnOnCpu() as kernels,
            ):
                out = Ring(group, runs, kv_head_of, own_mask).attend(*shards, 0.0)
                assert_close([out, *torch.autograd.grad(out, shards, grad[mine])], expected, rtol=0, atol=1e-10)
        calls.append((kernels.cudnn_calls, kernels.calls))
    return calls


def test_cudnn_takes_the_plain_tiles_and_flash_attention_the_others():
    causal, wide_window, _, packed, *_ = torch.tensor(run_ranks(3, _on_cuda_kernels)).sum(0).tolist()
    assert causal == [9, 0]
    assert min(wide_window) > 0
    assert packed[0] == 0


def _messages():
    group, sent, send = Group(dist.group.WORLD), [], dist.batch_isend_irecv

    def counted(operations):
        sent[-1].append(sum(operation.tensor.nbytes for operation in operations if operation.op is dist.isend))
        return send(operations)

    q, k, v = (torch.ones(4, 1, 2, 8, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    with mock.patch.object(dist, "batch_isend_irecv", counted):
        sent.append([])
        out = Ring(group, zigzag(4 * group.size, group.size), [0, 1], AttentionMask()).attend(q, k, v, 0.0)
        sent.append([])
        out.sum().backward()
    return [[size // (k.nbytes + v.nbytes) for size in sizes] for sizes in sent]


@pytest.mark.parametrize(("ranks", "backward"), [(2, [1, 2]), (4, [1, 1, 3, 2, 2])])
def test_gradient_sums_travel_with_the_next_block(ranks, backward):
    """Sizes are in blocks of 16-bit keys and values. A block's gradients are in fp32, so they count as two."""
    assert run_ranks(ranks, _messages) == [[[1] * (ranks - 1), backward]] * ranks
