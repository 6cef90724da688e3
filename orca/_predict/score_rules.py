"""Finds out on the driver what an estimator's outputs mean, for `output=` and for an export."""

from __future__ import annotations

import importlib
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from learn.data.columns import Selection
from learn.prediction import scores
from learn.prediction.examples import example_rows
from learn.prediction.outputs import row_shapes
from learn.prediction.schema import METADATA_KEY, InputSchema
from learn.prediction.scores import ScoreRule
from learn.prediction.tables import predict_tables
from learn.state.snapshot import Snapshot

if TYPE_CHECKING:
    from orca.learn._spec import EstimatorSpec

_MODULES = {"torch": "learn.pytorch.prediction", "Keras": "learn.tf2.prediction"}


def score_rules(spec: EstimatorSpec, snapshot: Snapshot, options: Any = None) -> list[ScoreRule]:
    """Builds the model and its loss here. Raises ArgumentError unless they are a classifier's.

    `options` are the framework's options for predicting, with any callbacks.
    """
    runner = spec.factory.build_single_process(snapshot)
    module = importlib.import_module(_MODULES[spec.framework.name])
    options = options or module.DEFAULT_OPTIONS
    rules, saved = module.score_rules(runner, options), snapshot.metadata.get(METADATA_KEY)
    schema = InputSchema.from_json(saved) if saved else None
    if schema is not None and schema.label_shape and len(rules) == 1 and rules[0].exclusive:
        # A row has many labels, such as one for each token. Rows of the fit's shapes show how they
        # line up with the output. If the model refuses made-up rows, the rule stays as it is.
        with suppress(Exception):
            selection = Selection(features=schema.features, preprocessor=spec.fitted)
            rows = example_rows(schema, spec.fitted, 2)
            [output] = predict_tables(runner, [rows], selection, 2, options)
            rules = [scores.with_class_axis(rules[0], row_shapes(output)[0], schema.label_shape)]
    classes = spec.fitted.class_names if spec.fitted else {}
    return scores.with_class_names(
        rules,
        snapshot.metadata.get("label_cols") or list(classes),
        {column: names.to_pylist() for column, names in classes.items()},
    )
