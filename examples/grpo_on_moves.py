"""Teach a chat model to answer rightly and in one word, with GRPO, and mark its export with `transformers`.

    python examples/grpo_on_moves.py runs/grpo
    torchrun --nproc-per-node 2 examples/grpo_on_moves.py runs/grpo --tensor-model-parallel-size 2

Rank 0 samples with `transformers`, from the trainer's latest weights. Any further flags go to the trainer.
"""

import re
import subprocess
import sys
from typing import Any

import torch
import torch.distributed as dist
import transformers
from moves import MODEL, Question, held_out_score, questions

import megasp

ROUNDS, PROMPTS, GROUP, UPDATES = 12, 4, 8, 2  # A round samples a group for each prompt, and updates on them all.
NEW_TOKENS, CLIP = 10, 0.2
Item = dict[str, Any]


def reward(question: Question, reply: str, has_ended: bool) -> float:
    """Reward a reply that names the right city alone: the more, the sooner it does so and the shorter it is."""
    words = re.findall(r"\w+", reply)
    if question.new not in words or question.old in words:
        return 0.0
    return 1 / (1 + words.index(question.new)) + has_ended / len(words)


@torch.no_grad()
def sample(model: Any, tokenizer: Any, asked: list[Question]) -> list[Item]:
    """Sample a group of replies to each question, and give each its advantage within the group."""
    chats = [question.prompt for question in asked]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    # With no top-k and at temperature 1, the replies come from the very distribution that is trained.
    settings = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "max_new_tokens": NEW_TOKENS}
    ids = model.generate(**prompts, **settings, num_return_sequences=GROUP)[:, prompts.input_ids.shape[1] :]
    items, end = [], tokenizer.eos_token_id
    for number, (question, group) in enumerate(zip(asked, ids.split(GROUP), strict=True)):
        prompt = prompts.input_ids[number][prompts.attention_mask[number] > 0].tolist()
        replies = [reply[: reply.index(end) + 1] if end in reply else reply for reply in group.tolist()]
        texts = tokenizer.batch_decode(replies, skip_special_tokens=True)
        rewards = torch.tensor([reward(question, text, end in own) for text, own in zip(texts, replies, strict=True)])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        for reply, own, advantage in zip(replies, rewards.tolist(), advantages.tolist(), strict=True):
            labels = [-100] * len(prompt) + reply
            items.append({"input_ids": prompt + reply, "labels": labels, "reward": own, "advantage": advantage})
    return items


def grpo(items: list[Item], logprobs: list[torch.Tensor]) -> tuple[torch.Tensor, dict[str, float]]:
    """Return the clipped policy-gradient loss, as a mean over all the replies' tokens."""
    losses = []
    for item, new in zip(items, logprobs, strict=True):
        ratios = (new - item["old"]).exp()[torch.tensor(item["labels"][1:]) >= 0]
        losses.append(-torch.minimum(ratios * item["advantage"], ratios.clamp(1 - CLIP, 1 + CLIP) * item["advantage"]))
    return torch.cat(losses).mean(), {"reward": sum(item["reward"] for item in items) / len(items)}


def load(name: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def main(out: str, *more_flags: str) -> int:
    flags = f"""--pretrained-checkpoint {MODEL} --use-checkpoint-args --lora-rank 16 --seq-length 64
        --micro-batch-size 8 --train-iters {ROUNDS * UPDATES} --lr 5e-4 --lr-decay-style constant --log-interval 2"""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    asked = questions(ROUNDS * PROMPTS)
    torch.manual_seed(0)
    with megasp.Trainer([*flags.split(), "--save", f"{out}/run", *more_flags]) as trainer:
        sampler = load(MODEL) if trainer.rank == 0 else None
        for first in range(0, len(asked), PROMPTS):
            for name, weight in trainer.weights():  # All ranks take part in gathering them.
                if sampler is not None:
                    sampler.get_parameter(name).data.copy_(weight)
            message = [None if sampler is None else sample(sampler, tokenizer, asked[first : first + PROMPTS])]
            if dist.is_initialized():
                dist.broadcast_object_list(message, src=0)
            items: Any = message[0]
            for item, old in zip(items, trainer.logprobs(items), strict=True):
                item["old"] = old
            for _ in range(UPDATES):
                trainer.step(items, loss=grpo)
    if sampler is None:
        return 0

    export = ["convert", "--load-dir", f"{out}/run", "--save-dir", f"{out}/model", "--saver", "hf"]
    subprocess.run([sys.executable, "-m", "megasp", *export], check=True)
    before, after = (held_out_score(load(name), tokenizer) for name in (MODEL, f"{out}/model"))
    print(f"held-out questions answered rightly in one word: {before:.0%} before, and {after:.0%} after")
    return 0 if after > before else 1


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]) if len(sys.argv) > 1 else __doc__)
