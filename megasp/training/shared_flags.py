"""Decisions that all ranks take alike, at no cost of their own."""

from collections.abc import Callable, Sequence

from torch import Tensor


class SharedFlags:
    """Yes-or-no questions, whose votes ride on the all-reduce of a loss. One rank's yes carries a question.

    All ranks must add the same questions in the same order.
    """

    def __init__(self) -> None:
        self.questions: dict[str, Callable[[], object]] = {}

    def votes(self, like: Tensor) -> Tensor:
        """This rank's, as a vector of the type of `like`. They are filled in, since an upload could wait."""
        votes = like.new_zeros(len(self.questions))
        for index, ask in enumerate(self.questions.values()):
            if ask():
                votes[index].fill_(1)
        return votes

    def carried(self, counts: Sequence[float]) -> frozenset[str]:
        """`counts` are the sums of all ranks' votes."""
        return frozenset(name for name, count in zip(self.questions, counts, strict=True) if round(count))
