"""Tracks what callbacks change in a Keras model, its loss and its optimizers, besides weights.

A traced step has Python values built into its graph. After a callback changed one, the old workers
would ignore the change while restarted ones used it. Steps are therefore traced again after a
change, which makes training depend only on what a snapshot holds. A change that needs `compile` to
take effect is refused.
"""

import base64
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from learn.errors import ArgumentError
from learn.tf2.adapters.library import keras_of, layers_of, weights_of
from learn.tf2.saving import optimizers
from learn.tf2.saving.codec import CODEC, is_variable

# Changed attributes, as checkpoints store them. A key is a JSON list of the owner's role, its
# index, its class and the attribute's name. A value is the encoded attribute, in base64.
Changes = dict[str, str]

# Keras sets these itself.
_IGNORED = ("built", "stop_training", "stop_evaluating", "stop_predicting")


class ChangeTracker:
    """Watches the public attributes that hold plain values, or variables that are not weights."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._changed: set[tuple[int, str]] = set()  # each owner's id, and the attribute
        self._needs_retrace = False
        self.accept_values()
        self.accept_structure()

    def accept_values(self) -> None:
        """Takes the current values as the baseline. Tracing builds layers, which sets some."""
        self._digests = {key: digest for key, digest, _ in self._checksums()}

    def accept_structure(self) -> None:
        """Takes the current layers as the baseline. A GAN's own step may freeze some."""
        parts = [*self._layers(), *weights_of(self._model)]
        self._trainable = [(part, part.trainable) for part in parts]
        self._rates = [(x, getattr(x, "_learning_rate", None)) for x in self._optimizers()]

    def detect(self) -> None:
        """Records which values have changed since they were last read."""
        for key, digest, is_in_graph in self._checksums():
            if self._digests.get(key) != digest:
                self._digests[key] = digest
                self._changed.add(key)
                self._needs_retrace |= is_in_graph

    def pop_needs_retrace(self) -> bool:
        """Returns whether a value that is built into graphs has changed since the last call."""
        self.detect()
        needs_retrace, self._needs_retrace = self._needs_retrace, False
        return needs_retrace

    def check(self) -> None:
        """Raises if a callback has made a change that the creator and a snapshot cannot repeat."""
        present = set(map(id, [*self._layers(), *weights_of(self._model)]))
        for part, was_trainable in self._trainable:
            if id(part) not in present or part.trainable != was_trainable:
                change = "changed `trainable` of" if id(part) in present else "replaced"
                raise ArgumentError(
                    f"A callback {change} {part.name!r}. That needs a new compile(), which "
                    "recovery, resume and load could not repeat. To train in stages, save_weights, "
                    "and load_weights into an estimator whose creator builds and compiles the "
                    "model for the next stage."
                )
        for optimizer, rate in self._rates:
            now = getattr(optimizer, "_learning_rate", None)
            if now is not rate and (callable(now) or callable(rate)):
                raise ArgumentError(
                    "A callback replaced the optimizer's learning rate schedule, which recovery, "
                    "resume and load could not restore. Give the optimizer its schedule in the "
                    "creator, or set a number, as LearningRateScheduler does."
                )

    def capture(self) -> tuple[Changes, Changes]:
        """Returns the changed attributes of the layers, and those of the optimizers and losses."""
        self.detect()
        of_layers: Changes = {}
        of_others: Changes = {}
        for (role, index), owner, name, value in self._attributes():
            if (id(owner), name) in self._changed and (content := _encode(value)) is not None:
                key = json.dumps([role, index, type(owner).__name__, name])
                changes = of_layers if role == "layer" else of_others
                changes[key] = base64.b64encode(content).decode()
        return of_layers, of_others

    def restore(self, changes: Mapping[str, str]) -> None:
        """Sets the attributes. Raises ValueError if they are those of another model's layers."""
        owners = dict(self._owners())
        for key, text in changes.items():
            role, index, kind, name = json.loads(key)
            if type(owner := owners.get((role, index))).__name__ != kind:
                if role == "layer":
                    raise ValueError(f"it has a {kind} as layer {index}, and this one does not")
                continue  # For example, a model that is loaded with compile=False has no optimizer.
            if not _is_tracked(name):
                raise ValueError(f"it sets the private attribute {name!r}")
            content = base64.b64decode(text)
            old: Any = getattr(owner, name, None)
            if is_variable(old):
                old.assign(CODEC.loads(content))
            elif _encode(old) != content:
                setattr(owner, name, CODEC.loads(content))
            self._changed.add((id(owner), name))

    def _checksums(self) -> Iterator[tuple[tuple[int, str], int, bool]]:
        """Yields each attribute's key, its checksum, and whether a graph would have it built in."""
        for _, owner, name, value in self._attributes():
            if (content := _encode(value)) is not None:
                yield (id(owner), name), zlib.crc32(content), not is_variable(value)

    def _attributes(self) -> Iterator[tuple[tuple[str, int], Any, str, Any]]:
        """Yields each watched attribute as its owner's role and index, owner, name and value."""
        saved = [*weights_of(self._model)]
        for optimizer in optimizers.optimizers_of(self._model):
            saved += optimizers.variables_of(optimizer)
        in_snapshot = set(map(id, saved))
        # These layers derive their attributes from weights and vocabularies, which are saved.
        layer_types = keras_of(self._model).layers
        derived_types = (
            layer_types.Normalization,
            layer_types.StringLookup,
            layer_types.IntegerLookup,
        )
        for position, owner in self._owners():
            if isinstance(owner, derived_types):
                continue
            # A legacy optimizer of tf_keras keeps its settings apart from its attributes.
            settings = [x for x in getattr(owner, "_hyper", ()) if x != "learning_rate"]
            values = vars(owner) | {name: getattr(owner, name) for name in settings}
            for name, value in values.items():
                if _is_tracked(name) and id(value) not in in_snapshot:
                    yield position, owner, name, value

    def _owners(self) -> Iterator[tuple[tuple[str, int], Any]]:
        """Yields each layer, optimizer, schedule and loss, after its role and its index."""
        rates = (getattr(x, "_learning_rate", None) for x in self._optimizers())
        losses = tf.nest.flatten(getattr(self._model, "loss", None))
        by_role = {
            "layer": self._layers(),
            "optimizer": self._optimizers(),
            "schedule": [rate for rate in rates if hasattr(rate, "get_config")],
            "loss": [loss for loss in losses if hasattr(loss, "__dict__")],
        }
        for role, owners in by_role.items():
            yield from (((role, index), owner) for index, owner in enumerate(owners))

    def _layers(self) -> list[Any]:
        """Returns the layers without tf_keras's metrics, which are layers that a step may add."""
        return [layer for layer in layers_of(self._model) if not hasattr(layer, "update_state")]

    def _optimizers(self) -> list[Any]:
        return [getattr(x, "inner_optimizer", x) for x in optimizers.optimizers_of(self._model)]


def _is_tracked(name: str) -> bool:
    return not name.startswith("_") and name not in _IGNORED


def _encode(value: Any) -> bytes | None:
    """Returns the value as bytes, or None if it is not a plain value."""
    return CODEC.dumps(np.asarray(value.numpy()) if is_variable(value) else _unwrap(value))


def _unwrap(value: Any) -> Any:
    """Converts Keras's tracked lists, tuples and dicts back to plain ones."""
    if isinstance(value, dict):
        return {key: _unwrap(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_unwrap, value))
    return value
