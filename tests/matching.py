"""What it means for a layout to match one process.

In float64, the loss, the norm before clipping, every reassembled gradient and the weights agree to 1e-10 at
each AdamW step. Every element has exactly one owner, and all its copies are bit-equal.
"""

from dataclasses import replace

import nf4
import pytest
import reference
import torch
from ragged_samples import RandomTrees
from ranks import run_ranks
from support import layout_flags, planned, random_data, save_weights, start_engine, words
from torch.testing import assert_close

from megasp.comm.group import Group
from megasp.layout.boxes import whole, within
from megasp.model.init import initial_weights

TOLERANCE = 1e-10


def assert_matches(folder, flags, stages, *, data=None, steps=3, collectives=False, staged=False, trees=None):
    """`collectives` takes the calls that NCCL would, where gloo is otherwise given sends and receives.

    `staged` sends everything through separate host buffers, as a GPU does on gloo. `trees` is a seed for ragged
    samples that share prefixes, in place of the data.
    """
    argv = [*words(flags, f"--train-iters {steps}"), *(data or random_data(folder)), *layout_flags(folder, stages)]
    job = _with_trees(planned(argv), trees)
    weights = reference.random_weights(job.model_config)
    argv += words("--finetune --load", save_weights(folder / "start", job.model_config, weights))
    results = run_ranks(job.layout.world_size, _train, argv, steps, collectives, staged, trees)
    initial = initial_weights(job.spec, job.options.run.seed)
    factors = {name: param for name, param in job.spec.params.items() if name not in weights}
    weights |= {name: initial(name, whole(param.shape)).double() for name, param in factors.items()}
    weights |= {name: nf4.rounded(weights[name]) for name, param in job.spec.params.items() if param.storage}
    expected = list(reference.train(job, weights, steps))
    for step, (loss, norm, grads, new_weights) in enumerate(expected):
        figures, owned, held = zip(*(result[step] for result in results), strict=True)
        assert all(figure == figures[0] for figure in figures)
        assert figures[0] == pytest.approx([loss, norm], rel=TOLERANCE, abs=TOLERANCE)
        assert_close(assemble(grads, owned, copies=False), grads, rtol=TOLERANCE, atol=TOLERANCE)
        if held[0] is not None:
            assert_close(assemble(grads, held, copies=True), new_weights, rtol=TOLERANCE, atol=TOLERANCE)
    return expected


def assemble(like, pieces_by_rank, copies):
    """Whole tensors from the ranks' (name, box, values). Unless `copies`, no element may come twice."""
    tensors = {name: torch.full_like(tensor, torch.nan) for name, tensor in like.items()}
    for name, box, values in (piece for pieces in pieces_by_rank for piece in pieces):
        place = tensors[name][within(box, whole(tensors[name].shape))]
        seen = ~place.isnan()
        assert torch.equal(place[seen], values[seen]) if copies else not seen.any(), name
        place.copy_(values)
    assert not any(tensor.isnan().any() for tensor in tensors.values())
    return tensors


def held_weights(engine):
    return [(*piece, values.clone()) for piece, values in engine.buffers.held_weights()]


def _with_trees(job, seed):
    return job if seed is None else replace(job, data=replace(job.data, train=RandomTrees.of(job, seed)))


def _train(argv, steps, collectives, staged, trees):
    Group._is_staged = lambda *_: staged
    job, context, engine = start_engine(argv, bucket_size=700)  # Many buckets, with edges inside rows.
    job = _with_trees(job, trees)
    for group in context.stage_groups:
        group.prefers_collectives = collectives
    progress, history = job.progress, []
    for _ in range(steps):
        figures = engine.step_on_batch(job.train, progress, job.options.learning_rate.lr).tolist()
        progress = progress.after_step(job.global_batch_size, skipped=False)
        owned = [(*piece, g.clone()) for piece, g in zip(engine.optimizer.pieces, engine.optimizer.grads, strict=True)]
        # After the second step, the new weights are left to arrive behind the next forward pass.
        history.append((figures, owned, held_weights(engine) if len(history) != 1 else None))
    return history
