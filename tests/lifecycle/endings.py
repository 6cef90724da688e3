"""Driver programs that lose Ray or get SIGTERM. test_endings.py runs each in its own process."""

import os
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray

from orca import OrcaContext, init_orca_context, stop_orca_context
from orca.data import to_blocks
from orca.errors import ContextError
from orca.ray import RayContext
from tests.lifecycle.scenarios import descendants, ids, running
from tests.waiting import eventually

# Both the rows and the weights are large enough to pass through the object store.
WIDTH, STEPS = 40_000, 2
ROWS = np.full((4 * STEPS, WIDTH), 1e-3, "float32"), np.ones((4 * STEPS, 1), "float32")


def estimator(**arguments):
    import torch

    from orca.learn.pytorch import Estimator

    return Estimator.from_torch(
        model=partial(torch.nn.Linear, WIDTH, 1),
        optimizer=partial(torch.optim.SGD, lr=0.01),
        loss=torch.nn.MSELoss,
        seed=0,
        log_level=30,
        **arguments,
    )


def in_third_epoch(action):
    """Returns the arguments of an endless fit whose worker calls `action` in its third epoch."""
    from orca.learn.pytorch.callbacks import Callback

    class Act(Callback):
        epochs = 0

        def before_train_epoch(self, runner):
            self.epochs += 1
            time.sleep(0.5)  # so that the driver has fetched the last epoch's snapshot
            if self.epochs == 3:
                action()

    return {"epochs": 10**6, "batch_size": 4, "callbacks": [Act()]}


def child(name):
    [process] = (p for p in running(psutil.Process().children()) if p.name() == name)
    return process


def loses_ray_during_fits():
    trained = None
    for number, (name, name_in_message) in enumerate(
        [("raylet", "raylet"), ("gcs_server", "GCS")], 1
    ):
        init_orca_context(runtime="ray", cores=1)
        trained, started = trained or estimator(), descendants()
        kill = partial(os.kill, child(name).pid, signal.SIGKILL)
        with pytest.raises(
            ContextError, match=f"Ray's {name_in_message} .* has died with exit code 137"
        ):
            trained.fit(ROWS, **in_third_epoch(kill))
        assert trained.get_state_dict()["epoch"] == 2 * number
        with pytest.raises(ContextError, match="Call init_orca_context again"):
            trained.fit(ROWS, batch_size=4)
        assert "died" in repr(RayContext.get(initialize=False))
    stop_orca_context()
    assert running(started) == []

    import torch

    model = trained.get_model()
    loss = torch.nn.functional.mse_loss(model(torch.tensor(ROWS[0])), torch.tensor(ROWS[1]))
    init_orca_context(runtime="ray", cores=1)
    assert trained.evaluate(ROWS)["val_loss"] == pytest.approx(loss.item(), rel=1e-4)


def loses_ray_while_idle(runtime, name, seconds):
    """Ends with the error uncaught, after losing Ray a second time."""
    for is_last in (False, True):
        init_orca_context(runtime=runtime, cores=1, memory="1g")
        df = OrcaContext.get_spark_session().range(3)
        assert ids(to_blocks(df)) == [0, 1, 2]
        owned = ray.put(ROWS)
        child(name).kill()
        if is_last:
            ray.get(owned)
        time.sleep(float(seconds))
        with pytest.raises(ContextError, match="has died"):
            RayContext.get()
        print("raised", flush=True)


def is_terminated_during_a_fit(target, thread):
    init_orca_context(runtime="ray", cores=1)
    kill = os.killpg if target == "group" else os.kill
    trained = estimator(model_dir=str(Path("model").absolute()))
    arguments = in_third_epoch(partial(kill, os.getpid(), signal.SIGTERM))

    def fit():
        try:
            trained.fit(ROWS, **arguments)
        except SystemExit as stop:
            time.sleep(4)  # Ray's own handler would abort the process after 3 s
            pids = (process.pid for process in descendants())
            print(stop.code, trained.get_state_dict()["epoch"], *pids, flush=True)
            if thread == "main":
                raise

    if thread == "main":
        fit()
    else:
        threading.Thread(target=fit).start()
        time.sleep(200)


def keeps_its_own_handler():
    received = []

    def check(name):
        os.kill(os.getpid(), signal.SIGTERM)
        assert eventually(lambda: received == [name])
        received.clear()

    signal.signal(signal.SIGTERM, lambda *_: received.append("before"))
    init_orca_context(runtime="ray", cores=1)
    check("before")
    signal.signal(signal.SIGTERM, lambda *_: received.append("after"))
    check("after")
    stop_orca_context()
    check("after")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
