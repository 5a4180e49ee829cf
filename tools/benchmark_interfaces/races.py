"""Pairs each interface with its peer. Each public function is a case, and yields races that must run in turn."""

import gc
import io
import json
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from megasp import Trainer
from megasp.cli.main import main
from megasp.config.data import DataConfig, TokenizerConfig
from megasp.data.tokenizers.build import build_tokenizer
from megasp.data.tokens.datasets import TokenFiles
from megasp.errors import MegaspError
from tools.benchmark_interfaces import peers
from tools.benchmark_interfaces.inputs import SIZES, Inputs
from tools.benchmark_io.measures import time_side_by_side

_EXAMPLES = Path(__file__).parents[2] / "examples"
_STEPS = 3
_SAMPLES = 4  # In a step of `megasp train`.
_SEED = 1234
_PROBE = [1, 2, 3, 4]


@dataclass
class Race:
    """One job, done by megasp and by its peer. Both must give the same result."""

    name: str
    model: str
    ours: Callable[[], Any]
    theirs: Callable[[], Any] | None
    read: Callable[[Any], Any] = lambda result: result  # From what a side returns to what is compared. Not timed.
    before: Callable[[], object] = lambda: None  # Runs before each turn of either side. Not timed.
    is_cold: bool = False  # Each side is a new process, which nothing warms up, so one run is checked and timed.

    def run(self, rounds: int) -> str:
        """Check that the sides agree, and return megasp's speed against the peer and its own seconds."""
        try:
            return self._run(rounds)
        finally:
            gc.unfreeze()

    def _run(self, rounds: int) -> str:
        results, seconds = [], []
        for side in (self.ours, self.theirs or self.ours):  # With no peer, the first run only warms up.
            self._prepare()
            started = _cpu_seconds()
            result = side()
            seconds.append(_cpu_seconds() - started)
            results.append(self.read(result))
        if self.theirs is None:
            return f"no peer ({seconds[1]:.3f})"
        self._check(*results)
        own, speed = seconds[0], seconds[1] / seconds[0]
        if not self.is_cold:
            own, _, speed = time_side_by_side(self.ours, self.theirs, rounds, _cpu_seconds, self._prepare)
        return f"{speed:.2f} ({own:.3f})"

    def _prepare(self) -> None:
        self.before()
        gc.freeze()  # Or a collection of all the libraries' objects would fall on one side by chance.

    def _check(self, ours: Any, theirs: Any) -> None:
        try:
            if isinstance(ours, str | bytes):
                assert ours == theirs, f"{ours[:200]!r} against {theirs[:200]!r}"
            else:
                torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)
        except AssertionError as error:
            raise MegaspError(f"{self.name} {self.model}: megasp and its peer did different work. {error}") from None


def train(inputs: Inputs) -> Iterator[Race]:
    """Time `megasp train` from loading a model to its third step, on full rows. The losses must agree."""
    steps = _steps(inputs, _STEPS)
    for layers, model in inputs.models.items():
        ours = partial(_train, _command, inputs, model, _STEPS)
        yield Race("train", layers, ours, partial(peers.train, model, steps), before=partial(_empty, inputs.out))


def start(inputs: Inputs) -> Iterator[Race]:
    """Time a new process from its start to the end of one step. Imports take most of that, so one size is enough."""
    if inputs.size != SIZES["small"]:
        return
    samples = inputs.folder / "samples.json"
    samples.write_text(json.dumps(_steps(inputs, 1)), "utf-8")

    def theirs(model: Path) -> Any:
        return json.loads(_python(peers.__file__, model, samples))

    for layers, model in inputs.models.items():
        ours = partial(_train, partial(_python, "-m", "megasp"), inputs, model, 1)
        yield Race("start-up", layers, ours, partial(theirs, model), before=partial(_empty, inputs.out), is_cold=True)


