"""Orca's AutoEstimator: a search over an estimator's config, on Ray Tune."""

from __future__ import annotations

import copy
import logging
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd
from ray.tune import progress_reporter
from ray.tune.schedulers import FIFOScheduler

from learn.data.columns import Transform
from learn.errors import ArgumentError
from learn.serialization import Serialized
from orca.automl._objective import SCORE, Goal
from orca.automl._pattern import EstimatorSpec
from orca.automl._search import algorithms
from orca.automl._search.results import Best, TrialResults
from orca.automl._search.run import Search, copy_folder, staging
from orca.automl._trials.experiment import Offer
from orca.automl._trials.resources import Demand
from orca.automl._trials.trainable import with_batch_size
from orca.data import storage
from orca.learn import _arguments as arguments
from orca.learn._output_folder import check_folder
from orca.learn._reporting.progress import Display
from orca.learn._reporting.screens import Status
from ray_context.summary_table import pluralize

if TYPE_CHECKING:
    from orca.automl._keras import KerasKit
    from orca.automl._torch import TorchKit

__all__ = ["AutoEstimator"]

_BATCH_SIZE = 32

Path = str | os.PathLike[str]


class AutoEstimator:
    """Searches for the best config of a model. Make one with `from_torch` or `from_keras`."""

    def __init__(
        self, kit: TorchKit | KerasKit, demand: Demand, name: str, logs_dir: Any, remote_dir: Any
    ) -> None:
        if not isinstance(name, str) or name in ("", ".", "..") or "/" in name:
            raise ArgumentError(f"name must be the name of one folder, not {name!r}.")
        self._kit, self._demand, self._name = kit, demand, name
        self._logs, self._remote = (
            None if path is None else storage.resolve(path) / name
            for path in (logs_dir, remote_dir)
        )
        self._plain = kit.plain()
        self._ledger: TrialResults | None = None

    @staticmethod
    def from_torch(
        *,
        model_creator: Any,
        optimizer: Any,
        loss: Any,
        logs_dir: Path | None = None,
        resources_per_trial: dict[str, float] | None = None,
        name: str = "auto_pytorch_estimator",
        remote_dir: Path | None = None,
        workers_per_trial: int = 1,
        backend: str = "ray",
        seed: int | None = None,
        timeout: float = 1800.0,
        max_failures: int = 3,
        sync_batch_norm: bool = True,
    ) -> AutoEstimator:
        """Makes a search of PyTorch models in the active context.

        Args:
            model_creator: `f(config)`, which gets one trial's values of the search space.
            optimizer: `f(model, config)`, a class, or a name in torch.optim, such as "Adam",
                which takes `config["lr"]` or else 0.001.
            loss: A loss, `f(config)`, or a name in torch.nn, such as "BCELoss".
            logs_dir: Its folder `name` gets the trials' logs, `results.csv` and `best.ckpt`.
            resources_per_trial: Such as `{"cpu": 2}`, for a trial's workers together. By default
                each has one core.
            remote_dir: Its folder `name` gets a copy of those files when the search has ended.
            workers_per_trial: How many workers train each trial together.
            backend: As for an Estimator: "horovod", or any other for the native collectives.
            seed: Decides the configs that are tried, and each one's weights and order of rows.
            timeout: Seconds without a finished step after which a trial counts as lost.
            max_failures: How often a trial goes on after a loss.
            sync_batch_norm: With False, BatchNorm uses each worker's own rows, as for an Estimator.
        """
        from orca.automl._torch import TorchKit

        demand = Demand.of(resources_per_trial, workers_per_trial)
        own = {"backend": backend, "seed": seed, "timeout": timeout, "max_failures": max_failures}
        kit = TorchKit(model_creator, optimizer, loss, sync_batch_norm=sync_batch_norm, **own)
        return AutoEstimator(kit, demand, name, logs_dir, remote_dir)

    @staticmethod
    def from_keras(
        *,
        model_creator: Any,
        logs_dir: Path | None = None,
        resources_per_trial: dict[str, float] | None = None,
        name: str = "auto_keras_estimator",
        remote_dir: Path | None = None,
        workers_per_trial: int = 1,
        backend: str = "ray",
        seed: int | None = None,
        timeout: float = 1800.0,
        max_failures: int = 3,
        sync_batch_norm: bool = True,
    ) -> AutoEstimator:
        """The same for Keras. `model_creator(config)` gives a compiled model."""
        from orca.automl._keras import KerasKit

        demand = Demand.of(resources_per_trial, workers_per_trial)
        own = {"backend": backend, "seed": seed, "timeout": timeout, "max_failures": max_failures}
        kit = KerasKit(model_creator, sync_batch_norm=sync_batch_norm, **own)
        return AutoEstimator(kit, demand, name, logs_dir, remote_dir)

    def fit(
        self,
        data: Any,
        epochs: int = 1,
        validation_data: Any = None,
        metric: Any = None,
        metric_mode: str | None = None,
        metric_threshold: float | None = None,
        n_sampling: int = 1,
        search_space: dict[str, Any] | None = None,
        search_alg: Any = None,
        search_alg_params: dict[str, Any] | None = None,
        scheduler: Any = None,
        scheduler_params: dict[str, Any] | None = None,
        feature_cols: Any = None,
        label_cols: Any = None,
        *,
        max_concurrent_trials: int | None = None,
        weight_col: str | None = None,
        transform: Transform | None = None,
        allow_nan: bool = False,
    ) -> None:
        """Runs the search, once. The data and its column arguments are as for an Estimator.

        Args:
            epochs: The most that one trial trains.
            validation_data: Scored after each epoch. For Keras, by default the training data.
            metric: A name, or `f(y_true, y_pred)` of all rows. By default the validation loss.
            metric_mode: "min" or "max". A function needs it.
            metric_threshold: A trial ends when its metric is this good.
            n_sampling: How many configs to draw, for each point of any grid.
            search_space: The config, with values from `orca.automl.hp`, and `batch_size`.
            search_alg: One of Tune's searchers, or its name. By default, random and grid search.
            scheduler: One of Tune's schedulers, or its name. "asha" stops poor trials early.
            max_concurrent_trials: By default, as many as fit the cluster.
        """
        if self._ledger is not None:
            raise ArgumentError("This AutoEstimator has searched already. Make a new one.")
        compiled, seed = self._kit.compiles_metrics, self._plain._given_seed
        goal = Goal.of(metric, metric_mode, metric_threshold, epochs, compiled=compiled)
        search = Search(
            space=_space(search_space),
            samples=arguments.count("n_sampling", n_sampling),
            searcher=algorithms.searcher(search_alg, search_alg_params, goal, seed),
            scheduler=algorithms.scheduler(scheduler, scheduler_params, goal),
            most_at_once=arguments.optional_count("max_concurrent_trials", max_concurrent_trials),
            seed=seed,
        )
        goal = replace(goal, ends_at_nan=type(search.scheduler) is not FIFOScheduler)
        data, validation_data = self._kit.inputs(data, validation_data)
        given = {
            "epochs": goal.epochs,
            "batch_size": _BATCH_SIZE,
            "validation_data": validation_data,
            "feature_cols": feature_cols,
            "label_cols": label_cols,
            "weight_col": weight_col,
            "transform": transform,
            "allow_nan": allow_nan,
        }
        targets = [folder for folder in (self._logs, self._remote) if folder is not None]
        for target in targets:
            check_folder(target)

        ledger = TrialResults(goal)
        with Display("search", bar=None, log_level=logging.WARNING) as display:
            offer = Offer(self._kit.scoring(goal), data, given, self._demand, goal)
            display.follow(partial(_status, ledger, search.samples * _grid_points(search.space)))
            with closing(offer), _keeping_the_cell(), staging(self._logs, self._name) as folder:
                try:
                    search.run(offer, ledger, folder)
                finally:  # what an interrupted search has found is kept
                    if ledger.records:
                        self._ledger = ledger
                        self._publish(folder, targets)
            ledger.check()

    def get_best_model(self) -> Any:
        """A new torch module or Keras model, with the weights of the best trial's best epoch."""
        return self.get_best_estimator().get_model()

    def get_best_estimator(self) -> Any:
        """A new Estimator at that epoch, to predict on a DataFrame, save, or train on."""
        best = self._best()
        config = with_batch_size(best.config, _BATCH_SIZE)
        names = {f"val_{SCORE}": f"val_{self._searched().goal.name}"}
        history = tuple({names.get(k, k): v for k, v in e.items()} for e in best.snapshot.history)
        snapshot = replace(best.snapshot, history=history, position=None)
        return EstimatorSpec.of(self._plain).copy(config, snapshot)

    def get_best_config(self) -> dict[str, Any]:
        """The best trial's values of the search space."""
        return copy.deepcopy(self._best().config)

    def results(self) -> pd.DataFrame:
        """A row for each trial, the best first. docs/tuning.md lists the columns."""
        return self._searched().table()

    def _searched(self) -> TrialResults:
        if self._ledger is None:
            raise ArgumentError("There has been no search yet. Call fit first.")
        return self._ledger

    def _best(self) -> Best:
        ledger = self._searched()
        if ledger.best is None:
            ledger.check()
        assert ledger.best is not None
        return ledger.best

    def _publish(self, folder: storage.Location, targets: list[storage.Location]) -> None:
        ledger = self._searched()
        if targets:
            storage.write(folder / "results.csv", ledger.table().to_csv(index=False).encode())
            storage.remove(folder / "best.ckpt")  # an earlier search's
        if targets and ledger.best is not None:
            self.get_best_estimator().save_checkpoint(str(folder / "best.ckpt"))
        for target in targets:
            copy_folder(folder, target)


