"""Action lists under the rules of NCCL, which are stricter than gloo's."""

from collections import deque
from itertools import accumulate, combinations, product

import pytest

from megasp.pipeline._schedules import Backward, Exchange, Forward, forward_only, one_f_one_b


def finishes(lists):
    """Transfers run in the order issued, a send waits for its receive, and a batch ends as one."""

    def transfers(stage, exchange):
        both = {(stage, exchange.peer, exchange.send), (exchange.peer, stage, exchange.receive)}
        return {transfer for transfer in both if transfer[2]}

    queues = [deque(transfers(s, a) for a in actions if isinstance(a, Exchange)) for s, actions in enumerate(lists)]
    while heads := [queue[0] for queue in queues if queue]:
        met = {transfer for a, b in combinations(heads, 2) for transfer in a & b}
        if not met:
            return False
        for queue in filter(None, queues):
            queue[0] -= met
            if not queue[0]:
                queue.popleft()
    return True


@pytest.mark.parametrize("schedule", [one_f_one_b, forward_only])
def test_no_deadlock(schedule):
    for stages, micro_batches in product(range(1, 10), range(1, 20)):
        assert finishes([schedule(stage, stages, micro_batches) for stage in range(stages)])


def test_separate_sends_and_receives_would_deadlock():
    def apart(action):
        if isinstance(action, Exchange) and action.send and action.receive:
            return [Exchange(action.peer, send=action.send), Exchange(action.peer, receive=action.receive)]
        return [action]

    assert not finishes([[part for action in one_f_one_b(stage, 2, 4) for part in apart(action)] for stage in (0, 1)])


def test_a_stage_holds_no_more_micro_batches_than_there_are_stages_from_it_on():
    for stage in range(4):
        actions = one_f_one_b(stage, 4, 9)
        assert max(accumulate(isinstance(a, Forward) - isinstance(a, Backward) for a in actions)) == 4 - stage
        assert [action.micro_batch for action in actions if isinstance(action, Backward)] == list(range(9))
