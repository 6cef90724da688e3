"""predict to a no-op sink, beside predict_batch_udf, in one warm Spark with no Ray.

Both keep every column and add a double. The clock includes making the lazy DataFrame.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import DataFrame, functions
from pyspark.sql.types import DoubleType

from benchmarks import sessions
from benchmarks.apart import apart
from benchmarks.checks import WorkError
from benchmarks.contenders import estimator
from benchmarks.figures import Figures
from benchmarks.models import make_model
from benchmarks.options import Options
from benchmarks.targets import BATCH_UDF, ORCA, PREDICTION
from benchmarks.turns import alternate
from benchmarks.workloads import FILES, TABULAR, parts

BATCH_SIZE = 10_000  # a whole Arrow batch of Spark's
_WARMING_FILES = FILES // 4
Predict = Callable[[DataFrame], DataFrame]


def run(options: Options, folder: Path) -> Figures:
    size = options.size(TABULAR.rows)
    return apart(_compare, TABULAR.write(folder, size.rows), size.rounds)


def _compare(folder: Path, rounds: int) -> Figures:
    with sessions.with_orca() as spark:
        ours = estimator.make(TABULAR).predict
        contenders = {
            BATCH_UDF: _by_udf,
            ORCA: partial(ours, batch_size=BATCH_SIZE, feature_cols=list(TABULAR.features)),
        }
        some, df = sessions.read(spark, folder, _WARMING_FILES), sessions.read(spark, folder)
        expected = _expected(parts(folder)[:_WARMING_FILES])
        for name, predict in contenders.items():
            _check(name, predict(some), expected)
            _turn(name, predict, some)
        return alternate({n: partial(_turn, n, p, df) for n, p in contenders.items()}, rounds)


def _by_udf(df: DataFrame) -> DataFrame:
    def load() -> Callable[[np.ndarray], np.ndarray]:  # nested, so that it travels by value
        torch.set_num_threads(1)
        model = make_model(TABULAR).eval()

        def predict(x: np.ndarray) -> np.ndarray:
            with torch.inference_mode():
                return model(torch.from_numpy(x)).double().numpy()

        return predict

    udf = predict_batch_udf(load, return_type=DoubleType(), batch_size=BATCH_SIZE)
    # A struct arrives as columns. An array would be stacked in Python, row by row.
    return df.withColumn("prediction", udf(functions.struct(*TABULAR.features)))


def _turn(name: str, predict: Predict, df: DataFrame) -> Figures:
    began = time.perf_counter()
    predict(df).write.format("noop").mode("overwrite").save()
    return Figures().add(PREDICTION, name, time.perf_counter() - began)


def _expected(files: list[Path]) -> list[float]:
    x, _ = TABULAR.arrays(pq.read_table(files))
    with torch.inference_mode():
        y = make_model(TABULAR)(torch.from_numpy(x)).double().numpy()[:, 0]
    return [len(y), (y * y).sum(), (y * x[:, 0]).sum()]


def _check(name: str, predicted: DataFrame, expected: list[float]) -> None:
    """Checks the predictions by sums, the last of which changes if they land on the wrong rows."""
    sums = ("count(prediction)", "sum(prediction * prediction)", "sum(prediction * f0)")
    found = list(predicted.selectExpr(*sums).first())
    if not np.allclose(found, expected, rtol=1e-4, atol=1e-3):
        raise WorkError(f"{name} gave {found} for {sums}, where the model gives {expected}.")
