"""The Tune trainable: a trial calls the public `fit` of a copy of the estimator."""

from __future__ import annotations

import hashlib
import math
import os
import sys
import time
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar

import cloudpickle
from pyarrow import fs
from ray import tune
from ray.tune.result import RESULT_DUPLICATE

from learn.errors import NonFiniteError
from learn.state.resume_point import ResumePoint
from learn.state.snapshot import Snapshot
from orca.automl._driver_disk import driver_disk
from orca.automl._objective import FAILURE, Goal
from orca.automl._pattern import EstimatorSpec
from orca.automl._trials.fit_thread import Epochs, StuckError
from orca.automl._trials.shared_data import RowsLostError
from orca.automl._trials.store import TrialStore
from orca.automl._trials.workers import Quarters
from orca.learn._recovery.checkpoint_file import pack, unpack
from ray_context.errors import WorkerError
from ray_context.workers.messages import ErrorReport

JOB, DATA = "job", "data"  # in the depot
STATE_FILE, MODEL_FILE = "trial.ckpt", "model.ckpt"

_ROLES = ("data", "validation_data")
_BEAT_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class Job:
    pattern: EstimatorSpec
    arguments: dict[str, Any]  # of fit, without the data
    goal: Goal | None  # None under the user's own Tuner


@dataclass(frozen=True, kw_only=True)
class Site:
    """What a trial's process must know before it can open the job."""

    depot: str
    placement: tune.PlacementGroupFactory
    worker_env: dict[str, Any]
    driver_node: str | None  # None where all nodes have the driver's disk


class Trial(tune.Trainable):
    site: ClassVar[Site]

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return cls.site.placement

    def setup(self, config: dict[str, Any]) -> None:
        """The rest waits for the first step, where a failure is that of one trial alone."""
        libraries = self.site.worker_env.get("env_vars", {}).get("PYTHONPATH", "")
        sys.path[:0] = filter(os.path.isdir, libraries.split(os.pathsep))
        self._depot = TrialStore.find(self.site.depot)
        self._quarters = Quarters(self.trial_resources or self.site.placement, self.site.worker_env)
        self._opened: Job | None = None
        self._epochs: Epochs | None = None
        self._diverged: NonFiniteError | None = None  # for the next step to raise
        self._next_beat = 0.0
        self._settle()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        is_free = self._epochs is None or self._epochs.stop()
        self._epochs = self._diverged = None
        self._settle()
        return is_free

    def step(self) -> dict[str, Any]:
        self._beat()
        goal = self._job.goal
        if self._diverged is not None:
            raise self._diverged
        try:
            stats = self._begun().next(self._beat)
            if stats is None:
                return {RESULT_DUPLICATE: True}  # as a function does that has returned
            return stats if goal is None else goal.judged(stats)
        except (StuckError, RowsLostError):
            raise
        except Exception as error:
            latest = self._epochs and self._epochs.latest
            if goal is None and latest and isinstance(error, NonFiniteError):
                # Tune ranks a failed trial by its last report, so that one must have no score.
                self._diverged = error
                return dict.fromkeys(latest.history[-1], math.nan) | {"epoch": latest.epoch + 1}
            if goal is None:
                raise
            # Not raised, since Tune would try the user's own error again as it does a loss.
            report = ErrorReport.of(_origin(error))
            self._depot.put((FAILURE, self.trial_id), cloudpickle.dumps((report, _trace(error))))
            return {goal.name: math.nan, FAILURE: report.summary, "done": True}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        if self._epochs is None or (latest := self._epochs.latest) is None:
            return
        # A trail's order tells what the snapshot is good for, which here is the config.
        trail = ResumePoint(order=_digest(self.config), start=latest)
        Path(checkpoint_dir, STATE_FILE).write_bytes(pack(trail, self._epochs.estimator._states))
        if self._job.goal is None:
            copy = self._job.pattern.copy(self._epochs.estimator._config, latest)
            copy.save_checkpoint(Path(checkpoint_dir, MODEL_FILE))

    def load_checkpoint(self, checkpoint: Any) -> None:
        if (file := Path(checkpoint, STATE_FILE)).exists():
            if self._epochs is not None:
                self._epochs.stop()
            self._epochs = None
            epochs = self._begun()
            trail = unpack(file.read_bytes(), str(file), epochs.estimator._states)
            epochs.go_on_from(trail.start, same_config=trail.order == _digest(self.config))

    def cleanup(self) -> None:
        if self._epochs is not None:
            self._epochs.stop()
        self._quarters.close()

    @property
    def _job(self) -> Job:
        self._opened = self._opened or self._depot.shared(JOB).open()
        return self._opened

    def _begun(self) -> Epochs:
        if self._epochs is None:
            # Opened anew, since callbacks carry what the last trial did to them.
            job = self._depot.shared(JOB).open()
            arguments = job.arguments | dict(zip(_ROLES, self._depot.shared(DATA), strict=False))
            config = with_batch_size(self.config, arguments["batch_size"])
            arguments["batch_size"] = config.get("batch_size")
            self._epochs = Epochs(job.pattern, config, self._quarters, lambda e: e.fit(**arguments))
        return self._epochs

    def _settle(self) -> None:
        """Gives paths the meaning that they have on an estimator's workers."""
        os.chdir(os.environ.get("TUNE_ORIG_WORKING_DIR", os.curdir))
        storage, node = self._storage, self.site.driver_node
        if node and storage and isinstance(storage.storage_filesystem, fs.LocalFileSystem):
            storage.storage_filesystem = driver_disk(node)

    def _beat(self) -> None:
        if (now := time.monotonic()) >= self._next_beat:
            self._next_beat = now + _BEAT_SECONDS
            self._depot.stamp(self.trial_id)


def with_batch_size(config: dict[str, Any], usual: int | None) -> dict[str, Any]:
    """As creators get it. With no size from either, the estimator has one of its own."""
    size = config.get("batch_size", usual)
    if isinstance(size, float) and size.is_integer():  # 32.0, of a searcher
        size = int(size)
    return config | ({} if size is None else {"batch_size": size})


def snapshot_in(folder: str, pattern: EstimatorSpec) -> Snapshot:
    """Of a checkpoint on this machine."""
    file = Path(folder, STATE_FILE)
    return unpack(file.read_bytes(), str(file), pattern.kind._states).start


def _digest(config: dict[str, Any]) -> str:
    return hashlib.sha256(repr(_plain(config)).encode()).hexdigest()


def _plain(value: Any) -> Any:
    """Alike in every process, which neither an object's repr nor its pickle is."""
    if isinstance(value, dict):
        return sorted((str(key), repr(_plain(item))) for key, item in value.items())
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, str | Real | None):
        return str(value)
    return getattr(value, "__qualname__", type(value).__qualname__)


def _origin(error: Exception) -> BaseException:
    """The user's own exception, where a worker of a group has raised it."""
    return error.__cause__ if type(error) is WorkerError and error.__cause__ else error


def _trace(error: Exception) -> str:
    return str(error) if isinstance(error, WorkerError) else ErrorReport.of(error).trace
