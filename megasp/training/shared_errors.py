"""Start-up errors that only some ranks meet. All must raise them, or a script that catches one would hang."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megasp.errors import ConfigError, DamagedCheckpointError
from megasp.mpu.context import ParallelContext


@contextmanager
def errors_on_all_ranks(context: ParallelContext) -> Iterator[None]:
    """If the body raises a `ConfigError` on any rank, all raise the first rank's. The body must not communicate."""
    if context.world.size == 1:
        yield
        return
    own = None
    try:
        yield
    except ConfigError as error:
        own = error
    failures = context.world.all_reduce(torch.tensor([float(own is not None)], device=context.device)).wait()
    if not round(failures.item()):
        return
    report = None
    if own is not None:
        report = {"fault": own.fault} if isinstance(own, DamagedCheckpointError) else {"message": str(own)}
    first = next(filter(None, context.world.all_gather_json(report, context.device)))
    if "fault" in first:
        raise DamagedCheckpointError(first["fault"]) from own
    raise ConfigError(first["message"]) from own
