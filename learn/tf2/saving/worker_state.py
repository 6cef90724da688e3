"""Saves and restores what one worker holds during a fit, besides the model and the optimizers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from learn import seeding
from learn.state.callback_state import CallbackState, Hook
from learn.state.snapshot import EncodedWorkerState
from learn.state.snapshotter import PER_RANK_PREFIX
from learn.tf2.adapters.library import layers_of, weights_of
from learn.tf2.callbacks import CallbackList
from learn.tf2.metrics.meters import Meter
from learn.tf2.saving import optimizers
from learn.tf2.saving.codec import CODEC
from learn.tf2.state import TrainState

_CHANGED_ATTRIBUTES = f"{PER_RANK_PREFIX}changes"


class WorkerState:
    """Encodes a worker's callbacks, metrics and random generators as entries of a snapshot.

    Checkpoints store the entries' keys, such as "tables" and "tally", so those must not change.
    """

    def __init__(self, state: TrainState, callbacks: CallbackList) -> None:
        self._state, self._callbacks = state, callbacks
        self._has_peers = state.strategy.worker_info.size > 1
        self.callback_state = CallbackState(callbacks.by_name, CODEC, self._saved_elsewhere)

    def capture_between_epochs(self) -> EncodedWorkerState:
        """Returns the state after a finished epoch."""
        return self._capture({"logs": self._state.epoch_logs or {}})

    def capture_mid_epoch(self, meter: Meter) -> EncodedWorkerState:
        """Returns the state between two steps, which adds the metrics and the random generators."""
        steps = self._state.steps
        entries = {
            "tally": meter.to_dict(),
            "metrics": steps.metrics.capture(),
            "random": {"layers": steps.random_state.capture(), "python": seeding.python_state()},
        }
        if self._has_peers:
            for index, weight in self._non_trainable_weights():
                entries[f"{PER_RANK_PREFIX}{index}"] = {"value": weight.numpy()}
        return self._capture(entries)

    def _capture(self, entries: dict[str, Any]) -> EncodedWorkerState:
        """Encodes the entries together with those that every snapshot has."""
        entries = entries | {"tables": self._callbacks.read_csv_logs()}
        if self._has_peers:
            attributes, settings = self._state.steps.changes.capture()
            entries[_CHANGED_ATTRIBUTES] = attributes | settings
        encoded = {key: CODEC.dumps_entries(entry) for key, entry in entries.items()}
        return self.callback_state.capture() | encoded

    def restore_csv_logs(self, encoded: EncodedWorkerState) -> None:
        """Restores the CSVLoggers' files. It must run before the callbacks open them."""
        self._callbacks.restore_csv_logs(CODEC.loads(encoded["tables"]))

    def restore(self, encoded: EncodedWorkerState, keep_from: tuple[Hook, ...]) -> None:
        """Restores the callbacks, what they changed in the model, and the last epoch's logs.

        What the hooks in `keep_from` have just set in a callback is left as it is.
        """
        if "logs" in encoded:
            self._state.epoch_logs = CODEC.loads(encoded["logs"])
        if _CHANGED_ATTRIBUTES in encoded:  # These replace rank 0's, which the model now has.
            self._state.steps.changes.restore(CODEC.loads(encoded[_CHANGED_ATTRIBUTES]))
        self.callback_state.restore(encoded, keep_from=keep_from)
        for callback in self._callbacks.by_name.values():
            # Keras 3 multiplies `min_delta` by a sign when it chooses `monitor_op`. A restored
            # callback has yet to choose, so it must not have the sign already.
            if getattr(callback, "monitor_op", True) is None and hasattr(callback, "min_delta"):
                callback.min_delta = abs(callback.min_delta)

    def restore_mid_epoch(
        self, encoded: EncodedWorkerState, inherited: list[EncodedWorkerState]
    ) -> list[Meter]:
        """Restores this worker's non-trainable weights and its metrics.

        `inherited` has the states of the earlier workers whose counts this one continues. Their
        metrics are added up, and their meters are returned.
        """
        for index, weight in self._non_trainable_weights():
            entry = encoded.get(f"{PER_RANK_PREFIX}{index}")
            value = CODEC.loads(entry).get("value") if entry else None
            if isinstance(value, np.ndarray | np.generic):
                weight.assign(value)
        self._state.steps.metrics.restore([CODEC.loads(each["metrics"]) for each in inherited])
        return [Meter.from_dict(CODEC.loads(each["tally"])) for each in inherited]

    def restore_random_state(self, encoded: EncodedWorkerState) -> None:
        """Restores the generators of the layers, of Python and of NumPy."""
        generators = CODEC.loads(encoded["random"])
        self._state.steps.random_state.restore(generators["layers"])
        seeding.set_python_state(generators["python"])

    def _non_trainable_weights(self) -> list[tuple[int, Any]]:
        """Returns the weights that may differ between workers within an epoch, with their indices.

        BatchNorm's statistics are an example. A frozen layer's weights never change.
        """
        model = self._state.model
        frozen_layers = (layer for layer in layers_of(model)[1:] if not layer.trainable)
        frozen = {id(weight) for layer in frozen_layers for weight in weights_of(layer)}
        indexed = enumerate(weights_of(model))
        return [(index, w) for index, w in indexed if not w.trainable and id(w) not in frozen]

    def _saved_elsewhere(self) -> Iterator[Any]:
        """Yields the objects that a callback may refer to, but that are not its own state."""
        model = self._state.model
        yield from (*layers_of(model), *weights_of(model), *model.metrics)
        yield from (getattr(c, "params", None) or model for c in self._callbacks.by_name.values())
        for optimizer in optimizers.optimizers_of(model):
            yield from (optimizer, *optimizers.variables_of(optimizer))
