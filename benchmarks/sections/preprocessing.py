"""Training and predicting with a TabularPreprocessor, beside the ways to do without one.

The contenders take turns in one Spark and one Ray, after each has run once on part of the rows.
The clock starts with an uncached DataFrame, and stops with the weights on the driver. They all
start from the same model, and their weights are scored on the same reference encoding.
"""

import gc
import json
import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyspark.sql import DataFrame, SparkSession

import orca
from benchmarks import checks, raw_table, sessions, targets
from benchmarks.apart import apart
from benchmarks.contenders import estimator, spark_ml
from benchmarks.figures import Figures, Measure
from benchmarks.job import Trained
from benchmarks.models import Weights, make_loss, make_model
from benchmarks.options import Options
from benchmarks.turns import alternate
from benchmarks.workloads import LABEL, tabular
from orca.data import TabularPreprocessor

WORKLOAD = tabular(raw_table.WIDTH, 500_000)
FIRST_EPOCH = Measure("First epoch, which decodes the raw table", "rows/s", targets.ENCODED)
FINAL_LOSS = Measure("Final loss, raw table")
_FIRST_LAYER = "0.weight"
_SCORED_ROWS = 8192
_CALLS = 500
# Spark's scaler counts the filled nulls, and the order of the rows may differ.
_LOSS_TOLERANCE = 0.1


@dataclass(frozen=True)
class _Job:
    folder: Path
    rows: int
    epochs: int
    x: torch.Tensor  # the first rows, in the reference encoding
    y: torch.Tensor

    def loss(self, weights: Weights | None) -> float:
        with torch.no_grad():
            return make_loss(WORKLOAD)(make_model(WORKLOAD, weights)(self.x), self.y).item()


def run(options: Options, folder: Path) -> Figures:
    size = options.size(WORKLOAD.rows)
    print(f"{size.rows:,} rows, {size.epochs} epochs, {raw_table.WIDTH} features when encoded.")
    rows = raw_table.make_rows(size.rows)
    raw_table.write_raw(folder, rows)
    raw_table.write_encoded(folder, rows)
    x = raw_table.encode(rows)[:_SCORED_ROWS].copy()
    y = rows[[LABEL]].to_numpy()[:_SCORED_ROWS]
    job = _Job(folder, size.rows, size.epochs, torch.tensor(x), torch.tensor(y))

    figures = apart(_compare_training, job, size.rounds)
    checks.check_losses(figures.samples(FINAL_LOSS), job.loss(None))
    checks.check_equal_losses(figures.samples(FINAL_LOSS), _LOSS_TOLERANCE)
    row = rows[raw_table.FEATURES].head(1)
    return figures.update(apart(_compare_one_row, folder / "export", row, x[:1], size.rounds))


def _compare_training(job: _Job, rounds: int) -> Figures:
    contenders = {
        targets.ORCA: ("raw", _with_preprocessor),
        targets.ENCODED: ("encoded", _on_encoded_rows),
        targets.SPARK_ML: ("raw", _with_stages),
        targets.SPARK_ML_CACHED: ("raw", _with_stages_on_cached_rows),
    }
    with sessions.with_orca() as spark:
        for table, train in contenders.values():
            train(sessions.read(spark, job.folder / table, files=2), 1)
        turns = {name: partial(_turn, spark, job, name, *how) for name, how in contenders.items()}
        figures = alternate(turns, rounds)
        exported = estimator.make(WORKLOAD, preprocessor=TabularPreprocessor())
        raw = sessions.read(spark, job.folder / "raw")
        estimator.fit(exported, WORKLOAD, raw, 1, feature_cols=raw_table.FEATURES)
        exported.export(job.folder / "export")
    return figures


def _turn(
    spark: SparkSession, job: _Job, name: str, table: str, train: Callable[..., Trained]
) -> Figures:
    df = sessions.read(spark, job.folder / table)
    began = timeit.default_timer()
    weights, epochs = train(df, job.epochs)
    seconds = timeit.default_timer() - began
    checks.check_rows(name, sum(epoch.rows for epoch in epochs), job.rows * job.epochs)
    speeds = [epoch.rows / epoch.seconds for epoch in epochs]
    return (
        Figures()
        .add(targets.RAW_EPOCH, name, *speeds)
        .add(FIRST_EPOCH, name, speeds[0])
        .add(targets.RAW_TO_MODEL, name, seconds)
        .add(FINAL_LOSS, name, job.loss(weights))
    )


def _with_preprocessor(df: DataFrame, epochs: int) -> Trained:
    ours = estimator.make(WORKLOAD, preprocessor=TabularPreprocessor(), seed=0)
    return estimator.fit(ours, WORKLOAD, df, epochs, feature_cols=raw_table.FEATURES)


def _on_encoded_rows(df: DataFrame, epochs: int, **settings: Any) -> Trained:
    plain = estimator.make(WORKLOAD, seed=0, **settings)
    return estimator.fit(plain, WORKLOAD, df, epochs, feature_cols=["features"])


def _with_stages(df: DataFrame, epochs: int) -> Trained:
    """Trains on Spark's features, with the first layer reordered to match them and then back."""
    positions = spark_ml.positions()
    start = _reordered(make_model(WORKLOAD).state_dict(), positions)
    model = make_model(WORKLOAD, start)
    weights, history = _on_encoded_rows(spark_ml.encode(df), epochs, model=model)
    return Trained(_reordered(weights, positions.argsort()), history)


def _with_stages_on_cached_rows(df: DataFrame, epochs: int) -> Trained:
    try:
        return _with_stages(df.cache(), epochs)
    finally:
        df.unpersist()


def _reordered(weights: Weights, positions: np.ndarray) -> Weights:
    return {**weights, _FIRST_LAYER: weights[_FIRST_LAYER][:, positions]}


def _compare_one_row(export: Path, row: pd.DataFrame, x: np.ndarray, rounds: int) -> Figures:
    """Times the predictor on one raw row, and onnxruntime on the same row already encoded."""
    predictor = orca.load_predictor(export)
    import onnxruntime  # after load_predictor, which turns its telemetry off

    [model] = export.glob("model-*/model.onnx")
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    inputs = {session.get_inputs()[0].name: x}
    records = json.loads(row.to_json(orient="records"))
    calls = {
        targets.ONNXRUNTIME: (partial(session.run, None, inputs), lambda r: r[0]),
        targets.ONE_DICT: (partial(predictor.predict, records), lambda r: r[0]["prediction"]),
        targets.ONE_ROW_FRAME: (partial(predictor.predict, row), lambda r: r["prediction"][0]),
    }
    answers = {name: np.ravel(read(call())).item() for name, (call, read) in calls.items()}
    if np.ptp(list(answers.values())) > 1e-4:
        raise checks.WorkError(f"The contenders predicted different values: {answers}.")
    return alternate({n: partial(_time_calls, n, call) for n, (call, _) in calls.items()}, rounds)


def _time_calls(name: str, call: Callable[[], Any]) -> Figures:
    seconds = timeit.repeat(call, gc.enable, number=1, repeat=_CALLS)
    return Figures().add(targets.ONE_ROW, name, 1000 * statistics.median(seconds))
