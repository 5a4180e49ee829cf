"""Defines the layout file that `--hetero-config` names. docs/reference/layouts.md describes each key."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from megasp.config.base import did_you_mean
from megasp.config.files.yaml_files import Amount, Count, Keys, Name

ScheduleName = Literal["1f1b", "interleaved", "zero-bubble", "zbv"]
RecomputeKind = Literal["none", "selective", "full"]
ContextMode = Literal["ulysses", "ring"]
ShardingStrategy = Literal["optim", "optim_grads", "optim_grads_params"]  # ZeRO-1, ZeRO-2 and ZeRO-3.
DeviceKind = Literal["cpu", "cuda"]
Shares = Annotated[list[Amount], Field(min_length=1)]

NVLINK_GPUS = 8  # As on an HGX board. NCCL's buffers are largest there.


class DeviceSpec(Keys):
    """One device type under `devices`."""

    kind: DeviceKind | None = None  # None follows --device.
    match: Name | None = None  # Part of the device's name.
    speed: Amount | None = None  # In any unit that all types share.
    memory_gb: Amount | None = None
    nvlink_gpus: Count | None = None  # How many of them NVLink joins. None is `NVLINK_GPUS`.


class StageSpec(Keys):
    """One pipeline stage as the user wrote it. A None is filled in from the flags or by balancing."""

    device: Annotated[list[Name], Field(min_length=1)] | None = None  # One type for all ranks, or one for each.
    tp: Count = 1
    cp: Count = 1
    dp: Count | None = None
    ep: Count | None = None
    layers: int | None = Field(default=None, ge=0, strict=True)
    chunks: list[Annotated[int, Field(ge=0, strict=True)]] | None = Field(default=None, min_length=1)
    sequence_parallel: bool | None = None
    cp_mode: ContextMode | None = None
    recompute: RecomputeKind | None = None
    fp8: bool | None = None
    tp_shares: Shares | None = None
    cp_shares: Shares | None = None
    dp_shares: Shares | None = None
    ep_shares: Shares | None = None
    head_share: Amount | None = None  # Of the output head's rows, relative to the other stages that give one.
    sharding: ShardingStrategy | None = None
    state_shares: Shares | None = None  # One for each DP rank, or for each CP rank of each.
    optimizer_instances: Count | None = None
    offload: bool | float | None = None  # A number is the fraction of the optimizer's state.

    @field_validator("device", mode="before")
    @classmethod
    def _single_type_as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int) else value

    @field_validator("offload", mode="before")
    @classmethod
    def _switch_or_fraction(cls, value: Any) -> Any:
        if value is not None and not (isinstance(value, int | float) and 0 <= value <= 1):
            raise ValueError(f"give true, false or a fraction from 0 to 1, not {value!r}.")
        return value if value is None or isinstance(value, bool) else float(value)


class Predicted(Keys):
    """The planner's figures. Training ignores them."""

    step_seconds: Amount | None = None
    peak_memory_bytes: int | list[int] | None = None


class LayoutFile(Keys):
    """A whole layout file. FlagScale's options are translated into this form too."""

    version: Literal[1] = 1
    devices: dict[Name, DeviceSpec] = Field(default={})
    stages: list[StageSpec] = Field(min_length=1)
    pipeline_schedule: ScheduleName | None = None
    micro_batch_size: Count | None = None
    predicted: Predicted | None = None

    @model_validator(mode="after")
    def _check(self) -> "LayoutFile":
        for index, stage in enumerate(self.stages):
            for name in stage.device or ():
                if self.devices and name not in self.devices:
                    raise ValueError(
                        f"stages[{index}].device names {name!r}, but `devices` has only {', '.join(self.devices)}."
                        f"{did_you_mean(name, self.devices)}"
                    )
        without_speed = [name for name, device in self.devices.items() if device.speed is None]
        if 0 < len(without_speed) < len(self.devices):
            raise ValueError(
                f"devices.{without_speed[0]} has no `speed`, but another type has. Give it for all or for none."
            )
        return self
