"""Blends files of conversations by weight."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol

from megasp.data.chat.encoder import ChatEncoder
from megasp.data.dataset import Dataset, Sample, key_of
from megasp.errors import ConfigError

_LONGEST_EPOCH = 2**28  # Samples. Each rank holds an epoch's order.


class ChatSamples(Dataset, Protocol):
    """A split's samples, of conversations or of preference pairs, and what the log shows of them."""

    name: str

    def describe(self) -> str: ...

    def preview(self, encoder: ChatEncoder) -> str: ...


class ChatBlend:
    """One epoch of `members`, in which each has the share of the samples that its weight gives it, as in Megatron.

    The epoch is the shortest that reads every conversation, so one member is read once and the others repeat. Packing
    has shuffled each member's samples, so those that a last, partial pass takes are a random draw.
    """

    def __init__(self, name: str, members: Sequence[ChatSamples], weights: Sequence[float]) -> None:
        self.name, self._members = name, members
        length = max(len(member) / weight for member, weight in zip(members, weights, strict=True))
        if length > _LONGEST_EPOCH:
            raise ConfigError(
                f"The weights of {name:.200} make an epoch of {length:.3g} samples, and the limit is "
                f"{_LONGEST_EPOCH:,}. Raise the smallest weight, or take a part of its file."
            )
        self._counts = [round(length * weight) for weight in weights]
        self._starts = list(accumulate(self._counts, initial=0))
        self.samples_per_epoch = self._starts[-1]
        self.order_key = key_of(["blend", self._counts, *(member.order_key for member in members)])
        self.tokens_key = key_of([member.tokens_key for member in members])

    def __len__(self) -> int:
        return self.samples_per_epoch

    def __getitem__(self, index: int) -> Sample:
        index %= len(self)
        member = bisect_right(self._starts, index) - 1
        return self._members[member][index - self._starts[member]]

    def describe(self) -> str:
        """Say how often an epoch reads each member, for the log."""
        lines = [
            f"  {member.name:.200} is read {count / len(member):.3g} times: {member.describe()}"
            for member, count in zip(self._members, self._counts, strict=True)
        ]
        return "\n".join([f"a blend with {len(self):,} samples in an epoch", *lines])

    def preview(self, encoder: ChatEncoder) -> str:
        """Show a conversation of the first member."""
        return self._members[0].preview(encoder)
