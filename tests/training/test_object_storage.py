"""Runs whose saves and inputs lie in a store: `fsspec`'s in memory, and moto's S3 server on loopback."""

import json
import os
import signal
import uuid
from contextlib import nullcontext, suppress
from itertools import count, pairwise
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
from chats import assistant, chat_model, conversations, user, write_chats
from kills import KILLED, attempt
from stores import KEY, SECRET, s3_environment, s3_server
from support import GPT, layout_flags, metrics, random_data, refusal, stored, words
from torch.testing import assert_close

from megasp import urls
from megasp.checkpoint.formats import open_checkpoint
from megasp.checkpoint.native import lock
from megasp.checkpoint.native.folder import latest_iteration, prune, saves, set_aside
from megasp.checkpoint.native.whole_folders import remove_unfinished
from megasp.cli.main import main
from megasp.data.node_cache import local_files
from megasp.files import write_file
from megasp.layout.boxes import whole
from megasp.urls import Url, place

RUN = f"{GPT} --num-layers 2 --train-iters 4 --lr-decay-style cosine --save-interval 1"


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return place(f"memory://{uuid.uuid4().hex}")


def upload(source, target):
    for path in source.rglob("*"):
        if path.is_file():
            (target / path.relative_to(source).as_posix()).upload(path)
    return target


def names(root):
    return sorted(path.name for path in root.glob("iter_*"))


def train(root, *flags):
    assert main("train", words(RUN, "--mock-data --save", root, "--load", root, *flags)) == 0


def test_resuming_pruning_falling_back_and_going_back_leave_what_they_leave_on_a_disk(tmp_path, bucket, capsys):
    seen = {}
    for root in (tmp_path / "run", bucket / "run"):
        train(root, "--exit-interval 3 --most-recent-k 2 --async-save")
        path = root / "iter_0000003/exp_avg-00000-000.safetensors"
        path.write_bytes(path.read_bytes()[:-4] + b"flip")
        train(root)
        assert "falls back on iter_0000002" in capsys.readouterr().err
        unbroken = stored(root)
        train(root, "--ckpt-step 2 --weight-decay 0.5 --exit-interval 3")
        train(root, "--ckpt-step 3 --weight-decay 0.1")
        assert len((root / "runs.jsonl").read_bytes().splitlines()) == 4
        seen[root] = names(root), unbroken, stored(root)
    on_disk, in_store = seen.values()
    assert on_disk[0] == in_store[0]
    assert {"iter_0000003.damaged", "iter_0000003.replaced", "iter_0000004.replaced"} < set(in_store[0])
    assert_close(in_store[1:], on_disk[1:], rtol=0, atol=0)
    assert "already holds" in refusal(capsys, "train", RUN, "--mock-data --save", bucket / "run")


def test_marks_that_a_backup_has_kept_cost_no_whole_save(tmp_path, bucket):
    for root in (tmp_path / "run", bucket / "run"):
        train(root, "--exit-interval 2")
        for name in ("iter_0000001.partial", "iter_0000002.partial", "iter_0000009.partial", "iter_0000009/weight"):
            write_file(root / name, b"")  # As `aws s3 sync` leaves them, if it ran during those saves.
        assert list(saves(root)) == [1, 2]
        assert main("train", words(root / "resolved.yaml", "--exit-interval 3")) == 0
        assert names(root) == ["iter_0000001", "iter_0000002", "iter_0000003"]


class Cut(Exception):
    """The process ends here, with no clean-up."""


