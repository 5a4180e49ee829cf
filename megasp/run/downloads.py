"""Lets a node whose cache is full wait for one that is still downloading a run's inputs."""

from contextlib import AbstractContextManager, nullcontext

from megasp.comm.slow_start import waiting_for_all_nodes
from megasp.config.options import Options
from megasp.data.tokens.sources import named_blends
from megasp.urls import Url, place


def waiting_for_downloads(options: Options) -> AbstractContextManager[None]:
    """Return the context in which to prepare a job. If an input is a URL, all nodes leave it together."""
    config = options.checkpoint
    names = [config.model, config.load, config.pretrained_checkpoint, options.finetuning.lora_base]
    names += [word for blend in named_blends(options.data) if blend for word in blend.words]
    downloads = any(isinstance(place(name), Url) for name in names if name) and not options.run.dry_run
    return waiting_for_all_nodes(options.device.timeout) if downloads else nullcontext()
