"""The rows of a batch of tensors."""

from typing import Any

import tensorflow as tf


def count_rows(batch: Any) -> int:
    return tf.nest.flatten(batch)[0].shape[0]


def sliced(batch: Any, rows: slice) -> Any:
    def part(tensor: Any) -> Any:
        if not isinstance(tensor, tf.SparseTensor):
            return tensor[rows]
        rest = tensor.shape[1:].as_list()
        return tf.sparse.slice(
            tensor, [rows.start] + [0] * len(rest), [rows.stop - rows.start, *rest]
        )

    return tf.nest.map_structure(part, batch)
