"""Tests the MLflow callbacks against a real local store."""

import importlib

import mlflow
import numpy as np
import pytest
import torch

from orca.errors import ArgumentError, WorkerError
from orca.learn import pytorch, tf2
from orca.learn._reporting.mlflow import RunWriter
from orca.learn.pytorch.callbacks import Callback, MLflowCallback
from orca.learn.tf2.callbacks import MLflowCallback as KerasMLflowCallback
from tests.conformance.reference import assert_close, problem
from tests.faults import Fault
from tests.ml import keras_models, torch_models
from tests.orca.ml.tables import ROWS, outputs, stage, table

pytestmark = pytest.mark.slow

X, Y, _ = problem(ROWS)
FULL_BATCH = {"data": (X, Y), "batch_size": 64}
CONFIG = {"outputs": 1, "lr": 0.1, "loss": "mse"}
# Without this, MLflow infers the requirements by loading the model in a new process.
MODEL_ARGS = {"pip_requirements": ["numpy"]}
ONLY_MODEL = {"model_args": MODEL_ARGS, "log_predictor": False}  # tests/serving has the predictor.
# An epoch is one step, so its loss is that of the weights from before the epoch.
LOSSES = [np.mean((outputs(X, Y, "mse", epochs=done)[:, 0] - Y) ** 2) for done in range(5)]


def torch_estimator(**arguments):
    creators = {"model": torch_models.linear, "optimizer": torch.optim.SGD, "config": CONFIG}
    return pytorch.Estimator.from_torch(
        **creators, loss=torch.nn.MSELoss(), workers_per_node=2, seed=7, **arguments
    )


class AfterEpoch(Callback):
    def __init__(self, action):
        self.action = action

    def after_train_epoch(self, runner):
        if runner.rank == 0:
            self.action()


def assert_curve(store, run_id, name, epochs):
    points = sorted((m.step, m.value) for m in store.get_metric_history(run_id, name))
    assert [step for step, _ in points] == list(range(1, epochs + 1))
    assert_close([[value for _, value in points]], [LOSSES[:epochs]])


def test_torch_logs_each_epoch_once_across_a_restart(spark, store, tmp_path):
    callback = MLflowCallback("own", run_name="first", tags={"a": "b"}, **ONLY_MODEL)
    # The worker dies at the end of epoch 2, before that epoch's snapshot.
    fault = Fault(tmp_path / "fault", times=(2,))
    torch_estimator().fit(epochs=3, callbacks=[callback, AfterEpoch(fault)], **FULL_BATCH)
    fault.assert_fired()
    assert fault.count == 4

    run = store.get_run(callback.run_id)
    assert (run.info.status, run.info.run_name, run.data.tags["a"]) == ("FINISHED", "first", "b")
    assert store.get_experiment(run.info.experiment_id).name == "own"
    assert mlflow.active_run() is None
    wanted = {"epochs": "3", "batch_size": "64", "workers": "2", "seed": "7", "config.lr": "0.1"}
    assert wanted.items() <= run.data.params.items()
    assert_curve(store, callback.run_id, "train_loss", 3)
    module = mlflow.pytorch.load_model(callback.model_uri)
    assert_close([module(torch.tensor(X).float()).detach()], [outputs(X, Y, "mse")])


def test_an_active_run_takes_several_calls_and_stays_open(spark, store):
    estimator, example = torch_estimator(), X.astype("float32")
    with mlflow.start_run() as run:
        estimator.fit(epochs=1, callbacks=[MLflowCallback(log_model=False)], **FULL_BATCH)
        assert not store.get_run(run.info.run_id).outputs.model_outputs
        callback = MLflowCallback("unused", model_args=MODEL_ARGS | {"input_example": example[:4]})
        estimator.fit(epochs=2, callbacks=[callback], **FULL_BATCH)
        assert mlflow.active_run().info.run_id == callback.run_id == run.info.run_id
        found = store.get_run(callback.run_id)
        assert found.info.status == "RUNNING"
        with pytest.raises(ArgumentError, match="is for the run other, but"):
            estimator.fit(callbacks=[MLflowCallback(run_id="other")], **FULL_BATCH)
    assert (found.data.params["epochs"], found.data.params["epochs_2"]) == ("1", "2")
    assert "batch_size_2" not in found.data.params
    assert_curve(store, callback.run_id, "train_loss", 3)
    served = mlflow.pyfunc.load_model(callback.model_uri)
    assert_close([served.predict(example)], [outputs(X, Y, "mse")])
    assert mlflow.last_logged_model().model_uri == callback.model_uri
    predictor = mlflow.pyfunc.load_model(callback.predictor_uri)
    assert_close([predictor.predict([{"x": x} for x in X])], [outputs(X, Y, "mse")[:, 0]])


