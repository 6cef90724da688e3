"""Prepares an estimator's trials on the driver: checks the arguments and converts the data once."""

from __future__ import annotations

import inspect
import logging
import weakref
from dataclasses import replace
from typing import Any

import ray

from learn.errors import ArgumentError
from learn.serialization import Serialized
from learn.state.snapshot import Snapshot
from orca.automl._objective import Objective
from orca.automl._trials.resources import TrialResources
from orca.automl._trials.shared_data import share
from orca.automl._trials.store import TrialStore
from orca.automl._trials.trainable import (
    DATA_KEY,
    SPEC_KEY,
    EstimatorTrainable,
    TrialEnvironment,
    TrialSpec,
)
from orca.learn._converted_data import ConvertedData
from orca.learn._recovery.last_fit import inputs_in
from orca.learn._reporting.listener import FitListener
from orca.learn._spec import EstimatorSpec
from orca.learn._trainer import Trainer
from ray_context.context import RayContext

# Keeps each experiment alive as long as its trainable. An attribute of the trainable would do the
# same, but Tune would then pickle the experiment together with the class.
_EXPERIMENTS: weakref.WeakKeyDictionary[type, Experiment] = weakref.WeakKeyDictionary()


def as_trainable(
    trainer: Trainer,
    data: Any,
    *,
    workers_per_trial: int | None = None,
    resources_per_trial: dict[str, float] | None = None,
    **arguments: Any,
) -> type[EstimatorTrainable]:
    """Returns a trainable whose trials call `fit(data, **arguments)` on a copy of an estimator.

    A trial's config overrides the estimator's, and its `batch_size` overrides the argument. By
    default, a trial has as many workers and cores as the estimator.
    """
    shape = trainer.workers.shape()
    workers, cores = shape.workers, shape.cores
    if workers_per_trial is not None:
        workers, cores = workers_per_trial, 1
    resources = TrialResources.of(resources_per_trial, workers, {"CPU": cores, "GPU": shape.gpus})
    experiment = Experiment(trainer.spec, trainer.store.snapshot, data, arguments, resources, None)
    trainable = experiment.trainable()
    _EXPERIMENTS[trainable] = experiment
    return trainable


class Experiment:
    """Owns everything that a set of trials gets from the driver, and keeps their rows alive."""

    def __init__(
        self,
        spec: EstimatorSpec,
        snapshot: Snapshot,
        data: Any,
        arguments: dict[str, Any],
        resources: TrialResources,
        objective: Objective | None,
    ) -> None:
        """Trials start from the snapshot's seed and weights, and get the `arguments` of `fit`."""
        self.spec = replace(spec, model_dir=None, log_level=logging.WARNING, allows_bar=False)
        self.resources = resources
        initial = _initial_snapshot(spec, snapshot)
        self._data = _check_fit_arguments(self.spec, initial, data, arguments)
        if data is not None and arguments.get("validation_data") is data:
            self._data["validation_data"] = self._data["data"]  # It is converted only once.
        estimator_class: Any = spec.estimator_class
        default_size = inspect.signature(estimator_class.fit).parameters["batch_size"].default
        arguments = {"batch_size": default_size} | arguments | {"validation_data": None}
        Serialized.of(arguments)  # This raises before any rows are converted.

        self._context = RayContext.get()
        self.max_concurrent_trials = resources.free_and_check(self._context)
        # The preprocessor is fitted here, once, so that all trials share what it has learnt.
        self.spec = self.spec.fitted_on(*self._data.values())
        trial_spec = Serialized.of(
            TrialSpec(
                estimator=Serialized.of(self.spec),
                initial=initial,
                fit_arguments=arguments,
                objective=objective,
            )
        )
        self.store = TrialStore.start()
        try:
            self.share_data()
            self.store.put_object(SPEC_KEY, trial_spec)
        except BaseException:
            self.close()
            raise

    def share_data(self) -> None:
        """Converts any data that is not yet converted or has been lost, and publishes it."""
        self._context.cluster.wait_for_nodes()
        self.store.put_object(DATA_KEY, {name: share(data) for name, data in self._data.items()})

    def trainable(self) -> type[EstimatorTrainable]:
        is_local = self._context.is_local
        environment = TrialEnvironment(
            store_name=self.store.name,
            placement_group=self.resources.placement_group,
            worker_settings=self.spec.worker_settings,
            worker_env=self._context.cluster.worker_env,
            driver_node=None if is_local else ray.get_runtime_context().get_node_id(),
        )
        # Tune names the trials and their folders after the class.
        return type("trial", (EstimatorTrainable,), {"environment": environment})

    def close(self) -> None:
        self.store.close()
        self._data = {}


def _initial_snapshot(spec: EstimatorSpec, snapshot: Snapshot) -> Snapshot:
    """Keeps the seed, columns and weights. The old optimizer would override a trial's rate."""
    state = None if snapshot.state is None else spec.framework.weights_of(snapshot).state
    return Snapshot(seed=snapshot.seed, state=state, metadata=inputs_in(snapshot.metadata))


class _DryRun(FitListener):
    """Stops a fit as soon as it has checked its arguments, and keeps its data."""

    def __init__(self) -> None:
        self.data: dict[str, ConvertedData] = {}

    def on_data_checked(self, train: ConvertedData, validation: ConvertedData | None) -> None:
        self.data = {"data": train} | ({"validation_data": validation} if validation else {})
        self.should_stop = True


def _check_fit_arguments(
    spec: EstimatorSpec, snapshot: Snapshot, data: Any, arguments: dict[str, Any]
) -> dict[str, ConvertedData]:
    """Has `fit` check its arguments on the driver, and returns its data by argument name."""
    if arguments.get("resume"):
        raise ArgumentError(
            "as_trainable takes no resume=, because Tune keeps the checkpoints of its trials. "
            "Resume the search with tune.Tuner.restore."
        )
    dry_run = _DryRun()
    estimator = spec.build(snapshot, listeners=[dry_run])
    try:
        inspect.signature(estimator.fit).bind(data, **arguments)
    except TypeError as error:
        raise ArgumentError(
            f"as_trainable passes its arguments to fit, which cannot take them: {error}."
        ) from None
    estimator.fit(data, **arguments)
    return dry_run.data
