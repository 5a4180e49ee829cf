"""The task of the DPO and GRPO examples: say where someone lives now, with the city's name and nothing else.

The held-out questions have other people and other cities than those for training.
"""

import random
from typing import Any, NamedTuple

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ("Anna", "Ben", "Carla", "David", "Emma", "Frank", "Grace", "Henry", "Irene", "Jack", "Kate", "Leo")
CITIES = (
    *("Paris", "Tokyo", "Cairo", "Boston", "Madrid", "Sydney", "Oslo", "Chicago", "Vienna", "Dublin", "Toronto"),
    *("Lima", "Berlin", "Seoul", "Athens", "Denver", "Lisbon", "Moscow", "Rome", "Delhi", "London", "Miami"),
)
FORMS = (
    "{name} moved from {old} to {new}. Where does {name} live?",
    "{name} left {old} for {new}. Where does {name} live?",
    "{name} settled in {new} after a year in {old}. Where does {name} live?",
)


class Question(NamedTuple):
    prompt: list[dict[str, str]]
    name: str
    old: str
    new: str  # The answer.


def questions(count: int, held_out: bool = False) -> list[Question]:
    draw, made = random.Random(held_out), []
    names, cities = (NAMES[8:], CITIES[15:]) if held_out else (NAMES[:8], CITIES[:15])
    for _ in range(count):
        name, (old, new) = draw.choice(names), draw.sample(cities, 2)
        text = draw.choice(FORMS).format(name=name, old=old, new=new)
        prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
        made.append(Question(prompt, name, old, new))
    return made


@torch.no_grad()
def held_out_score(model: Any, tokenizer: Any, count: int = 50) -> float:
    """Return the share of greedy replies that are the right city and no more. `tokenizer` must pad on the left."""
    asked = questions(count, held_out=True)
    prompts = tokenizer.apply_chat_template(
        [question.prompt for question in asked], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ids = model.generate(**prompts, max_new_tokens=8, do_sample=False)
    replies = tokenizer.batch_decode(ids[:, prompts.input_ids.shape[1] :], skip_special_tokens=True)
    print(f"{asked[0].prompt[-1]['content']} -> {replies[0]!r}")
    return sum(reply.strip(" .") == question.new for question, reply in zip(asked, replies, strict=True)) / count
