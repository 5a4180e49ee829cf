"""`--verify` on one GPU at real models' widths and lengths: it passes as they are, and fails on planted faults."""

import planted_faults
import pytest
import torch
from gpu.gpu_ranks import EAGER, closest_to_its_limit, command, verified
from gpus import DEVICE, NULL

LLAMA = """--bf16 --num-layers 1 --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
--hidden-dropout 0 --attention-dropout 0 --seq-length 4096 --max-position-embeddings 4096 --micro-batch-size 1
--global-batch-size 1 --train-iters 3 --eval-iters 0 --lr 1e-4 --tokenizer-type NullTokenizer"""
MODELS = {
    "Llama 3 8B": f"""{LLAMA} --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32
        --group-query-attention --num-query-groups 8 --vocab-size 128256""",
    # With the experts that a rank has at ep 8.
    "Qwen3-30B-A3B": f"""{LLAMA} --hidden-size 2048 --num-attention-heads 32 --kv-channels 128 --qk-layernorm
        --group-query-attention --num-query-groups 4 --num-experts 16 --moe-ffn-hidden-size 768 --moe-router-topk 8
        --moe-aux-loss-coeff 0.001 --vocab-size 151936""",
}
TOY = "--hidden-size 64 --ffn-hidden-size 64 --vocab-size 256 --seq-length 32" if DEVICE == "cpu" else ""
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="only a GPU takes this path")


def has_grouped_mm():
    return DEVICE == "cuda" and torch.cuda.get_device_capability()[0] in (9, 10)


@pytest.mark.parametrize("model", MODELS)
def test_verify(record_property, model):
    log = verified(MODELS[model], TOY, share_of_time=0.9)
    assert ("PyTorch, compiled" in log) == (DEVICE == "cuda")
    assert ("grouped_mm" in log) == ("--num-experts" in MODELS[model] and has_grouped_mm())
    record_property("details", f"{model}\n{log}")
    record_property("note", closest_to_its_limit(log))


def test_verify_on_trees(record_property):
    """Packed documents make the run plan its steps, so `--verify` gives them a shared prefix."""
    log = verified(MODELS["Llama 3 8B"], TOY, "--reset-attention-mask --reset-position-ids", share_of_time=0.9)
    record_property("details", f"Llama 3 8B on trees\n{log}")
    record_property("note", closest_to_its_limit(log))


def failure(*flags, fault):
    """Return the message with which `--verify` fails."""
    status, log = command("--mock-data --verify", *flags, prepare=fault, share_of_time=0.9)
    assert status == 1, log
    return log.partition("--verify failed: ")[2].partition(". Do not")[0]


@needs_cuda
def test_a_fault_in_grouped_mm_fails(record_property):
    if not has_grouped_mm():
        pytest.skip("this GPU does not take grouped_mm")
    message = failure(MODELS["Qwen3-30B-A3B"], EAGER, fault=planted_faults.in_grouped_mm)
    assert "full-size activations" in message or (NULL and message)
    record_property("note", "" if NULL else message)


@needs_cuda
def test_a_fault_in_the_compiled_norms_backward_fails(record_property):
    message = failure(MODELS["Llama 3 8B"], fault=planted_faults.in_the_compiled_norms_backward)
    assert "full-size vectors' gradients" in message or (NULL and message)
    record_property("note", "" if NULL else message)