@pytest.mark.parametrize(
    "change",
    [lambda root: prune(root, 2, 1, None), lambda root: set_aside(root / "iter_0000002", 1)],
    ids=["prune", "rename"],
)
def test_a_removal_or_a_rename_that_is_cut_at_any_request_leaves_only_whole_saves(
    tmp_path, bucket, change, monkeypatch
):
    train(tmp_path / "run", "--train-iters 2 --num-layers 1")
    request = Url._request
    monkeypatch.setattr(urls, "ThreadPool", lambda _: nullcontext(mock.Mock(imap=map)))  # None runs on after the cut.
    for cut in count():
        root, writes = upload(tmp_path / "run", bucket / str(cut)), count()

        def until_cut(url, method, *arguments, writes=writes, cut=cut, **options):
            if method in ("pipe_file", "cp_file", "rm_file") and next(writes) >= cut:
                raise Cut
            return request(url, method, *arguments, **options)

        with mock.patch.object(Url, "_request", until_cut), suppress(Cut):
            change(root)
        assert latest_iteration(root) in saves(root).values()
        counted = saves(root)
        remove_unfinished(root)
        assert saves(root) == counted
        assert len({len(list(folder.files())) for folder in root.glob("iter_*")}) == 1
        if next(writes) <= cut:
            break
    assert cut > 5


@pytest.mark.system
def test_fine_tuning_with_every_input_and_output_in_a_store(tmp_path, bucket, capsys, monkeypatch):
    disk = tmp_path / "disk"
    chat_model(disk / "model")
    write_chats(disk / "chats.jsonl", conversations(6))
    upload(disk, bucket)
    flags = "--use-checkpoint-args --sft --seq-length 160 --micro-batch-size 2 --train-iters 2 --lr 1e-2 --device cpu"
    outputs = []
    for top in (disk, bucket):
        argv = words(
            flags, "--lora-rank 2 --train-data-path", top / "*.jsonl", "--save", top / "run", "--load", top / "run"
        )
        argv += words("--pretrained-checkpoint", top / "model", "--tokenizer-type HuggingFaceTokenizer")
        argv += words("--tokenizer-model", top / "model/tokenizer.json")
        for node, more in enumerate(["--exit-interval 1", ""]):
            monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"node{node}"))
            assert main("train", argv + words(more)) == 0
        for saver in ("peft", "hf"):
            assert main("convert", words("--load-dir", top / "run", "--save-dir", top / saver, "--saver", saver)) == 0
        capsys.readouterr()
        adapted = words("--load", top / "model", "--lora-load", top / "peft")
        assert main("generate", adapted + words("--max-new-tokens 4 --chat --prompt Hi")) == 0
        outputs.append((capsys.readouterr().out, stored(top / "hf")))
    assert outputs[0][0] == outputs[1][0]
    assert_close(outputs[0][1], outputs[1][1], rtol=0, atol=0)
    assert b"node0" not in (bucket / "run/iter_0000002/index.json").read_bytes()
    assert "is not empty" in refusal(
        capsys, "convert", "--saver hf --load-dir", disk / "run", "--save-dir", bucket / "hf"
    )


@pytest.mark.system
def test_megatrons_checkpoints_and_pinned_bases_work_in_a_store(bucket):
    train(bucket / "run", "--train-iters 2")
    for saver in ("megatron", "megasp"):
        assert main("convert", words("--load-dir", bucket / "run", "--save-dir", bucket / saver, "--saver", saver)) == 0
    assert_close(stored(bucket / "megatron"), stored(bucket / "megasp"), rtol=0, atol=0)
    train(bucket / "lora", "--train-iters 1 --lora-rank 2 --pretrained-checkpoint", bucket / "run/iter_0000001")
    train(bucket / "run", "--train-iters 3 --most-recent-k 1 --override-opt_param-scheduler")
    assert names(bucket / "run") == ["iter_0000001", "iter_0000003"]


