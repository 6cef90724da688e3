"""Records the columns that a model was fitted on, so that it can be exported without any data."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from learn.data import arrow_types as types
from learn.data.columns import ColumnGroup, Selection
from learn.data.table_stats import ColumnStats, TableStats
from learn.prediction.outputs import RowShape

# The key of `InputSchema.to_json()` in a snapshot's metadata.
METADATA_KEY = "input_schema"
# Under this key, a torch fit names the user's hook that called the model, or has None for no hook.
FORWARD_HOOK_KEY = "forward_hook"


@dataclass(frozen=True, kw_only=True)
class InputSchema:
    """The names, types and shapes of a fit's raw feature columns. It holds none of their values."""

    columns: pa.Schema
    shapes: Mapping[str, RowShape]  # for the columns of arrays and vectors
    features: tuple[ColumnGroup, ...]
    allow_nan: bool = False
    # The shape of a row's label, if the loss got one label column unchanged.
    label_shape: RowShape | None = None

    @staticmethod
    def of(selection: Selection, schema: pa.Schema, stats: TableStats) -> InputSchema:
        """Describes the selected columns of rows that have this Arrow schema and statistics."""
        names = dict.fromkeys(selection.feature_names)
        labels = selection.label_names
        has_plain_label = len(labels) == 1 and not selection.batch_functions
        return InputSchema(
            columns=pa.schema([(name, _plain_type(schema.field(name).type)) for name in names]),
            shapes={name: shape for name in names if (shape := _shape(stats.columns[name]))},
            features=selection.features,
            allow_nan=selection.allow_nan,
            label_shape=_shape(stats.columns[labels[0]]) if has_plain_label else None,
        )

    def to_json(self) -> dict[str, Any]:
        """Returns the form that saved files and exports store."""
        return {
            "columns": base64.b64encode(self.columns.serialize()).decode(),
            "shapes": {name: list(shape) for name, shape in self.shapes.items()},
            "features": [
                {"names": list(g.names), "form": g.form, "keys": list(g.keys), "key": g.key}
                for g in self.features
            ],
            "allow_nan": self.allow_nan,
            "label_shape": None if self.label_shape is None else list(self.label_shape),
        }

    @staticmethod
    def from_json(saved: Mapping[str, Any]) -> InputSchema:
        return InputSchema(
            columns=pa.ipc.read_schema(pa.py_buffer(base64.b64decode(saved["columns"]))),
            shapes={name: tuple(shape) for name, shape in saved["shapes"].items()},
            features=tuple(
                ColumnGroup(tuple(g["names"]), g["form"], tuple(g["keys"]), g["key"])
                for g in saved["features"]
            ),
            allow_nan=saved["allow_nan"],
            label_shape=None if saved["label_shape"] is None else tuple(saved["label_shape"]),
        )


def row_shape(table: pa.Table, name: str) -> RowShape:
    """Returns the shape of the rows of one of the table's columns."""
    return _shape(TableStats.of(table.select([name]), digest=False).columns[name])


def _plain_type(kind: pa.DataType) -> pa.DataType:
    """Returns one type for all of Arrow's forms of text, and likewise for lists and vectors."""
    if pa.types.is_dictionary(kind):
        return _plain_type(kind.value_type)
    if types.is_vector(kind):
        return pa.list_(pa.float64())
    if types.is_list(kind):
        return pa.list_(_plain_type(kind.value_type))
    return {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}.get(kind, kind)


def _shape(stats: ColumnStats) -> RowShape:
    """Returns the shape of a column's rows, with None for an axis whose length varies."""
    shape: list[int | None] = []
    while lengths := stats.lengths.get("[]" * len(shape)):
        shape.append(lengths[0] if lengths[0] == lengths[1] else None)
    return tuple(shape)
