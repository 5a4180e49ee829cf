"""Fine-tune a Hugging Face model on stages of tp 2 and tp 1, and check each end against `transformers`.

    python examples/finetune_from_hub.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt runs/smol

The end of the text is held out. megasp and `transformers` must give the same loss on it, before
and after twenty steps on the rest. This needs `transformers`, and runs in fp32 on three CPU ranks.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch
import transformers

SEQ_LENGTH, HELD_OUT_CHARACTERS, TOLERANCE = 128, 12_000, 1e-4
LAYOUT = Path(__file__).parent / "layouts/tp2_tp1.yaml"
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 3"


def megasp(command: str, *flags: object) -> None:
    launcher = TORCHRUN.split() if command == "train" else []
    subprocess.run([sys.executable, *launcher, "-m", "megasp", command, *map(str, flags)], check=True)


def train(checkpoint: Path, *flags: object) -> None:
    megasp(
        *("train", "--load", checkpoint, "--finetune", "--use-checkpoint-args", "--device", "cpu"),
        *("--hetero-config", LAYOUT, "--sequence-parallel", "--seq-length", SEQ_LENGTH, "--micro-batch-size", 2),
        *flags,
    )


def our_loss(checkpoint: Path, data: Path, samples: int) -> float:
    metrics = checkpoint.with_suffix(".jsonl")
    train(
        *(checkpoint, "--skip-train", "--data-path", data, "--split", "0,1,0"),
        *("--global-batch-size", samples, "--eval-iters", 1, "--metrics-file", metrics),
    )
    return json.loads(metrics.read_text().splitlines()[0])["valid_loss"]


@torch.no_grad()
def their_loss(name: str | Path, text: str) -> tuple[float, int]:
    """Return the mean loss, and the number of samples in the text."""
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, add_special_tokens=False, verbose=False).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    samples = torch.tensor(ids).unfold(0, SEQ_LENGTH + 1, SEQ_LENGTH)
    losses = [torch.nn.functional.cross_entropy(model(s[None, :-1]).logits[0], s[1:]) for s in samples]
    return torch.stack(losses).double().mean().item(), len(samples)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("out", type=Path, help="a new folder")
    args = parser.parse_args()
    out, text = args.out, args.text.read_text("utf-8-sig")
    if len(text) < 2 * HELD_OUT_CHARACTERS:
        parser.error(f"{args.text} needs at least {2 * HELD_OUT_CHARACTERS} characters")

    megasp("convert", "--load-dir", args.model, "--save-dir", out / "start", "--saver", "megasp")
    parts = {"train": text[:-HELD_OUT_CHARACTERS], "held_out": text[-HELD_OUT_CHARACTERS:].strip()}
    for name, part in parts.items():
        (out / f"{name}.txt").write_text(part, "utf-8")
        megasp(
            *("preprocess", "--input", out / f"{name}.txt", "--text-documents", "file", "--output-prefix", out / name),
            *("--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", args.model),
        )
    train(
        *(out / "start", "--data-path", out / "train_text_document", "--split", "1,0,0", "--save", out / "tuned"),
        *("--train-iters", 20, "--global-batch-size", 4, "--lr", 1e-4, "--lr-warmup-iters", 2, "--log-interval", 5),
    )
    megasp("convert", "--load-dir", out / "tuned", "--save-dir", out / "export", "--saver", "hf")

    results = {}
    for ours, theirs in (("start", args.model), ("tuned", out / "export")):
        expected, samples = their_loss(theirs, parts["held_out"])
        results[ours] = our_loss(out / ours, out / "held_out_text_document", samples), expected
    for name, (got, expected) in results.items():
        print(f"{name}: megasp {got:.6f}, transformers {expected:.6f}, apart by {abs(got - expected):.1e}")
    agree = all(abs(got - expected) <= TOLERANCE for got, expected in results.values())
    return 0 if agree and results["tuned"] < results["start"] else 1


if __name__ == "__main__":
    raise SystemExit(main())
