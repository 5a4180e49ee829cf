"""Gemma 4's blocks on a GPU, with heads of 512 channels, which FlashAttention does not take."""

import pytest
from rehearsals import LLAMA, rehearse

pytestmark = pytest.mark.timeout(1200)

BASE = f"""{LLAMA} --bf16 --num-layers 4 --hidden-size 512 --num-attention-heads 4 --num-query-groups 1
--kv-channels 256 --qk-layernorm --norm-placement both --window-size 127,0 --window-attn-skip-freq 2 --vocab-size 1024
--seq-length 512 --micro-batch-size 1 --global-batch-size 2 --train-iters 3 --reset-attention-mask --reset-position-ids
--tensor-model-parallel-size 2 --sequence-parallel --num-experts 4 --moe-ffn-hidden-size 128 --no-compile"""
GEMMA4 = """--per-layer-input-size 64 --num-kv-shared-layers 2 --global-kv-channels 512 --global-keys-as-values
--value-norm --layer-output-scale --proportional-rotary-percent 0.25 --moe-beside-mlp"""


def test_its_blocks_stall_the_host_no_more_than_plain_ones():
    (plain,), (gemma4,) = (rehearse(BASE, flags, compiles=False) for flags in ("", GEMMA4))
    assert gemma4.steps[-1]["syncs"] == plain.steps[-1]["syncs"]
