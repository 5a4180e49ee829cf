"""Measures preprocessing beside the bare tokenizer, and its memory at two sizes of input."""

import io
import json
import random
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import sentencepiece
import tokenizers

from megasp.config.data import TokenizerConfig
from megasp.data.text.corpus import CorpusConfig
from megasp.data.tokenizers.train import TokenizerTrainingConfig, train_tokenizer
from megasp.data.tokens.preprocess import PreprocessConfig, preprocess
from tools.benchmark_io.measures import resident_bytes, time_side_by_side

_CHARACTERS = 3_000_000
_VOCABULARY = 4000
_BATCH = 128  # Documents in each call of the bare tokenizer.


def measure(folder: Path, scale: float, rounds: int) -> list[tuple[str, ...]]:
    """Time one worker that reads JSON Lines and writes both files. The bare tokenizer gets its texts from memory."""
    texts = documents(round(_CHARACTERS * scale))
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    small, large, manual = folder / "small.jsonl", folder / "large.jsonl", folder / "manual.txt"
    for path, content in ((small, lines), (large, lines * 10), (manual, "\n\n".join(topics.values()))):
        path.write_text(content, "utf-8")
    training = TokenizerTrainingConfig(output_prefix=folder / "pieces", vocab_size=_VOCABULARY)
    model = str(train_tokenizer(CorpusConfig(input=[manual]), training))
    pieces = sentencepiece.SentencePieceProcessor(model)
    trainer = tokenizers.ByteLevelBPETokenizer()
    trainer.train([str(manual)], _VOCABULARY, special_tokens=["<|endoftext|>"], show_progress=False)
    vocab, merges = trainer.save_model(str(folder))
    fast = tokenizers.Tokenizer.from_str(trainer.to_str())
    batches = [texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH)]
    contenders = {
        "sentencepiece": (
            TokenizerConfig(tokenizer_type="SentencePieceTokenizer", tokenizer_model=model),
            lambda: sum(len(ids) for batch in batches for ids in pieces.encode(batch, num_threads=1)),
        ),
        "tokenizers": (
            TokenizerConfig(vocab_file=vocab, merge_file=merges),
            lambda: sum(len(one.ids) for batch in batches for one in fast.encode_batch_fast(batch)),
        ),
    }
    rows: list[tuple[str, ...]] = [("", "MB/s", "bare MB/s", "speed", "peak MiB", "at 10x the input", "growth")]
    for name, (config, bare) in contenders.items():
        assert _preprocess(small, config) == bare() + len(texts)  # Warms both up, and leaves the library one thread.
        ours, theirs, speed = time_side_by_side(partial(_preprocess, small, config), bare, rounds)
        low, high = (resident_bytes(partial(_preprocess, path, config))[1] / 2**20 for path in (small, large))
        figures = len(lines) / 1e6 / ours, len(lines) / 1e6 / theirs, speed, low, high, high / low
        rows.append((name, *(f"{figure:.2f}" for figure in figures)))
    return rows


def documents(characters: int) -> list[str]:
    """Make runs of lines from Python's manual, of about 2,000 characters, as on the web."""
    lines, generator = "\n".join(topics.values()).splitlines(), random.Random(0)
    texts: list[str] = []
    while characters > 0:
        start = generator.randrange(len(lines))
        texts.append(f"{len(texts)}\n" + "\n".join(lines[start : start + generator.randint(1, 110)]))
        characters -= len(texts[-1])
    return texts


def _preprocess(path: Path, tokenizer: TokenizerConfig) -> int:
    config = PreprocessConfig(output_prefix=path.with_suffix(""), append_eod=True)
    with redirect_stderr(io.StringIO()):  # The progress bar.
        return preprocess(CorpusConfig(input=[path]), tokenizer, config)[0].tokens
