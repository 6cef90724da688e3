"""Encodes plain values and TensorFlow's tensors as bytes that are safe to read from a file."""

from typing import Any

import tensorflow as tf

from learn import plain
from learn.tf2.adapters.library import weights_of


class _KerasCodec(plain.Codec):
    """Adds eager tensors, and the state of Keras's variables, metrics and layers, to the codec."""

    def pack_tensor(self, value: Any) -> Any:
        is_eager = isinstance(value, tf.Tensor) and hasattr(value, "numpy")
        return plain.pack_array(value.numpy()) if is_eager else None

    def unpack_tensor(self, packed: Any) -> Any:
        return tf.constant(plain.unpack_array(packed))

    def state_of(self, owner: Any) -> Any:
        variables = _variables(owner)
        return [v.numpy() for v in variables] if variables else super().state_of(owner)

    def set_state(self, owner: Any, state: Any) -> None:
        if variables := _variables(owner):
            for variable, value in zip(variables, state, strict=False):
                variable.assign(value)
        else:
            super().set_state(owner, state)


def is_variable(value: Any) -> bool:
    """Returns whether this is a variable of TensorFlow or of Keras."""
    return hasattr(type(value), "assign") and hasattr(type(value), "numpy")


def _variables(owner: Any) -> list[Any]:
    """Returns the variables of a variable, a metric, a layer or a model, and else nothing."""
    if is_variable(owner):
        return [owner]
    if hasattr(type(owner), "update_state"):
        return list(getattr(owner, "variables", ()))
    return weights_of(owner) if hasattr(type(owner), "add_weight") and owner.built else []


CODEC = _KerasCodec()
