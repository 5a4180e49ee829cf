"""Teach a chat model to answer rightly and in one word, with DPO on generated pairs, and mark it with `transformers`.

    python examples/dpo_on_moves.py runs/dpo

The script writes the pairs, trains an adapter, exports the merged model, and asks questions that it has not seen,
before and after. Any further flags go to the training command, such as `--nproc-per-node 2`.
"""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from moves import MODEL, held_out_score, questions

PAIRS = 176  # One in eleven is for validation.
REJECTED = ("{old}", "{name} lives in {new}.", "{name} lives in {old}.", "{new} is where {name} lives.")


def write_pairs(path: Path) -> None:
    """Write a file in TRL's format. A rejected reply is wrong, wordy or both."""
    draw = random.Random(0)
    with path.open("w") as file:
        for question in questions(PAIRS):
            replies = {"chosen": question.new, "rejected": draw.choice(REJECTED).format(**question._asdict())}
            sides = {side: [{"role": "assistant", "content": text}] for side, text in replies.items()}
            print(json.dumps({"prompt": question.prompt, **sides}), file=file)


def megasp(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "megasp", *map(str, words)], check=True)


def score(name: str | Path) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return held_out_score(model, transformers.AutoTokenizer.from_pretrained(name, padding_side="left"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    args, flags = parser.parse_known_args()
    out = args.out
    out.mkdir(parents=True)
    write_pairs(out / "pairs.jsonl")

    megasp(
        *("train", "--pretrained-checkpoint", args.model, "--use-checkpoint-args", "--save", out / "run"),
        *("--objective", "dpo", "--preference-beta", 0.1, "--preference-sft-weight", 0.2, "--lora-rank", 16),
        *("--data-path", out / "pairs.jsonl", "--split", "10,1,0", "--train-epochs", 1, "--seq-length", 64),
        *("--micro-batch-size", 8, "--global-batch-size", 8, "--lr", 5e-4, "--log-interval", 2, *flags),
    )
    megasp("convert", "--load-dir", out / "run", "--save-dir", out / "model", "--saver", "hf")

    before, after = score(args.model), score(out / "model")
    print(f"held-out questions answered rightly in one word: {before:.0%} before, and {after:.0%} after")
    return 0 if after > before else 1


if __name__ == "__main__":
    raise SystemExit(main())
