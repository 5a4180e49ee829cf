"""Attention on trees, against attention with a dense mask in float64."""

from contextlib import ExitStack
from functools import partial
from itertools import pairwise, product
from unittest import mock

import pytest
import torch
from fake_libraries import FlashOnCpu
from random_trees import dense, random_trees
from reference import attend
from torch.testing import assert_close

from megasp.kernels.attention import accumulators
from megasp.kernels.attention.branches import Branches, branches
from megasp.kernels.attention.core import attend_in_one_row, attention
from megasp.kernels.attention.flash import CudaFlash
from megasp.kernels.attention.tiles import AttentionMask, tiles
from megasp.layout.split import zigzag


def cover(blocks, shape):
    """How often the blocks hold each pair of a query and a key."""
    covered = torch.zeros(shape, dtype=torch.int64)
    for block in blocks:
        own = covered[block.samples.start, block.queries.start : block.queries.stop, block.keys.start : block.keys.stop]
        if not isinstance(block, Branches):
            ahead = torch.arange(len(block.keys)) - torch.arange(len(block.queries))[:, None]
            own += (block.first <= ahead) & (ahead <= block.last)
            continue
        for (top, bottom), (left, right) in zip(pairwise(block.query_edges), pairwise(block.key_edges), strict=True):
            behind = torch.arange(top - bottom, 0)[:, None] - torch.arange(left - right, 0)
            seen = (behind >= 0) | (not block.causal)
            seen &= behind <= (behind.max() if block.window is None else block.window)
            assert seen.any(1).all()
            own[top:bottom, block.gathered[left:right]] += seen
    return covered


@pytest.mark.parametrize("cut", [tiles, branches])
@pytest.mark.parametrize("window", [None, 0, 3, 11])
def test_each_visible_pair_is_covered_once_on_one_rank_and_in_a_ring(cut, window):
    for seed in range(15):
        mask = random_trees(seed, 2, 37, 12, window)
        seen = dense(2, 37, mask).long()
        for queries, keys in [((range(37),),) * 2, *product(zigzag(37, (3, 1, 2)), repeat=2)]:
            expected = seen[:, [n for run in queries for n in run]][:, :, [n for run in keys for n in run]]
            assert torch.equal(cover(cut(queries, keys, mask), expected.shape), expected), (mask, queries, keys)


def compare(run, mask, length, value_size=8, with_sinks=False):
    generator, samples = torch.Generator().manual_seed(0), len(mask.starts)
    shapes = (4, 8), (2, 8), (2, value_size), (4, value_size)
    *inputs, grad = (torch.randn(length, samples, *shape, generator=generator).double() for shape in shapes)
    inputs += [torch.linspace(-1, 2, 4).double()] * with_sinks
    q, k, v, *sinks = (x.requires_grad_() for x in inputs)
    options = {"sinks": sinks[0]} if sinks else {}
    outs = run(q, k, v, mask, **options), attend(q, k, v, dense(samples, length, mask), **options)
    assert_close(*((out, torch.autograd.grad(out, inputs, grad)) for out in outs), rtol=1e-10, atol=1e-10)


@pytest.fixture
def flash():
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(accumulators, "tile_kernel", lambda q, *_: CudaFlash(0, q.shape[-1])))
        yield stack.enter_context(FlashOnCpu())


def as_on_a_gpu(q, k, v, mask, **options):
    return attend_in_one_row(partial(attention, **options), q, k, v, mask)


CASES = [(None, 8, False), (20, 8, True), (2, 5, False), (None, 11, True)]


@pytest.mark.parametrize("backend", ["flash", "unfused"])
@pytest.mark.parametrize(("window", "value_size", "with_sinks"), CASES)
def test_outputs_and_gradients_on_a_cpu(backend, window, value_size, with_sinks):
    for seed in range(3):
        compare(partial(attention, backend=backend), random_trees(seed, 2, 170, 7, window), 170, value_size, with_sinks)


@pytest.mark.parametrize(("window", "value_size", "with_sinks"), CASES)
def test_all_trees_are_one_call_of_flash_attention(flash, window, value_size, with_sinks):
    for seed in range(3):
        compare(as_on_a_gpu, random_trees(seed, 3, 50, 7, window), 50, value_size, with_sinks)
        assert flash.calls == seed + 1


def test_many_branches_on_a_long_prefix_gather_a_bounded_number_of_keys(flash):
    mask = AttentionMask(starts=(tuple(range(60, 100)),), parents=((-1, *[0] * 40),))
    with mock.patch("megasp.kernels.attention.flash.spare_keys", return_value=700):
        compare(as_on_a_gpu, mask, 100)
    calls = branches((range(100),), (range(100),), mask, 700)
    assert flash.calls == len(calls) == 4
    assert max(len(call.gathered) for call in calls) <= 800
