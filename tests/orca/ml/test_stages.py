"""Tests the stages in Spark's pipelines and validators against NumPy and scikit-learn."""

import numpy as np
import pytest
import torch
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import (
    BinaryClassificationEvaluator,
    MulticlassClassificationEvaluator,
    RegressionEvaluator,
)
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.tuning import (
    CrossValidator,
    CrossValidatorModel,
    ParamGridBuilder,
    TrainValidationSplit,
)
from scipy.special import expit, softmax
from sklearn import metrics

from orca.errors import ArgumentError, DataError
from orca.learn.pytorch.callbacks import MainCallback
from orca.ml import KerasEstimator, TorchEstimator
from tests.conformance.reference import assert_close
from tests.orca.ml.tables import FRAMEWORKS, ROWS, columns, outputs, stage, table

pytestmark = pytest.mark.slow

ABC = {"featuresCols": ["a", "b", "c"]}


def with_assembler(last):
    return Pipeline(stages=[VectorAssembler(inputCols=list("abc"), outputCol="features"), last])


@pytest.fixture(scope="module", params=FRAMEWORKS)
def framework(request):
    return request.param


def test_a_parallel_cross_validator_finds_the_best_and_saves(spark, framework, tmp_path, trusting):
    folds = np.arange(ROWS) % 2
    df, x, y = table(spark, "mse", fold=folds)
    net, rates = stage(framework, "mse"), [0.01, 0.2]
    configs = [net.getConfig() | {"lr": rate} for rate in rates]
    fitted = CrossValidator(
        estimator=with_assembler(net),
        estimatorParamMaps=ParamGridBuilder().addGrid(net.config, configs).build(),
        evaluator=RegressionEvaluator(labelCol="y", metricName="mse"),
        numFolds=2,
        foldCol="fold",
        parallelism=2,
    ).fit(df)

    def error(rate, fold):
        predicted = outputs(x, y, "mse", folds != fold, rate=rate)[:, 0]
        return metrics.mean_squared_error(y[folds == fold], predicted[folds == fold])

    assert_close([fitted.avgMetrics], [[(error(r, 0) + error(r, 1)) / 2 for r in rates]])
    fitted.save(str(tmp_path / "validator"))
    loaded = CrossValidatorModel.load(str(tmp_path / "validator"))
    assert loaded.bestModel.stages[-1].getConfig()["lr"] == 0.2
    assert_close(columns(loaded.transform(df), "prediction"), outputs(x, y, "mse", rate=0.2).T)
    again = loaded.getEstimator().fit(df, loaded.getEstimatorParamMaps()[0])
    assert_close(columns(again.transform(df), "prediction"), outputs(x, y, "mse", rate=0.01).T)


def test_two_classes_with_weights_and_a_threshold(spark, framework):
    weights = np.linspace(0.1, 3, ROWS)
    df, x, y = table(spark, "bce", w=weights)
    net = stage(framework, "bce", weightCol="W", **ABC)  # This session ignores case.
    model = net.fit(df)
    logits = outputs(x, y, "bce", row_weights=weights)[:, 0]
    scored = model.transform(df).cache()
    assert scored.columns == [*df.columns, "rawPrediction", "probability", "prediction"]
    probs = np.c_[expit(-logits), expit(logits)]
    assert_close(columns(scored, "probability", "prediction"), [probs, logits > 0])
    area = BinaryClassificationEvaluator(labelCol="y").evaluate(scored)
    assert area == pytest.approx(metrics.roc_auc_score(y, logits))

    stricter = model.transform(df, {net.threshold: 0.55, net.rawPredictionCol: ""})
    assert "rawPrediction" not in stricter.columns
    assert 0 < (expit(logits) > 0.55).sum() < (logits > 0).sum()
    assert_close(columns(stricter, "prediction"), [expit(logits) > 0.55])
    assert model.transform(df.limit(0)).schema == scored.schema


def test_three_classes_with_rows_held_out(spark, framework):
    held = np.arange(ROWS) % 3 == 0
    df, x, y = table(spark, "ce", **{"held.out": held})
    df = df.withColumn("y", df.y.cast("double"))  # as StringIndexer gives them
    model = with_assembler(stage(framework, "ce", validationIndicatorCol="held.out")).fit(df)
    probs = softmax(outputs(x, y, "ce", ~held), axis=1)
    scored, net = model.transform(df).cache(), model.stages[-1]
    expected = {
        "accuracy": metrics.accuracy_score(y, probs.argmax(1)),
        "logLoss": metrics.log_loss(y, probs),
    }
    for name, value in expected.items():
        evaluator = MulticlassClassificationEvaluator(labelCol="y", metricName=name)
        assert evaluator.evaluate(scored) == pytest.approx(value, rel=1e-5)
    assert net.history["num_samples"].tolist() == [(~held).sum()] * 3
    assert_close([net.history["val_loss"].iloc[-1]], [metrics.log_loss(y[held], probs[held])])
    with torch.no_grad():
        plain = net.getModel()(torch.tensor(x).float() if framework == "torch" else x)
    assert_close([softmax(np.asarray(plain), axis=1)], [probs])
    with pytest.raises(ArgumentError, match="epochs was settled by fit"):
        net.setParams(epochs=2)
    assert (net.getEpochs(), hasattr(net, "setEpochs"), net.getSeed() >= 0) == (3, False, True)


