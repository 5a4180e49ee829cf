"""Teach a chat model to write dates in ISO form, with LoRA on stages of tp 2 and tp 1, and mark it with `peft`.

    python examples/lora_on_dates.py runs/dates

The script writes the conversations, trains, exports the adapter, and asks the model for dates that it has not seen,
before and after. An answer is right if the date is anywhere in it. This needs `transformers` and `peft`, and runs in
fp32 on three ranks. With `--quantize-base nf4`, the model is trained and marked in 4 bits, which needs `bitsandbytes`.
"""

import argparse
import json
import random
import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

TRAINED, HELD_OUT = 600, 100
LAYOUT = Path(__file__).parent / "layouts/tp2_tp1.yaml"
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 3"
SYSTEM = "Write the date as YYYY-MM-DD."
FORMS = (
    "We met on {day} {month} {year}.",
    "It is due on {month} {day}, {year}.",
    "In {year}, on day {day} of {month}.",
    "Shipped {day} {month:.3} {year}",
)

Chat = list[dict[str, str]]


def conversations(count: int) -> list[Chat]:
    """Each has a date of its own."""
    draw, chats = random.Random(0), []
    for days in draw.sample(range(100 * 365), count):
        day = date(1950, 1, 1) + timedelta(days)
        question = draw.choice(FORMS).format(day=day.day, month=day.strftime("%B"), year=day.year)
        turns = {"system": SYSTEM, "user": question, "assistant": day.isoformat()}
        chats.append([{"role": role, "content": content} for role, content in turns.items()])
    return chats


def megasp(command: str, *flags: object) -> None:
    launcher = TORCHRUN.split() if command == "train" else []
    subprocess.run([sys.executable, *launcher, "-m", "megasp", command, *map(str, flags)], check=True)


@torch.no_grad()
def accuracy(model: Any, tokenizer: Any, chats: list[Chat]) -> float:
    prompts = tokenizer.apply_chat_template(
        [chat[:-1] for chat in chats], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ids = model.generate(**prompts, max_new_tokens=32, do_sample=False)
    answers = tokenizer.batch_decode(ids[:, prompts.input_ids.shape[1] :])
    return sum(chat[-1]["content"] in answer for chat, answer in zip(chats, answers, strict=True)) / len(chats)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--quantize-base", choices=["nf4", "none"], default="none", help="nf4 is QLoRA")
    args = parser.parse_args()
    out, chats = args.out, conversations(TRAINED + HELD_OUT)
    out.mkdir(parents=True)
    (out / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats[:TRAINED]))

    megasp(
        *("train", "--pretrained-checkpoint", args.model, "--use-checkpoint-args", "--save", out / "run"),
        *("--sft", "--train-data-path", out / "chats.jsonl", "--train-epochs", 1, "--lora-rank", 16),
        *("--hetero-config", LAYOUT, "--sequence-parallel", "--seq-length", 192),
        *("--micro-batch-size", 1, "--global-batch-size", 4, "--lr", 1e-3, "--lr-warmup-iters", 3, "--log-interval", 5),
        *("--quantize-base", args.quantize_base),
    )
    megasp("convert", "--load-dir", out / "run", "--save-dir", out / "adapter", "--saver", "peft")

    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "adapter", padding_side="left")
    options: dict[str, Any] = {"dtype": torch.float32, "device_map": "cpu"}
    if args.quantize_base == "nf4":
        options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    # The adapter goes on before the first pass, in which bitsandbytes may repack its weights for the CPU.
    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, **options)
    model = peft.PeftModel.from_pretrained(base, out / "adapter")
    with model.disable_adapter():
        before = accuracy(model, tokenizer, chats[TRAINED:])
    after = accuracy(model, tokenizer, chats[TRAINED:])
    print(f"right on {HELD_OUT} held-out dates: {before:.0%} before, and {after:.0%} with the adapter")
    return 0 if after > before else 1


if __name__ == "__main__":
    raise SystemExit(main())