def test_a_failed_call_is_marked_and_is_resumed_in_its_run(spark, store, tmp_path):
    def fail():
        raise ValueError("scripted")

    fault, callback = Fault(tmp_path / "fault", (2,), fail), MLflowCallback(**ONLY_MODEL)
    call = {"epochs": 3, "resume": True, **FULL_BATCH}
    with pytest.raises(WorkerError, match="scripted"):
        torch_estimator(model_dir=tmp_path).fit(callbacks=[callback, AfterEpoch(fault)], **call)
    assert (store.get_run(callback.run_id).info.status, callback.model_uri) == ("FAILED", None)
    # The second epoch failed before its snapshot, so the estimator has not kept it either.
    assert_curve(store, callback.run_id, "train_loss", 1)

    again = MLflowCallback(run_id=callback.run_id, log_model=False)
    torch_estimator(model_dir=tmp_path).fit(callbacks=[again, AfterEpoch(fault)], **call)
    assert (fault.count, store.get_run(callback.run_id).info.status) == (4, "FINISHED")
    assert_curve(store, callback.run_id, "train_loss", 3)


def test_a_stage_logs_a_nested_run(spark, store):
    callback = MLflowCallback(nested=True, log_model=False, log_config=False)
    with mlflow.start_run() as parent:
        net = stage("torch", "mse", featuresCols=list("abc"), callbacks=[callback])
        net.fit(table(spark, "mse")[0])
        assert mlflow.active_run().info.run_id == parent.info.run_id
    data = store.get_run(callback.run_id).data
    assert data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert (data.params["feature_cols"], "config.lr" in data.params) == ("['a', 'b', 'c']", False)
    assert_curve(store, callback.run_id, "train_loss", 3)


@pytest.mark.parametrize(("library", "flavor"), [("keras", "keras"), ("tf_keras", "tensorflow")])
def test_keras_logs_each_epoch_once_and_its_model(spark, store, tmp_path, library, flavor):
    estimator = tf2.Estimator.from_keras(
        model_creator=keras_models.linear, config=CONFIG | {"library": library}
    )
    fault = Fault(tmp_path / "fault", times=(2,) if library == "keras" else ())
    killer = importlib.import_module(library).callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: fault()
    )
    callback = KerasMLflowCallback(**ONLY_MODEL)
    with mlflow.start_run():
        estimator.fit(
            epochs=2, callbacks=[KerasMLflowCallback(log_model=False), killer], **FULL_BATCH
        )
        estimator.fit(epochs=1, callbacks=[callback], **FULL_BATCH)
    fault.assert_fired()
    assert_curve(store, callback.run_id, "loss", 3)
    assert store.get_run(callback.run_id).data.params["config.library"] == library
    assert flavor in mlflow.models.get_model_info(callback.model_uri).flavors
    model = getattr(mlflow, flavor).load_model(callback.model_uri)
    assert_close([model(X.astype("float32"))], [outputs(X, Y, "mse")])


def test_a_mistaken_keyword_is_refused_before_training(spark, store):
    for callback, message in [
        (MLflowCallback(runname="a"), "Did you mean 'run_name'"),
        (MLflowCallback(model_args={"signatur": 1}), "Did you mean 'signature'"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            torch_estimator().fit(callbacks=[callback], **FULL_BATCH)
        assert callback.run_id is None


def test_any_name_is_taken_and_an_outage_loses_nothing(store, monkeypatch):
    run_id = store.create_run("0").info.run_id
    record = RunWriter(store, run_id, resume=False)
    record.log_params({"config": {"a[0]": "x" * 9000, "f": len, "deep": {"/../b": None}}})
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="sent again later"):
        patch.setattr(store, "log_batch", lambda *_, **__: 1 / 0)
        record.log_epoch({"epoch": 1, "top@5": 0.5}, {})
    record.log_epoch({"epoch": 2, "top@5": float("nan")}, {})
    params = {"config.a_0_": "x" * 6000, "config.f": "len", "config.deep./_/b": "None"}
    assert store.get_run(run_id).data.params == params
    np.testing.assert_equal(
        [m.value for m in store.get_metric_history(run_id, "top_5")], [0.5, np.nan]
    )
