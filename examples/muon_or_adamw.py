"""Pretrain a small Llama on a text's bytes with AdamW and with Muon, and count the tokens that each needs for one loss.

    python examples/muon_or_adamw.py book.txt

Each optimizer runs at three constant rates, and its best one counts. The loss is measured on every twentieth piece of
the text, which is held out. The target is the lowest loss that AdamW reaches. A text of a megabyte is enough.
"""

import argparse
from pathlib import Path
from typing import Any

import megasp

LENGTH, BATCH, STEPS = 128, 16, 400
FLAGS = f"""--num-layers 4 --hidden-size 128 --ffn-hidden-size 352 --num-attention-heads 4 --swiglu
--normalization RMSNorm --position-embedding-type rope --hidden-dropout 0 --attention-dropout 0 --vocab-size 256
--seq-length {LENGTH} --max-position-embeddings {LENGTH} --micro-batch-size {BATCH} --global-batch-size {BATCH}
--train-iters {STEPS} --lr-warmup-iters 20 --lr-decay-style constant --weight-decay 0.1 --adam-beta2 0.95
--disable-bias-linear --log-interval {STEPS}"""
OPTIMIZERS = {
    "AdamW": ("--optimizer adam", (7e-4, 1.4e-3, 2.8e-3)),
    "Muon": (
        "--optimizer muon --muon-momentum 0.95 --muon-nesterov --muon-extra-scale-factor 0.2",
        (2.5e-3, 5e-3, 1e-2),
    ),
}

Items = list[dict[str, Any]]
Curve = dict[int, float]  # The held-out loss, by the tokens trained.


def pretrain(flags: str, train: Items, held_out: Items) -> Curve:
    curve = {}
    with megasp.Trainer(f"{FLAGS} {flags}", train_data=train) as trainer:
        while not trainer.finished:
            trainer.step()
            if trainer.iteration % 20 == 0:
                curve[trainer.iteration * BATCH * LENGTH] = trainer.evaluate(held_out)["loss"]
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="a file of text")
    text = parser.parse_args().text.read_bytes()
    items = [{"input_ids": list(text[at : at + LENGTH + 1])} for at in range(0, len(text) - LENGTH, LENGTH)]
    train, held_out = [item for number, item in enumerate(items) if number % 20], items[::20][:128]

    curves = {
        name: {rate: pretrain(f"{flags} --lr {rate}", train, held_out) for rate in rates}
        for name, (flags, rates) in OPTIMIZERS.items()
    }
    target = min(min(curve.values()) for curve in curves["AdamW"].values())
    print(f"\ntokens to a held-out loss of {target:.3f}")
    for name, by_rate in curves.items():
        for rate, curve in by_rate.items():
            needed = next((f"{tokens:,}" for tokens, loss in curve.items() if loss <= target), "not reached")
            print(f"{name:5} at {rate:<5}  {needed:>11}  (lowest loss {min(curve.values()):.3f})")


if __name__ == "__main__":
    main()
