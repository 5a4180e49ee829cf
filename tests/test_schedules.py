"""Action lists under the rules of NCCL, which are stricter than gloo's."""

from collections import deque
from itertools import accumulate, product

import pytest

from megasp.pipeline._schedules import Backward, Exchange, Forward, forward_only, one_f_one_b


def finishes(lists):
    """Transfers run in the order issued, a send waits for its receive, and a batch ends as one."""
    queues = [deque(action for action in actions if isinstance(action, Exchange)) for actions in lists]
    while any(queues):
        for stage, queue in enumerate(queues):
            if queue and queues[queue[0].peer]:
                mine, theirs = queue[0], queues[queue[0].peer][0]
                if theirs == Exchange(stage, send=mine.receive, receive=mine.send):
                    queue.popleft()
                    queues[mine.peer].popleft()
                    break
        else:
            return False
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