@pytest.mark.system
def test_preferences_on_a_quantized_base_resume_from_a_store(tmp_path, bucket):
    disk = tmp_path / "disk"
    chat_model(disk / "model")
    pairs = [{"prompt": [user(f"Q{n}")], "chosen": [assistant("Yes")], "rejected": [assistant("No")]} for n in range(6)]
    (disk / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    upload(disk, bucket)
    flags = (
        "--objective dpo --lora-rank 2 --quantize-base nf4 --train-iters 2 --global-batch-size 2 --lr 1e-2 --device cpu"
    )
    for top, stops in ((disk, [""]), (bucket, ["--exit-interval 1", ""])):
        argv = words(flags, "--model", top / "model", "--train-data-path", top / "pairs.jsonl", "--save", top / "run")
        for stop in stops:
            assert main("train", argv + words(stop)) == 0
    ours, theirs = (open_checkpoint(str(top / "run")) for top in (bucket, disk))
    for name, shape in theirs.shapes.items():
        assert torch.equal(*(own.sources["weight"](name, whole(shape)) for own in (ours, theirs))), name


def _on_a_node(rank, folder, environment, dies_in=None):
    """Give this rank a working folder and a cache of its own. Rank 1 is killed after its first upload of `dies_in`."""
    node = folder / f"node-{uuid.uuid4().hex}"
    node.mkdir()
    os.chdir(node)
    os.environ.update(environment, XDG_CACHE_HOME=str(node / "cache"), HOME=str(node), TMPDIR=str(node))
    lock._LEASE_SECONDS = 1
    write = Url.write_bytes

    def write_and_die(url, content):
        write(url, content)
        if url.parent.name == dies_in:
            signal.raise_signal(signal.SIGKILL)

    if rank == 1:
        Url.write_bytes = write_and_die


@pytest.mark.system
def test_two_nodes_are_killed_in_a_save_and_resume_on_another_layout_through_an_outage(tmp_path, monkeypatch):
    pytest.importorskip("moto")
    (tmp_path / "data").mkdir()
    argv = words(RUN, "--train-iters 6 --data-cache-path orders") + random_data(tmp_path / "data")
    assert attempt(argv + words("--metrics-file", tmp_path / "unbroken"), 2, _on_a_node, tmp_path, {})[0] == [0, 0]
    with s3_server() as server:
        environment, root = s3_environment(server.port), place("s3://bucket/run")
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        urls._file_system.cache_clear()
        upload(tmp_path / "data", place("s3://bucket/tokens"))
        argv += words("--data-path s3://bucket/tokens/data --most-recent-k 2 --save", root, "--load", root)
        argv += words("--metrics-file", tmp_path / "metrics")

        first = argv + layout_flags(tmp_path, "[{}, {}]")
        statuses, errors = attempt(first, 2, _on_a_node, tmp_path, environment, "iter_0000003", launcher=True)
        assert statuses == [KILLED, KILLED] or statuses == [1, KILLED], errors
        assert names(root) == ["iter_0000001", "iter_0000002", "iter_0000003", "iter_0000003.partial"]
        assert list(saves(root)) == [1, 2]

        server.go_away("PUT .*iter_0000005/exp_avg-00001", seconds=10)
        statuses, later = attempt(argv + layout_flags(tmp_path, "[{tp: 2}]"), 2, _on_a_node, tmp_path, environment)
        assert statuses == [0, 0], later
        assert max(b - a for (a, _), (b, _) in pairwise(server.requests)) >= 10
        assert server.count("GET .*data.bin") == 4  # Once for each new node.
        assert names(root) == ["iter_0000005", "iter_0000006"]
        records = b"".join((root / name).read_bytes() for name in root.files()).decode(errors="replace")
    urls._file_system.cache_clear()
    assert metrics(tmp_path / "metrics", "iteration") == [1, 2, 3, 3, 4, 5, 6]
    losses, unbroken = metrics(tmp_path / "metrics", "loss"), metrics(tmp_path / "unbroken", "loss")
    assert losses[:3] + losses[4:] == pytest.approx(unbroken, rel=1e-6)
    assert not any(word in text for word in (KEY, SECRET) for text in (records, *errors, *later))
    assert not any(Path(tmp_path).rglob("*.safetensors"))


@pytest.mark.system
def test_the_copy_of_a_file_on_a_web_server_follows_it(bucket, monkeypatch):
    pytest.importorskip("moto")
    with s3_server() as server:
        for name, value in s3_environment(server.port).items():
            monkeypatch.setenv(name, value)
        client = fsspec.filesystem("s3", skip_instance_cache=True)
        for content in (b"one", b"two"):
            client.pipe_file("bucket/a.txt", content, ACL="public-read")
            (copy,) = local_files(f"http://127.0.0.1:{server.port}/bucket/a.txt")
            assert copy.read_bytes() == content
