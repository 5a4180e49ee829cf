"""The planner: its search against an exhaustive one, its files against the engine, and its refusals."""

import json
import random
import re
import warnings
from contextlib import suppress
from itertools import product

import pytest
import torch
import yaml
from ranks import run_ranks
from support import CPU, GPT, LLAMA, ROOT, planned, refusal, start_engine, words

from megasp import ConfigError
from megasp.benchmark.measures import added_bytes
from megasp.cli.main import main
from megasp.config.layout_file import LayoutFile
from megasp.config.model import ModelConfig
from megasp.layout.request import Request
from megasp.model.registry import model_spec
from megasp.planner.cluster import DeviceType
from megasp.planner.problem import Problem
from megasp.planner.profiles import PRESETS, Link
from megasp.planner.search import Search

LLAMA_8B = """--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --bf16
--group-query-attention --num-query-groups 8 --swiglu --normalization RMSNorm --position-embedding-type rope
--untie-embeddings-and-output-weights --vocab-size 128256 --seq-length 8192 --max-position-embeddings 8192
--disable-bias-linear --global-batch-size 128"""
RUNNABLE = "--mock-data --tokenizer-type NullTokenizer --train-iters 1 --eval-iters 0 --lr 1e-4"


def compositions(total, parts, least=0):
    return [c for c in product(range(least, total + 1), repeat=parts) if sum(c) == total]


def every_layout(devices, layers, batch, speeds, recomputes):
    """All that a user could write for `devices`, a name for each, with tensor and context shares by speed."""

    def pipelines(left):
        for mask in product((0, 1), repeat=len(left)):
            if taken := tuple(name for name, bit in zip(left, mask, strict=True) if bit):
                rest = [name for name, bit in zip(left, mask, strict=True) if not bit]
                yield from ((taken, *later) for later in [(), *pipelines(rest)])

    def stages(names, samples):  # With at most three ranks, a stage has one axis.
        base, size = {"device": list(names), "dp": 1}, len(names)
        shares = [round(speeds[name] / max(speeds[n] for n in names), 3) for name in names]
        yield from (base | {"dp": size, "dp_shares": list(c)} for c in compositions(samples, size, least=1))
        if size > 1:
            yield base | {"tp": size, "tp_shares": shares, "sequence_parallel": True}
            yield from (base | {"cp": size, "cp_shares": shares, "cp_mode": mode} for mode in ("ring", "ulysses"))

    for groups, samples in product(set(pipelines(devices)), range(1, batch + 1)):
        schedules = ["1f1b", "zero-bubble", "interleaved", "zbv"][: 4 if len(groups) > 1 else 1]
        for shapes, schedule in product(product(*(stages(names, samples) for names in groups)), schedules):
            chunks = 1 + (schedule in ("interleaved", "zbv"))
            splits = compositions(layers, chunks * len(groups)) if samples % shapes[0]["dp"] == 0 else []
            for counts, kinds in product(splits, product(recomputes, repeat=len(groups))):
                own = [{"chunks": list(counts[n * chunks :][:chunks]), "recompute": k} for n, k in enumerate(kinds)]
                specs = [shape | more for shape, more in zip(shapes, own, strict=True)]
                yield {"stages": specs, "pipeline_schedule": schedule, "micro_batch_size": samples // shapes[0]["dp"]}


@pytest.mark.parametrize(
    ("seed", "devices", "layers", "batch", "memory_gb"),
    [(0, "ab", 3, 4, 80), (1, "ab", 3, 3, 80), (2, "ab", 3, 2, 1.75), (3, "ab", 3, 2, 1.5), (4, "aab", 2, 2, 80)],
)
def test_the_search_finds_what_an_exhaustive_one_finds(seed, devices, layers, batch, memory_gb):
    draw = random.Random(seed)
    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "vocab_size": draw.choice([8000, 32000])}
    model = ModelConfig(num_layers=layers, max_position_embeddings=8192, **sizes)
    link, cluster = Link(gb_per_second=draw.choice([2, 10, 50])), {}
    for name, preset in zip("ab", ("A100-80GB", "H100-80GB"), strict=True):
        count = devices.count(name)
        cluster[name] = DeviceType("cuda", None, count, count, memory_gb, PRESETS[preset].rates(2), link, link)
    problem, scores = Problem(model_spec(model), 8192, batch, 2, cluster), []
    kinds = ["none", "selective", "full"][: 1 if memory_gb == 80 else 3]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for layout in every_layout(devices, layers, batch, problem.speeds, kinds):
            with suppress(ConfigError):
                file = LayoutFile(**layout).model_copy(update={"devices": problem.devices})
                scores.append(problem.evaluate(Request(file)).prediction.score)
    assert len(scores) > 200
    assert (max(scores)[0] > 1) == (memory_gb < 80)  # Memory then rules some out.
    assert min(scores)[0] == 1
    assert Search(problem).best(3)[0].prediction.score == pytest.approx(min(scores), rel=0.005)


