"""Tracks what callbacks change in a Keras model, its loss and its optimizers besides the weights.

A traced step has Python values built into its graph, so rebuilt workers would use a changed value
that the old ones had ignored. Steps are therefore traced again after a change, which makes training
depend only on what a snapshot holds. A change that needs `compile` to take effect is refused.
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

# Values in base64, by keys that hold the owner's role, its place, its class and the attribute.
Changes = dict[str, str]

# Keras sets these itself.
_IGNORED = ("built", "stop_training", "stop_evaluating", "stop_predicting")
_STAGES = (
    "To train in stages, save_weights, and load_weights into an estimator whose creator builds "
    "and compiles the model for the next stage."
)


class ChangeTracker:
    """Follows the public attributes that hold plain values, or variables that are not weights."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._changed: set[tuple[int, str]] = set()  # each owner's id, and the attribute
        self._needs_tracing = False
        self.accept_values()
        self.accept_structure()

    def accept_values(self) -> None:
        """Counts the present values as unchanged. Tracing a step builds layers, and sets some."""
        self._digests = {place: digest for place, digest, _ in self._read()}

    def accept_structure(self) -> None:
        """Counts the present layers as unchanged. A GAN's own step may freeze some."""
        things = [*self._layers(), *weights_of(self._model)]
        self._trainable = [(thing, thing.trainable) for thing in things]
        self._rates = [(x, getattr(x, "_learning_rate", None)) for x in self._optimizers()]

    def notice(self) -> None:
        """Records which values have changed since they were last read."""
        for place, digest, is_in_graph in self._read():
            if self._digests.get(place) != digest:
                self._digests[place] = digest
                self._changed.add(place)
                self._needs_tracing |= is_in_graph

    def take_needs_tracing(self) -> bool:
        """Says whether a value that graphs have built in has changed since the last call."""
        self.notice()
        needs_tracing, self._needs_tracing = self._needs_tracing, False
        return needs_tracing

    def check(self) -> None:
        """Raises if a callback has made a change that the creator and a snapshot cannot repeat."""
        present = set(map(id, [*self._layers(), *weights_of(self._model)]))
        for thing, was_trainable in self._trainable:
            if id(thing) not in present or thing.trainable != was_trainable:
                change = "changed `trainable` of" if id(thing) in present else "replaced"
                raise ArgumentError(
                    f"A callback {change} {thing.name!r}. That needs a new compile(), which "
                    f"recovery, resume and load could not repeat. {_STAGES}"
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
        """Gives the changed attributes of the layers, and those of the optimizers and losses."""
        self.notice()
        of_layers: Changes = {}
        of_others: Changes = {}
        for (role, place), owner, name, value in self._attributes():
            if (id(owner), name) in self._changed and (content := _encoded(value)) is not None:
                key = json.dumps([role, place, type(owner).__name__, name])
                (of_layers if role == "layer" else of_others)[key] = base64.b64encode(
                    content
                ).decode()
        return of_layers, of_others

    def restore(self, changes: Mapping[str, str]) -> None:
        """Sets the attributes. Raises ValueError if they are those of another model's layers."""
        owners = dict(self._owners())
        for key, text in changes.items():
            role, place, kind, name = json.loads(key)
            if type(owner := owners.get((role, place))).__name__ != kind:
                if role == "layer":
                    raise ValueError(f"it has a {kind} as layer {place}, and this one does not")
                continue  # such as the optimizer of a model that is loaded with compile=False
            if not _is_tracked(name):
                raise ValueError(f"it sets the private attribute {name!r}")
            content = base64.b64decode(text)
            old: Any = getattr(owner, name, None)
            if is_variable(old):
                old.assign(CODEC.loads(content))
            elif _encoded(old) != content:
                setattr(owner, name, CODEC.loads(content))
            self._changed.add((id(owner), name))

    def _read(self) -> Iterator[tuple[tuple[int, str], int, bool]]:
        """Yields each value's place, its checksum, and whether a graph would have it built in."""
        for _, owner, name, value in self._attributes():
            if (content := _encoded(value)) is not None:
                yield (id(owner), name), zlib.crc32(content), not is_variable(value)

    def _attributes(self) -> Iterator[tuple[tuple[str, int], Any, str, Any]]:
        saved = [*weights_of(self._model)]
        for optimizer in optimizers.optimizers_of(self._model):
            saved += optimizers.variables_of(optimizer)
        in_snapshot = set(map(id, saved))
        # These derive their attributes from weights and vocabularies, which a state has already.
        kinds = keras_of(self._model).layers
        derived = (kinds.Normalization, kinds.StringLookup, kinds.IntegerLookup)
        for position, owner in self._owners():
            if isinstance(owner, derived):
                continue
            # A legacy optimizer of tf_keras keeps its settings apart from its attributes.
            settings = [x for x in getattr(owner, "_hyper", ()) if x != "learning_rate"]
            values = vars(owner) | {name: getattr(owner, name) for name in settings}
            for name, value in values.items():
                if _is_tracked(name) and id(value) not in in_snapshot:
                    yield position, owner, name, value

    def _owners(self) -> Iterator[tuple[tuple[str, int], Any]]:
        rates = (getattr(x, "_learning_rate", None) for x in self._optimizers())
        losses = tf.nest.flatten(getattr(self._model, "loss", None))
        by_role = {
            "layer": self._layers(),
            "optimizer": self._optimizers(),
            "schedule": [rate for rate in rates if hasattr(rate, "get_config")],
            "loss": [loss for loss in losses if hasattr(loss, "__dict__")],
        }
        for role, owners in by_role.items():
            yield from (((role, place), owner) for place, owner in enumerate(owners))

    def _layers(self) -> list[Any]:
        """Leaves out tf_keras's metrics, which are layers too, and which a step may add."""
        return [layer for layer in layers_of(self._model) if not hasattr(layer, "update_state")]

    def _optimizers(self) -> list[Any]:
        return [getattr(x, "inner_optimizer", x) for x in optimizers.optimizers_of(self._model)]


def _is_tracked(name: str) -> bool:
    return not name.startswith("_") and name not in _IGNORED


def _encoded(value: Any) -> bytes | None:
    """Gives None for a value that is not plain."""
    return CODEC.dumps(np.asarray(value.numpy()) if is_variable(value) else _unwrapped(value))


def _unwrapped(value: Any) -> Any:
    """Keras wraps the lists, tuples and dicts that a layer is given in classes of its own."""
    if isinstance(value, dict):
        return {key: _unwrapped(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_unwrapped, value))
    return value