def trainer(inputs: Inputs) -> Iterator[Race]:
    """Time a `Trainer` on items of uneven lengths: a step, an evaluation, a save and a resume."""
    for layers in inputs.models:
        yield from _trainer_races(inputs, layers)


def _trainer_races(inputs: Inputs, layers: str) -> Iterator[Race]:
    model, items = inputs.models[layers], inputs.items
    sequences, loop = [item["input_ids"] for item in items], peers.Loop(model)
    own_saves, their_save = inputs.out / "ours", inputs.out / "theirs"
    flags = [*_flags(inputs, model), "--global-batch-size", len(items), "--train-iters", 100_000]

    def own_probe(trainer: Trainer) -> float:
        """Take a step on four tokens, which reads all of the state, and return their loss after it."""
        trainer.step([{"input_ids": _PROBE}])
        return float(trainer.evaluate([{"input_ids": _PROBE}])["loss"])

    def their_probe(loop: peers.Loop) -> float:
        loop.step([_PROBE])
        return loop.evaluate([_PROBE])

    _empty(inputs.out)
    with Trainer([*flags, "--save", own_saves], train_data=items) as own:
        yield Race("Trainer.step", layers, lambda: own.step()["loss"], partial(loop.step, sequences))
        yield Race("Trainer.evaluate", layers, lambda: own.evaluate(items)["loss"], partial(loop.evaluate, sequences))

        def move_on() -> None:
            """Take a step, since megasp does not save one iteration twice. Both sides then write new files."""
            own.step([{"input_ids": _PROBE[::-1]}])
            for path in (*own_saves.glob("*/*.safetensors"), *their_save.glob("*")):
                path.unlink()

        yield Race("save", layers, own.save, partial(loop.save, their_save), _state_megabytes, move_on)
        move_on()
        own.save()
        loop.save(their_save)
        own_loss, their_loss = own_probe(own), their_probe(loop)

    # Each side must go on exactly as it did without the interruption, so both return 1. Closing is not timed.
    with ExitStack() as opened:

        def resume() -> float:
            return own_probe(opened.enter_context(Trainer([*flags, "--load", own_saves], train_data=items))) / own_loss

        yield Race(
            "resume", layers, resume, lambda: their_probe(peers.Loop(their_save)) / their_loss, before=opened.close
        )


def generate(inputs: Inputs) -> Iterator[Race]:
    """Time `megasp generate` from loading a model to its last token. The greedy texts must be equal."""
    tokens = inputs.size.new_tokens

    def ours(model: Path, prompts: Path) -> list[str]:
        flags = "--device", "cpu", "--temperature", 0, "--max-new-tokens", tokens
        lines = _command("generate", "--load", model, "--prompts", prompts, *flags).split("\n")[:-1]
        return [json.loads(line)["generation"] for line in lines]

    for name, prompts in (("generate, one prompt", inputs.one_prompt), ("generate, a file", inputs.prompts)):
        for layers, model in inputs.models.items():
            theirs = partial(peers.generate, model, prompts, tokens)
            yield Race(name, layers, partial(ours, model, prompts), theirs, json.dumps)


def convert(inputs: Inputs) -> Iterator[Race]:
    """Time `megasp convert` from a Hugging Face folder to one in bf16. The tensors must be equal."""
    target = inputs.out / "converted"

    def tensors(_: object) -> dict[str, torch.Tensor]:
        return {name: x.clone() for path in target.glob("*.safetensors") for name, x in load_file(path).items()}

    for layers, model in inputs.models.items():
        ours = partial(_command, "convert", "--load-dir", model, "--save-dir", target, "--saver=hf", "--dtype=bf16")
        yield Race("convert", layers, ours, partial(peers.convert, model, target), tensors, partial(_empty, inputs.out))


