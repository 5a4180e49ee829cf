"""The output head, fused with the loss and with its own backward pass, a piece of the tokens at a time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from megasp.kernels._products import add_product
from megasp.layout._split import Ranges, split
from megasp.mpu._group import Group, rows
from megasp.mpu._loss import CrossEntropy
from megasp.mpu._weight_gradients import count_term

_PIECE_TOKENS = 256


def head_losses(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    first: int,
    group: Group,
    tokens: Ranges | None,
    softmax: Callable[[Tensor], tuple[Tensor, Tensor]],
    scale: float,
) -> tuple[Tensor, Tensor | None]:
    """[s/t, b, h] -> the losses [s, b], and the gradient for `x` of `scale` times their sum, if `x` needs one.

    The weight's gradient is added to its `main_grad`. Its rows start at id `first`.
    """
    training, x, matrix = x.requires_grad, x.detach(), weight.detach()
    whole = x if tokens is None else group.all_gather(x, tokens).wait()
    inputs, targets = whole.flatten(0, 1), labels.flatten()
    # Each piece reads the weight twice and adds to its gradient, which takes many tokens to repay.
    pieces = split(len(inputs), -(-len(inputs) // max(_PIECE_TOKENS, x.shape[-1] // 4)))
    losses, x_grad = [], torch.empty_like(inputs)
    weight_term: Callable[[], None] | None = None
    for piece in pieces:
        if weight_term:
            weight_term()
            weight_term = None  # That frees the last piece before this one is made.
        logits = (rows(inputs, piece) @ matrix.T).requires_grad_(training)
        loss = CrossEntropy.apply(logits, rows(targets, piece), first, group, softmax)
        losses.append(loss.detach())
        if training:
            (logits,) = torch.autograd.grad(loss, logits, torch.full_like(loss, scale))
            torch.mm(logits, matrix, out=rows(x_grad, piece))
            weight_term = partial(add_product, weight.main_grad, logits.T, rows(inputs, piece))  # type: ignore[attr-defined]
        del logits, loss
    if weight_term is None:
        return torch.cat(losses).view_as(labels), None
    x_grad = x_grad.view_as(whole)
    summing = group.all_reduce(x_grad) if tokens is None else group.reduce_scatter(x_grad, tokens)
    weight_term()  # The last one runs behind the sum.
    count_term(weight)
    return torch.cat(losses).view_as(labels), summing.wait()
