"""Describes the model and optimizer that an estimator's creators make, by running them locally."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from learn.errors import CheckpointError
from learn.runner import Runner, RunnerFactory
from learn.state.snapshot import Snapshot
from orca.learn._recovery.digest import digest, names_used_by
from orca.learn._recovery.identity import config_settings

# A callback can change training only through these attributes of its runner or its Keras model.
_TRAINING_ATTRIBUTES = {
    *("model", "models", "optimizer", "optimizers", "scheduler", "schedulers", "criterion"),
    *("batch", "loss", "config", "stop", "stop_training"),
}
# These library callbacks change training. A library's code is not searched for the names above.
_TRAINING_CALLBACKS = {
    *("EarlyStopping", "MaxstepsCallback"),
    *("LearningRateScheduler", "ReduceLROnPlateau", "SwapEMAWeights"),
}


class Describer(Protocol):
    """The functions of a framework's `saving.description` module."""

    def opened(self, spec: Any) -> Any: ...

    def code(self, spec: Any, options: Any) -> dict[str, Any]: ...

    def callbacks(self, options: Any) -> list[Any]: ...

    def state(self, snapshot: Snapshot) -> Any: ...

    def parameters(self, runner: Any) -> Sequence[Any]: ...

    def optimizer_settings(self, runner: Any) -> dict[str, Any]: ...


class _Parameters(NamedTuple):
    shapes: list[tuple[int, ...]]
    hashes: list[str]


class ModelDescription:
    """Provides the model's part of a run's identity, and the optimizer's settings.

    It runs the creators only when it is first asked, and keeps none of the weights.
    """

    def __init__(
        self, factory: RunnerFactory, describer: Describer, random_parameters: Collection[int]
    ) -> None:
        """`random_parameters` has the indexes of those that the user's program drew at random."""
        self._factory = factory
        self._describer = describer
        self._random_parameters = random_parameters
        self._optimizer_settings: dict[str, Any] | None = None

    @property
    def optimizer_settings(self) -> dict[str, Any]:
        """The settings that the creators give the optimizers and schedulers, by name."""
        if self._optimizer_settings is None:
            self._build(seed=0)
        return self._optimizer_settings or {}

    def identity_settings(self) -> dict[str, Any]:
        """Returns the settings that make this model's training one job, by name."""
        parameters = self._parameters
        spec = self._describer.opened(self._factory.spec)
        options = vars(spec.step_options) | self.optimizer_settings
        # This option is on by default, and a default must not change the identity of a saved run.
        options["sync_batch_norm"] = None if spec.step_options.sync_batch_norm else "off"
        return {
            **config_settings(spec.config),
            # Options that are off are left out, so that a library's new one changes no identity.
            **{name: value for name, value in options.items() if value not in (None, False)},
            "the parameters' shapes": parameters.shapes,
            "the weights that the model comes with": parameters.hashes,
        }

    def identity_code(self, options: Any) -> dict[str, Any]:
        """Returns the user's code that decides a fit's result, as the workers get it, by name."""
        callbacks = list(filter(_may_change_training, self._describer.callbacks(options)))
        spec = self._describer.opened(self._factory.spec)
        return self._describer.code(spec, options) | {"the callbacks": callbacks}

    def hash_of(self, snapshot: Snapshot) -> str:
        return digest(self._describer.state(snapshot))

    def can_load(self, snapshot: Snapshot) -> bool:
        try:
            self._factory.build_single_process(snapshot)
        except CheckpointError:
            return False
        return True

    @cached_property
    def _parameters(self) -> _Parameters:
        """The shapes of all parameters, and the hashes of those that are not drawn at random.

        Such parameters, for example pretrained ones, come out the same under two seeds.
        """
        first, second = self._parameters_under(seed=0), self._parameters_under(seed=1)
        hashes = [
            one
            for index, (one, other) in enumerate(zip(first.hashes, second.hashes, strict=False))
            if one == other and index not in self._random_parameters
        ]
        return _Parameters(first.shapes, hashes)

    def _parameters_under(self, seed: int) -> _Parameters:
        runner = self._build(seed)
        parameters = [] if runner is None else self._describer.parameters(runner)
        shapes = [tuple(parameter.shape) for parameter in parameters]
        return _Parameters(shapes, list(map(digest, parameters)))

    def _build(self, seed: int) -> Runner | None:
        """Runs the creators, and records the optimizer's settings the first time."""
        try:
            runner = self._factory.build_single_process(Snapshot(seed=seed))
        except Exception:
            # A creator may need what only the workers have. If it is at fault, they report it.
            runner = None
        if self._optimizer_settings is None:
            self._optimizer_settings = self._describer.optimizer_settings(runner) if runner else {}
        return runner


def _may_change_training(callback: Any) -> bool:
    """Returns False for a callback that only logs, so that adding one trains nothing again."""
    is_known = any(base.__name__ in _TRAINING_CALLBACKS for base in type(callback).__mro__)
    return is_known or not _TRAINING_ATTRIBUTES.isdisjoint(names_used_by(callback))