def test_keras_takes_text_by_its_inputs_names(spark):
    def creator(config):
        import keras

        word, size = keras.Input((1,), dtype="string", name="word"), keras.Input((1,), name="size")
        lookup = keras.layers.StringLookup(vocabulary=["a", "é"], output_mode="one_hot")
        joined = keras.layers.Concatenate()([keras.ops.cast(lookup(word), "float32"), size])
        model = keras.Model([word, size], keras.layers.Dense(1, kernel_initializer="zeros")(joined))
        model.compile(keras.optimizers.SGD(0.5), "mse")
        return model

    df = spark.createDataFrame(
        [(0, "a", 0.0, 1.0), (1, "é", 0.0, 3.0)], "id int, w string, s double, label double"
    )
    net = KerasEstimator(modelCreator=creator, featuresCols={"size": "s", "word": "w"})
    # One step moves each word's weight by label / 2, and the bias by the mean label.
    assert_close(columns(net.fit(df).transform(df.coalesce(1)), "prediction"), [[2.5, 3.5]])


@pytest.mark.smoke
def test_a_train_validation_split_chooses_the_epochs(spark):
    df, x, y = table(spark, "mse")
    net = stage("torch", "mse", **ABC)
    fitted = TrainValidationSplit(
        estimator=net,
        estimatorParamMaps=ParamGridBuilder().addGrid(net.epochs, [1, 9]).build(),
        evaluator=RegressionEvaluator(labelCol="y"),
        seed=1,
    ).fit(df)
    assert fitted.bestModel.getEpochs() == 9
    assert_close(columns(fitted.transform(df), "prediction"), outputs(x, y, "mse", epochs=9).T)


def test_a_batch_transform_and_a_hook_travel_with_the_model(spark, tmp_path, trusting):
    class Negated(MainCallback):
        def on_pred_forward(self, runner):
            super().on_pred_forward(runner)
            runner.output = -runner.output

    df, x, y = table(spark, "mse")
    net = stage("torch", "mse", callbacks=[Negated()], **ABC)
    net.setBatchTransform(lambda batch: batch | {"a": batch["a"] * 2})
    model = net.fit(df)
    model.save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model")
    assert_close(columns(loaded.transform(df), "prediction"), -outputs(x * [2, 1, 1], y, "mse").T)
    for fitted in (model, loaded):
        with pytest.raises(ArgumentError, match="same columns in another order"):
            fitted.transform(df, {fitted.featuresCols: ["b", "a", "c"]})


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"featuresCols": None}, "featuresCol= names 'features', which is not a column"),
        ({"labelCol": "yy"}, "labelCol= names 'yy'.*Did you mean 'y'"),
        ({"weightCol": "w"}, "weightCol= names 'w'"),
        ({"validationIndicatorCol": "id"}, "has the type bigint, but it must be boolean"),
        ({"predictionCol": "A"}, "has a column 'A' already"),
        ({"model": None}, "TorchEstimator has no model. Set model="),
        ({"fitArgs": {"epochs": 2}}, "epochs does not belong in fitArgs.*Set epochs"),
        ({"estimatorArgs": {"precison": "bf16"}}, "Did you mean 'precision'"),
        ({"model": torch.nn.LSTMCell(3, 2), "outputType": "logits"}, "needs one output"),
    ],
)
def test_what_cannot_work_is_refused_before_training(spark, params, message):
    def failing_optimizer(model, config):
        raise AssertionError("training began")

    with pytest.raises(ArgumentError, match=message):
        stage("torch", "mse", optimizer=failing_optimizer, **ABC | params).fit(
            table(spark, "mse")[0]
        )


def test_data_that_cannot_be_fitted_is_refused(spark):
    net, df = stage("torch", "mse", **ABC), table(spark, "mse")[0]
    with pytest.raises(DataError, match="training data is empty"):
        net.fit(df.limit(0))
    with pytest.raises(ArgumentError, match="takes a Spark DataFrame, not a list"):
        net.fit([])
    with pytest.raises(ArgumentError, match="cannot be fitted on a stream"):
        TorchEstimator(model=torch.nn.Identity).fit(spark.readStream.format("rate").load())
