"""Every pair of settings runs, saves and validates on the CUDA path, and no slow path is silent."""

import random
from itertools import combinations, product

import pytest
import yaml
from device import GPUS
from rehearsals import LLAMA, rehearse
from support import layout_flags

pytestmark = pytest.mark.timeout(1200)

SMALL = """--num-layers 4 --hidden-size 256 --ffn-hidden-size 512 --num-attention-heads 8 --num-query-groups 2
--vocab-size 1001 --seq-length 4096 --micro-batch-size 2 --global-batch-size 4 --train-iters 2 --eval-iters 1"""
EXPERTS = "--num-experts 5 --moe-ffn-hidden-size 128 --moe-aux-loss-coeff 0.01"
DEEPSEEK = """--num-experts 8 --moe-layer-freq 2 --moe-router-score-function sigmoid --moe-router-enable-expert-bias
--moe-router-num-groups 2 --moe-router-group-topk 1 --moe-shared-expert-intermediate-size 128 --moe-z-loss-coeff 0.01"""
SHARDING, OFFLOAD = "--data-parallel-sharding-strategy", "--optimizer-cpu-offload --optimizer-offload-fraction 0.7"
QLORA = "--lora-rank 16 --quantize-base nf4"
SETTINGS = {
    "gpu": GPUS,
    "precision": ("--bf16", "--fp16", ""),
    "backend": ("auto", "flash", "fused", "unfused"),
    "head": (64, 100, 128, 200, 256, 320),
    "window": ("", "--window-size 1023,0"),
    "packing": ("", "--reset-attention-mask --reset-position-ids --eod-mask-loss"),
    "dropout": ("", "--attention-dropout 0.1 --hidden-dropout 0.1"),
    "recompute": ("", "--recompute-granularity selective", "--recompute-granularity full"),
    "tuning": ("", "--lora-rank 16 --lora-dropout 0.1", QLORA, "--freeze embedding layers.0 '*.k_proj'"),
    "experts": ("", EXPERTS, f"{EXPERTS} {DEEPSEEK}"),
    "state": ("", f"{SHARDING} optim_grads", f"{SHARDING} optim_grads_params", f"--use-megatron-fsdp {OFFLOAD}"),
    "schedule": ("1f1b", "interleaved", "zero-bubble", "zbv"),
    "stages": (
        "[{}]",
        "[{tp: 2, sequence_parallel: true}]",
        "[{cp: 2}]",
        "[{cp: 2, cp_mode: ulysses}]",
        "[{dp: 2}]",
        "[{tp: 2, tp_shares: [5, 3], sequence_parallel: true}, {}]",
        "[{head_share: 1}, {head_share: 1}]",
    ),
}
REFUSED = ("gpu", "T4"), ("precision", "--bf16")
# For one layer and micro-batch, with a share of the head and the update. Plain products take 700 and more.
MOST_LAUNCHES = 350
# Uncompiled, each of a layer's seven adapters hashes its dropout mask in every pass.
FOR_LORA_DROPOUT = 200
FOR_ROUTING = 100


def pairs_of(case):
    return set(combinations(case.items(), 2))


def covering_cases():
    """Few cases that hold every pair of two settings' values between them."""
    draw, cases = random.Random(0), []
    missing = {((a, x), (b, y)) for a, b in combinations(SETTINGS, 2) for x, y in product(SETTINGS[a], SETTINGS[b])}
    missing.remove(REFUSED)
    while missing:
        start = dict(min(missing, key=str))
        tries = [{name: draw.choice(values) for name, values in SETTINGS.items()} | start for _ in range(100)]
        tries = [case for case in tries if REFUSED not in pairs_of(case)]
        cases.append(max(tries, key=lambda case: len(pairs_of(case) & missing)))
        missing -= pairs_of(cases[-1])
    return cases


def flash_fits(case):
    large_on_a_small_gpu = case["head"] > 192 and case["gpu"] == "RTX4090" and (case["head"] <= 224 or case["dropout"])
    return case["precision"] and case["gpu"] != "T4" and case["head"] <= 256 and not large_on_a_small_gpu


