"""The flags that keep documents apart act on every kind of data that knows its documents."""

import struct
from pathlib import Path

import numpy as np
import pytest
from support import LLAMA, VOCAB, words, write_documents

import megasp
from megasp.config.data import DataConfig, TokenizerConfig
from megasp.data.tokenizers.build import build_tokenizer
from megasp.data.tokens.datasets import TokenFiles

EOD = VOCAB - 1


def samples(prefixes, size=None, special=None, by_index=True, **flags):
    tokenizer = build_tokenizer(TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=VOCAB))
    vars(tokenizer).update(special or {})
    config = DataConfig(seq_length=6, valid_data_path=list(map(str, prefixes)), **flags)
    (dataset,) = TokenFiles(config, tokenizer, VOCAB, 1, by_index).datasets("validation", size)
    return [dataset[index] for index in range(len(dataset))]


@pytest.mark.parametrize("special", [{}, {"eos": None}], ids=["unused end id", "no end id"])
@pytest.mark.parametrize("size", [None, 40], ids=["full pass", "shuffled"])
def test_the_index_ends_documents_that_have_no_end_id(tmp_path, size, special):
    """Each document counts from 0, so a 0 is a document's start."""
    lengths = np.random.default_rng(0).integers(9, size=(2, 30))
    prefixes = [write_documents(tmp_path / str(n), [np.arange(k) for k in own]) for n, own in enumerate(lengths)]
    plain = samples(prefixes, size, special)
    apart = samples(prefixes, size, special, reset_attention_mask=True)
    masked = samples(prefixes, size, special, eod_mask_loss=True)
    assert any(sample.document_starts for sample in apart)
    for (ids, labels, no_starts, *_), packed, unscored in zip(plain, apart, masked, strict=True):
        assert list(packed.document_starts) == [at for at in range(1, len(ids)) if ids[at] == 0]
        assert packed.labels.tolist() == labels.tolist()
        assert unscored.labels.tolist() == [label or -100 for label in labels.tolist()]
        assert no_starts == unscored.document_starts == ()


@pytest.mark.parametrize(
    ("documents", "options", "starts"),
    [
        ([[1, EOD], [2, EOD, 3], [4, 5]], {}, (2, 4, 5)),
        ([[1, EOD], [2, EOD, 3], [4, 5]], {"by_index": False}, (2, 4)),
        ([[EOD, 1, 2], [EOD, 3, EOD], [EOD]], {"special": {"bos": EOD}}, (3,)),
    ],
    ids=["an end id inside a document", "a stored run", "the end id is also BOS"],
)
def test_end_ids_and_the_index_together(tmp_path, documents, options, starts):
    sample = samples([write_documents(tmp_path / "data", documents)], reset_position_ids=True, **options)[0]
    assert sample.document_starts == starts


def test_the_sentences_of_one_document_stay_together(tmp_path):
    index = Path(f"{write_documents(tmp_path / 'data', [[1, 2], [3], [4, 5], [6, 7]])}.idx")
    content = index.read_bytes()
    index.write_bytes(content[:26] + struct.pack("<Q", 3) + content[34:-40] + struct.pack("<3q", 0, 2, 4))
    assert samples([tmp_path / "data"], reset_attention_mask=True)[0].document_starts == (3,)


DOCUMENTS = [1, 2, 3], [4, 0, 5, 6], [7, 8]
PACKED = {"input_ids": [token for document in DOCUMENTS for token in document]}


@pytest.mark.parametrize(
    "marks",
    [
        {"seq_lengths": [3, 4, 2]},
        {"position_ids": [0, 1, 2, 0, 1, 2, 3, 0, 1]},
        {"seq_lengths": [3, 0, 4, 2], "position_ids": [0, 1, 2, 0, 1, 2, 3, 0, 1]},
        {"seq_lengths": [3, 4, 2], "input_ids": [0, *PACKED["input_ids"]], "attention_mask": [0] + [1] * 9},
    ],
)
def test_a_trainer_keeps_packed_documents_apart_with_no_flag(marks):
    rows = []
    for data in ([{"input_ids": document} for document in DOCUMENTS], [PACKED | marks]):
        with megasp.Trainer(words(LLAMA, "--num-layers 1"), train_data=data) as trainer:
            row = trainer.step()
            rows.append((row["loss"], row["grad_norm"]))
    assert rows[1] == pytest.approx(rows[0], rel=1e-5)


def test_lengths_that_cannot_be_honoured_are_refused():
    with megasp.Trainer(words(LLAMA, "--num-layers 1"), train_data=[PACKED]) as trainer:
        for marks, message in (
            ({"seq_lengths": [3, 4]}, "add up to 7, but 9 tokens"),
            ({"seq_lengths": [3, 6], "position_ids": list(range(9))}, "mark different documents"),
            ({"seq_lengths": [3, 6]}, "--reset-attention-mask"),
        ):
            with pytest.raises(megasp.DataError, match=message):
                trainer.evaluate([PACKED | marks])