def test_a_plan_for_unlike_gpus_runs_as_it_is_and_nearly_sums_their_speeds(tmp_path, capsys):
    outputs = words("--output", tmp_path / "layout.yaml", "--picture", tmp_path / "new/plan.png")
    assert main("plan", words(LLAMA_8B, "--cluster", ROOT / "examples/clusters/h100_a100.yaml") + outputs) == 0
    assert float(re.search(r"that is ([\d.]+) times as fast", capsys.readouterr().out)[1]) > 1.4
    assert (tmp_path / "new/plan.png").read_bytes().startswith(b"\x89PNG")
    pipeline = planned(words(LLAMA_8B, RUNNABLE, "--hetero-config", tmp_path / "layout.yaml")).pipeline
    assert pipeline.layout.world_size == 24
    predicted = yaml.safe_load((tmp_path / "layout.yaml").read_text())["predicted"]
    assert predicted["peak_memory_bytes"] < 0.9 * 79 * 2**30
    utilisation = (
        pipeline.workload.flops_per_token * 128 * 8192 / predicted["step_seconds"] / (8 * 989e12 + 16 * 312e12)
    )
    assert 0.5 < utilisation < 0.75


def test_a_node_that_is_not_full_gets_a_stage_of_its_own(tmp_path, capsys):
    (tmp_path / "cluster.yaml").write_text("devices: {a100: {count: 18, preset: A100-80GB}}")
    large = "--num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672 --num-attention-heads 64 --global-batch-size 64"
    assert main("plan", words(LLAMA_8B, large, "--plans 1 --cluster", tmp_path / "cluster.yaml")) == 0
    assert re.search(r"^\d +2 a100 ", capsys.readouterr().out, re.MULTILINE)


def test_a_given_layout_is_judged_on_the_clusters_devices(tmp_path, capsys):
    (tmp_path / "cluster.yaml").write_text("devices: {a100: {count: 16, preset: A100-80GB}}")
    flags = words(
        LLAMA_8B, "--micro-batch-size 1 --cluster", tmp_path / "cluster.yaml", "--hetero-config", tmp_path / "l"
    )
    (tmp_path / "l").write_text("stages: [{tp: 2}, {tp: 2}]")
    assert main("plan", flags) == 0
    assert capsys.readouterr().out.count(" 8 a100 ") == 2
    (tmp_path / "l").write_text("stages: [{tp: 8, dp: 8}]")
    assert "needs 64 of a100, but the cluster has 16" in refusal(capsys, "plan", flags)


def test_a_schedule_of_batch_sizes_is_planned_for_its_last(tmp_path, capsys):
    (tmp_path / "cluster.yaml").write_text("devices: {a100: {count: 1, preset: A100-80GB}}")
    flags = GPT.replace("--global-batch-size 7", "--step-batch-size-schedule '0:2 1K:8'")
    assert main("plan", words(flags, "--cluster", tmp_path / "cluster.yaml")) == 0
    count, size = re.search(r"(\d+) x (\d+) samples", capsys.readouterr().out).groups()
    assert int(count) * int(size) == 8


def test_unlike_devices_share_a_stage_by_speed(tmp_path):
    (tmp_path / "cluster.yaml").write_text(
        "devices:\n  '$a: b': {count: 1, tflops: 3, memory_gb_per_second: 3000, memory_gb: 8}\n"
        "  4090: {count: 1, tflops: 1, memory_gb_per_second: 1000, memory_gb: 8}\n"
    )
    flags = words(GPT, "--mock-data --num-layers 1 --hidden-size 512 --ffn-hidden-size 4096 --global-batch-size 1024")
    files = words("--cluster", tmp_path / "cluster.yaml", "--output", tmp_path / "layout.yaml")
    assert main("plan", flags + files + words("--picture", tmp_path / "plan.svg")) == 0
    job = planned(flags + words("--hetero-config", tmp_path / "layout.yaml"))
    (stage,) = job.layout.stages
    assert [device.type for device in stage.devices] == ["$a: b", "4090"]
    fast, slow = map(len, stage.samples(job.micro_batch_samples))
    assert fast == 3 * slow


