"""The predictor that MLflowCallback logs, on a real tracking server, as users reach it."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from pyspark.sql.functions import struct

from orca.learn import pytorch, tf2
from orca.learn.pytorch.callbacks import MLflowCallback
from orca.learn.tf2.callbacks import MLflowCallback as KerasMLflowCallback
from tests.conformance.reference import assert_close
from tests.serving import raw_table as raw
from tests.serving.servers import model_server

pytestmark = pytest.mark.slow

FIT = {"feature_cols": raw.FEATURES, "label_cols": ["y"], "batch_size": raw.FULL_BATCH}
SETTINGS = {"config": {"lr": raw.RATE}, "preprocessor": raw.preprocessor()}
ONLY_PREDICTOR = {"log_model": False, "log_predictor": True}


@pytest.fixture(scope="module")
def logged(spark, tracking):
    """Fits a torch model on the raw table, and returns the estimator and its callback."""
    estimator = pytorch.Estimator.from_torch(**raw.torch_creators(), **SETTINGS)
    callback = MLflowCallback(model_args={"pip_requirements": ["torch"]})
    estimator.fit(raw.training_frame(spark), epochs=raw.EPOCHS, callbacks=[callback], **FIT)
    return estimator, callback


def test_the_model_has_a_signature_on_the_raw_columns_and_needs_no_cluster(logged):
    _, callback = logged
    info = mlflow.models.get_model_info(callback.predictor_uri)
    types = {column["name"]: column["type"] for column in info.signature.inputs.to_dict()}
    assert types == {"age": "any", "hours": "any", "job": "string", "user": "any"}
    assert info.metadata["column_types"]["hours"] == "double"
    folder = mlflow.artifacts.download_artifacts(callback.predictor_uri)
    with open(f"{folder}/requirements.txt") as file:
        names = sorted(line.partition("==")[0].partition("-")[0] for line in file)
    assert names == ["code/orca_estimator", "mlflow", "onnxruntime"]
    assert "pytorch" in mlflow.models.get_model_info(callback.model_uri).flavors


def test_the_loaded_model_agrees_with_the_estimator_and_with_numpy(logged):
    estimator, callback = logged
    model, rows = mlflow.pyfunc.load_model(callback.predictor_uri), raw.new_rows()
    assert_close([np.stack(estimator.predict(rows)["prediction"])], [raw.logits()])
    assert_close([model.predict(rows)], [raw.logits()])
    assert_close([model.predict(rows, {"output": "probability"})], [raw.probabilities()])
    assert model.predict(rows, {"output": "class"}).tolist() == raw.classes()
    for number, row in enumerate(raw.NEW):
        # The first has whole numbers as floats with no null, and the second has the values' types.
        for alone in (rows.iloc[[number]], pd.DataFrame([row], columns=raw.FEATURES)):
            assert_close([model.predict(alone)], [raw.logits()[[number]]])


def test_the_served_model_agrees_and_names_bad_input(logged, tmp_path):
    rows = raw.new_rows()
    with model_server(logged[1].predictor_uri, tmp_path) as endpoint:
        assert_close([endpoint.predict(rows)], [raw.logits()])
        assert_close([endpoint.predict(rows, output="probability")], [raw.probabilities()])
        for number, expected in enumerate(raw.classes()):
            assert endpoint.predict(rows.iloc[[number]], output="class").tolist() == [expected]
        csv = endpoint.post(data=rows.to_csv(index=False), headers={"Content-Type": "text/csv"})
        assert_close([csv.json()["predictions"]], [raw.logits()])

        row = dict(zip(raw.FEATURES, raw.NEW[0], strict=True))
        assert_close(
            [endpoint.post(json={"inputs": [row]}).json()["predictions"]], [raw.logits()[:1]]
        )
        for request, message in [
            ({"dataframe_records": [{"age": 1}]}, "missing inputs ['hours', 'job', 'user']"),
            ({"dataframe_records": [row | {"age": "old"}]}, "Column 'age'"),
            ({"dataframe_records": [row], "params": {"output": "clas"}}, "Did you mean 'class'"),
        ]:
            response = endpoint.post(json=request)
            assert response.status_code == 400
            assert message in response.json()["message"]


def test_a_spark_udf_agrees(logged, spark):
    def udf(**arguments):
        function = mlflow.pyfunc.spark_udf(spark, logged[1].predictor_uri, **arguments)
        return function(struct(*raw.FEATURES[::-1]))

    rows = spark.createDataFrame(raw.NEW, raw.SCHEMA).coalesce(1)
    found = rows.select(
        udf(),
        udf(params={"output": "probability"}),
        udf(result_type="string", params={"output": "class"}),
    ).collect()
    logits, probabilities, classes = zip(*found, strict=True)
    assert_close([logits, probabilities], [raw.logits(), raw.probabilities()])
    assert list(classes) == raw.classes()


def test_a_keras_predictor_agrees_and_asks_for_no_ray(spark, tracking):
    estimator = tf2.Estimator.from_keras(model_creator=raw.keras_model, **SETTINGS)
    callback = KerasMLflowCallback(**ONLY_PREDICTOR)
    estimator.fit(raw.training_frame(spark), epochs=raw.EPOCHS, callbacks=[callback], **FIT)
    model = mlflow.pyfunc.load_model(callback.predictor_uri)
    assert_close([model.predict(raw.new_rows(), {"output": "probability"})], [raw.probabilities()])
    with open(mlflow.pyfunc.get_model_dependencies(callback.predictor_uri)) as file:
        assert ".whl[keras-serving]" in file.read()
    assert callback.model_uri is None
