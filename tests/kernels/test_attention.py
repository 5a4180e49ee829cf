"""Tiles and their kernels against attention with a dense mask."""

from contextlib import ExitStack
from itertools import product
from unittest import mock

import pytest
import torch
from fake_libraries import FlashOnCpu
from hypothesis import given, settings
from hypothesis import strategies as st
from random_trees import dense
from reference import attend, visible
from torch.testing import assert_close

from megasp.kernels.attention import sdpa
from megasp.kernels.attention.core import attention
from megasp.kernels.attention.flash import CudaFlash
from megasp.kernels.attention.tiles import AttentionMask, tiles
from megasp.layout.split import zigzag


@st.composite
def position_ranges(draw):
    edges = sorted(draw(st.lists(st.integers(0, 30), min_size=4, max_size=4)))
    return range(*edges[:2]), range(*edges[2:])


STARTS = st.lists(st.integers(1, 29), unique=True).map(lambda starts: tuple(sorted(starts)))
MASKS = st.builds(
    AttentionMask, st.booleans(), st.none() | st.integers(0, 12), st.none() | st.tuples(STARTS, STARTS), st.none()
)


@settings(max_examples=400)
@given(position_ranges(), st.none() | position_ranges(), MASKS, st.integers(1, 9))
def test_tiles_cover_each_visible_pair_once_and_waste_no_row(queries, keys, mask, rows):
    keys = keys or queries
    expected = dense(2, 30, mask)[:, [*queries[0], *queries[1]]][:, :, [*keys[0], *keys[1]]]
    covered = torch.zeros_like(expected, dtype=torch.int64)
    for tile in (block for whole in tiles(queries, keys, mask) for block in whole.blocks(rows)):
        distance = torch.arange(len(tile.keys)) - torch.arange(len(tile.queries))[:, None]
        band = (tile.first <= distance) & (distance <= tile.last)
        assert band.any(0).all()
        assert band.any(1).all()
        assert (tile.hides_earlier, tile.hides_later) == ((distance < tile.first).any(), (distance > tile.last).any())
        covered[tile.samples, tile.queries.start : tile.queries.stop, tile.keys.start : tile.keys.stop] += band
    assert torch.equal(covered, expected.long())


@given(st.integers(1, 4), st.integers(4, 30), MASKS.map(lambda mask: mask._replace(starts=None)))
def test_flash_attention_windows_match_the_tiles(ranks, length, mask):
    """By FlashAttention 2's rules: a reach of all the keys is unlimited, and one unlimited side reaches that far."""
    kernel = CudaFlash(0.0, 8)
    pairs = product(zigzag(length, ranks), repeat=2)
    for block in (block for pair in pairs for block in kernel.blocks(tiles(*pair, mask))):
        options, queries, keys = kernel._options(block, None), len(block.queries), len(block.keys)
        right = 0 if options["is_causal"] else options.get("window_size_right", -1)
        reaches = options.get("window_size_left", -1), right
        left, right = (reach if 0 <= reach < keys else None for reach in reaches)
        distance = torch.arange(keys) - torch.arange(queries)[:, None]
        band = (block.first <= distance) & (distance <= block.last)
        if left is None and right is None:
            assert band.all()
        else:
            left, right = (keys if reach is None else reach for reach in (left, right))
            assert torch.equal(band, (keys - queries - left <= distance) & (distance <= keys - queries + right))


@pytest.mark.parametrize(("ranks", "length"), [(2, 8), (3, 13), (8, 64)])
def test_each_step_of_a_causal_ring_is_one_tile(ranks, length):
    assert {len(tiles(*pair, AttentionMask())) for pair in product(zigzag(length, ranks), repeat=2)} == {1}


def inputs(length):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(length, 2, n, 8, generator=generator).double().requires_grad_() for n in (4, 2, 2)]


@pytest.mark.parametrize("backend", ["flash", "unfused"])
@pytest.mark.parametrize("length", [150, 1100])
@pytest.mark.parametrize(
    "mask",
    [
        AttentionMask(),
        AttentionMask(False),
        AttentionMask(window=70),
        AttentionMask(window=0),
        AttentionMask(True, 100, ((1, 2, 140), ())),
    ],
    ids=str,
)
def test_outputs_and_gradients(backend, length, mask):
    qkv = inputs(length)
    got, expected = attention(*qkv, mask, backend=backend), attend(*qkv, dense(2, length, mask))
    grad = torch.randn_like(got)
    assert_close(*((out, torch.autograd.grad(out, qkv, grad)) for out in (got, expected)), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("kernel", ["flash", "unfused", "cuda"])
@pytest.mark.parametrize("value_size", [5, 8, 11])
@pytest.mark.parametrize("mask", [AttentionMask(), AttentionMask(True, 20, ((1, 2, 40), ()))], ids=["plain", "packed"])
def test_sinks_and_values_of_any_size(kernel, value_size, mask):
    q, k, _ = inputs(70)
    v = torch.randn(70, 2, 2, value_size, dtype=torch.float64, requires_grad=True)
    sinks = torch.tensor([-900, 0.5, 3, 900], dtype=torch.float64, requires_grad=True)  # exp(900) overflows.
    expected = attend(q, k, v, dense(2, 70, mask), sinks=sinks)
    grad = torch.randn_like(expected)
    with ExitStack() as stack:
        if kernel == "cuda":
            stack.enter_context(FlashOnCpu())
            stack.enter_context(
                mock.patch("megasp.kernels.attention.accumulators.tile_kernel", lambda q, *_: CudaFlash(0, q.shape[-1]))
            )
        got = attention(q, k, v, mask, backend="unfused" if kernel == "unfused" else "flash", sinks=sinks)
        grads = torch.autograd.grad(got, (q, k, v, sinks), grad)
    assert_close(
        (got, grads), (expected, torch.autograd.grad(expected, (q, k, v, sinks), grad)), rtol=1e-10, atol=1e-10
    )


def test_the_gradient_of_sinks_under_dropout():
    def dropped(q, k, v, sinks):
        torch.manual_seed(0)
        return attention(q, k, v, AttentionMask(), 0.25, sinks=sinks)

    qkv, sinks = inputs(9), torch.linspace(-1, 2, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda sinks: dropped(*qkv, sinks), sinks)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.bfloat16, 0.03)])
def test_sdpa_on_whole_sequences(dtype, tolerance):
    qkv = [x.to(dtype) for x in inputs(20)]
    expected = attend(*(x.double() for x in qkv), visible(2, 20))
    with mock.patch.object(sdpa, "flash_unsupported_reason", lambda *_: None):
        assert_close(sdpa.sdpa_attention(*qkv, True, 0.0, "auto").double(), expected, rtol=0, atol=tolerance)


def test_dropout_keeps_the_mean_and_backward_draws_the_same_mask():
    def dropped(*qkv):
        torch.manual_seed(0)
        return attention(*qkv, AttentionMask(window=200), 0.25)

    q, k, v = inputs(300)
    sums = dropped(q * 0, k, torch.ones_like(v))[200:]
    assert sums.mean().item() == pytest.approx(1, abs=0.005)
    assert sums.std().item() == pytest.approx((1 / 3 / 201) ** 0.5, rel=0.1)
    assert torch.autograd.gradcheck(dropped, (q, k, v), fast_mode=True)
