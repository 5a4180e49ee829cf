"""TensorBoard and Weights & Biases. Curves have Megatron's names, so that old and new runs share their charts."""

from typing import Any

from megasp.checkpoint._checkpoint import Progress
from megasp.training._job import Job


class Boards:
    """Those that the flags ask for. Only one rank makes this."""

    def __init__(self, job: Job) -> None:
        config = job.options.boards
        self._tensorboard: Any = None
        self._wandb: Any = None
        if config.tensorboard_dir:
            from torch.utils.tensorboard import SummaryWriter

            self._tensorboard = SummaryWriter(config.tensorboard_dir, max_queue=1000, flush_secs=10)
        if config.wandb_project:
            import wandb

            folder = config.wandb_save_dir or job.options.checkpoint.save
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
            # A run's steps cannot go back, as they do after a crash. So each start is a run, and they form a group.
            self._wandb = wandb.init(
                dir=folder,
                project=config.wandb_project,
                entity=config.wandb_entity,
                name=config.wandb_exp_name,
                group=config.wandb_exp_name,
                config={"model": job.model.model_dump(mode="json"), **job.options.model_dump(mode="json")},
            )

    def add(self, progress: Progress, values: dict[str, float]) -> None:
        if self._tensorboard:
            for name, value in values.items():
                self._tensorboard.add_scalar(name, value, progress.iteration)
                self._tensorboard.add_scalar(f"{name} vs samples", value, progress.consumed_samples)
        if self._wandb:
            self._wandb.log(values | {"samples vs steps": progress.consumed_samples}, progress.iteration)

    def close(self, failed: bool) -> None:
        if self._tensorboard:
            self._tensorboard.close()
        if self._wandb:
            self._wandb.finish(exit_code=int(failed))
