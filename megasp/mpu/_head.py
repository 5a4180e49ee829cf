"""The output head, fused with the loss and with its own backward pass, a piece of the tokens at a time."""

import torch
from torch import Tensor

from megasp.kernels._provider import Kernels
from megasp.layout._loads import piece_tokens
from megasp.layout._split import Ranges, split
from megasp.mpu._functions import gather_tokens, sum_tokens
from megasp.mpu._group import Group, rows
from megasp.mpu._loss import score
from megasp.mpu._weight_gradients import count_term

_ROW_ALIGNMENT = 64  # Elements. Tensor cores need 16-bit rows to start aligned, whatever the vocabulary's size.


def head_losses(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    first: int,
    group: Group,
    tokens: Ranges | None,
    kernels: Kernels,
    scale: float,
) -> tuple[Tensor, Tensor | None]:
    """[s/t, b, h] -> the losses [s, b], and the gradient for `x` of `scale` times their sum, if `x` needs one.

    The weight's gradient is added to its `main_grad`. Its rows start at id `first`.
    """
    training, x, matrix = x.requires_grad, x.detach(), weight.detach()
    whole = gather_tokens(x, group, tokens).wait()
    inputs, targets = whole.flatten(0, 1), labels.flatten()
    # Each piece is an exchange, so all ranks must cut alike. A group that talks through the host may hold a CPU.
    on_gpus = x.is_cuda and (group.size == 1 or group.prefers_collectives)
    pieces = split(len(inputs), -(-len(inputs) // piece_tokens(x.shape[-1], on_gpus)), _ROW_ALIGNMENT if on_gpus else 1)
    padding = -len(matrix) % _ROW_ALIGNMENT if x.element_size() == 2 else 0
    products, softmax, losses, gathered = kernels.head_products, kernels.softmax, [], tokens is not None
    x_grad = torch.empty_like(inputs) if training and not gathered else inputs  # A gathered copy is ours to overwrite.
    for piece in pieces:
        aligned = x.new_empty(len(piece), len(matrix) + padding)[:, : len(matrix)] if padding else None
        logits = products.forward(rows(inputs, piece), matrix, None, aligned)
        loss, scores = score(logits, rows(targets, piece), first, group, softmax)
        losses.append(loss)
        if training:
            scores.gradient(scale, softmax)
            products.add_weight_gradient(weight.main_grad, logits, rows(inputs, piece))  # type: ignore[attr-defined]
            products.backward(logits, matrix, rows(x_grad, piece))
        del aligned, logits, scores  # Before the next piece makes its own.
    if not training:
        return torch.cat(losses).view_as(labels), None
    count_term(weight)
    return torch.cat(losses).view_as(labels), sum_tokens(x_grad.view_as(whole), group, tokens).wait()
