"""The search: draft many pipelines by a quick estimate, then simulate and tune the most promising."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import permutations, product

from megasp.config.base import ConfigError
from megasp.config.layout_file import ContextMode
from megasp.layout.split import split
from megasp.planner.drafts import Candidate, Draft, draft
from megasp.planner.plans import Plan, Problem
from megasp.planner.shapes import Pool, StageShape, cut, divisors, every_staging, inner_sizes, size_of, uniform
from megasp.planner.tuning import tune

_SMALL = 4  # Up to this many devices, every pipeline is drafted.
_ENOUGH_TOKENS = 8192  # In a larger cluster, more than this at a time make a replica's products no faster.
_LEAST_CONTEXT = 2048  # Tokens that a context rank keeps there.
_MOST_STAGES = 64
_PASSES = 80_000

Staging = tuple[StageShape, ...]


class Search:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._pool: Pool = tuple((name, type.number) for name, type in problem.cluster.items())
        self._small = size_of(self._pool) <= _SMALL
        self._candidate = cache(problem.candidate)
        self._drafts: dict[tuple[Staging, int, bool], Draft | None] = {}

    def best(self, count: int) -> list[Plan]:
        """Up to `count` plans that differ in their stages, the best first. If none fits, the nearest come first."""
        if self._small:
            for staging, samples in product(every_staging(self._pool), self._batch_sizes()):
                self._draft(staging, samples)
        else:
            # A node that is not full may want other sizes than the full ones.
            partial = {name: type.number % type.per_node for name, type in self._problem.cluster.items()}
            by_nodes = tuple(
                ((name, n),) for name, count in self._pool for n in (count - partial[name], partial[name]) if n
            )
            groupings = {tuple((own,) for own in self._pool), by_nodes, (self._pool,)}
            for pools, samples in product(sorted(groupings), self._batch_sizes()):
                self._descend(pools, samples)
        drafts = [own for own in self._drafts.values() if own and not own.fixed]
        if not drafts:
            raise ConfigError("No stage can be made of these devices: the model has too little to share out.")
        return tune(self._problem, drafts, count, _PASSES)

    def best_uniform(self) -> Plan | None:
        """With equal stages, layers and shares, on all the devices."""
        total, drafts = size_of(self._pool), []
        for stages, size in product(self._stage_counts(total), self._inner_sizes(self._pool)):
            if (
                total % stages == 0
                and stages <= self._problem.model.num_layers
                and (own := uniform(self._pool, stages, *size))
            ):
                batch, dp = self._problem.batch, own[0].dp
                sizes = [
                    dp * n
                    for n in range(1, -(-batch // dp) + 1)
                    if self._small or (n.bit_count() == 1 and n <= self._most_samples(1))
                ]
                drafts += [self._draft(own, samples, fixed=True) for samples in sizes]
        return next(iter(tune(self._problem, list(filter(None, drafts)), 1, _PASSES // 4)), None)

    def _draft(self, staging: Staging, samples: int, fixed: bool = False) -> Draft | None:
        key, layers = (staging, samples, fixed), self._problem.model.num_layers
        if key not in self._drafts:
            self._drafts[key] = None
            if (
                0 < len(staging) <= layers + 2
                and samples % staging[0].dp == 0
                and (stages := self._stages(staging, samples))
            ):
                counts = [len(part) for part in split(layers, len(stages))] if fixed else None
                self._drafts[key] = draft(
                    stages, self._problem.workload(samples), -(-self._problem.batch // samples), counts
                )
        return self._drafts[key]

    def _stages(self, staging: Staging, samples: int) -> list[Candidate]:
        stages = [self._candidate(shape, samples) if shape.dp <= samples else None for shape in staging]
        return [stage for stage in stages if stage] if all(stages) else []

    def _batch_sizes(self) -> list[int]:
        """Micro-batches that divide the step, and those that the devices can share evenly or by speed."""
        batch, speeds = self._problem.batch, self._problem.speeds
        weighted = sum(count * round(speeds[name] / min(speeds.values())) for name, count in self._pool)
        counts = {weighted, size_of(self._pool), *(count for _, count in self._pool)}
        odd = {count // (count & -count) for count in counts}
        sizes = {
            *divisors(batch),
            *(n << shift for n in odd for shift in range(batch.bit_length()) if n << shift < 2 * batch),
        }
        return sorted(sizes)

    def _most_samples(self, types: int) -> int:
        """For each replica of a stage on average. Unlike replicas need a few to share them by speed."""
        return max(2 * types, min(_ENOUGH_TOKENS // self._problem.seq_length, 16))

    def _stage_counts(self, devices: int) -> list[int]:
        most = min(devices, self._problem.model.num_layers, _MOST_STAGES)
        return [n for n in range(1, most + 1) if n <= 4 or devices % n == 0]

    def _inner_sizes(self, pool: Pool) -> list[tuple[int, int, ContextMode]]:
        if self._small:
            return list(inner_sizes(divisors(size_of(pool)), divisors(size_of(pool))))
        node = math.gcd(*(min(self._problem.cluster[name].per_node, count) for name, count in pool))
        tps = {*divisors(node), *(n for n in (2, 4, 8) if n < node or node < 4)}  # Across nodes only if they are tiny.
        most = max(self._problem.seq_length // _LEAST_CONTEXT, 1)
        cps = {*(1 << shift for shift in range(most.bit_length())), *(n for n in divisors(node) if n <= most)}
        return list(inner_sizes(sorted(tps), sorted(cps)))

    def _choices(self, pool: Pool, samples: int) -> list[Staging]:
        """The ways to cut `pool` into stages, without those that are both slower and fuller than another."""
        choices: list[Staging] = []
        for stages in self._stage_counts(min(count for _, count in pool)):
            rated = []
            for size in self._inner_sizes(pool):
                staging = cut(pool, stages, *size)
                if (
                    staging
                    and samples <= self._most_samples(len(pool)) * staging[-1].dp
                    and (own := self._stages(staging, samples))
                ):
                    layers = -(-self._problem.model.num_layers // stages)
                    seconds = -(-self._problem.batch // samples) * layers * own[-1].layer_seconds[0]
                    fill = own[-1].fill("none", layers, False, False, layers * stages, stages)
                    rated.append((seconds + own[-1].times.finish(layers, 0), fill, staging))
            leanest = math.inf
            for _, fill, staging in sorted(rated):
                if fill < 0.98 * leanest or samples % choices[-1][0].dp:
                    choices.append(staging)
                    leanest = min(fill, leanest)
        return choices

    def _descend(self, pools: Sequence[Pool], samples: int) -> None:
        """Change one pool's stages at a time, or the pools' order, for as long as the estimate improves."""
        choices = [self._choices(pool, samples) for pool in pools]
        if not any(choices):
            return

        def score(parts: Iterable[Staging], order: Sequence[int]) -> tuple[float, float]:
            own = list(parts)
            found = self._draft(tuple(shape for index in order for shape in own[index]), samples)
            return found.score if found else (math.inf, math.inf)

        def neighbours(parts: list[Staging], order: tuple[int, ...]) -> Iterator[tuple[list[Staging], tuple[int, ...]]]:
            for index, own in enumerate(choices):  # An empty choice leaves the pool idle.
                yield from (([*parts[:index], choice, *parts[index + 1 :]], order) for choice in [*own, ()])
            for index, place in permutations(range(len(order)), 2):
                rest = order[:index] + order[index + 1 :]
                yield parts, (*rest[:place], order[index], *rest[place:])
            yield parts, order[::-1]

        state = [own[0] if own else () for own in choices], tuple(range(len(pools)))
        while score(*(best := min(neighbours(*state), key=lambda pair: score(*pair)))) < score(*state):
            state = best
