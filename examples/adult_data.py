"""Reads the Adult census data (Becker and Kohavi, 1996; UCI), for adult.py and adult_keras.py."""

from pathlib import Path

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

COLUMNS = {
    "age": "int",
    "workclass": "string",
    "fnlwgt": "int",
    "education": "string",
    "education_num": "int",
    "marital_status": "string",
    "occupation": "string",
    "relationship": "string",
    "race": "string",
    "sex": "string",
    "capital_gain": "int",
    "capital_loss": "int",
    "hours_per_week": "int",
    "native_country": "string",
    "income": "string",
}
# The column fnlwgt is the survey's sampling weight, and says nothing about the person.
FEATURES = [name for name in COLUMNS if name not in ("fnlwgt", "income")]
# These have only about a hundred different values each, and the exact amount says more about a
# person's income than its size does. The examples therefore treat them as categories.
AMOUNTS = ["capital_gain", "capital_loss"]


def read(spark: SparkSession, path: Path) -> DataFrame:
    """Returns all the rows of a file, with a null for each missing value."""
    schema = ", ".join(f"{name} {kind}" for name, kind in COLUMNS.items())
    # In the test file, the first line is a comment and each label ends with a full stop.
    rows = spark.read.csv(
        str(path.resolve()), schema, nullValue="?", ignoreLeadingWhiteSpace=True, comment="|"
    )
    return rows.withColumn("income", F.translate("income", ".", ""))
