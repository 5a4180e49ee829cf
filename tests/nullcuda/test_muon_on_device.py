"""Muon's update waits for the device no more than AdamW's does, and fits in what `--dry-run` says."""

import pytest
from rehearsals import LLAMA3_8B, rehearse
from support import layout_flags, words
from test_reserved import promised

pytestmark = pytest.mark.timeout(1200)


@pytest.mark.parametrize("stages", ["[{}]", "[{tp: 2, dp: 2}]"])
def test_it_adds_no_sync_and_its_workspace_is_counted(tmp_path, stages):
    # So few tokens that the update, and not the activations, makes the peak.
    flags = "--num-layers 4 --vocab-size 1024 --seq-length 128 --global-batch-size 2 --train-iters 2 --no-compile"
    argv = words(LLAMA3_8B, flags, "--optimizer muon", *layout_flags(tmp_path, stages))
    (rank,), (peak,) = rehearse(*argv), promised(argv)
    print(f"allocated {rank.allocated / 2**30:.2f}, reserved {rank.reserved / 2**30:.2f}, {peak / 2**30:.2f}")
    assert rank.steps[-1]["syncs"] == 1
    assert rank.reserved <= peak <= 1.2 * rank.reserved
