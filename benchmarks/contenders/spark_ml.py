"""The Spark ML stages that do the work of a TabularPreprocessor on the raw table."""

import numpy as np
from pyspark.ml import Pipeline
from pyspark.ml.feature import (
    Imputer,
    OneHotEncoder,
    StandardScaler,
    StringIndexer,
    VectorAssembler,
)
from pyspark.sql import DataFrame

from benchmarks.raw_table import CATEGORIES, NUMBERS
from benchmarks.workloads import LABEL


def encode(df: DataFrame) -> DataFrame:
    """Fits the stages and returns the features and the label.

    Each stage takes all of its columns at once, so that fitting reads the rows only three times.
    """
    filled = [f"{name}_filled" for name in NUMBERS]
    indices, one_hots = ([f"{name}_{step}" for name in CATEGORIES] for step in ("index", "one_hot"))
    stages = [
        Imputer(inputCols=NUMBERS, outputCols=filled),
        VectorAssembler(inputCols=filled, outputCol="numbers"),
        StandardScaler(inputCol="numbers", outputCol="scaled", withMean=True),
        StringIndexer(
            inputCols=list(CATEGORIES),
            outputCols=indices,
            handleInvalid="keep",
            stringOrderType="alphabetAsc",
        ),
        OneHotEncoder(inputCols=indices, outputCols=one_hots, dropLast=False),
        VectorAssembler(inputCols=["scaled", *one_hots], outputCol="features"),
    ]
    return Pipeline(stages=stages).fit(df).transform(df).select("features", LABEL)


def positions() -> np.ndarray:
    """Returns where each of Spark's features is in the reference encoding.

    Spark puts the unknown category of a column last, and the reference puts it first.
    """
    order = list(range(len(NUMBERS)))
    for size in CATEGORIES.values():
        unknown = len(order)
        order += [*range(unknown + 1, unknown + 1 + size), unknown]
    return np.array(order)
