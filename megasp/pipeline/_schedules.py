"""Schedules are data: a pure function gives each stage its list of actions."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Forward:
    micro_batch: int


@dataclass(frozen=True)
class Backward:
    micro_batch: int


@dataclass(frozen=True)
class Weights:
    """The linears' weight gradients. Where a list has this action, its `Backward` leaves them out."""

    micro_batch: int


Compute = Forward | Backward


@dataclass(frozen=True)
class Exchange:
    """One batch of transfers with a neighbour: the result of `send` leaves, the input of `receive` arrives."""

    peer: int
    send: Compute | None = None
    receive: Compute | None = None


Action = Compute | Weights | Exchange


def one_f_one_b(stage: int, stages: int, micro_batches: int) -> list[Action]:
    """Each stage runs ahead by one forward pass for each later stage, then alternates.

    stage 0   F0 F1 F2       B0 F3 B1    B2    B3
    stage 1      F0 F1    B0 F2 B1 F3 B2    B3
    stage 2         F0 B0 F1 B1 F2 B2 F3 B3

    A backward pass sends its input gradient first, and computes its weight gradients while that travels.
    """
    lead = stages - stage - 1
    order: list[Compute] = []
    for step in range(micro_batches + lead):
        if step < micro_batches:
            order.append(Forward(step))
        if step >= lead:
            order.append(Backward(step - lead))
    actions: list[Action] = []
    for action in _with_exchanges(order, stage, stages):
        actions.append(action)
        if isinstance(action, Exchange) and isinstance(action.send, Backward):
            actions.append(Weights(action.send.micro_batch))
    return actions


def forward_only(stage: int, stages: int, micro_batches: int) -> list[Action]:
    return _with_exchanges([Forward(index) for index in range(micro_batches)], stage, stages)


def _with_exchanges(order: list[Compute], stage: int, stages: int) -> list[Action]:
    """Receive before each computation and send after it.

    A send and the next receive share a batch when they have the same peer. Apart, both neighbours would
    send first, and on NCCL a send waits for its receive.
    """
    actions: list[Action] = []
    for compute in order:
        direction = 1 if isinstance(compute, Forward) else -1
        source, target = stage - direction, stage + direction
        if 0 <= source < stages:
            previous = actions[-1] if actions else None
            if isinstance(previous, Exchange) and previous.peer == source:
                actions[-1] = Exchange(source, previous.send, compute)
            else:
                actions.append(Exchange(source, receive=compute))
        actions.append(compute)
        if 0 <= target < stages:
            actions.append(Exchange(target, send=compute))
    return actions
