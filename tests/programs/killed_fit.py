"""Trains with resume=True. Arguments: a kit's name, a folder, workers, and when to be killed."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import psutil

from orca import init_orca_context
from orca.data._storage.local import LocalStore
from orca.learn._recovery import state_store
from tests.conformance.kits import KITS
from tests.conformance.test_recovery import IN_ORDER, WEIGHTS, X, Y
from tests.faults import Fault

name, folder, workers, moment = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
kit = next(kit.values[0] for kit in KITS if kit.id == name).load()
driver, write = os.getpid(), LocalStore.write
state_store.SNAPSHOT_SECONDS = 0


def kill():
    started = [child.pid for child in psutil.Process(driver).children(recursive=True)]
    (folder / f"killed in a {moment}").write_text(json.dumps(started))
    os.kill(driver, signal.SIGKILL)
    time.sleep(60)


def kill_once_all_is_written():
    time.sleep(2)
    kill()


def write_half(store, file, content):
    if file.parent.name == "checkpoints":
        write(store, file, content[: len(content) // 2])
        kill()
    write(store, file, content)


if moment == "write":
    LocalStore.write = write_half
fault = Fault(folder / "fault", (2,) if moment == "step" else (), kill_once_all_is_written)
init_orca_context(runtime="ray", cores=2)
estimator = kit.linear(WEIGHTS, "mse", workers=workers, model_dir=folder / "model")
callbacks = [kit.failing(0, 3, fault), kit.failing(0, 0, Fault(folder / f"{moment} starts", ()))]
stats = kit.fit(estimator, (X, Y), epochs=3, resume=True, callbacks=callbacks, **IN_ORDER)
print(json.dumps([stats, [weight.tolist() for weight in kit.weights(estimator)]]))