@contextmanager
def _keeping_the_cell() -> Iterator[None]:
    """Tune's reporter for notebooks clears the cell's output, even with nothing to show."""
    found, progress_reporter.IS_NOTEBOOK = progress_reporter.IS_NOTEBOOK, False
    try:
        yield
    finally:
        progress_reporter.IS_NOTEBOOK = found


def _status(ledger: TrialResults, trials: int) -> Status:
    records, best = list(ledger.records.values()), ledger.best
    trials = max(trials, len(records))
    facts = [pluralize(sum(record.epochs for record in records), "epoch")]
    if best is not None:
        facts.append(f"best {ledger.goal.name}={best.score:.4g}")
    return Status(f"trial {len(records)}/{trials}", max(len(records) - 1, 0) / trials, tuple(facts))


def _grid_points(space: Any) -> int:
    if isinstance(space, Mapping):
        if list(space) == ["grid_search"]:
            return len(space["grid_search"]) or 1
        space = list(space.values())
    return math.prod(map(_grid_points, space)) if isinstance(space, list | tuple) else 1


def _space(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise ArgumentError(f"search_space must be a dict, not {given!r}.")
    space = dict(given or {})
    Serialized.of(space)  # names what cannot be sent to a trial
    if isinstance(size := space.get("batch_size"), int | str | list):
        arguments.count("search_space['batch_size'], if not from hp,", size)
    return space
