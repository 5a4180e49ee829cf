"""Token files and sample order, against megatron-core's."""

import json
import os
import re
import resource
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from ranks import run_ranks
from support import GPT, VOCAB, refusal, words, write_documents

from megasp import ConfigError
from megasp.cli.main import main
from megasp.config.data import SPLIT_PATHS, DataConfig, TokenizerConfig
from megasp.data import cache as cache_module
from megasp.data.tokenizers.build import build_tokenizer
from megasp.data.tokens import blend as blend_module
from megasp.data.tokens import sources as sources_module
from megasp.data.tokens.blend import block_counts
from megasp.data.tokens.datasets import TokenFiles
from megasp.data.tokens.indexed import IndexedDataset, IndexedWriter
from megasp.data.tokens.samples import DocumentSamples


def ours(sizes, pad=None, **options):
    tokenizer = build_tokenizer(TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=VOCAB))
    tokenizer.pad = pad
    files = TokenFiles(DataConfig(**options), tokenizer, VOCAB, 77)
    splits = zip(("training", "validation", "test"), sizes, strict=True)
    return [next(iter(files.datasets(split, size)), None) for split, size in splits]


def megatrons(sizes, seq_length, data_path=None, split=None, eod_mask_loss=False, pad=-1, **paths):
    gpt = pytest.importorskip("megatron.core.datasets.gpt_dataset")
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.utils import get_blend_from_list

    config = gpt.GPTDatasetConfig(
        random_seed=77,
        sequence_length=seq_length,
        blend=get_blend_from_list(data_path),
        blend_per_split=[get_blend_from_list(paths.get(name)) for name in SPLIT_PATHS] if paths else None,
        split=split,
        tokenizer=SimpleNamespace(vocab_size=VOCAB, eod=VOCAB - 1, pad=pad, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=eod_mask_loss,
        create_attention_mask=False,
    )
    kind = gpt.GPTDataset if data_path or paths else gpt.MockGPTDataset
    return BlendedMegatronDatasetBuilder(kind, sizes, lambda: True, config).build()


def assert_same(our_splits, their_splits, limit=None):
    for mine, theirs in zip(our_splits, their_splits, strict=True):
        assert (mine is None) == (theirs is None)
        if mine is not None:
            assert len(mine) == len(theirs)
            for index in range(limit or len(mine)):
                (ids, labels, *_), sample = mine[index], theirs[index]
                assert np.where(ids == mine.pad, 0, ids).tolist() == sample["tokens"].tolist()  # Megatron feeds 0.
                assert labels.tolist() == sample["labels"].where(sample["loss_mask"] > 0, -100).tolist()


@pytest.fixture
def corpora(tmp_path):
    random = np.random.default_rng(1)
    return [
        str(write_documents(tmp_path / name, [random.integers(VOCAB, size=n) for n in random.integers(40, size=count)]))
        for name, count in {"a": 101, "b": 57, "c": 230}.items()
    ]


@pytest.mark.parametrize("wanted", [5, 120, 130, 240, 260, 500])  # One to five epochs, the last apart or not.
@pytest.mark.parametrize("split", ["80,15,5", "'9, 1'"])  # Megatron's Llama script keeps the quotes.
def test_one_dataset(corpora, wanted, split):
    options = {"sizes": [wanted, 30, 4], "seq_length": 13, "data_path": corpora[:1], "split": split}
    assert_same(ours(**options), megatrons(**options))


@pytest.mark.parametrize("weights", [None, (0.3, 0.7, 0.11), (1, 1, 1), (5,)])
def test_blends(corpora, weights):
    data_path = [str(word) for pair in zip(weights, corpora, strict=False) for word in pair] if weights else corpora
    options = {"sizes": [2500 if weights else 400, 30, 300], "seq_length": 13, "data_path": data_path, "split": "8,1,1"}
    assert_same(ours(**options), megatrons(**options))


@pytest.mark.parametrize(
    "blends",
    [
        ("{0}", "{1}", "{2}"),
        ("0.3 {0} 0.7 {2}", "{1} {0}", None),
        ("{2} {1}", None, "2 {0} 1 {1}"),
        ("5 {1}", "1 {0}", None),
    ],
)
def test_a_blend_for_each_split(corpora, blends):
    paths = {
        name: [w.format(*corpora) for w in blend.split()]
        for name, blend in zip(SPLIT_PATHS, blends, strict=True)
        if blend
    }
    options = {"sizes": [400, 30, 300], "seq_length": 13, **paths}
    assert_same(ours(**options), megatrons(**options))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train-data-path {0} --data-path {0}", "--data-path and --train-data-path exclude each other"),
        ("--valid-data-path {0} --mock-data", "--mock-data and --valid-data-path exclude each other"),
        ("--train-data-path {0} --split 9,1", "Drop --split"),
        ("--valid-data-path {0}", "Give --train-data-path"),
        ("--train-data-path {0} --skip-train --eval-iters 1", "Give --valid-data-path"),
        ("--train-data-path {0} --valid-data-path {0}.bin", "--valid-data-path takes the prefix"),
        ("--train-data-path 1 {0} 2", "--train-data-path is '1"),
        ("--train-data-path {0} {1} --train-iters 999", "--train-data-path without weights gives one epoch"),
        ("--data-path {0} --split 999999,1 --eval-iters 1", "leaves 0 validation tokens"),
    ],
)
def test_data_flags_that_cannot_work(corpora, capsys, flags, message):
    assert message in refusal(capsys, "train", GPT, flags.format(*corpora), "--dry-run")


