"""`megasp eval`, against `transformers`."""

import math

import numpy as np
import pytest
import torch
import transformers
from chats import chat_model, conversations, hf_tokenizer, write_chats
from support import metrics, refusal, words, write_documents

from megasp.cli.main import main


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("llama"))


def mean_loss(model, windows):
    """`windows` are pairs of ids and the mask of those that are scored."""
    theirs, losses = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float64), []
    for ids, scored in windows:
        logits = theirs(input_ids=ids[None, :-1]).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[scored[1:].bool()])
    return torch.cat(losses).mean().item(), sum(map(len, losses))


def test_each_token_file_is_scored_whole_and_apart(tmp_path, model, capsys):
    streams = [torch.tensor(np.random.default_rng(size).integers(50, size=size)) for size in (40, 23)]
    prefixes = [write_documents(tmp_path / f"set{len(ids)}", [ids.numpy()]) for ids in streams]
    argv = words(
        "--load", model, "--data-path", *prefixes, "--seq-length 16 --device cpu --metrics-file", tmp_path / "m"
    )
    assert main("eval", argv) == 0
    cut = [[ids[first : first + 17] for first in range(0, len(ids) - 1, 16)] for ids in streams]
    losses, counts = zip(*(mean_loss(model, [(ids, torch.ones_like(ids)) for ids in own]) for own in cut), strict=True)
    assert metrics(tmp_path / "m", "valid_loss") == pytest.approx(losses, rel=1e-5)
    assert metrics(tmp_path / "m", "valid_ppl") == pytest.approx(list(map(math.exp, losses)), rel=1e-4)
    assert tuple(metrics(tmp_path / "m", "valid_tokens")) == counts == (39, 22)
    assert capsys.readouterr().out.count("PPL") == 2


def test_conversations_need_no_other_flag_and_none_is_cut(tmp_path, model, monkeypatch):
    monkeypatch.setattr("megasp.cli.eval._DEFAULT_LENGTH", 16)
    chats = conversations(5)
    argv = words("--load", model, "--sft --data-path", write_chats(tmp_path / "chats.jsonl", chats))
    assert main("eval", argv + words("--device cpu --metrics-file", tmp_path / "m")) == 0
    rows = [
        hf_tokenizer().apply_chat_template(c, return_assistant_tokens_mask=True, return_tensors="pt") for c in chats
    ]
    loss, tokens = mean_loss(model, [(row["input_ids"][0], row["assistant_masks"][0]) for row in rows])
    assert metrics(tmp_path / "m", "valid_loss") == pytest.approx([loss], rel=1e-5)
    assert metrics(tmp_path / "m", "valid_tokens") == [tokens]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--data-path is required"),
        ("--sft run.yaml --data-path a", "takes no run file"),
        ("--data-path 1 a 2 b", "no weights"),
        ("--data-path a --split=9,1", "Drop --split"),
    ],
)
def test_what_would_score_other_data_is_refused(model, capsys, flags, message):
    assert message in refusal(capsys, "eval", "--load", model, flags)
