"""The Tune trainable. Each trial builds an estimator with its config and calls its `fit`."""

from __future__ import annotations

import math
import os
import sys
import time
from dataclasses import dataclass
from typing import Any, ClassVar

import cloudpickle
from pyarrow import fs
from ray import tune
from ray.tune.result import RESULT_DUPLICATE

from learn import metric_names
from learn.errors import NonFiniteError
from learn.serialization import Serialized
from learn.state.snapshot import Snapshot
from orca.automl._driver_disk import driver_disk
from orca.automl._objective import ERROR_KEY, Objective
from orca.automl._trials import checkpoints
from orca.automl._trials.fit_thread import FitThread, TrialStuckError
from orca.automl._trials.shared_data import RowsLostError
from orca.automl._trials.store import TrialStore
from orca.automl._trials.workers import TrialWorkerManager
from orca.learn._spec import EstimatorSpec
from orca.learn._workers import WorkerSettings
from ray_context.errors import WorkerError
from ray_context.workers.messages import ErrorReport

# The keys in the TrialStore of the serialized TrialSpec, and of the data arguments of `fit`.
SPEC_KEY, DATA_KEY = "spec", "data"

_HEARTBEAT_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class TrialSpec:
    """What all trials of an experiment have in common, apart from the data."""

    # It is unpickled separately, so that an error in the user's code is reported as a failed trial.
    estimator: Serialized[EstimatorSpec]
    initial: Snapshot  # The seed and any weights from which every trial starts.
    fit_arguments: dict[str, Any]
    objective: Objective | None  # It is None under the user's own Tuner.


@dataclass(frozen=True, kw_only=True)
class TrialEnvironment:
    """What a trial's process must know before it can fetch and unpickle the TrialSpec."""

    store_name: str
    placement_group: tune.PlacementGroupFactory
    worker_settings: WorkerSettings
    worker_env: dict[str, Any]
    driver_node: str | None  # It is None if every node shares the driver's disk.


class EstimatorTrainable(tune.Trainable):
    """Trains one epoch per `step`. Each experiment makes a subclass that sets `environment`.

    Tune may reuse one instance, with its process and workers, for several trials in turn.
    """

    environment: ClassVar[TrialEnvironment]

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return cls.environment.placement_group

    def setup(self, config: dict[str, Any]) -> None:
        """Prepares the process. The user's code first runs in `step`, to fail only one trial."""
        environment = self.environment
        python_path = environment.worker_env.get("env_vars", {}).get("PYTHONPATH", "")
        sys.path[:0] = filter(os.path.isdir, python_path.split(os.pathsep))
        self._store = TrialStore.find(environment.store_name)
        self._workers = TrialWorkerManager(
            environment.worker_settings,
            self.trial_resources or environment.placement_group,
            environment.worker_env,
        )
        self._spec: TrialSpec | None = None
        self._fit: FitThread | None = None
        self._divergence: NonFiniteError | None = None  # The next step raises it.
        self._next_heartbeat = 0.0
        self._use_driver_paths()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        is_reusable = self._stop_fit()
        self._divergence = None
        self._use_driver_paths()
        return is_reusable

    def step(self) -> dict[str, Any]:
        self._send_heartbeat()
        objective = self._trial_spec().objective
        if self._divergence is not None:
            raise self._divergence
        try:
            self._fit = self._fit or self._new_fit(None)
            stats = self._fit.next_epoch(self._send_heartbeat)
            if stats is None:
                return {RESULT_DUPLICATE: True}  # A function trainable reports this on returning.
            if objective is None:  # The user's Tuner may ask for a name or for an old key.
                return dict(metric_names.of_fit(stats))
            return objective.to_tune_result(stats)
        except (TrialStuckError, RowsLostError):
            raise  # Tune restarts the trial from its checkpoint.
        except Exception as error:
            if objective is not None:
                return self._failure_result(error, objective)
            latest = self._fit and self._fit.latest
            if not (latest and isinstance(error, NonFiniteError)):
                raise
            # Tune ranks a failed trial by its last result. So report NaN now, and fail next time.
            self._divergence = error
            keys = metric_names.of_fit(latest.history[-1])
            return dict.fromkeys(keys, math.nan) | {"epoch": latest.epoch + 1}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        if self._fit is None or (latest := self._fit.latest) is None:
            return
        checkpoints.write(checkpoint_dir, latest, self._fit.spec, self.config)
        if self._trial_spec().objective is None:
            estimator = self._fit.spec.build(latest, workers=self._workers)
            estimator.save_checkpoint(os.path.join(checkpoint_dir, checkpoints.MODEL_FILE))

    def load_checkpoint(self, checkpoint: Any) -> None:
        spec = self._trial_spec().estimator.open()
        if (snapshot := checkpoints.read_for_config(checkpoint, spec, self.config)) is not None:
            self._stop_fit()
            self._fit = self._new_fit(snapshot)

    def cleanup(self) -> None:
        self._stop_fit()
        self._workers.release()

    def _trial_spec(self) -> TrialSpec:
        self._spec = self._spec or self._store.get_object(SPEC_KEY).open()
        return self._spec

    def _new_fit(self, checkpoint: Snapshot | None) -> FitThread:
        # Each trial unpickles its own copy, because an earlier trial may have changed callbacks.
        spec: TrialSpec = self._store.get_object(SPEC_KEY).open()
        arguments = spec.fit_arguments | self._store.get_object(DATA_KEY)
        config = with_batch_size(self.config, arguments["batch_size"])
        arguments["batch_size"] = config.get("batch_size")
        estimator = spec.estimator.open().with_config(config)
        return FitThread(estimator, self._workers, arguments, spec.initial, checkpoint)

    def _stop_fit(self) -> bool:
        """Ends the current call of `fit`, if any, and returns whether it has ended in time."""
        fit, self._fit = self._fit, None
        return fit is None or fit.stop()

    def _failure_result(self, error: Exception, objective: Objective) -> dict[str, Any]:
        """Reports an error as the trial's last result, since Tune would retry a raised one."""
        is_wrapped = type(error) is WorkerError and error.__cause__ is not None
        report = ErrorReport.of((is_wrapped and error.__cause__) or error)
        self._store.put_error(self.trial_id, cloudpickle.dumps(report))
        return {objective.name: math.nan, ERROR_KEY: report.summary, "done": True}

    def _use_driver_paths(self) -> None:
        """Undoes Tune's change of working directory, and sends checkpoints to the driver's disk."""
        os.chdir(os.environ.get("TUNE_ORIG_WORKING_DIR", os.curdir))
        storage, node = self._storage, self.environment.driver_node
        if node and storage and isinstance(storage.storage_filesystem, fs.LocalFileSystem):
            storage.storage_filesystem = driver_disk(node)

    def _send_heartbeat(self) -> None:
        if (now := time.monotonic()) >= self._next_heartbeat:
            self._next_heartbeat = now + _HEARTBEAT_SECONDS
            self._store.send_heartbeat(self.trial_id)


def with_batch_size(config: dict[str, Any], default: int | None) -> dict[str, Any]:
    """Returns a trial's config as its creators see it, with an integer `batch_size` if known."""
    size = config.get("batch_size", default)
    if isinstance(size, float) and size.is_integer():  # Some searchers suggest only floats.
        size = int(size)
    return config | ({} if size is None else {"batch_size": size})
