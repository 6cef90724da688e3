"""The driver's side of a trainable: checks the arguments, and converts the data for all trials."""

from __future__ import annotations

import inspect
import weakref
from typing import Any

import ray

from learn.serialization import Serialized
from orca.automl._objective import Goal
from orca.automl._pattern import EstimatorSpec
from orca.automl._trials.resources import Demand
from orca.automl._trials.shared_data import shared
from orca.automl._trials.store import TrialStore
from orca.automl._trials.trainable import DATA, JOB, Job, Site, Trial
from orca.learn._estimator import BaseEstimator
from ray_context.context import RayContext

# Not an attribute of the class, which is pickled with all that it has.
_OFFERS: weakref.WeakKeyDictionary[type, Offer] = weakref.WeakKeyDictionary()


def as_trainable(
    estimator: BaseEstimator,
    data: Any,
    *,
    workers_per_trial: int | None = None,
    resources_per_trial: dict[str, float] | None = None,
    **arguments: Any,
) -> type[Trial]:
    """A trainable for `tune.Tuner`, whose trials call `fit(data, **arguments)` on a copy.

    A trial's config is laid over the estimator's, and its `batch_size` over the argument. It
    reports each epoch's statistics. By default it has as many workers and cores as the estimator.
    """
    shape, is_as_given = estimator._manager.shape(), workers_per_trial is None
    demand = Demand.of(
        resources_per_trial,
        shape.workers if is_as_given else workers_per_trial,
        usual={"CPU": shape.cores if is_as_given else 1, "GPU": shape.gpus},
    )
    offer = Offer(estimator, data, arguments, demand, None)
    trainable = offer.trainable()
    _OFFERS[trainable] = offer
    return trainable


class Offer:
    """All that trials get from the driver. It keeps their rows alive."""

    def __init__(
        self,
        estimator: BaseEstimator,
        data: Any,
        arguments: dict[str, Any],
        demand: Demand,
        goal: Goal | None,
    ) -> None:
        self.pattern, self.demand = EstimatorSpec.of(estimator), demand
        self._supplies = self.pattern.supplies(data, arguments)
        self._is_one_set = data is not None and arguments.get("validation_data") is data
        fit = estimator.fit  # type: ignore[attr-defined]
        size = inspect.signature(fit).parameters["batch_size"].default
        own = {"batch_size": size} | arguments | {"validation_data": None}
        job = Serialized.of(Job(pattern=self.pattern, arguments=own, goal=goal))

        self._context = RayContext.get()
        self.room = demand.make_room(self._context)
        self.depot = TrialStore.start()
        try:
            self.share_data()
            self.depot.share(JOB, job)
        except BaseException:
            self.close()
            raise

    def share_data(self) -> None:
        """Converts only what is not converted yet, or has been lost since."""
        self._context.cluster.wait_for_nodes()
        if self._is_one_set:
            self.depot.share(DATA, [shared(self._supplies[0])] * 2)
        else:
            self.depot.share(DATA, list(map(shared, self._supplies)))

    def trainable(self) -> type[Trial]:
        site = Site(
            depot=self.depot.name,
            placement=self.demand.placement,
            worker_env=self._context.cluster.worker_env,
            driver_node=None if self._context.is_local else ray.get_runtime_context().get_node_id(),
        )
        return type("trial", (Trial,), {"site": site})

    def close(self) -> None:
        self.depot.close()
        self._supplies = []
