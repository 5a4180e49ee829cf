"""Does each job as a user would without megasp, which this file never imports.

As a program, `python peers.py MODEL SAMPLES` trains on a JSON file of steps and prints the losses.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

LEARNING_RATE = 1e-4
MICRO_BATCH = 2
_UNSCORED = -100
_DOCUMENTS_IN_A_CALL = 128

Sequences = Sequence[Sequence[int]]


class Loop:
    """A plain training loop on a `transformers` model, with clipping and fused AdamW."""

    def __init__(self, folder: Path) -> None:
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
        self._optimizer = torch.optim.AdamW(self._model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)
        if (state := folder / "optimizer.pt").exists():
            self._optimizer.load_state_dict(torch.load(state, weights_only=True))

    def step(self, sequences: Sequences) -> float:
        """Update the model, and return its mean loss before that."""
        loss = self.loss(sequences)
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss

    def evaluate(self, sequences: Sequences) -> float:
        """Return the mean loss of the tokens."""
        with torch.no_grad():
            return self.loss(sequences)

    def loss(self, sequences: Sequences) -> float:
        """Return the mean loss, and add its gradients if autograd is on. Like lengths share a micro-batch."""
        ordered, total = sorted(map(torch.tensor, sequences), key=len), 0.0
        tokens = sum(len(ids) - 1 for ids in ordered)
        for start in range(0, len(ordered), MICRO_BATCH):
            loss = self._summed_loss(ordered[start : start + MICRO_BATCH]) / tokens
            if loss.requires_grad:
                torch.autograd.backward(loss)
            total += loss.item()
        return total

    def save(self, folder: Path) -> Path:
        """Write the weights and the optimizer's state into `folder`, and return that."""
        self._model.save_pretrained(folder)
        torch.save(self._optimizer.state_dict(), folder / "optimizer.pt")
        return folder

    def _summed_loss(self, sequences: list[Tensor]) -> Tensor:
        padded = pad_sequence(sequences, batch_first=True, padding_value=_UNSCORED)  # On the right, it needs no mask.
        logits = self._model(input_ids=padded[:, :-1].clamp(min=0), use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), padded[:, 1:].flatten(), reduction="sum")


def train(folder: Path, steps: Sequence[Sequences]) -> list[float]:
    """Load a model, take the `steps`, and return their losses."""
    loop = Loop(folder)
    return [loop.step(sequences) for sequences in steps]


def generate(folder: Path, prompts: Path, new_tokens: int) -> list[str]:
    """Load a model, and continue all of a file's prompts greedily, in one batch."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    batch = tokenizer(_texts(prompts, "prompt"), padding=True, return_tensors="pt", return_token_type_ids=False)
    ids = model.generate(**batch, max_new_tokens=new_tokens, do_sample=False, pad_token_id=tokenizer.pad_token_id)
    return list(tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True))


def convert(source: Path, target: Path) -> None:
    """Write a model in bf16, with its tokenizer."""
    transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).save_pretrained(target)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.save_pretrained(target)


def preprocess(folder: Path, text: Path, target: Path) -> None:
    """Write the documents' tokens to one file. Each document ends in the id 0."""
    tokenizer, texts = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), _texts(text, "text")
    with target.open("wb") as file:
        for start in range(0, len(texts), _DOCUMENTS_IN_A_CALL):
            for encoding in tokenizer.encode_batch_fast(texts[start : start + _DOCUMENTS_IN_A_CALL]):
                file.write(np.array([*encoding.ids, 0], np.uint16).tobytes())


def _texts(path: Path, key: str) -> list[str]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line)[key] for line in lines]


if __name__ == "__main__":
    print(json.dumps(train(Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text("utf-8")))))
