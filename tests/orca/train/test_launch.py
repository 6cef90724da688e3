from types import SimpleNamespace
from unittest import mock

import pytest

from learn.own_loop.session import LoopSpec
from orca import train
from orca.errors import ResourceError, WorkerError, WorkerLostError
from orca.train._in_worker import LoopReturned
from orca.train._launch import run_loop
from ray_context.context import RayContext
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


def test_workers_that_can_never_fit_are_refused_before_ray_is_started():
    with mock.patch.object(RayContext, "get") as get:
        get.return_value.worker_shape.side_effect = ResourceError("needs 3 cores")
        with pytest.raises(ResourceError, match="needs 3 cores"):
            train.run(lambda config: 0, workers_per_node=3, progress_bar=False)
    get.assert_called_once_with(False)  # initialize=False
