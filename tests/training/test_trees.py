"""Ragged samples that share prefixes, on any layout, against one process on one whole sample at a time."""

import pytest
from matching import assert_matches
from nccl_order import calls_of_a_step, finishes
from ragged_samples import RandomTrees
from ranks import run_ranks
from support import GPT, LLAMA, VOCAB, layout_flags, planned, start_engine, words
from tiers import every_other

from megasp.errors import DataError

SIZES = "--seq-length 16 --global-batch-size 19"
PACKED = "--reset-attention-mask --reset-position-ids"
EXPERTS = """--num-experts 6 --moe-ffn-hidden-size 5 --moe-aux-loss-coeff 0.1 --moe-z-loss-coeff 0.01
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-bias-update-rate 0.05"""
LONGROPE = """--position-embedding-type longrope --rope-original-context 8 --longrope-short-factors 1 1.5
    --longrope-long-factors 2 5"""
ZERO3 = "--data-parallel-sharding-strategy optim_grads_params"


@pytest.mark.parametrize(
    ("stages", "flags"),
    every_other(
        [
            ("[{}]", f"{GPT} {PACKED}"),
            ("[{dp: 2}]", f"{LLAMA} {LONGROPE} {ZERO3}"),
            (
                "[{tp: 2, head_share: 1}, {dp: 2, dp_shares: [3, 1], head_share: 2}]",
                f"{LLAMA} --sequence-parallel --micro-batch-size 4 --pipeline-schedule zbv --lora-rank 2",
            ),
            (
                "[{cp: 2, dp: 2, recompute: full}, {cp: 2, cp_mode: ulysses, dp: 2}]",
                f"{LLAMA} {PACKED} --window-size 4,0 --softmax-type learnable --pipeline-schedule interleaved",
            ),
            ("[{dp: 2, ep: 2}]", f"{LLAMA} {PACKED} {EXPERTS}"),
            ("[{dp: 2}, {tp: 2}]", f"{GPT} {PACKED} --hidden-dropout 0.2 --pipeline-schedule 1f1b"),
            ("[{}]", f"{GPT} --reset-position-ids"),
            ("[{cp: 3, cp_shares: [1, 3, 2]}]", f"{LLAMA} --reset-attention-mask"),
            ("[{}]", f"{GPT} --no-prefix-sharing"),
            ("[{dp: 9}]", f"{LLAMA} {ZERO3} --micro-batch-size 1"),  # Two pools.
        ]
    ),
)
def test_trees_match_whole_samples(tmp_path, stages, flags):
    assert_matches(tmp_path, f"{flags} {SIZES}", stages, trees=0)


@pytest.mark.parametrize("schedule", every_other(["zbv", "1f1b", "interleaved", "zero-bubble"]))
def test_trees_cannot_deadlock_under_nccls_rules(tmp_path, schedule):
    flags = f"{LLAMA} {SIZES} {PACKED} {EXPERTS} {ZERO3} --num-layers 4 --mock-data --pipeline-schedule {schedule}"
    argv = words(flags) + layout_flags(tmp_path, "[{dp: 2, ep: 2, recompute: full}, {cp: 2, dp: 2, ep: 4}]")
    assert finishes(run_ranks(6, calls_of_a_step, argv, RandomTrees.of(planned(argv))))


class _DiffersByRank(RandomTrees):
    def __init__(self, rank, fails):
        super().__init__(16, VOCAB, seed=rank)
        self._fails = fails and rank == 1

    def __getitem__(self, index):
        if self._fails and index == 0:
            raise OSError("the disk is gone")
        return super().__getitem__(index)


def _score_data_that_differs(argv):
    _, context, engine = start_engine(argv)
    with pytest.warns(UserWarning, match="different tokens on different ranks"):
        tokens = engine.runner.score(_DiffersByRank(context.world.rank, fails=False), range(8)).tokens
    with pytest.raises(DataError, match="the disk is gone"):
        engine.runner.score(_DiffersByRank(context.world.rank, fails=True), range(8))
    return tokens


def test_ranks_that_read_different_samples_stay_in_step():
    """Each item still counts once, as the rank that would have it without a plan has read it."""
    argv = words(GPT, SIZES, "--mock-data --micro-batch-size 1 --global-batch-size 8")
    expected = sum((RandomTrees(16, VOCAB, seed=index % 2)[index].labels >= 0).sum() for index in range(8))
    assert run_ranks(2, _score_data_that_differs, argv) == [expected] * 2
