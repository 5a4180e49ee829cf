"""The ranks of a job find each other."""

from datetime import timedelta

from megasp.mpu._context import ParallelContext, choose_device, connect
from megasp.training._job import Job


def meet(job: Job) -> ParallelContext:
    config = job.options.device
    return connect(job.layout, choose_device(config.device), timedelta(minutes=config.distributed_timeout_minutes))
