"""Programs in the spellings of Analytics Zoo, RaySGD and BigDL 2.0."""

import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from orca import OrcaContext
from orca.data import XShards
from orca.dllib.nncontext import init_nncontext
from orca.errors import ArgumentError, CheckpointError, ResourceError
from orca.learn.pytorch import Estimator, PyTorchRayEstimator
from orca.learn.pytorch.callbacks.base import Callback
from orca.learn.pytorch.training_operator import TrainingOperator
from orca.learn.pytorch.utils import process_stats
from orca.ray import RayOnSparkContext
from tests.conformance.reference import assert_close, descend, in_order, problem
from tests.conformance.torch_kit import TorchKit

pytestmark = pytest.mark.usefixtures("spark")

X, Y, WEIGHTS = problem(13)


def model_creator(config):
    model = nn.Linear(3, 1)
    model.load_state_dict({"weight": torch.tensor(WEIGHTS.T), "bias": 0 * model.bias})
    return model


def optimizer_creator(model, config):
    return torch.optim.SGD(model.parameters(), config.get("lr", 0.1))


def loader(config, *, rows=13):
    tensors = (torch.tensor(array[:rows], dtype=torch.float32) for array in (X, Y))
    return DataLoader(TensorDataset(*tensors), batch_size=config["batch_size"])


def error(weights, rows=13):
    return np.mean(((X @ weights[0] + weights[1])[:rows, 0] - Y[:rows]) ** 2)


@pytest.mark.slow
def test_zoos_torch_estimator(tmp_path):
    estimator = PyTorchRayEstimator(
        model_creator=model_creator,
        optimizer_creator=lambda model, c: torch.optim.SGD(
            model.parameters(), c["batch_size"] / 20
        ),
        loss_creator=nn.MSELoss,
        config={"batch_size": 2},
        workers_per_node=2,
    )
    estimator.train(loader, 2)
    [by_worker] = estimator.fit(loader, 1, 3, True, False, {"unused": 1})
    expected = descend(WEIGHTS, X, Y, "mse", in_order(13, 4, 2) + in_order(13, 6))
    assert_close(TorchKit().weights(estimator), expected)
    assert [stats["num_samples"] for stats in by_worker] == [7, 6]
    assert "mean_bwd_s" in process_stats(by_worker)["profile"]
    assert estimator.validate(loader, num_steps=2)["val_loss"] == pytest.approx(
        error(expected, 8), 1e-4
    )
    by_worker = estimator.evaluate(loader, reduce_results=False)
    whole = {"num_samples": 13, "val_loss": pytest.approx(error(expected), 1e-4)}
    assert process_stats(by_worker) == whole

    saved = estimator.save(checkpoint=tmp_path / "model")
    fresh = PyTorchRayEstimator(model_creator=model_creator, backend="pytorch")
    fresh.load(checkpoint=saved)
    assert_close(TorchKit().weights(fresh), expected)


@pytest.mark.slow
def test_an_operator_from_creators_with_a_hook_and_a_state(tmp_path):
    class Doubling(TrainingOperator):
        def setup(self, config):
            self.factor = 1

        def train_epoch(self, iterator, info):
            self.factor *= 2
            return super().train_epoch(iterator, info) | {"hooked": os.environ["HOOKED"]}

        def predict_batch(self, batch):
            return self.factor * super().predict_batch(batch)

        def state_dict(self):
            return {"factor": self.factor}

        def load_state_dict(self, state_dict):
            self.factor = state_dict["factor"]

    def hook():
        os.environ["HOOKED"] = "yes"
        (tmp_path / f"hook-{os.getpid()}").touch()

    operator = Doubling.from_creators(
        model_creator,
        optimizer_creator,
        lambda config: (loader(config), loader(config, rows=5)),
        loss_creator=nn.MSELoss,
    )
    arguments = {"training_operator_cls": operator, "workers_per_node": 2}
    estimator = Estimator.from_torch(initialization_hook=hook, **arguments)
    stats = estimator.fit(epochs=2, batch_size=4)[-1]
    expected = descend(WEIGHTS, X, Y, "mse", in_order(13, 4, 2))
    assert (stats["hooked"], stats["val_loss"]) == ("yes", pytest.approx(error(expected, 5), 1e-4))
    assert estimator.evaluate()["val_loss"] == pytest.approx(stats["val_loss"])
    assert estimator.get_state_dict()["operator"] == {"factor": 4}
    assert len(list(tmp_path.glob("hook-*"))) == 2
    assert "HOOKED" not in os.environ

    fresh = Estimator.from_torch(**arguments)
    fresh.load(estimator.save(tmp_path / "model"))
    predicted = fresh.predict(XShards.partition({"x": X}, 2))["prediction"].collect()
    assert_close([np.concatenate(predicted)], [4 * (X @ expected[0] + expected[1])[:, 0]])
    with pytest.raises(ArgumentError, match="model= was given to both from_torch and"):
        Estimator.from_torch(model=nn.Identity, **arguments)


