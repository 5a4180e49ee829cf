"""Multi-token prediction waits for the device no more than the model alone does, and fits in what `--dry-run` says."""

import pytest
from rehearsals import LLAMA3_8B, rehearse
from support import layout_flags, words
from test_reserved import promised

pytestmark = pytest.mark.timeout(1200)


@pytest.mark.parametrize("stages", ["[{}]", "[{layers: 2}, {tp: 2, layers: 0, recompute: full}]"])
def test_it_adds_no_sync_and_its_memory_is_counted(tmp_path, stages):
    flags = "--num-layers 2 --vocab-size 32000 --seq-length 4096 --global-batch-size 2 --train-iters 2 --no-compile"
    argv = words(LLAMA3_8B, flags, "--mtp-num-layers 2", *layout_flags(tmp_path, stages))
    for rank, peak in zip(rehearse(*argv), promised(argv), strict=True):
        print(f"allocated {rank.allocated / 2**30:.2f}, reserved {rank.reserved / 2**30:.2f}, {peak / 2**30:.2f}")
        assert rank.steps[-1]["syncs"] == 1
        assert rank.reserved <= peak <= 1.2 * rank.reserved
