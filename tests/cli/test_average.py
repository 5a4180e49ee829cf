"""`megasp average`, against means of the tensors that `safetensors` and PEFT give."""

import pytest
import torch
from chats import chat_model
from safetensors.torch import load_file
from support import GPT, refusal, stored, words
from torch.testing import assert_close

from megasp.cli.main import main


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert main("train", words(GPT, "--mock-data --save-interval 1 --save", folder)) == 0
    return folder


def test_the_last_saves_are_averaged_with_their_shares(tmp_path, run):
    assert main("average", words("--load-dir", run, "--last 2 --weights 1 3 --save-dir", tmp_path)) == 0
    second, third, mean = stored(run / "iter_0000002"), stored(run / "iter_0000003"), stored(tmp_path)
    expected = {key: (second[key] + 3 * third[key]) / 4 for key in third if key[0] == "weight"}
    assert_close(mean, expected, rtol=1e-6, atol=1e-8)


@pytest.mark.system
def test_adapters_are_merged_before_they_are_averaged(tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    base, merged = chat_model(tmp_path / "base"), []
    flags = "--use-checkpoint-args --mock-data --seq-length 8 --micro-batch-size 1 --train-iters 2 --eval-iters 0"
    flags = words(flags, "--lr 0.1 --lr-decay-style constant --lora-rank 2 --device cpu --save-interval 1")
    assert main("train", flags + words("--pretrained-checkpoint", base, "--save", tmp_path / "run")) == 0
    for save in tmp_path.glob("run/iter_*"):
        assert main("convert", words("--saver peft --load-dir", save, "--save-dir", tmp_path / save.name)) == 0
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        merged.append(peft.PeftModel.from_pretrained(model, tmp_path / save.name).merge_and_unload().state_dict())
    argv = words("--load-dir", tmp_path / "run", "--last 2 --saver hf --dtype fp32 --save-dir", tmp_path / "mean")
    assert main("average", argv) == 0
    mean = load_file(tmp_path / "mean/model.safetensors")
    assert_close(mean, {name: (merged[0][name] + merged[1][name]) / 2 for name in mean}, rtol=1e-5, atol=1e-6)


def test_copies_of_a_bf16_model_average_to_that_model(tmp_path, run):
    assert main("convert", words("--saver megasp --dtype bf16 --load-dir", run, "--save-dir", tmp_path / "half")) == 0
    assert main("average", words("--load-dir", *[tmp_path / "half"] * 3, "--save-dir", tmp_path / "mean")) == 0
    assert_close(stored(tmp_path / "mean"), stored(tmp_path / "half"), rtol=0, atol=0)


def test_what_has_no_mean_is_refused(tmp_path, run, capsys):
    assert main("train", words(GPT, "--mock-data --train-iters 1 --norm-epsilon 0.1 --save", tmp_path / "other")) == 0
    for flags, message in [
        (words(tmp_path / "other"), "differ in norm_epsilon"),
        ("", "names one checkpoint"),
        ("--last 4", "holds 3 saves"),
        ("--last 3 --weights 1 2", "2 shares for 3"),
        ("--last 2 --weights 1 0", "greater than 0"),
        ("--last 2 --saver peft", "no adapter"),
    ]:
        assert message in refusal(capsys, "average", "--save-dir", tmp_path / "mean", "--load-dir", run, flags)
    assert not (tmp_path / "mean").exists()
