"""Saving, resuming and fine-tuning through the training command."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from ranks import run_ranks
from support import (
    GPT,
    LLAMA,
    ROOT,
    layout_flags,
    metrics,
    planned,
    random_data,
    refusal,
    start_engine,
    stored,
    train,
    words,
)
from torch.testing import assert_close

from megasp.checkpoint import _native
from megasp.cli._main import main

RUN = """--train-iters 6 --lr-warmup-iters 2 --lr-decay-style cosine --hidden-dropout 0.2 --eod-mask-loss
--sequence-parallel --eval-iters 1 --eval-interval 2"""
UNLIKE = "[{tp: 2, dp: 2}, {tp: 3}]"


def saving_in(folder):
    return words("--save", folder, "--load", folder, "--metrics-file", folder.with_suffix(".jsonl"))


def history(folder):
    return {
        key: metrics(folder.with_suffix(".jsonl"), key)
        for key in ("loss", "grad_norm", "lr", "valid_loss", "test_loss")
    }


@pytest.fixture
def saved(tmp_path):
    """The flags of a finished one-process run, and its folder."""
    argv = words(LLAMA, "--hidden-size 24 --rotary-base 500 --save-interval 2") + random_data(tmp_path)
    assert main("train", argv + saving_in(tmp_path / "run")) == 0
    return argv, tmp_path / "run"


@pytest.mark.parametrize("precision", ["", "--bf16"])
def test_a_stopped_run_is_bit_equal_to_an_unbroken_one(tmp_path, precision):
    argv = (
        words(GPT, RUN, precision, "--attention-dropout 0.2") + random_data(tmp_path) + layout_flags(tmp_path, UNLIKE)
    )
    train(argv + saving_in(tmp_path / "unbroken"))
    for iteration in ("3", "6", "6"):
        train(argv + saving_in(tmp_path / "stopped") + words("--exit-interval 3"))
        assert (tmp_path / "stopped/latest_checkpointed_iteration.txt").read_text() == iteration
    stopped, unbroken = history(tmp_path / "stopped"), history(tmp_path / "unbroken")
    for key in ("valid_loss", "test_loss"):  # The third run only evaluates again.
        assert stopped[key].pop() == unbroken[key][-1]
    assert stopped == unbroken
    assert_close(stored(tmp_path / "stopped"), stored(tmp_path / "unbroken"), rtol=0, atol=0)


@pytest.mark.parametrize("model", [GPT, f"{LLAMA} --qk-layernorm"], ids=["gpt", "llama"])
def test_a_run_continues_on_other_layouts(tmp_path, model):
    argv = words(model, RUN) + random_data(tmp_path)
    train(argv + saving_in(tmp_path / "unbroken"))
    for stages in (UNLIKE, "[{dp: 3}]", "[{tp: 4, sequence_parallel: false}, {}, {dp: 2}]"):
        train(argv + saving_in(tmp_path / "moved") + layout_flags(tmp_path, stages) + words("--exit-interval 2"))
    assert_close(history(tmp_path / "moved"), history(tmp_path / "unbroken"), rtol=2e-6, atol=0)
    assert_close(stored(tmp_path / "moved"), stored(tmp_path / "unbroken"), rtol=1e-4, atol=1e-6)


def _save_again(argv, target):
    job, context, engine = start_engine(argv, torch.bfloat16, bucket_size=500)
    _native.save(
        target, job.model, None, job.progress, engine.optimizer.pieces_by_kind(), context.world, context.device
    )


def test_masters_and_moments_are_bit_equal_after_a_change_of_layout(tmp_path, saved):
    argv, folder = saved
    run_ranks(7, _save_again, argv + saving_in(folder) + layout_flags(tmp_path, UNLIKE), tmp_path / "again")
    assert {kind for kind, _ in stored(folder)} == {"weight", "exp_avg", "exp_avg_sq"}
    assert_close(stored(tmp_path / "again"), stored(folder), rtol=0, atol=0)


def test_finetune_takes_weights_alone_and_a_requeued_job_resumes(tmp_path, saved):
    _, folder = saved
    flags = "--use-checkpoint-args --seq-length 11 --micro-batch-size 2 --train-iters 4 --lr 1e-3 --eval-iters 0"
    argv = words(flags, "--log-interval 1") + random_data(tmp_path)
    finetune = argv + saving_in(tmp_path / "a") + words("--finetune --load", folder)
    start = planned(finetune)
    assert (start.progress.iteration, list(start.start.sources), start.model.rotary_base) == (0, ["weight"], 500)
    assert main("train", finetune) == 0
    for _ in range(2):
        assert (
            main("train", argv + saving_in(tmp_path / "b") + words("--exit-interval 2 --pretrained-checkpoint", folder))
            == 0
        )
    assert metrics(tmp_path / "b.jsonl", "iteration") == [1, 2, 3, 4]
    assert_close(stored(tmp_path / "b"), stored(tmp_path / "a"), rtol=0, atol=0)


def test_a_given_flag_wins_over_the_checkpoint_and_reaches_the_export(tmp_path, saved):
    _, folder = saved
    flags = """--use-checkpoint-args --finetune --max-position-embeddings 64 --rotary-base 9000 --seq-length 40
    --micro-batch-size 1 --train-iters 1 --lr 1e-3 --eval-iters 0 --mock-data"""
    assert main("train", words(flags, "--load", folder, "--save", tmp_path / "long")) == 0
    assert main("convert", words("--saver hf --load-dir", tmp_path / "long", "--save-dir", tmp_path / "hf")) == 0
    config = json.loads((tmp_path / "hf/config.json").read_text())
    assert (config["max_position_embeddings"], config["rope_theta"]) == (64, 9000)


def test_a_resume_says_when_the_sample_order_changes(saved, capsys):
    argv, folder = saved
    for flags, changes in (("--train-iters 5", False), ("--train-iters 500", True), ("--seed 1", True)):
        assert main("train", argv + saving_in(folder) + words(flags, "--dry-run")) == 0
        assert ("another order" in capsys.readouterr().err) == changes


def test_a_resume_keeps_the_batch_size_on_more_replicas(saved, capsys):
    argv, folder = saved
    where = argv.index("--global-batch-size")
    unsized = argv[:where] + argv[where + 2 :] + saving_in(folder)
    assert planned(unsized + words("--world-size 8")).global_batch_size == 7
    assert main("train", unsized + words("--global-batch-size 8 --dry-run")) == 0
    assert "trained with --global-batch-size 7" in capsys.readouterr().err


def test_another_tokenizer_is_noticed(tmp_path, capsys):
    for name, module in {"a": json, "b": shutil}.items():
        flags = "--input-format text --vocab-size 400 --output-prefix"
        assert main("tokenizer", words("--input", Path(module.__file__), flags, tmp_path / name)) == 0
    argv = words(GPT, "--mock-data --vocab-size 400 --tokenizer-type SentencePieceTokenizer --tokenizer-model")
    assert main("train", [*argv, str(tmp_path / "a.model"), *saving_in(tmp_path / "run")]) == 0
    other = [*argv, *words(tmp_path / "b.model", "--load", tmp_path / "run")]
    assert "tokenizer is not the one" in refusal(capsys, "train", other)
    assert main("train", [*other, "--finetune"]) == 0
    assert "warning: The tokenizer is not the one" in capsys.readouterr().err


def test_a_failed_save_leaves_the_last_one_in_place(saved, capsys):
    argv, folder = saved
    argv, before = argv + saving_in(folder) + words("--train-iters 4"), stored(folder)
    with mock.patch.object(_native, "write_bytes", side_effect=OSError(28, "No space left on device")):
        assert "No space left" in refusal(capsys, "train", argv)
    assert_close(stored(folder), before, rtol=0, atol=0)
    assert main("train", argv) == 0
    assert sorted(path.name for path in folder.glob("iter_*")) == ["iter_0000002", "iter_0000003", "iter_0000004"]


def test_earlier_work_is_never_overwritten(tmp_path, saved, capsys):
    argv, folder = saved
    for flags in (words(), words("--finetune --load", folder), words("--load", folder / "iter_0000002")):
        assert "already holds iter_0000003" in refusal(capsys, "train", argv, "--save", folder, flags)
    assert "is one save" in refusal(capsys, "train", argv, saving_in(folder / "iter_0000003"))
    assert "not a folder" in refusal(capsys, "train", argv, "--load", tmp_path / "typo", "--save", tmp_path / "new")
    assert "not empty" in refusal(capsys, "convert", "--saver hf --load-dir", folder, "--save-dir", folder)
    (folder / "latest_checkpointed_iteration.txt").unlink()
    assert planned(argv + saving_in(folder)).progress.iteration == 3


def test_a_model_that_does_not_fit_is_refused(tmp_path, saved, capsys):
    argv, folder = saved
    default_base = words(LLAMA, "--hidden-size 24 --mock-data --load", folder)
    assert "rotary_base is 500.0 there and 10000.0 here" in refusal(capsys, "train", default_base)
    for flags, message in {
        "--num-layers 2": "num_layers is 3 there and 2 here",
        "--use-checkpoint-args --qk-layernorm": "qk_layernorm is False there",
        "--num-attention-heads 12 --num-query-groups 4 --kv-channels 2": "kv_channels is 4 there",
    }.items():
        assert message in refusal(capsys, "train", argv, saving_in(folder), flags)


def _edit_index(folder, edit):
    index = json.loads((folder / "index.json").read_text())
    del index["checksum"]
    edit(index)
    (folder / "index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "exp_avg-00000-000.safetensors").unlink(), "exp_avg-00000-000.safetensors is missing"),
        (lambda f: (f / "weight-00000-000.safetensors").write_text("x"), "has 1 bytes"),
        (lambda f: (f / "index.json").write_text("{"), "not valid JSON"),
        (lambda f: _edit_index(f, lambda index: index.update(version=3)), "Upgrade megasp"),
        (lambda f: _edit_index(f, lambda index: index["files"].popitem()), "does not list"),
        (shutil.rmtree, "no such save"),
    ],
)
def test_damage_is_named(saved, capsys, damage, message):
    argv, folder = saved
    damage(folder / "iter_0000003")
    assert message in refusal(capsys, "train", argv, saving_in(folder))


def test_a_stored_version_1_checkpoint_resumes(tmp_path):
    """`tests/data/checkpoint_v1` must open in every release. Its note says how it was made."""
    folder = ROOT / "tests/data/checkpoint_v1"
    note = json.loads((folder / "note.json").read_text())
    assert main("train", words(note["flags"], "--load", folder, "--metrics-file", tmp_path / "metrics.jsonl")) == 0
    assert metrics(tmp_path / "metrics.jsonl", "loss") == pytest.approx(note["later_losses"], rel=1e-5)
