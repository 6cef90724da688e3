"""Describes the model and optimizer that an estimator's creators make, by running them here."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from learn.errors import CheckpointError
from learn.runner import RunnerFactory
from learn.state.snapshot import Snapshot
from orca.learn._recovery.digest import digest, names_used_by
from orca.learn._recovery.identity import config_settings

# A callback can change training only through these attributes of its runner or its Keras model.
_TRAINING_NAMES = {
    *("model", "models", "optimizer", "optimizers", "scheduler", "schedulers", "criterion"),
    *("batch", "loss", "config", "stop", "stop_training"),
}
_TRAINING_CALLBACKS = {
    *("EarlyStopping", "MaxstepsCallback"),
    *("LearningRateScheduler", "ReduceLROnPlateau", "SwapEMAWeights"),
}


class Describer(Protocol):
    """A framework's `description` module."""

    def opened(self, spec: Any) -> Any: ...

    def code(self, spec: Any, options: Any) -> dict[str, Any]: ...

    def callbacks(self, options: Any) -> list[Any]: ...

    def state(self, snapshot: Snapshot) -> Any: ...

    def parameters(self, runner: Any) -> Sequence[Any]: ...

    def optimizer_settings(self, runner: Any) -> dict[str, Any]: ...


class _Built(NamedTuple):
    optimizer_settings: dict[str, Any]
    shapes: list[tuple[int, ...]]
    weight_hashes: list[str]


class ModelDescription:
    """Runs the creators only when it is first asked, and keeps no weights."""

    def __init__(
        self, factory: RunnerFactory, describer: Describer, drawn: Collection[int]
    ) -> None:
        """`drawn` has the places of the parameters that the user's program has drawn at random."""
        self.factory, self._describer, self._drawn = factory, describer, drawn

    @property
    def optimizer_settings(self) -> dict[str, Any]:
        return self._first.optimizer_settings

    def settings(self) -> dict[str, Any]:
        """Returns the model's part of a run's identity, by name."""
        spec = self._describer.opened(self.factory.spec)
        options = vars(spec.step_options) | self.optimizer_settings
        # It is on by default, and a default must not change the identity of a saved run.
        options["sync_batch_norm"] = None if spec.step_options.sync_batch_norm else "off"
        return {
            **config_settings(spec.config),
            # Options that are off are left out, so that a library's new one changes no identity.
            **{name: value for name, value in options.items() if value not in (None, False)},
            "the parameters' shapes": self._first.shapes,
            "the weights that the model comes with": self._loaded_weights,
        }

    def code(self, options: Any) -> dict[str, Any]:
        """Returns the user's code that decides a fit's result, as the workers get it, by name."""
        callbacks = list(filter(_may_change_training, self._describer.callbacks(options)))
        spec = self._describer.opened(self.factory.spec)
        return self._describer.code(spec, options) | {"the callbacks": callbacks}

    def hash_of(self, snapshot: Snapshot) -> str:
        return digest(self._describer.state(snapshot))

    def fits(self, snapshot: Snapshot) -> bool:
        """Returns whether the model can load the snapshot."""
        try:
            self.factory.build_alone(snapshot, predict_only=False)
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
        return [a for place, (a, b) in enumerate(pairs) if a == b and place not in self._drawn]

    def _build(self, seed: int) -> _Built:
        try:
            runner = self.factory.build_alone(Snapshot(seed=seed), predict_only=False)
        except Exception:
            # A creator may need what only the workers have. If it is at fault, they report it.
            return _Built({}, [], [])
        parameters = self._describer.parameters(runner)
        return _Built(
            self._describer.optimizer_settings(runner),
            [tuple(parameter.shape) for parameter in parameters],
            list(map(digest, parameters)),
        )


def _may_change_training(callback: Any) -> bool:
    """Returns False for a callback that only logs, so that adding one trains nothing again."""
    is_stock = any(kind.__name__ in _TRAINING_CALLBACKS for kind in type(callback).__mro__)
    return is_stock or not _TRAINING_NAMES.isdisjoint(names_used_by(callback))
