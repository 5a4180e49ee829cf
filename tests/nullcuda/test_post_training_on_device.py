"""The reference's pass and DPO's steps on the CUDA path."""

import json

from chats import assistant, hf_tokenizer, user
from rehearsals import LLAMA, rehearse
from support import layout_flags, words
from test_reserved import promised

MODEL = f"""{LLAMA.replace("--mock-data", "")} --bf16 --num-layers 2 --hidden-size 256 --ffn-hidden-size 256
--num-attention-heads 4 --num-query-groups 2 --seq-length 2048 --micro-batch-size 1 --global-batch-size 2
--train-iters 2 --no-compile --objective dpo --tokenizer-type HuggingFaceTokenizer"""


def test_the_loss_adds_no_wait_for_the_device_and_the_longest_pairs_fit_the_estimate(tmp_path):
    hf_tokenizer().save_pretrained(tmp_path / "tokenizer")
    replies = {"chosen": [assistant("简" * 600)], "rejected": [assistant("短" * 600)]}  # Three tokens each.
    (tmp_path / "pairs.jsonl").write_text(f"{json.dumps({'prompt': [user('Hi')], **replies})}\n" * 4)
    data = words("--tokenizer-model", tmp_path / "tokenizer", "--train-data-path", tmp_path / "pairs.jsonl")
    argv = words(MODEL, *data, *layout_flags(tmp_path, "[{}, {cp: 2}]"))
    for rank, peak in zip(rehearse(*argv), promised(argv), strict=True):
        assert rank.steps[-1]["syncs"] == 1  # It reads the results.
        assert rank.reserved <= peak