@pytest.mark.parametrize("pad", [3, VOCAB - 1])
def test_masks(tmp_path, pad):
    """Megatron knows a document's end only by its id."""
    random = np.random.default_rng(1)
    documents = [np.append(random.integers(VOCAB, size=n), VOCAB - 1) for n in random.integers(40, size=101)]
    corpora = [str(write_documents(tmp_path / "data", documents))]
    options = {"sizes": [50, 1, 1], "seq_length": 13, "data_path": corpora[:1], "split": "1", "eod_mask_loss": True}
    assert_same(ours(pad=pad, **options), megatrons(pad=pad, **options))


def test_a_pad_id_in_the_text_stays_itself(tmp_path):
    prefix = write_documents(tmp_path / "data", [[5, 3, 6, 3, 7]])
    ids, labels, *_ = ours([1, 0, 0], pad=3, seq_length=4, data_path=[str(prefix)], split="1")[0][0]
    assert (ids.tolist(), labels.tolist()) == ([5, 3, 6, 3], [-100, 6, -100, 7])


def test_mock_data():
    options = {"sizes": [50, 50, 50], "seq_length": 1500}
    assert_same(ours(mock_data=True, **options), megatrons(**options), limit=20)


@given(st.lists(st.floats(1e-5, 1) | st.integers(1, 4), min_size=1, max_size=12), st.integers(1, 30_000))
def test_blend_counts_are_those_of_the_sequential_rule(shares, size):
    helpers = pytest.importorskip("megatron.core.datasets.helpers")
    weights, choices = np.array(shares) / np.sum(shares), np.zeros(size, np.int16)
    helpers.build_blending_indices(choices, np.zeros(size, np.int64), weights, len(weights), size, False)
    expected = [np.bincount(choices[:first], minlength=len(weights)) for first in range(0, size, 1024)]
    assert np.array_equal(block_counts(weights, size), expected)


@pytest.mark.parametrize("vocab_size", [65499, 65500])
def test_files_are_megatrons_byte_for_byte(tmp_path, vocab_size):
    indexed = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    documents = [np.array(document) for document in ([1, 65498, 3], [4], [5, 6])]
    builder = indexed.IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), indexed.DType.optimal_dtype(vocab_size))
    for document in documents:
        builder.add_item(torch.tensor(document))
        builder.end_document()
    builder.finalize(str(tmp_path / "theirs.idx"))
    write_documents(tmp_path / "ours", documents, vocab_size)
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"ours{suffix}").read_bytes() == (tmp_path / f"theirs{suffix}").read_bytes()


def test_offsets_past_4_gib(tmp_path):
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, 2, 3)
    (tmp_path / "big.idx").write_bytes(header + struct.pack("<2i2q3q", 2**30 + 1, 2, 0, 2**32 + 4, 0, 1, 2))
    with (tmp_path / "big.bin").open("wb") as file:  # Sparse.
        file.seek(2**32 + 4)
        file.write(struct.pack("<2i", 7, 8))
    assert IndexedDataset(str(tmp_path / "big")).read(1, 0, 2).tolist() == [7, 8]


def test_offsets_past_4_gib_are_written(tmp_path):
    with closing(IndexedWriter(tmp_path / "big", np.dtype("<i4"))) as writer:
        writer.add([], np.array([2**30 + 1, 2**31 - 1], np.int32))
        writer.add([], [2])
        writer.finish()
    assert struct.unpack_from("<3q", (tmp_path / "big.idx").read_bytes(), 46) == (0, 2**32 + 4, 3 * 2**32)