def test_callbacks_in_the_spelling_of_2_0(capsys):
    class Old(Callback):
        def on_train_begin(self):
            self.calls = [type(self.model).__name__]

        def on_epoch_begin(self, epoch):
            self.calls.append(f"epoch {epoch}")

        def on_batch_end(self, batch):
            self.calls.append(batch)

        def on_epoch_end(self, epoch, logs=None):
            super().on_epoch_end(epoch, logs)
            logs["twice"] = 2 * logs["val_loss"]

        def on_train_end(self, logs=None):
            print(self.calls, logs["epoch"])

    class Baseless:
        def on_epoch_end(self, epoch, logs):
            logs["bias"] = self.model.bias.item()

    callbacks = [Old(), Baseless()]
    estimator = TorchKit().linear(WEIGHTS, "mse")
    stats = estimator.fit((X, Y), 2, batch_size=8, validation_data=(X, Y), callbacks=callbacks)[-1]
    assert stats["twice"] == 2 * stats["val_loss"]
    assert stats["bias"] == TorchKit().weights(estimator)[1][0]
    assert capsys.readouterr().out.count("['Linear', 'epoch 1', 0, 1, 'epoch 2', 0, 1] 2") == 2
    assert len(callbacks) == 2


def test_accumulating_gives_the_model_of_the_larger_batch_also_when_shuffled():
    kit, arguments = TorchKit(), {"clip_grad_norm": 1.0}
    parts, whole = (kit.deep(3, accumulate_steps=count, **arguments) for count in (3, 1))
    assert parts.fit((X, Y), 2, batch_size=2)[0]["batch_count"] == 3
    whole.fit((X, Y), 2, batch_size=6)
    assert_close(kit.weights(parts), kit.weights(whole))


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_a_gpu_is_refused_at_once_where_there_is_none():
    with pytest.raises(ResourceError, match="needs a GPU, and Ray has none"):
        Estimator.from_torch(model=model_creator, use_gpu=True)


def test_trust_in_saved_code_can_be_set_for_the_whole_program(tmp_path, monkeypatch):
    saved = Estimator.from_torch(model=model_creator).save(tmp_path / "whole", entire=True)
    estimator = Estimator.from_torch()
    with pytest.raises(CheckpointError, match="trust_saved_code"):
        estimator.load(saved)
    monkeypatch.setattr(OrcaContext, "trust_saved_code", True)
    estimator.load(saved)
    assert_close(TorchKit().weights(estimator)[:1], [WEIGHTS])


def test_old_ways_to_reach_the_running_context(spark):
    assert init_nncontext("a name") is spark.sparkContext
    assert RayOnSparkContext.get() is OrcaContext.get_ray_context()


@pytest.mark.slow
def test_zoos_keras_estimator(tmp_path):
    from orca.learn.tf2 import TensorFlow2Estimator

    def model(config):
        import tf_keras

        made = tf_keras.Sequential([tf_keras.layers.Dense(1, input_shape=(3,))])
        made.set_weights([WEIGHTS, np.zeros(1)])
        return made

    def compile_args(config):
        import tf_keras

        return {"optimizer": tf_keras.optimizers.SGD(0.1), "loss": "mse"}

    def dataset(config):
        import tensorflow as tf

        return tf.data.Dataset.from_tensor_slices((X, Y)).batch(config["batch_size"])

    estimator = TensorFlow2Estimator(model, compile_args, {"batch_size": 4}, False, "tf2", 2)
    history = estimator.fit(data_creator=dataset, epochs=2, validation_data_creator=dataset)
    expected = descend(WEIGHTS, X, Y, "mse", in_order(13, 4, 2))
    assert history["train_val_loss"] == pytest.approx(error(expected), 1e-4)
    assert history["train_loss"] == history["loss"][-1]
    loss = estimator.evaluate(dataset, steps=2)["validation_loss"]
    assert loss == pytest.approx(error(expected, 8), 1e-4)
    fresh = TensorFlow2Estimator(model, compile_args)
    fresh.restore(estimator.save(tmp_path / "checkpoint"))
    assert_close(fresh.get_model().get_weights(), expected)
