"""What a Keras worker holds besides its weights, for taking up a call of fit again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from learn import seeding
from learn.state.callback_state import CallbackState, Hook
from learn.state.snapshot import EncodedWorkerState
from learn.state.snapshotter import PER_RANK_PREFIX
from learn.tf2.adapters.library import layers_of, weights_of
from learn.tf2.callbacks import Callbacks
from learn.tf2.saving import optimizers
from learn.tf2.saving.codec import CODEC

if TYPE_CHECKING:
    from learn.tf2.runner import TFRunner

_OWN_CHANGES = f"{PER_RANK_PREFIX}changes"


class WorkerState:
    def __init__(self, runner: TFRunner, callbacks: Callbacks) -> None:
        self._runner, self._callbacks = runner, callbacks
        self.recall = CallbackState(callbacks.by_name, CODEC, self._in_the_snapshot)

    def between_epochs(self) -> EncodedWorkerState:
        values: dict[str, Any] = {"tables": self._callbacks.tables()}
        if self._runner.worker_info.size > 1:
            attributes, settings = self._runner.steps.changes.capture()
            values[_OWN_CHANGES] = attributes | settings
        return self.recall.capture() | {key: CODEC.dumps_entries(v) for key, v in values.items()}

    def midway(self, tally: dict[str, Any]) -> EncodedWorkerState:
        steps = self._runner.steps
        values = {
            "tally": tally,
            "metrics": steps.scores.capture(),
            "random": {"layers": steps.noise.capture(), "python": seeding.python_state()},
        }
        if self._runner.worker_info.size > 1:
            values |= {f"{PER_RANK_PREFIX}{n}": {"value": w.numpy()} for n, w in self._untrained()}
        return {key: CODEC.dumps_entries(v) for key, v in values.items()} | self.between_epochs()

    def restore_tables(self, notes: EncodedWorkerState) -> None:
        """Before the callbacks open their files."""
        self._callbacks.continue_tables(CODEC.loads(notes["tables"]))

    def restore(self, notes: EncodedWorkerState, fresh: tuple[Hook, ...]) -> None:
        if _OWN_CHANGES in notes:  # the snapshot has given this worker rank 0's attributes
            self._runner.steps.changes.restore(CODEC.loads(notes[_OWN_CHANGES]))
        self.recall.restore(notes, keep_from=fresh)
        for callback in self._callbacks.by_name.values():
            # Keras 3 gives min_delta its sign when it picks the comparison, which it will again.
            if getattr(callback, "monitor_op", True) is None and hasattr(callback, "min_delta"):
                callback.min_delta = abs(callback.min_delta)

    def restore_midway(
        self, notes: EncodedWorkerState, inherited: list[EncodedWorkerState]
    ) -> None:
        for number, weight in self._untrained():
            own = notes.get(f"{PER_RANK_PREFIX}{number}")
            if own and isinstance(value := CODEC.loads(own).get("value"), np.ndarray | np.generic):
                weight.assign(value)
        self._runner.steps.scores.restore([CODEC.loads(own["metrics"]) for own in inherited])

    def restore_random(self, notes: EncodedWorkerState) -> None:
        states = CODEC.loads(notes["random"])
        self._runner.steps.noise.restore(states["layers"])
        seeding.set_python_state(states["python"])

    def _untrained(self) -> list[tuple[int, Any]]:
        """Such as BatchNorm's statistics. A frozen layer's stay as they are."""
        model = self._runner.model
        frozen = {id(w) for x in layers_of(model)[1:] if not x.trainable for w in weights_of(x)}
        numbered = enumerate(weights_of(model))
        return [(n, w) for n, w in numbered if not w.trainable and id(w) not in frozen]

    def _in_the_snapshot(self) -> Iterator[Any]:
        model = self._runner.model
        yield from (*layers_of(model), *weights_of(model), *model.metrics)
        yield from (getattr(c, "params", None) or model for c in self._callbacks.by_name.values())
        for optimizer in optimizers.optimizers_of(model):
            yield from (optimizer, *optimizers.variables_of(optimizer))
