"""Describes the model and optimizer that an estimator's creators make, by running them here."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from learn.errors import CheckpointError
from learn.runner import Blueprint
from learn.snapshot import Snapshot
from orca.learn._recovery.digest import digest


class Describer(Protocol):
    """A framework's `description` module."""

    def opened(self, spec: Any) -> Any: ...

    def code(self, spec: Any, options: Any) -> dict[str, Any]: ...

    def creates_weights(self, spec: Any) -> bool: ...

    def state(self, snapshot: Snapshot) -> Any: ...

    def parameters(self, runner: Any) -> Sequence[Any]: ...

    def optimizer_settings(self, runner: Any) -> dict[str, Any]: ...


class _Built(NamedTuple):
    optimizer_settings: dict[str, Any]
    shapes: list[tuple[int, ...]]
    weight_hashes: list[str]


class ModelDescription:
    """Runs the creators only when it is first asked, and keeps no weights."""

    def __init__(self, blueprint: Blueprint, describer: Describer) -> None:
        self.blueprint, self._describer = blueprint, describer

    @property
    def optimizer_settings(self) -> dict[str, Any]:
        return self._first.optimizer_settings

    def settings(self) -> dict[str, Any]:
        """Returns the model's part of a run's identity, by name."""
        spec = self._describer.opened(self.blueprint.spec)
        options = vars(spec.recipe) | self.optimizer_settings
        settings = {
            **{f"config[{key!r}]": value for key, value in spec.config.items()},
            # Options that are off are left out, so that a library's new one changes no identity.
            **{name: value for name, value in options.items() if value not in (None, False)},
            "the parameters' shapes": self._first.shapes,
        }
        if self._describer.creates_weights(spec):
            settings["the weights that the model's creator loads"] = self._loaded_weights
        return settings

    def code(self, options: Any) -> dict[str, Any]:
        """Returns the user's code that decides a fit's result, as the workers get it, by name."""
        return self._describer.code(self._describer.opened(self.blueprint.spec), options)

    def hash_of(self, snapshot: Snapshot) -> str:
        return digest(self._describer.state(snapshot))

    def fits(self, snapshot: Snapshot) -> bool:
        """Returns whether the model can load the snapshot."""
        try:
            self.blueprint.build_alone(snapshot, predict_only=False)
        except CheckpointError:
            return False
        return True

    @cached_property
    def _first(self) -> _Built:
        return self._build(seed=0)

    @cached_property
    def _loaded_weights(self) -> list[str]:
        """The weights that come out the same under two seeds, as pretrained ones do."""
        pairs = zip(self._first.weight_hashes, self._build(seed=1).weight_hashes, strict=False)
        return [first for first, second in pairs if first == second]

    def _build(self, seed: int) -> _Built:
        try:
            runner = self.blueprint.build_alone(Snapshot(seed=seed), predict_only=False)
        except Exception:
            # A creator may need what only the workers have. If it is at fault, they report it.
            return _Built({}, [], [])
        parameters = self._describer.parameters(runner)
        return _Built(
            self._describer.optimizer_settings(runner),
            [tuple(parameter.shape) for parameter in parameters],
            list(map(digest, parameters)),
        )
