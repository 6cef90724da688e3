"""Copies of an estimator with other configs."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from learn.errors import ArgumentError
from learn.runner import RunnerFactory
from learn.serialization import Serialized
from learn.state.snapshot import Snapshot
from orca.learn._converted_data import ConvertedData
from orca.learn._estimator import BaseEstimator
from orca.learn._recovery.last_fit import inputs_in
from orca.learn._workers import WorkerManager, WorkerSettings

_LEFT_OUT = (
    *("_manager", "_spec", "_model_dir", "_runs"),
    *("_last_output", "_description", "_load_conflict"),
)


@dataclass(frozen=True, kw_only=True)
class EstimatorSpec:
    """An estimator without its workers and its model_dir."""

    kind: type[BaseEstimator]
    attributes: dict[str, Any]
    factory: RunnerFactory
    first: Snapshot
    settings: WorkerSettings

    @staticmethod
    def of(estimator: BaseEstimator) -> EstimatorSpec:
        manager = estimator._manager
        first = Snapshot(seed=estimator.seed, metadata=inputs_in(manager.snapshot.metadata))
        if manager.snapshot.state is not None:  # its optimizer would bring its own learning rate
            first = replace(first, state=estimator._weights_of(manager.snapshot).state)
        return EstimatorSpec(
            kind=type(estimator),
            attributes=vars(estimator) | dict.fromkeys(_LEFT_OUT),
            factory=manager.factory,
            first=first,
            settings=manager.settings,
        )

    def copy(
        self,
        config: dict[str, Any],
        snapshot: Snapshot | None = None,
        *,
        manager: Callable[..., WorkerManager] = WorkerManager,
        mixin: type | None = None,
    ) -> Any:
        """With `config` laid over the original's. The methods of `mixin` replace its own."""
        opened = self.factory.spec.open()
        is_sealed = isinstance(opened, Serialized)
        spec = opened.open() if is_sealed else opened
        spec = replace(spec, config=spec.config | config)
        parcel: Serialized[Any] = Serialized.of(spec)
        factory = replace(self.factory, spec=Serialized.of(parcel) if is_sealed else parcel)
        kind = self.kind if mixin is None else type(self.kind.__name__, (mixin, self.kind), {})
        copy: Any = object.__new__(kind)
        vars(copy).update(
            self.attributes,
            _spec=spec,
            _config=spec.config,
            _manager=manager(factory, snapshot or self.first, self.settings),
        )
        return copy

    def supplies(self, data: Any, arguments: dict[str, Any]) -> list[ConvertedData]:
        """Has `fit` check its arguments here on the driver, and stops it short of training."""
        if arguments.get("resume"):
            raise ArgumentError("A trial takes no resume=. Resume with tune.Tuner.restore.")
        rehearsal = self.copy({}, mixin=_Rehearsal)
        try:
            inspect.signature(rehearsal.fit).bind(data, **arguments)
        except TypeError as error:
            raise ArgumentError(
                f"These are not arguments of the estimator's fit: {error}."
            ) from None
        try:
            rehearsal.fit(data, **arguments)
        except _ReadyError as ready:
            return [supply for supply in ready.args if supply is not None]
        raise AssertionError("fit did not come to train.")


class _ReadyError(Exception):
    pass


class _Rehearsal:
    def _fit(self, *args: Any, listen: Any = None, **named: Any) -> Any:
        """Without `listen`, which would have callbacks open their files and runs here."""
        return super()._fit(*args, **named)  # type: ignore[misc]

    def _train(
        self, train: ConvertedData, checked: ConvertedData | None, *_: Any, **__: Any
    ) -> None:
        raise _ReadyError(train, checked)
