"""One question to all processes and one answer, through a store, before any process group exists."""

import json
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from megasp.config.base import ConfigError
from megasp.mpu.context import launched_world_size


def launcher_store(timeout: timedelta) -> tuple[dist.Store, int]:
    """torchrun's store, and this process's number."""
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store(), dist.get_rank()
    if launched_world_size() == 1:
        return dist.HashStore(), 0
    store, index, _ = next(dist.rendezvous("env://", timeout=timeout))
    return store, index


def gather_and_decide(
    store: dist.Store,
    index: int,
    count: int,
    card: Any,
    decide: Callable[[list[Any]], Any],
    timeout: timedelta,
    apart: bool = False,
) -> tuple[Any, dist.Store]:
    """Process 0 calls `decide` on all the cards. Every process gets its result, or raises its `ConfigError`.

    With `apart`, the result is a list, and each process gets only its own item.

    torchrun's store outlives a restart, and nodes do not agree on how many there have been. So each process makes up
    a name, and process 0 answers to that name with its own. The returned store holds only this attempt's keys.
    """
    name = uuid.uuid4().hex
    if index:
        store.set(f"megasp/hello/{index}", name)
        try:
            store.wait([f"megasp/answer/{name}"], timeout)
            fresh = dist.PrefixStore(store.get(f"megasp/answer/{name}").decode(), store)
            fresh.set(f"card/{index}", json.dumps(card))
            fresh.wait([f"verdict/{index}"], 2 * timeout)
            verdict = json.loads(fresh.get(f"verdict/{index}"))
            fresh.add("heard", 1)
        except RuntimeError:
            raise ConfigError("The first node did not answer at start-up. See its log for the cause.") from None
    else:
        fresh = dist.PrefixStore(name, store)
        try:
            result = decide([json.loads(json.dumps(card)), *_cards(store, fresh, name, count, timeout)])
            verdict, *others = ({"result": own} for own in (result if apart else [result] * count))
        except ConfigError as error:
            verdict, *others = [{"error": str(error)}] * count
        for other, theirs in enumerate(others, 1):
            fresh.set(f"verdict/{other}", json.dumps(theirs))
        deadline = time.monotonic() + 5
        while "error" in verdict and fresh.add("heard", 0) < count - 1 and time.monotonic() < deadline:
            time.sleep(0.01)  # The store may end with this node.
    if "error" in verdict:
        raise ConfigError(verdict["error"])
    return verdict["result"], fresh


def _cards(store: dist.Store, fresh: dist.Store, name: str, count: int, timeout: timedelta) -> list[Any]:
    missing, deadline = list(range(1, count)), time.monotonic() + timeout.total_seconds()
    while missing := [index for index in missing if not fresh.check([f"card/{index}"])]:
        if time.monotonic() > deadline:
            raise ConfigError(
                f"{len(missing)} of {count} processes did not arrive, the first of them torchrun's rank {missing[0]}. "
                "See that node's log, or raise --distributed-timeout-minutes."
            )
        for index in missing:
            if store.check([f"megasp/hello/{index}"]):
                store.set(f"megasp/answer/{store.get(f'megasp/hello/{index}').decode()}", name)
        time.sleep(0.01)
    return [json.loads(fresh.get(f"card/{index}")) for index in range(1, count)]
