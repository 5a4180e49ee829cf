"""What limits a GPU besides its arithmetic: the host's time, the attention kernel, and the host's memory."""

import gc
import re

import pytest
from planner.test_planner import LLAMA_8B, RUNNABLE
from support import GPT, ROOT, layout_flags, refusal, words

from megasp.cli.main import main


@pytest.fixture
def predict(tmp_path, capsys):
    def predict(stages, flags="", device="count: 8, preset: H100-80GB"):
        """What `megasp plan` prints for that layout of Llama 3 8B."""
        (tmp_path / "cluster.yaml").write_text(f"devices: {{gpu: {{{device}}}}}")
        argv = words(LLAMA_8B, "--micro-batch-size 1", flags, "--cluster", tmp_path / "cluster.yaml")
        assert main("plan", argv + layout_flags(tmp_path, stages)) == 0
        return capsys.readouterr().out

    return predict


def seconds(printed):
    return float(re.match(r"([\d.e+]+) s a step", printed)[1])


@pytest.mark.parametrize(
    ("stages", "row", "replicas"),
    [
        ("[{dp: 8}]", "One GPU", 8),
        ("[{tp: 8, sequence_parallel: true}]", "tp 8", 1),
        ("[{cp: 8, cp_mode: ulysses}]", "cp 8, Ulysses", 1),
        ("[{cp: 8, cp_mode: ring}]", "cp 8, ring", 1),
    ],
)
def test_with_little_work_a_step_takes_the_time_that_the_host_needs_to_launch_it(predict, stages, row, replicas):
    """A layer takes five times what docs/performance.md has measured. The step has 128 samples and 32 layers."""
    measured = re.search(rf"^\| {row} \| \d+ \| ([\d.]+) \|$", (ROOT / "docs/performance.md").read_text(), re.M)
    host_ms = 5 * float(measured[1]) / replicas
    small = "--seq-length 128 --vocab-size 1024 --hidden-size 512 --ffn-hidden-size 1024"
    assert seconds(predict(stages, small)) == pytest.approx(128 * 32 * host_ms / 1e3, rel=0.02)
    recomputing = seconds(predict(stages, f"{small} --recompute-granularity full"))
    assert recomputing == pytest.approx(1.4 * 128 * 32 * host_ms / 1e3, rel=0.02)


@pytest.mark.parametrize(
    "flags",
    ["--reset-attention-mask", "--attention-backend flash", "--attention-dropout 0.1", "--window-size 131000,0"],
)
@pytest.mark.parametrize(("preset", "slowdown"), [("H100-80GB", 55 / 35), ("B200-180GB", 50 / 15), ("A100-80GB", 1)])
def test_what_cudnn_cannot_do_gets_flash_attentions_rate(predict, flags, preset, slowdown):
    """With a narrow MLP at this length, attention is nearly all of the step."""
    long = "--seq-length 131072 --max-position-embeddings 131072 --kv-channels 128"
    long += " --hidden-size 128 --ffn-hidden-size 128 --attention-dropout 0"
    plain, other = (
        seconds(predict("[{dp: 8}]", f"{long} {own}", f"count: 8, preset: {preset}")) for own in ("", flags)
    )
    assert other / plain == pytest.approx(slowdown, rel=0.05)


@pytest.mark.parametrize(
    ("stages", "flags", "bytes_for_each_weight"),
    [("[{dp: 8, offload: true}]", "", 16), ("[{dp: 8}]", "--async-save --save s", 12)],
)
def test_a_given_layout_must_fit_its_hosts(predict, stages, flags, bytes_for_each_weight):
    needed = bytes_for_each_weight * 8.03e9 / 2**30 / 0.85
    for factor in (0.98, 1.02):
        printed = predict(stages, flags, f"count: 8, preset: H200-141GB, host_memory_gb: {factor * needed}")
        assert ("of its host's memory" in printed) == (factor < 1)


def test_a_search_names_async_save_if_its_copy_fits_no_host(tmp_path, capsys):
    (tmp_path / "cluster.yaml").write_text("devices: {a: {count: 1, preset: A100-80GB, host_memory_gb: 1}}")
    flags = words(LLAMA_8B, "--num-layers 1 --global-batch-size 1 --cluster", tmp_path / "cluster.yaml")
    assert "dropping --async-save" in refusal(capsys, "plan", flags, "--async-save --save s")


def test_evaluation_alone_needs_only_the_weights(tmp_path, capsys):
    (tmp_path / "l.yaml").write_text("devices: {gpu: {memory_gb: 24}}\nstages: [{device: gpu}]")
    flags = words(LLAMA_8B, RUNNABLE, "--micro-batch-size 1 --dry-run --hetero-config", tmp_path / "l.yaml")
    assert "does not fit" in refusal(capsys, "train", flags)
    assert main("train", flags + words("--skip-train --eval-iters 1")) == 0
    state, _, peak = (float(size.replace(",", "")) for size in re.findall(r"([\d,.]+) MiB", capsys.readouterr().out))
    assert state == pytest.approx(2 * 8.03e9 / 2**20, rel=0.001)
    assert state < peak < 1.2 * state


def test_a_search_leaves_the_garbage_collector_as_it_was(tmp_path):
    (tmp_path / "cluster.yaml").write_text("devices: {a: {count: 1, preset: A100-80GB}}")
    was_enabled = gc.isenabled()
    try:
        for switch in (gc.disable, gc.enable):
            switch()
            assert main("plan", words(GPT, "--cluster", tmp_path / "cluster.yaml")) == 0
            assert gc.isenabled() == (switch is gc.enable)
    finally:
        (gc.enable if was_enabled else gc.disable)()


def test_muon_takes_as_long_on_a_layer_for_multi_token_prediction_as_on_another(predict):
    def added(flags):
        with_muon, without = (seconds(predict("[{tp: 8}]", f"{flags} {own}")) for own in ("--optimizer muon", ""))
        return with_muon - without

    batch = "--global-batch-size 1 --seq-length 128"
    assert added(f"{batch} --num-layers 2 --mtp-num-layers 2") == pytest.approx(
        added(f"{batch} --num-layers 4"), rel=0.15
    )
