"""Turns columns whose rows differ in length into the RaggedTensors that a Keras model declares."""

from typing import Any

import numpy as np
import tensorflow as tf


def ragged_rank(declared: Any) -> int:
    """Returns the ragged rank of a model's input or output, which is 0 if it is dense."""
    if isinstance(spec := getattr(declared, "type_spec", declared), tf.RaggedTensorSpec):
        return int(spec.ragged_rank)
    if not getattr(declared, "ragged", False):  # Keras 3 has only this flag.
        return 0
    return max(1, *(axis for axis, size in enumerate(declared.shape) if size is None))


def is_ragged(array: Any) -> bool:
    """Returns whether the array holds an array in each cell, as a decoded ragged column does."""
    is_objects = isinstance(array, np.ndarray) and array.dtype == object
    return is_objects and array.size > 0 and isinstance(array.flat[0], np.ndarray)


def shape_of(array: np.ndarray) -> tuple[int | None, ...]:
    """Returns the shape, with None for each ragged axis."""
    if not is_ragged(array):
        return array.shape
    return (*array.shape, None, *shape_of(max(array.flat, key=len))[1:])


def flatten(array: np.ndarray, declared: Any) -> tuple[np.ndarray, list[np.ndarray]] | None:
    """Returns the flat values and the row lengths on each ragged axis, or None if they do not fit.

    `declared` is the model's input or output. A batch whose rows happen to have one length arrives
    as an ordinary array, and fits as well.
    """
    rank, nested_lengths = ragged_rank(declared), list[np.ndarray]()
    for size in declared.shape[1 : rank + 1]:
        if array.ndim > 1:
            lengths = np.full(len(array), array.shape[1])
            array = array.reshape(lengths.sum(), *array.shape[2:])
        elif is_ragged(array):
            lengths = np.array([len(row) for row in array])
            array = np.concatenate(list(array))
        elif nested_lengths and not len(array):
            lengths = np.zeros(0, np.int64)
        else:
            return None
        if size is not None and (lengths != size).any():
            return None
        nested_lengths.append(lengths)
    if not len(array):  # Empty lists carry no dtype and no inner axes.
        dtype = tf.as_dtype(declared.dtype).as_numpy_dtype
        array = np.zeros((0, *declared.shape[rank + 1 :]), dtype)
    return array, nested_lengths


def from_lengths(values: tf.Tensor, nested_lengths: list[np.ndarray], declared: Any) -> Any:
    """Returns a RaggedTensor with these row lengths. With no lengths, the values stay dense."""
    for axis, lengths in reversed(list(enumerate(nested_lengths, 1))):
        if (size := declared.shape[axis]) is None:
            values = tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
        else:
            values = tf.RaggedTensor.from_uniform_row_length(values, size, len(lengths))
    return values