def test_a_profile_of_two_ranks_has_their_link_and_feeds_the_planner(tmp_path, capsys):
    flags = words(LLAMA, "--mock-data --hidden-size 64 --seq-length 16")
    assert run_ranks(2, _profile, flags + words("--seconds 0.1 --output", tmp_path / "cpu.json")) == [0, 0]
    profile = json.loads((tmp_path / "cpu.json").read_text())
    assert (profile["version"], profile["links"]["between_nodes"]) == (1, None)
    assert profile["links"]["inside_node"]["gb_per_second"] > 0
    (tmp_path / "cluster.yaml").write_text("devices: {cpu: {count: 2, profile: cpu.json}}")
    flags += words("--cluster", tmp_path / "cluster.yaml")
    assert main("plan", flags) == 0
    assert "plan 1: " in capsys.readouterr().out
    assert "measured in float32, not bfloat16" in refusal(capsys, "plan", flags, "--bf16")


def _profile(argv):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_RANK", str(torch.distributed.get_rank()))
        return main("profile", argv)


def _tensor_peak(argv):
    job, _, engine = start_engine(argv, torch.float32)
    added = added_bytes(lambda: engine.step(job.train, job.progress, 0.0), CPU)
    kept = [engine.buffers.weights, engine.buffers.grads, *(t for ts in engine.optimizer.state.values() for t in ts)]
    return added + sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in kept}.values())


@pytest.mark.parametrize(
    "stages",
    [
        "[{tp: 2, tp_shares: [3, 1], sequence_parallel: true}]",
        "[{dp: 2, dp_shares: [1, 3], recompute: selective}]",
        "[{layers: 3, recompute: full}, {layers: 1}]",
    ],
)
def test_predicted_memory_is_within_5_percent(tmp_path, capsys, stages):
    (tmp_path / "cluster.yaml").write_text(
        "devices: {cpu: {kind: cpu, count: 2, tflops: 0.1, memory_gb_per_second: 10, memory_gb: 1}}"
    )
    (tmp_path / "layout.yaml").write_text(f"stages: {stages}")
    sizes = """--mock-data --num-layers 4 --hidden-size 128 --num-attention-heads 8 --kv-channels 16 --vocab-size 1024
    --ffn-hidden-size 384 --seq-length 128 --max-position-embeddings 128 --global-batch-size 8 --hetero-config"""
    flags = words(LLAMA, sizes, tmp_path / "layout.yaml")
    assert main("plan", flags + words("--cluster", tmp_path / "cluster.yaml")) == 0
    predicted = max(float(line.split()[-3]) for line in capsys.readouterr().out.splitlines() if line.endswith("%"))
    assert predicted * 2**30 == pytest.approx(max(run_ranks(2, _tensor_peak, flags)), rel=0.05)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("devices: {a: {count: 2, preset: A100-40GB}}", "", "GiB more than the 34.9 that are usable"),
        ("devices: {a: {count: 8, preset: V100-32GB}}", "", "devices.a has no bf16"),
        ("devices: {a: {count: 8, preset: H100}}", "", "Did you mean H100-80GB?"),
        ("devices: {a: {count: 8}}", "", "exactly one of `profile`, `preset` and `tflops`"),
        ("devices: {a: {count: 8, tflops: 100}}", "", "needs all of"),
        ("devices: {a: {cuont: 8}}", "", "Did you mean count?"),
        ("devices: {a: {count: 8, kind: cpu, preset: H100-80GB}}", "", "devices.a.kind is cpu"),
        ("devices: {a: {count: 8, profile: lost.json}}", "", "lost.json, which is not a file"),
        ("devices: {a: {count: 8, profile: cluster.yaml}}", "", "not valid JSON"),
        ("devices: {}", "", "at least 1 item"),
        ("devices: {a: {count: 8, preset: H100-80GB}}", "--picture plan.xyz", "End it in .png"),
        ("devices: {a: {count: 8, preset: H100-80GB}}", "--output {folder}/cluster.yaml", "would overwrite"),
    ],
)
def test_clusters_that_cannot_work(tmp_path, capsys, text, flags, message):
    (tmp_path / "cluster.yaml").write_text(text)
    assert message in refusal(
        capsys, "plan", LLAMA_8B, flags.format(folder=tmp_path), "--cluster", tmp_path / "cluster.yaml"
    )