def preprocess(inputs: Inputs) -> Iterator[Race]:
    """Time `megasp preprocess` with one worker. The tokens must be equal."""
    tokens = inputs.out / "text_text_document.bin"
    ours = partial(_preprocess, inputs, inputs.out / "text")
    theirs = partial(peers.preprocess, inputs.models["native"], inputs.text, tokens)
    yield Race("preprocess", "", ours, theirs, lambda _: tokens.read_bytes(), partial(_empty, inputs.out))


def plan(inputs: Inputs) -> Iterator[Race]:
    """Time `megasp plan` for Llama 3 8B."""
    run_file, cluster = _EXAMPLES / "run_files/llama3_8b.yaml", _EXAMPLES / f"clusters/{inputs.size.cluster}.yaml"
    yield Race("plan", "", partial(_command, "plan", run_file, "--cluster", cluster), None)


def _flags(inputs: Inputs, model: Path) -> list[object]:
    """Return the flags that make megasp train as `peers.Loop` does."""
    return [
        *("--pretrained-checkpoint", model, "--use-checkpoint-args", "--device", "cpu", "--seed", _SEED),
        *("--seq-length", inputs.size.seq_length, "--micro-batch-size", peers.MICRO_BATCH),
        *("--lr", peers.LEARNING_RATE, "--lr-decay-style", "constant", "--weight-decay", 0),
    ]


def _train(run: Callable[..., str], inputs: Inputs, model: Path, steps: int) -> list[float]:
    metrics = inputs.out / "metrics.jsonl"
    data = "--data-path", inputs.folder / "data_text_document", "--split", 1, "--eval-iters", 0
    length = "--global-batch-size", _SAMPLES, "--train-iters", steps
    run("train", *_flags(inputs, model), *data, *length, "--metrics-file", metrics, "--log-interval", 1)
    return [row["loss"] for row in map(json.loads, metrics.read_text("utf-8").splitlines()) if "loss" in row]


def _steps(inputs: Inputs, steps: int) -> list[list[list[int]]]:
    """Make the token files for `_train`, and return the tokens of each sample of its steps."""
    size, prefix = inputs.size, inputs.folder / "data_text_document"
    if not prefix.with_suffix(".idx").exists():
        _preprocess(inputs, inputs.folder / "data")
    tokenizer = build_tokenizer(
        TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(inputs.models["native"]))
    )
    config = DataConfig(seq_length=size.seq_length, data_path=[str(prefix)], split="1")
    (dataset,) = TokenFiles(config, tokenizer, size.vocabulary, _SEED).datasets("training", size=steps * _SAMPLES)
    samples = (dataset[number] for number in range(steps * _SAMPLES))
    rows = [[*sample.input_ids.tolist(), int(sample.labels[-1])] for sample in samples]
    return [rows[first : first + _SAMPLES] for first in range(0, len(rows), _SAMPLES)]


def _preprocess(inputs: Inputs, prefix: Path) -> None:
    tokenizer = "--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", inputs.models["native"]
    _command("preprocess", "--input", inputs.text, "--output-prefix", prefix, *tokenizer, "--append-eod", "--workers=1")


def _command(name: str, *words: object) -> str:
    """Run one of megasp's commands in this process, and return its output."""
    buffer = io.BytesIO()
    with io.TextIOWrapper(buffer, "utf-8", write_through=True) as output, redirect_stdout(output):
        if main(name, list(map(str, words))):
            raise MegaspError(f"megasp {name} has failed.")
        return buffer.getvalue().decode()


def _python(*words: object) -> str:
    """Run Python in a new process, and return its output."""
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, check=False)
    if done.returncode:
        raise MegaspError(f"A process has failed:\n{done.stderr}")
    return done.stdout


def _state_megabytes(folder: Path) -> int:
    """Return the size of a save's tensors, to the nearest MB. Whether they are right shows in the resume."""
    return round(sum(path.stat().st_size for path in folder.iterdir() if path.suffix in (".safetensors", ".pt")) / 1e6)


def _empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()


def _cpu_seconds() -> float:
    """Return the CPU time of this process and of the children that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime
