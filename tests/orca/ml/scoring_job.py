"""Scores a batch and a stream with saved pipelines, in a plain Spark session."""

import json
import os
import sys
from pathlib import Path

import psutil
from pyspark.ml import PipelineModel
from pyspark.sql import SparkSession

from orca import OrcaContext

os.environ["PYSPARK_PYTHON"] = sys.executable
folder, *names = sys.argv[1:]
spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", False).getOrCreate()
OrcaContext.trust_saved_code = True

batch, found = spark.read.parquet(f"{folder}/rows"), {}
stream = spark.readStream.schema(batch.schema).option("maxFilesPerTrigger", 1)
for name in names:
    model = PipelineModel.load(f"{folder}/{name}")
    writer = model.transform(stream.parquet(f"{folder}/rows")).writeStream.format("memory")
    query = writer.queryName(name).trigger(availableNow=True).start()
    assert query.awaitTermination(120)
    results = {"batch": model.transform(batch), "stream": spark.table(name)}
    found[name] = {"triggers": len(query.recentProgress)} | {
        kind: [list(row.probability) for row in sorted(df.select("id", "probability").collect())]
        for kind, df in results.items()
    }
found["processes"] = [child.name() for child in psutil.Process().children(recursive=True)]
found["ray"] = "ray" in sys.modules and sys.modules["ray"].is_initialized()
Path(folder, "found.json").write_text(json.dumps(found))
