"""What --model chooses from a GPU's properties, and what a run with Megatron's flags is told."""

import pytest
from chats import chat_model, conversations, write_chats
from rehearsals import rehearse
from support import GPT


@pytest.mark.parametrize(("gpu", "dtype"), [("H100", "bfloat16"), ("T4", "float32")])
def test_the_precision_follows_the_gpu(tmp_path, gpu, dtype):
    model, chats = chat_model(tmp_path / "model", head_dim=64), write_chats(tmp_path / "a.jsonl", conversations(9))
    flags = "--sft --lora-rank 8 --train-iters 2 --no-compile --model", model, "--data-path", chats
    (rank,) = rehearse(*flags, gpu=gpu)
    assert f"parameters in {dtype}" in rank.log and "(on cuda)" in rank.log
    assert "--micro-batch-size 1 " in rank.log and "this run is in fp32" not in rank.log


def test_fp32_on_tensor_cores_is_told_of_bf16():
    (rank,) = rehearse(GPT, "--mock-data --device cuda --no-compile --train-iters 1", gpu="A100")
    assert "parameters in float32" in rank.log and "16 times the peak rate" in rank.log
