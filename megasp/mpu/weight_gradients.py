"""A linear's weight gradient: added in place, at once or when the pipeline has time for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from megasp.kernels.gemm import LinearGemms

WeightGradJob = Callable[[], None]


class WeightGradStore:
    """LinearGemms that were put off. Each keeps its linear's input and output gradient alive."""

    def __init__(self) -> None:
        self._in_pass = False
        self._held: list[WeightGradJob] | None = None
        self._postponed: WeightGradJob | None = None

    @contextmanager
    def backward_pass(self, held: list[WeightGradJob] | None) -> Iterator[None]:
        """The pass's products have run when it ends. Given `held`, they are appended to that instead."""
        self._in_pass, self._held = True, held
        try:
            yield
            self.run_postponed()
        finally:
            self._in_pass, self._held, self._postponed = False, None, None

    def submit(self, job: WeightGradJob, postpone: bool = False) -> None:
        """With `postpone`, it waits for `run_postponed`, which the next transfer calls to have something to overlap."""
        if self._held is not None:
            self._held.append(job)
        elif postpone and self._in_pass:
            self.run_postponed()
            self._postponed = job
        else:
            job()

    def run_postponed(self) -> None:
        job, self._postponed = self._postponed, None
        if job:
            job()


_AT_ONCE = WeightGradStore()  # For weights outside a pipeline. It is never in a pass, so it holds nothing.


def weight_gradient(weight: Tensor, grad: Any, x: Any, gemms: LinearGemms, postpone: bool = False) -> Tensor | None:
    """Add into `weight.main_grad`, through `weight.weight_grad_store`. Without those, the gradient goes to autograd.

    `grad` and `x` are matrices with a row for each token, or their casts by `gemms`.
    """
    if not weight.requires_grad:
        return None
    if not hasattr(weight, "main_grad"):
        return grad.T @ x
    x = x.detach() if isinstance(x, Tensor) else x

    def job() -> None:
        gemms.add_weight_gradient(weight.main_grad, grad, x)
        count_term(weight)

    getattr(weight, "weight_grad_store", _AT_ONCE).submit(job, postpone)
    return None


def run_postponed(weight: Tensor) -> None:
    """Run the product that waits in the backlog that `weight` shares with the others."""
    getattr(weight, "weight_grad_store", _AT_ONCE).run_postponed()


def count_term(weight: Tensor) -> None:
    """Say that one more term has been added to `weight.main_grad`, if `weight.on_term` listens."""
    if on_term := getattr(weight, "on_term", None):
        on_term()
