"""The training command."""

from collections.abc import Sequence

import torch.distributed as dist

from megasp.cli._train_flags import parse
from megasp.mpu._context import launched_world_size
from megasp.training._job import Job, prepare_job
from megasp.training._loop import train
from megasp.training._meeting import meet, refusing_together
from megasp.training._providers import check_fp8_stages
from megasp.training._summary import summary
from megasp.training._verify import verify


def job_from(argv: Sequence[str]) -> Job:
    options, model_flags = parse(argv)
    job = prepare_job(options, model_flags, options.run.world_size if options.run.dry_run else launched_world_size())
    check_fp8_stages(options.device, job.layout)
    return job


def run(argv: Sequence[str]) -> None:
    with refusing_together():
        job = job_from(argv)
    if job.options.run.dry_run:
        print(summary(job))
        return
    joined = dist.is_initialized()
    (verify if job.options.device.verify else train)(job, meet(job))
    if dist.is_initialized() and not joined:
        dist.destroy_process_group()