def run(folder, case, compiles):
    flags = [case[name] for name in ("precision", "window", "packing", "dropout", "recompute", "tuning", "experts")]
    flags += [case["state"], "--kv-channels", case["head"], "--attention-backend", case["backend"]]
    stages = yaml.safe_load(case["stages"])
    if case["experts"]:  # All ranks of a stage share them out, and their adapters take no dropout.
        flags = [str(flag).removesuffix("--lora-dropout 0.1") for flag in flags]
        stages = [stage | {"ep": stage.get("tp", 1) * stage.get("cp", 1) * stage.get("dp", 1)} for stage in stages]
    flags += ["--pipeline-schedule", case["schedule"], *layout_flags(folder, stages)]
    first, *others = rehearse(LLAMA, SMALL, *flags, "--save", folder / "run", gpu=case["gpu"], compiles=compiles)
    assert "saved iteration 2" in first.log
    assert "validation loss" in first.log
    for stage, rehearsal in zip(stages, (first, *others), strict=True):
        # At most four layers and two micro-batches, each of which may be recomputed.
        dispatches = 4 * 2 * (1 + ("full" in case["recompute"])) if stage.get("ep", 1) > 1 else 0
        assert 1 <= rehearsal.steps[-1]["syncs"] <= 1 + dispatches + (OFFLOAD in case["state"])
    logs = "".join(stage.log for stage in (first, *others))
    assert "GEMMs fall back" not in logs
    assert "NF4 falls back" not in logs
    told = "Attention falls back" in logs
    if case["backend"] != "unfused":
        most = MOST_LAUNCHES + (FOR_ROUTING if case["experts"] else FOR_LORA_DROPOUT * ("dropout" in case["tuning"]))
        assert told or first.steps[-1]["launches"] < 4 * 2 * most
        assert not (told and flash_fits(case))
        assert told or flash_fits(case) or case["backend"] == "fused"  # cuDNN may take what FlashAttention does not.


def name_of(case):
    short = case | {"experts": ("", "experts", "deepseek")[SETTINGS["experts"].index(case["experts"])]}
    return " ".join(filter(None, map(str, short.values())))


@pytest.mark.parametrize("case", covering_cases(), ids=name_of)
def test_eager(tmp_path, case):
    run(tmp_path, case, compiles=False)


PLAIN = {name: values[0] for name, values in SETTINGS.items()}
FULL = PLAIN | {"recompute": "--recompute-granularity full"}


@pytest.mark.parametrize(
    "case",
    [
        FULL | {"backend": "flash"},
        FULL | {"backend": "fused", "gpu": "A100", "precision": "--fp16"},
        {name: values[1] for name, values in SETTINGS.items()} | {"gpu": "H100", "precision": "--bf16", "experts": ""},
        FULL | {"experts": SETTINGS["experts"][2], "tuning": "--lora-rank 16", "stages": "[{dp: 2}]"},
        PLAIN | {"state": SETTINGS["state"][3], "schedule": "zero-bubble", "stages": "[{dp: 2}, {cp: 2}]"},
    ],
    ids=["flash", "fused", "all options", "experts", "sharded"],
)
def test_compiled(tmp_path, case):
    run(tmp_path, case, compiles=True)


@pytest.mark.parametrize("head", [100, 256])
def test_a_window_costs_few_launches_at_any_head_size(head):
    flags = LLAMA, SMALL, "--bf16 --no-compile --eval-iters 0 --kv-channels", head
    (whole,), (windowed,) = rehearse(*flags), rehearse(*flags, "--window-size 1023,0")
    assert windowed.steps[-1]["launches"] < 1.25 * whole.steps[-1]["launches"]


def test_bf16_is_refused_before_ampere():
    with pytest.raises(AssertionError, match=r"megasp: error: --bf16 needs an Ampere GPU .* Tesla T4. Use --fp16"):
        rehearse(LLAMA, SMALL, "--bf16", gpu="T4")
