"""A linear's weight gradient: added in place, at once or when the pipeline has time for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from megasp.kernels._products import Products


class Backlog:
    """Products that were put off. Each keeps its linear's input and output gradient alive."""

    def __init__(self) -> None:
        self._held: list[Callable[[], None]] | None = None

    @contextmanager
    def holding(self, products: list[Callable[[], None]]) -> Iterator[None]:
        """Append the products of a backward pass to `products`, in place of running them."""
        self._held = products
        try:
            yield
        finally:
            self._held = None

    def submit(self, product: Callable[[], None]) -> None:
        if self._held is None:
            product()
        else:
            self._held.append(product)


def weight_gradient(weight: Tensor, grad: Tensor, x: Tensor, products: Products) -> Tensor | None:
    """Add into `weight.main_grad`, through `weight.backlog`. Without those, the gradient goes to autograd."""
    if not weight.requires_grad:
        return None
    grad, x = grad.reshape(-1, grad.shape[-1]), x.reshape(-1, x.shape[-1])
    if not hasattr(weight, "main_grad"):
        return grad.T @ x
    x = x.detach()

    def product() -> None:
        products.add_weight_gradient(weight.main_grad, grad, x)
        count_term(weight)

    getattr(weight, "backlog", Backlog()).submit(product)
    return None


def count_term(weight: Tensor) -> None:
    """Say that one more term has been added to `weight.main_grad`, if `weight.on_term` listens."""
    if on_term := getattr(weight, "on_term", None):
        on_term()
