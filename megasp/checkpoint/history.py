"""Defines what a save records of how its run began, so that the run's command, given again, goes on with it."""

from typing import Any, Literal

from pydantic import Field

from megasp.config.base import Section
from megasp.config.model import ModelImpl
from megasp.urls import place


class Origin(Section):
    """A checkpoint or an adapter that a run has loaded from outside its own saves."""

    name: str  # As the flag gave it.
    folder: str  # The absolute path that it led to.
    impl: ModelImpl = "native"  # The implementation that it was opened for, which names its weights.
    fingerprint: int | None = None  # A checksum of some of its values, by which a copy is known.
    run_id: str | None = None  # That of the run which saved it.


class StartFlags(Section):
    """The flags that say where a command starts, without their paths."""

    source: Literal["save", "load", "pretrained_checkpoint", "scratch"]  # It is "save" if --load is also --save.
    finetune: bool = False
    ckpt_step: int | None = None
    no_load_optim: bool = False

    @classmethod
    def of(cls, values: dict[str, Any]) -> "StartFlags":
        """Pick them from the `values` of a `CheckpointConfig`."""
        source: Any = next((name for name in ("load", "pretrained_checkpoint") if values[name]), "scratch")
        if values["load"] and values["save"] and place(values["load"]).resolve() == place(values["save"]).resolve():
            source = "save"
        return cls(source=source, **{name: values[name] for name in cls.model_fields if name != "source"})

    @property
    def acting_once(self) -> list[str]:
        """The names of the given flags that act only at the command's first start."""
        return list(self.model_dump(exclude={"source"}, exclude_defaults=True))


class Command(Section):
    """What tells one start's command from another's, beyond the values that a save holds anyway."""

    start: StartFlags
    given: list[str] = Field(default=[])  # The given flags that a resume would supply from the save, by field name.
    micro_batch_size: int | None = None  # Only if it has decided the global batch size.


class History(Section):
    """Where a run came from. What an earlier format did not record is None."""

    run_id: str | None = None  # Drawn at the run's first start.
    from_scratch: bool = False  # Whether it began from random weights.
    pretrained: Origin | None = None  # Otherwise, the weights that it began from.
    adapter: Origin | None = None  # The --lora-load that it began from.
    loaded: Origin | None = None  # What the first start in this --save loaded: `pretrained`, or another folder's save.
    first_command: Command | None = None  # Of that start.
    last_command: Command | None = None
