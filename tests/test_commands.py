"""The commands as users launch them."""

import re
import sys
from pathlib import Path

import pytest
import torch.distributed.run
import transformers
from support import GPT, ROOT, TORCHRUN, launch, metrics

from megasp.cli._commands import COMMANDS
from megasp.cli._main import main


def test_the_demo_learns_and_prints_a_sample(tmp_path):
    status, output = launch("bash examples/demo.sh", tmp_path, STEPS="120")
    assert status == 0, output
    assert metrics(tmp_path / "demo/metrics.jsonl", "valid_loss")[-1] < 5.5  # Chance is 6.9.
    assert 'A sample:\nThe "for" statement' in output


def test_fine_tuning_a_hugging_face_model(tmp_path):
    from pydoc_data.topics import topics

    text = "\n".join(topics.values())[:40_000]
    (tmp_path / "text.txt").write_text(text, "utf-8")
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator([text], 400, show_progress=False)
    tokenizer.save_pretrained(tmp_path / "model")
    config = transformers.GPT2Config(vocab_size=400, n_embd=24, n_head=3, n_layer=2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    arguments = (tmp_path / name for name in ("model", "text.txt", "out"))
    status, output = launch(Path(sys.executable), "examples/finetune_from_hub.py", *arguments)
    assert status == 0, output


def test_under_torchrun_a_refusal_is_printed_once():
    flags = "--mock-data --tensor-model-parallel-size 2"
    status, output = launch(Path(sys.executable), TORCHRUN, 3, "pretrain_gpt.py", GPT, flags)
    assert status == 1
    assert output.count("The layout needs 2 ranks") == 1
    assert "megasp/" not in output  # No traceback of ours.


def test_the_benchmark_runs_every_case_and_the_peers_losses_agree():
    flags = "--cases single dp tp pp cp --rounds 1 --eager-peers --hidden-size 64 --ffn-hidden-size 96 --seq-length 32"
    status, output = launch(
        Path(sys.executable), TORCHRUN, 2, "tools/benchmark.py", flags, "--vocab-size 128 --lr 1e-2"
    )
    assert status == 0, output
    assert output.count("the losses agree") == 5
    for name in ("plain PyTorch", "DDP", "DTensor", "pipelining, 1f1b", "pipelining, zbv", "Ulysses", "ring"):
        assert re.search(rf"^{name} +\d", output, re.MULTILINE), name


@pytest.mark.parametrize("script", ["preprocess_data", "train_tokenizer", "convert_checkpoint", "generate"])
def test_each_tool_has_help(script):
    status, output = launch(Path(sys.executable), f"tools/{script}.py --help")
    assert (status, output[:13]) == (0, "usage: megasp")


def test_the_docs_name_only_flags_that_exist(capsys):
    for command in COMMANDS:
        with pytest.raises(SystemExit):
            main(command, ["--help"])
    known = set(re.findall(r"--[a-z][\w-]+", capsys.readouterr().out))
    known |= {"--hypothesis-profile"}
    known |= set(re.findall(r"--[a-z][\w-]+", torch.distributed.run.get_args_parser().format_help()))
    known |= {"--no-build-isolation"}
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        assert set(re.findall(r"--[a-z][\w-]+", page.read_text())) <= known, page
