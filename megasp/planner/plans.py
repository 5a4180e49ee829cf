"""What is to be planned, and a plan: a layout file with its prediction."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

from megasp.config.base import ConfigError
from megasp.config.layout_file import DeviceSpec, LayoutFile, StageSpec
from megasp.config.model import ModelConfig
from megasp.config.parallel import ParallelConfig
from megasp.layout.costs import Workload
from megasp.layout.request import Request
from megasp.layout.resolve import check_work, resolve_batch, resolve_ranks, with_layers
from megasp.layout.stages import Layout, Stage
from megasp.pipeline.plan import Pipeline, plan_pipeline
from megasp.planner.cluster import Cluster
from megasp.planner.drafts import Candidate
from megasp.planner.predict import Prediction, StageTimes, predict
from megasp.planner.shapes import StageShape

_NO_FLAGS = ParallelConfig()


def devices_of(stages: Sequence[Stage]) -> Counter[str]:
    return Counter(str(stage.device_of(rank).type) for stage in stages for rank in stage.ranks)


class Plan(NamedTuple):
    file: LayoutFile
    pipeline: Pipeline
    micro_batches: int
    prediction: Prediction


@dataclass(frozen=True)
class Problem:
    model: ModelConfig
    seq_length: int
    batch: int
    element_bytes: int
    cluster: Cluster

    def workload(self, samples: int) -> Workload:
        return self._workloads(samples)

    @cached_property
    def _workloads(self) -> Callable[[int], Workload]:
        """One for each size, since a workload remembers its stages' loads."""
        return cache(partial(Workload, self.model, self.seq_length, element_bytes=self.element_bytes))

    @cached_property
    def speeds(self) -> dict[str, float]:
        """Each type's speed on one layer, over the slowest type's."""
        seconds = {}
        for name in self.cluster:
            (stage,) = resolve_ranks([StageSpec(device=[name])], None, _NO_FLAGS).stages
            seconds[name] = sum(StageTimes(stage, self.workload(2), self.cluster).layer[:3])
        return {name: round(max(seconds.values()) / own, 2) for name, own in seconds.items()}

    @cached_property
    def devices(self) -> dict[str, DeviceSpec]:
        """As the layout file has them."""
        return {
            name: DeviceSpec(kind=type.kind, match=type.match, speed=self.speeds[name], memory_gb=type.memory_gb)
            for name, type in self.cluster.items()
        }

    def candidate(self, shape: StageShape, samples: int) -> Candidate | None:
        """None if it would leave a rank without work."""
        spec = shape.spec(self.speeds, samples, self.model.num_attention_heads)
        layout = with_layers(resolve_ranks([spec], None, _NO_FLAGS, self.devices), [0], [1])
        try:
            check_work(layout, self.model, self.seq_length)
        except ConfigError:
            return None
        workload = self.workload(samples)
        return Candidate(shape, spec, StageTimes(layout.stages[0], workload, self.cluster), workload)

    def written(self, specs: Sequence[StageSpec], pipeline: Pipeline) -> LayoutFile:
        """The file that makes the engine build `pipeline`."""
        stages, some_fp8 = [], any(type.fp8 for type in self.cluster.values())
        for spec, stage in zip(specs, pipeline.layout.stages, strict=True):
            chunks = [len(chunk.layers) for chunk in stage.chunks]
            lacks_fp8 = some_fp8 and not all(self.cluster[name].fp8 for name in spec.device or ())
            update = {"layers": sum(chunks), "chunks": chunks if len(chunks) > 1 else None}
            stages.append(
                spec.model_copy(
                    update=update | {"recompute": stage.recompute.kind, "fp8": False if lacks_fp8 else None}
                )
            )
        used = {name: spec for name, spec in self.devices.items() if any(name in (s.device or ()) for s in stages)}
        size = pipeline.workload.samples // pipeline.layout.stages[0].dp
        return LayoutFile(devices=used, stages=stages, pipeline_schedule=pipeline.schedule, micro_batch_size=size)

    def judge(self, request: Request, config: ParallelConfig = _NO_FLAGS, micro_batch_size: int | None = None) -> Plan:
        """Predict what the engine makes of `request`."""
        names = [name for stage in request.file.stages for name in stage.device or [""]]
        if unknown := [name for name in names if name not in self.cluster and (name or len(self.cluster) > 1)]:
            fault = f"a stage on {unknown[0]}" if unknown[0] else "a stage with no `device`"
            raise ConfigError(f"The layout has {fault}, but the cluster's types are {', '.join(self.cluster)}.")
        counts = Counter({name: type.number for name, type in self.cluster.items()})
        least = resolve_ranks(request.file.stages, None, config).world_size
        fills = not any(stage.dp for stage in request.file.stages) and counts.total() % least == 0
        ranks, samples = resolve_batch(request, config, counts.total() if fills else None, micro_batch_size)
        micro_batches = -(-self.batch // samples)
        pipeline = plan_pipeline(request, config, ranks, self.workload(samples), micro_batches)
        engines = pipeline.timeline(micro_batches)
        # The cluster knows each device's memory and kind, which the layout may not say.
        specs = [spec.model_copy(update={"device": spec.device or list(self.cluster)}) for spec in request.file.stages]
        known = resolve_ranks(specs, ranks.world_size, config, self.devices).stages
        stages = tuple(
            replace(own, chunks=stage.chunks) for own, stage in zip(known, pipeline.layout.stages, strict=True)
        )
        for name in devices_of(stages) - counts:
            raise ConfigError(
                f"The layout needs {devices_of(stages)[name]} of {name}, but the cluster has {counts[name]}."
            )
        pipeline = replace(pipeline, layout=Layout(stages))
        times = [StageTimes(stage, pipeline.workload, self.cluster) for stage in stages]
        return Plan(request.file, pipeline, micro_batches, predict(pipeline, times, micro_batches, engines))
