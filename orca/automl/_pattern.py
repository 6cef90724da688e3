"""Copies of an estimator with other configs."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from learn.errors import ArgumentError
from learn.runner import Blueprint
from learn.serialization import Parcel
from learn.state.snapshot import Snapshot
from orca.learn._converted_data import Supply
from orca.learn._estimator import BaseEstimator
from orca.learn._recovery.last_fit import inputs_in
from orca.learn._workers import Crew, CrewSettings

_LEFT_OUT = (
    *("_crew", "_spec", "_model_dir", "_runs"),
    *("_last_output", "_description", "_load_conflict"),
)


@dataclass(frozen=True, kw_only=True)
class Pattern:
    """An estimator without its workers and its model_dir."""

    kind: type[BaseEstimator]
    attributes: dict[str, Any]
    blueprint: Blueprint
    first: Snapshot
    settings: CrewSettings

    @staticmethod
    def of(estimator: BaseEstimator) -> Pattern:
        crew = estimator._crew
        first = Snapshot(seed=estimator.seed, metadata=inputs_in(crew.snapshot.metadata))
        if crew.snapshot.state is not None:  # its optimizer would bring its own learning rate
            first = replace(first, state=estimator._weights_of(crew.snapshot).state)
        return Pattern(
            kind=type(estimator),
            attributes=vars(estimator) | dict.fromkeys(_LEFT_OUT),
            blueprint=crew.blueprint,
            first=first,
            settings=crew.settings,
        )

    def copy(
        self,
        config: dict[str, Any],
        snapshot: Snapshot | None = None,
        *,
        crew: Callable[..., Crew] = Crew,
        mixin: type | None = None,
    ) -> Any:
        """With `config` laid over the original's. The methods of `mixin` replace its own."""
        opened = self.blueprint.spec.open()
        is_sealed = isinstance(opened, Parcel)
        spec = opened.open() if is_sealed else opened
        spec = replace(spec, config=spec.config | config)
        parcel: Parcel[Any] = Parcel.of(spec)
        blueprint = replace(self.blueprint, spec=Parcel.of(parcel) if is_sealed else parcel)
        kind = self.kind if mixin is None else type(self.kind.__name__, (mixin, self.kind), {})
        copy: Any = object.__new__(kind)
        vars(copy).update(
            self.attributes,
            _spec=spec,
            _config=spec.config,
            _crew=crew(blueprint, snapshot or self.first, self.settings),
        )
        return copy

    def supplies(self, data: Any, arguments: dict[str, Any]) -> list[Supply]:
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

    def _train(self, train: Supply, checked: Supply | None, *_: Any, **__: Any) -> None:
        raise _ReadyError(train, checked)
