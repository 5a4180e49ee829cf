"""Context parallelism for recurrences: what each span of tokens inherits from the spans before it.

Each rank summarises its own spans without waiting for the others. An all-to-all gives each rank all spans' summaries
for a few of the independent lanes, such as heads. It runs through those in order, and a second all-to-all returns the
states. So the traffic grows neither with the tokens nor with the ranks, and no size has to divide another.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megasp.comm.group import Group
from megasp.layout.split import Ranges, ranges_of, split
from megasp.sequence.exchange import AllToAll, AllToAllSplit

# From the state before a span, that span's summary and its number of tokens to the state after it.
Advance = Callable[[Tensor, Tensor, int], Tensor]


def states_before(
    group: Group, positions: Sequence[Ranges], summaries: Tensor, advance: Advance, state_shape: Sequence[int]
) -> Tensor:
    """Return the state before each of this rank's spans, as [spans, lanes, *state_shape]. It is differentiable.

    `positions` has each rank's spans of the sequence, and `summaries` is [this rank's spans, lanes, ...]. The state
    before the sequence is zeros.
    """
    spans = [span for own in positions for span in own]
    by_lane = AllToAllSplit(ranges_of([len(own) for own in positions]), [split(summaries.shape[1], group.size)])
    there, back = (AllToAll(group, scatter_dim=1, gather_dim=0, axis_splits=[by_lane]) for _ in range(2))
    (handle,) = there.send_shards(summaries)
    (of_all_spans,) = there.receive_chunk(0, handle)

    summary_of = dict(zip(spans, of_all_spans.unbind(), strict=True))
    *earlier, last = sorted(spans, key=lambda span: span.start)
    before, state = {}, summaries.new_zeros(of_all_spans.shape[1], *state_shape)
    for span in earlier:
        before[span] = state
        state = advance(state, summary_of[span], len(span))
    before[last] = state
    return back.receive_shards([back.send_chunk(0, torch.stack([before[span] for span in spans]))])[0]