def test_samples_past_2_to_the_32_tokens(tmp_path):
    """Each document is a hole in a sparse file, and then its own number."""
    length, count = 2**20, 4100
    with closing(IndexedWriter(tmp_path / "big", np.dtype("u1"))) as writer:
        writer.add([], [length] * count)
        writer.finish()
    with (tmp_path / "big.bin").open("wb") as file:
        for document in range(count):
            file.seek((document + 1) * length - 1)
            file.write(bytes([document % VOCAB]))
    options = {"sizes": [1, 0, 0], "seq_length": length, "data_path": [str(tmp_path / "big")], "split": "1"}
    mine, theirs = ours(**options)[0], megatrons(**options)[0]
    assert len(mine) == len(theirs)
    for index in np.argsort(theirs.shuffle_index)[-3:]:  # The ends of the stream.
        assert mine[index][0][-1] == theirs[index]["tokens"][-1]


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".bin", lambda content: content[:-1], "but its index needs"),
        (".bin", lambda content: content * 2, "but its index needs"),
        (".idx", lambda content: content[:-1], "is cut short"),
        (".idx", lambda content: b"", "is not a Megatron index"),
        (".idx", lambda content: content[:34] + bytes(40) + content[74:], "lengths and offsets disagree"),
    ],
)
def test_damaged_token_files(corpora, suffix, change, message):
    path = Path(corpora[0] + suffix)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ConfigError, match=f"a{suffix}.*{message}"):
        IndexedDataset(corpora[0])


def _train_on_own_disk(folders, argv):
    os.chdir(folders[dist.get_rank()])
    return main("train", argv)


@pytest.mark.parametrize("cache", ["", "--data-cache-path cache"])
def test_ranks_need_no_shared_disk_and_only_read_the_data_folder(tmp_path, cache):
    nodes = [tmp_path / "first", tmp_path / "second"]
    for node in nodes:
        write_documents(node / "data/tokens", np.random.default_rng(0).integers(VOCAB, size=(20, 30)))
        (node / "data").chmod(0o555)
    flags = re.sub(r"--data-cache-path \S+", "", GPT)
    argv = words(flags, cache, "--data-path data/tokens --split 1 --train-iters 1")
    assert run_ranks(2, _train_on_own_disk, nodes, argv) == [0, 0]
    for node in nodes:  # The mode does not stop root, so look as well.
        assert sorted(path.name for path in (node / "data").iterdir()) == ["tokens.bin", "tokens.idx"]
        assert len(list(node.glob("cache/*"))) == (3 if cache else 0)


def test_jobs_share_a_cache_and_write_nothing_beside_the_data(tmp_path, corpora):
    def samples(cache):
        dataset = ours([300, 0, 0], seq_length=13, data_path=corpora[:1], data_cache_path=cache)[0]
        return [dataset[index][0].tolist() for index in range(300)]

    before = set(tmp_path.iterdir())
    expected = samples(None)
    assert set(tmp_path.iterdir()) == before
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(samples, [tmp_path / "cache"] * 6)) == [expected] * 6
    assert len(list((tmp_path / "cache").iterdir())) == 3


def test_an_id_beyond_the_vocabulary_is_caught_wherever_it_lies(tmp_path):
    prefix = write_documents(tmp_path / "data", [np.append(np.zeros(2**20), VOCAB)])
    dataset = ours([1, 0, 0], seq_length=2**20, data_path=[str(prefix)], split="1")[0]
    with pytest.raises(ConfigError, match="holds the id 37"):
        dataset[0]


def drawn(count, **options):
    dataset = ours([count, 0, 0], seq_length=13, **options)[0]
    return [dataset[index][0].tolist() for index in range(count)]


def weighted(corpora):
    return [word for number, corpus in enumerate(corpora) for word in (str(number + 1), corpus)]


@pytest.mark.parametrize("smallest_mapped", [0, 2**16])
@pytest.mark.parametrize("name", ["order", "ends", "shuffle", "blend"])
def test_a_damaged_cache_file_is_built_again(tmp_path, corpora, monkeypatch, name, smallest_mapped):
    monkeypatch.setattr(cache_module, "_SMALLEST_MAPPED", smallest_mapped)
    options = {"data_path": weighted(corpora), "data_cache_path": tmp_path / "cache"}
    expected = drawn(1100, data_path=weighted(corpora))
    assert drawn(1100, **options) == expected
    path = min((tmp_path / "cache").glob(f"*-{name}.npy"))
    sound, other = path.read_bytes(), max(set((tmp_path / "cache").iterdir()) - {path}).read_bytes()
    for damaged in (sound[:128] + bytes(len(sound) - 140) + sound[-12:], bytes(len(sound)), sound[:140], b"", other):
        path.write_bytes(damaged)
        with pytest.warns(UserWarning, match=f"{path.name} was damaged"):
            assert drawn(1100, **options) == expected
        assert path.read_bytes() == sound


@pytest.mark.filterwarnings("error")
def test_a_restart_builds_nothing(tmp_path, corpora):
    options = {"data_path": weighted(corpora), "data_cache_path": tmp_path / "cache"}
    expected = drawn(1100, **options)
    with mock.patch.object(DocumentSamples, "_build", None), mock.patch.object(blend_module, "block_counts", None):
        assert drawn(1100, **options) == expected


