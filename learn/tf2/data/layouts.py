"""The layout of a batch: its nesting, types and shapes, for any number of rows."""

from typing import Any

import tensorflow as tf

Layout = Any  # a tf.TypeSpec, or tuples, lists and dicts of them

_SPECS = {spec.__name__: spec for spec in (tf.TensorSpec, tf.SparseTensorSpec, tf.RaggedTensorSpec)}


def layout_of(data: Any) -> Layout:
    return tf.nest.map_structure(_spec_of, data)


def _spec_of(value: Any) -> tf.TypeSpec:
    shape, kind = [None, *value.shape[1:]], tf.as_dtype(value.dtype)
    if isinstance(value, tf.RaggedTensor):
        return tf.RaggedTensorSpec(shape, kind, value.ragged_rank, value.row_splits.dtype)
    if isinstance(value, tf.SparseTensor):
        return tf.SparseTensorSpec(shape, kind)
    return tf.TensorSpec(shape, kind)


def widened(layout: Layout, other: Layout) -> Layout:
    """One that takes the batches of both, such as sequences padded to different lengths."""
    return tf.nest.map_structure(lambda a, b: a.most_specific_common_supertype([b]), layout, other)


def one_row_of(layout: Layout) -> Any:
    return tf.nest.map_structure(
        lambda spec: tf.zeros([size or 1 for size in spec.shape], spec.dtype), layout
    )


def to_json(layout: Layout) -> Any:
    if isinstance(layout, dict):
        return {"dict": {key: to_json(member) for key, member in layout.items()}}
    if isinstance(layout, tuple | list):
        return {"list" if isinstance(layout, list) else "tuple": list(map(to_json, layout))}
    ragged = [layout.ragged_rank] if isinstance(layout, tf.RaggedTensorSpec) else []
    return {type(layout).__name__: [layout.shape.as_list(), layout.dtype.name, *ragged]}


def from_json(saved: Any) -> Layout:
    [(kind, content)] = saved.items()
    if kind == "dict":
        return {key: from_json(member) for key, member in content.items()}
    if kind in _SPECS:
        return _SPECS[kind](*content)
    return (list if kind == "list" else tuple)(map(from_json, content))
