"""Encodes plain values and TensorFlow's tensors as bytes that are safe to read from a file."""

from typing import Any

import tensorflow as tf

from learn import plain
from learn.tf2.adapters.library import weights_of


class _KerasCodec(plain.Codec):
    def pack_tensor(self, value: Any) -> Any:
        is_eager = isinstance(value, tf.Tensor) and hasattr(value, "numpy")
        return plain.pack_array(value.numpy()) if is_eager else None

    def unpack_tensor(self, packed: Any) -> Any:
        return tf.constant(plain.unpack_array(packed))

    def state_of(self, thing: Any) -> Any:
        variables = _variables(thing)
        return [v.numpy() for v in variables] if variables else super().state_of(thing)

    def set_state(self, thing: Any, state: Any) -> None:
        if variables := _variables(thing):
            for variable, value in zip(variables, state, strict=False):
                variable.assign(value)
        else:
            super().set_state(thing, state)


def is_variable(thing: Any) -> bool:
    """Whether it is a variable of TensorFlow or of Keras."""
    return hasattr(type(thing), "assign") and hasattr(type(thing), "numpy")


def _variables(thing: Any) -> list[Any]:
    """Of a variable, a metric, a layer or a model."""
    if is_variable(thing):
        return [thing]
    if hasattr(type(thing), "update_state"):
        return list(getattr(thing, "variables", ()))
    return weights_of(thing) if hasattr(type(thing), "add_weight") and thing.built else []


CODEC = _KerasCodec()
