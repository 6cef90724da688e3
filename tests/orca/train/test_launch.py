from types import SimpleNamespace

import pytest

from learn.own_loop.session import LoopSpec
from orca.errors import WorkerError, WorkerLostError
from orca.train._in_worker import LoopReturned
from orca.train._launch import run_loop
from ray_context.errors import WorkerTimeoutError


@pytest.mark.parametrize(
    ("has_returned", "raised", "expected"),
    [
        (True, WorkerTimeoutError, WorkerError),
        (False, WorkerTimeoutError, WorkerTimeoutError),
        (True, WorkerLostError, WorkerLostError),
    ],
)
def test_only_a_timeout_after_a_peer_has_returned_is_not_a_loss(has_returned, raised, expected):
    def run(*_, on_message, **__):
        if has_returned:
            on_message(0, LoopReturned())
        raise raised("", 1)

    group, settings = SimpleNamespace(run=run), SimpleNamespace(timeout=1, log_to_driver=False)
    with pytest.raises(WorkerError) as caught:
        run_loop(group, settings, LoopSpec(backend="tf2", seed=0), None, print)
    assert type(caught.value) is expected