def test_a_file_that_a_faster_rank_has_cached_is_not_replaced(tmp_path):
    def build():
        cache_module.cached(tmp_path, "key", ["order"], lambda: [np.arange(3)])
        inodes.extend(path.stat().st_ino for path in tmp_path.iterdir())
        return [np.arange(3)]

    inodes = []
    assert cache_module.cached(tmp_path, "key", ["order"], build)[0].tolist() == [0, 1, 2]
    assert [path.stat().st_ino for path in tmp_path.iterdir()] == inodes


def test_a_cache_loses_the_temporary_files_of_killed_jobs_and_no_others(tmp_path):
    abandoned, live = (tmp_path / f"other-v1-order.npy.{digit * 32}.tmp" for digit in "ab")
    foreign = tmp_path / "mine.npy.tmp"
    for path in (abandoned, live, foreign):
        path.touch()
    for path in (abandoned, foreign):
        os.utime(path, (0, 0))
    cache_module.cached(tmp_path, "key", ["order"], lambda: [np.arange(3)])
    assert set(tmp_path.glob("*.tmp")) == {live, foreign}


def test_a_cache_that_cannot_be_written_is_gone_without(corpora):
    with pytest.warns(UserWarning, match="Cannot write to .* --data-cache-path"):
        samples = drawn(50, data_path=corpora[:1], data_cache_path=Path(f"{corpora[0]}.bin/cache"))
    assert samples == drawn(50, data_path=corpora[:1])


def _read_all_with_few_descriptors(prefixes, cache):
    cache_module._SMALLEST_MAPPED = 0
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    blend = [word for prefix in prefixes for word in ("1", prefix)]
    return {sample[0] for sample in drawn(len(prefixes), data_path=blend, split="1", data_cache_path=cache)}


def test_a_blend_holds_no_file_open(tmp_path):
    prefixes = [str(write_documents(tmp_path / str(n), [[n % VOCAB] * 20])) for n in range(100)]
    assert run_ranks(1, _read_all_with_few_descriptors, prefixes, tmp_path / "cache") == [set(range(VOCAB))]


def test_the_fingerprint_of_a_large_corpus_reaches_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(sources_module, "_FINGERPRINT_TOKENS", 1024)
    keys = set()
    for changed in (slice(0), slice(0, 20), slice(-20, None)):
        tokens = np.zeros(10_240)
        tokens[changed] = 1
        prefix = write_documents(tmp_path / "data", [tokens])
        keys.add(ours([1, 0, 0], seq_length=13, data_path=[str(prefix)], split="1")[0].source.tokens_key)
    assert len(keys) == 3


def test_a_cyclic_loader_shuffles_each_round_as_megatrons_sampler_does(corpora):
    """That sampler is no part of megatron-core. On one replica, it takes `randperm` with the epoch as its seed."""
    theirs = megatrons([2000, 0, 0], 13, corpora, "1")[0]
    rounds = [torch.randperm(len(theirs), generator=torch.Generator().manual_seed(epoch)) for epoch in range(5)]
    assert len(theirs) < 1000
    expected = [theirs[index]["tokens"].tolist() for index in torch.cat(rounds)[:2000].tolist()]
    assert drawn(2000, data_path=corpora, split="1", dataloader_type="cyclic") == expected


def test_blends_in_files(tmp_path, corpora):
    text, splits = tmp_path / "blend.txt", tmp_path / "blend.json"
    text.write_bytes("\ufeff1 {}\r\n2\t{}\r\n\r\n3 {}\r\n".format(*corpora).encode())
    options = {"sizes": [400, 30, 30], "seq_length": 13}
    assert_same(
        ours(data_args_path=text, split="8,1,1", **options),
        megatrons(data_path=weighted(corpora), split="8,1,1", **options),
    )
    splits.write_text(json.dumps({"train": [1, corpora[0], 2, corpora[1]], "valid": corpora[2], "test": None}))
    theirs = megatrons(train_data_path=weighted(corpora[:2]), valid_data_path=corpora[2:], **options)
    assert_same(ours(per_split_data_args_path=splits, **options), theirs)


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("--data-args-path", b" \n", "is empty"),
        ("--data-args-path", b"\xff\xfe1", "is not UTF-8"),
        ("--data-args-path", b"1 lost", "lost.idx does not exist"),
        ("--mock-data --data-args-path", b"a", "exclude each other"),
        ("--per-split-data-args-path", b'{"validation": "a"}', "should be train, valid and test"),
        ("--per-split-data-args-path", b'{"valid": null}', "Give `train` in"),
    ],
)
def test_a_blend_file_that_cannot_work(tmp_path, capsys, flag, content, message):
    (tmp_path / "blend").write_bytes(content)
    assert message in refusal(capsys, "train", GPT, flag, tmp_path / "blend")
