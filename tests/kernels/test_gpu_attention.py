"""The tile kernels' values against float64, at lengths of many kernel tiles. On a CPU, the cases are shorter."""

import os

import pytest
import torch
from gpus import DEVICE, needs_gpu
from random_trees import dense, random_trees
from reference import attend
from torch.nn.attention import current_flash_attention_impl, restore_flash_attention_impl

from megasp.cli.cuda import choose_flash_attention
from megasp.config.model import ModelConfig
from megasp.kernels.attention.accumulators import AttentionAccumulator, AttentionGradAccumulator
from megasp.kernels.attention.core import attention
from megasp.kernels.attention.tiles import AttentionMask, tiles
from megasp.layout.split import zigzag

GPU = pytest.param(DEVICE, marks=needs_gpu, id="gpu")
HAS_VALUES = "NULL_CUDA_FOLDER" not in os.environ
LIMITS = {torch.bfloat16: 0.01, torch.float16: 0.002}  # Of the error's norm: a few roundings in that type.
MASKS = {
    "causal": lambda samples: AttentionMask(),
    "window": lambda samples: AttentionMask(window=130),
    "packed": lambda samples: AttentionMask(starts=((1, 2, 70, 150), (99,))[:samples]),
    "trees": lambda samples: random_trees(0, samples, 201, 9),
    "trees in a window": lambda samples: random_trees(0, samples, 201, 9, window=70),
}


def inputs(device, dtype, samples=2, kv_heads=2, size=64):
    """Queries, keys, values and the output's gradient. The length is no multiple of any kernel's tile."""
    generator, length = torch.Generator().manual_seed(0), 1001 if device == "cuda" else 201
    heads = 4, kv_heads, kv_heads, 4
    return [torch.randn(length, samples, n, size, generator=generator).to(device, dtype) for n in heads]


def check(got, tensors, mask, sinks=None):
    *qkv, grad = (x.cpu().double() for x in tensors)
    leaves = [x.requires_grad_() for x in qkv + ([] if sinks is None else [sinks.detach().cpu().double()])]
    out = attend(*qkv, dense(grad.shape[1], len(grad), mask), sinks=None if sinks is None else leaves[3])
    expected = out, *torch.autograd.grad(out, leaves, grad)
    for name, ours, exact in zip(("output", "q", "k", "v", "sinks"), got, expected, strict=False):
        error = (ours.cpu().double() - exact).norm() / exact.norm()
        assert error < LIMITS[tensors[0].dtype] * (3 if name == "sinks" else 1) or not HAS_VALUES, name


def ring_in_one_process(tensors, mask, backend, shares=(3, 2, 2)):
    """The output and the gradients, from each rank's tiles in turn."""
    runs = zigzag(len(tensors[0]), shares)
    by_rank = [[torch.cat([x[run.start : run.stop] for run in own]) for x in tensors] for own in runs]
    outs, q_grads, kv_grads = [], [], [k.new_zeros(2, *k.shape, dtype=torch.float32) for _, k, _, _ in by_rank]
    for own, (q, _, _, grad) in zip(runs, by_rank, strict=True):
        blocks = [(k, v, tiles(own, other, mask)) for other, (_, k, v, _) in zip(runs, by_rank, strict=True)]
        total = AttentionAccumulator(q, 0.0, backend)
        for block in blocks:
            total.add(*block)
        out, lse = total.finish(None)
        back = AttentionGradAccumulator(total.kernel, total.states, q, out, lse, grad)
        for block, kv_grad in zip(blocks, kv_grads, strict=True):
            if grads := back.add(*block):
                grads.add_to(kv_grad)
        outs.append(out)
        q_grads.append(back.q_grad())
    order = torch.tensor([position for own in runs for run in own for position in run]).argsort()
    return [x.cpu()[order] for x in (torch.cat(outs), torch.cat(q_grads), *torch.cat(kv_grads, dim=1))]


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    ("backend", "dtype", "samples", "kv_heads", "size"),
    [
        ("auto", torch.bfloat16, 1, 1, 128),
        ("auto", torch.bfloat16, 2, 4, 192),
        ("fused", torch.float16, 2, 2, 64),
        ("flash", torch.float16, 2, 2, 64),
    ],
    ids=["one sample", "wide heads", "fused", "flash"],
)
def test_a_rings_tiles(device, mask, backend, dtype, samples, kv_heads, size):
    tensors, mask = inputs(device, dtype, samples, kv_heads, size), MASKS[mask](samples)
    check(ring_in_one_process(tensors, mask, backend), tensors, mask)


def whole_sequences(tensors, mask, backend, sinks=None):
    *qkv, grad = (x.clone().requires_grad_() for x in tensors)
    out = attention(*qkv, mask, backend=backend, sinks=sinks)
    return out.detach(), *torch.autograd.grad(out, qkv + ([] if sinks is None else [sinks]), grad)


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("backend", ["auto", "fused"])
def test_sinks_beside_layers_without_them(device, mask, backend):
    """Both kinds of layer have one shape, so on cuDNN they share a plan."""
    tensors, mask = inputs(device, torch.bfloat16), MASKS[mask](2)
    for sinks in (None, torch.linspace(-1, 4, 4, device=device, requires_grad=True)):
        check(whole_sequences(tensors, mask, backend, sinks), tensors, mask, sinks)


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("rate", [0.1, 0.25])
@pytest.mark.parametrize("in_tiles", [False, True], ids=["one call", "tiles"])
def test_dropout_has_its_rate_and_backward_draws_the_same(device, rate, in_tiles):
    """With equal scores and one value for each key, the output shows which weights were dropped."""
    torch.manual_seed(0)
    q = torch.zeros(128, 4, 8, 128, device=device, dtype=torch.float16)
    v = torch.eye(128)[:, None, None].expand_as(q).contiguous().to(q).requires_grad_()
    sinks = torch.full((8,), -100.0, device=device) if in_tiles else None
    out = attention(q, q, v, AttentionMask(causal=False), rate, sinks=sinks)
    (v_grad,) = torch.autograd.grad(out, v, v.detach())
    out, v_grad = out.detach().cpu().float(), v_grad.cpu().float()
    if HAS_VALUES:
        assert (out == 0).float().mean().item() == pytest.approx(rate, abs=0.006)  # FlashAttention has 8 bits.
        assert out.sum(-1).mean().item() == pytest.approx(1, abs=0.007)
        assert torch.equal(v_grad == 0, out.transpose(0, 3) == 0)


@pytest.mark.parametrize("device", [GPU])
@pytest.mark.parametrize("mask", MASKS)
def test_flash_attention_3_or_4(device, mask):
    tensors, mask = inputs(device, torch.bfloat16), MASKS[mask](2)
    sizes = {"num_layers": 1, "hidden_size": 256, "num_attention_heads": 4, "num_query_groups": 2, "vocab_size": 8}
    model = ModelConfig(**sizes, max_position_embeddings=8, attention_dropout=0, window_size=mask.window and (130, 0))
    choose_flash_attention(model, torch.bfloat16, "flash", tensors[0].device)
    if not current_flash_attention_impl():
        pytest.skip("neither is installed and usable on this device")
    try:
        check(whole_sequences(tensors, mask, "flash"), tensors, mask)
        check(ring_in_one_process(tensors, mask, "flash"), tensors, mask)
    finally:
        restore_flash_attention_impl()
