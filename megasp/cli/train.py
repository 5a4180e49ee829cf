"""The training command."""

import warnings
from collections.abc import Sequence

import torch.distributed as dist

from megasp.config.base import ConfigError
from megasp.config.train_flags import parse
from megasp.mpu.context import launched_world_size
from megasp.training.cuda import configure_cuda, prefer_flash_attention_3
from megasp.training.job import Job, prepare_job
from megasp.training.loop import train
from megasp.training.providers import check_fp8_stages
from megasp.training.rendezvous import refusing_together, rendezvous
from megasp.training.summary import shortfall, summary
from megasp.training.verify import verify


def job_from(argv: Sequence[str]) -> Job:
    options, model_flags = parse(argv)
    job = prepare_job(options, model_flags, options.run.world_size if options.run.dry_run else launched_world_size())
    check_fp8_stages(options.device, job.layout)
    return job


def run(argv: Sequence[str]) -> None:
    configure_cuda()
    with refusing_together():
        job = job_from(argv)
    if job.options.run.dry_run:
        print(summary(job))
        if fault := shortfall(job):
            raise ConfigError(fault)
        return
    if fault := shortfall(job):  # It is an estimate, so a run that was asked for gets its try.
        warnings.warn(fault, stacklevel=1)
    joined = dist.is_initialized()
    context = rendezvous(job)
    if context.device.type == "cuda" and not job.model.attention_dropout:
        prefer_flash_attention_3(context.device)
    (verify if job.options.device.verify else train)(job, context)
    if dist.is_initialized() and not joined:
        dist.destroy_process_group()
