"""Provides the rows that the stages are fitted on, and what a linear model learns from them."""

import importlib

import numpy as np

from tests.conformance import reference

ROWS = 30
FRAMEWORKS = ("torch", "keras")
# Each epoch is one step on all rows, whatever their order.
FULL_BATCH = {"labelCol": "y", "epochs": 3, "batchSize": 64}


def stage(framework, loss, **params):
    models = importlib.import_module(f"tests.ml.{framework}_models")
    return models.stage(loss, **{**FULL_BATCH, **params})


def table(spark, loss, **extra):
    x, y, _ = reference.problem(ROWS, loss)
    columns = {"id": np.arange(ROWS), **dict(zip("abc", x.T, strict=True)), "y": y, **extra}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return spark.createDataFrame(list(rows), list(columns)).coalesce(1), x, y


def outputs(x, y, loss, rows=slice(None), epochs=3, **arguments):
    """Trains the NumPy reference model on `rows`, and returns its outputs for all of `x`."""
    first = np.zeros((3, 3 if loss == "ce" else 1))
    batches = [np.arange(len(x))[rows]] * epochs
    weights, bias = reference.descend(first, x, y, loss, batches, **arguments)
    return x @ weights + bias


def columns(df, *names):
    rows = sorted(df.select("id", *names).collect())
    return [np.array([row[name] for row in rows], float) for name in names]
