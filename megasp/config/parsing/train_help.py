"""Writes the help of `megasp train`, and the reference page of its flags, from their declarations."""

import argparse
from collections.abc import Iterable, Mapping

from megasp.config.base import did_you_mean
from megasp.errors import ConfigError

Topics = Mapping[str, argparse._ArgumentGroup]

_OPENING = """\
usage: megasp train [RUN.yaml] FLAGS

Train or fine-tune a language model. This trains a LoRA adapter on chats:

  megasp train --model HuggingFaceTB/SmolLM2-135M-Instruct --sft \\
      --data-path chats.jsonl --lora-rank 16 --save runs/mine

--model chooses and prints whatever is not given. A run file has the flags as
its keys, as in `lora_rank: 16`, and flags on the command line win over it.
"""
_FIRST_FLAGS = (
    *("model", "data_path", "sft", "save", "lora_rank", "train_epochs", "train_iters", "lr", "seq_length"),
    *("global_batch_size", "nproc_per_node", "dry_run"),
)
_MEGATRON = "Flags have Megatron-LM's names, meanings and defaults. Its flags that only tune speed are accepted too."
_WIDTH = 100


def help_text(topics: Topics, topic: str | None) -> str:
    """Return the first page of the help, or that of one `topic`, which may be "all"."""
    if topic is None:
        by_name = {action.dest: action for group in topics.values() for action in group._group_actions}
        first = _listing("A first run", [by_name[name] for name in _FIRST_FLAGS])
        listed = "".join(f"  {name:16}{group.title}\n" for name, group in topics.items())
        return f"{_OPENING}\n{first}\nThe other flags, with --help TOPIC or --help all:\n{listed}\n{_MEGATRON}"
    if topic != "all" and topic not in topics:
        raise ConfigError(f"--help has no topic {topic!r}.{did_you_mean(topic, topics)} They are {', '.join(topics)}.")
    shown = topics.values() if topic == "all" else [topics[topic]]
    return "\n".join(_listing(group.title, group._group_actions) for group in shown).rstrip()


def _listing(title: str | None, actions: Iterable[argparse.Action]) -> str:
    formatter = argparse.HelpFormatter("", max_help_position=30, width=_WIDTH)
    formatter.start_section(title)
    formatter.add_arguments(actions)
    formatter.end_section()
    return formatter.format_help()


def reference_page(topics: Topics) -> str:
    """Return docs/reference/flags.md."""
    lines = [
        "# The flags of `megasp train`",
        "",
        "`python -m tools.flag_reference` writes this page from the flags' declarations. `megasp train --help TOPIC`",
        "prints one of its sections. Each flag is also a key of a [run file](run-files.md), and",
        "[Megatron's other flags](megatron.md) have a page of their own.",
    ]
    for name, group in topics.items():
        lines += ["", f"## {group.title}", "", f"The topic is `{name}`.", "", "| Flag | Meaning |", "|---|---|"]
        lines += [_row(action) for action in group._group_actions]
    return "\n".join([*lines, ""])


def _row(action: argparse.Action) -> str:
    takes = "|".join(action.choices) if action.choices else str(action.metavar or "") + "..." * (action.nargs == "+")
    forms = ", ".join(f"`{f'{flag} {takes}'.strip()}`" for flag in action.option_strings)
    cells = forms, (action.help or "").replace("%%", "%")
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
