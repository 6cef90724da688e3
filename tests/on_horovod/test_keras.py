"""What is particular to Keras on Horovod. The conformance suite has the rest."""

import importlib
from functools import partial

import numpy as np
import pytest

from orca.errors import ArgumentError
from orca.learn.tf2 import Estimator
from tests.conformance.reference import assert_close, descend, in_order, problem

pytestmark = [pytest.mark.horovod, pytest.mark.usefixtures("context")]
on_both = pytest.mark.parametrize("library", ["keras", "tf_keras"])

X, Y, WEIGHTS = problem(22)
IN_ORDER = {"batch_size": 7, "shuffle": False, "verbose": 0}


@pytest.fixture(scope="module")
def ported():
    """Imports the creators late, so that this file can be collected without Horovod."""
    from tests.on_horovod import ported_keras

    return ported_keras


def on_two_workers(creator, backend="horovod"):
    return Estimator.from_keras(model_creator=creator, backend=backend, workers_per_node=2, seed=0)


@on_both
def test_ported_creators_and_callbacks_give_the_numbers_of_one_process(ported, library):
    def harmless():
        return {"gradient_predivide_factor": 2.0, "groups": 1, "sparse_as_dense": True}

    estimator = ported.estimator(library, WEIGHTS, options=harmless)
    assert_close(estimator.get_model().get_weights(), [WEIGHTS, [0]])  # there, hvd.size() is 1
    estimator.fit((X, Y), callbacks=ported.callbacks(), **IN_ORDER)
    weights, bias = descend(WEIGHTS, X, Y, "mse", in_order(22, 7))
    assert_close(estimator.get_model().get_weights(), [weights, bias])
    results = estimator.evaluate((X, Y), batch_size=7, callbacks=ported.callbacks())
    loss = np.mean((X @ weights[:, 0] + bias - Y) ** 2)
    assert results["validation_loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(
    ("option", "shown"),
    [
        (lambda hvd: {"op": hvd.Sum}, "op=hvd.Sum"),
        (lambda hvd: {"compression": hvd.Compression.fp16}, "compression=FP16Compressor"),
        (lambda hvd: {"backward_passes_per_step": 2}, "backward_passes_per_step=2"),
        (lambda hvd: {"process_set": hvd.ProcessSet([0])}, "process_set=ProcessSet"),
    ],
    ids=["sum", "compression", "passes", "process set"],
)
def test_an_option_that_would_change_the_result_is_refused_by_name(ported, option, shown):
    estimator = ported.estimator("keras", WEIGHTS, options=partial(option, ported.hvd))
    for call in (estimator.get_model, partial(estimator.fit, (X, Y))):  # alone, and on workers
        with pytest.raises(
            ArgumentError, match=rf"cannot honour hvd.DistributedOptimizer\({shown}"
        ):
            call()


@pytest.mark.parametrize(
    ("name", "argument", "shown"),
    [
        ("BroadcastGlobalVariablesCallback", 1, "root_rank=1"),
        ("LearningRateWarmupCallback", 0.1, "LearningRateWarmupCallback"),
    ],
)
def test_a_callback_that_cannot_be_honoured_is_refused_by_name(ported, name, argument, shown):
    callback = getattr(ported.hvd.callbacks, name)(argument)
    with pytest.raises(ArgumentError, match=f"An estimator cannot .*{shown}"):
        ported.estimator("keras", WEIGHTS).fit((X, Y), callbacks=[callback])


def test_layers_that_each_worker_keeps_to_itself_are_refused():
    def creator(config):
        import horovod.keras as hvd
        import keras

        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        hvd.PartialDistributedOptimizer(keras.optimizers.SGD(), local_layers=model.layers)

    with pytest.raises(ArgumentError, match="cannot honour local_layers"):
        on_two_workers(creator).get_model()


def test_a_custom_step_may_use_horovods_tape():
    def creator(config, op):
        import horovod.tensorflow as hvd
        import keras
        import tensorflow as tf

        class Taped(keras.Sequential):
            def train_step(self, data):
                with tf.GradientTape() as tape:
                    loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
                tape = hvd.DistributedGradientTape(tape, op=getattr(hvd, op))
                self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
                return {"loss": loss}

        model = Taped([keras.Input((3,)), keras.layers.Dense(1)])
        model.set_weights([WEIGHTS, np.zeros(1)])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        return model

    estimator = on_two_workers(partial(creator, op="Average"))
    estimator.fit((X, Y), **IN_ORDER)
    expected = descend(WEIGHTS, X, Y, "mse", in_order(22, 7))
    assert_close(estimator.get_model().get_weights(), expected)
    with pytest.raises(ArgumentError, match=r"DistributedGradientTape\(op=hvd.Sum"):
        on_two_workers(partial(creator, op="Sum")).fit((X, Y), **IN_ORDER)


@pytest.mark.parametrize(
    ("library", "dtype", "tolerance"), [("keras", "bfloat16", 0.03), ("tf_keras", "float32", 1e-5)]
)
def test_sparse_gradients(library, dtype, tolerance):
    def creator(config):
        keras = importlib.import_module(library)
        layers = [keras.layers.Embedding(9, 1, dtype=dtype), keras.layers.Flatten(dtype="float32")]
        model = keras.Sequential([keras.Input((1,), dtype="int64"), *layers])
        model.set_weights([np.ones((9, 1))])
        model.compile(keras.optimizers.SGD(0.5), "mse")
        return model

    ids, table = np.arange(22) % 9, np.ones(9)
    for rows in in_order(22, 7):
        np.subtract.at(table, ids[rows], 0.5 * 2 * (table[ids[rows]] - Y[rows]) / len(rows))
    estimator = on_two_workers(creator)
    estimator.fit((ids[:, None], Y), **IN_ORDER)
    [trained] = estimator.get_model().get_weights()
    np.testing.assert_allclose(trained[:, 0].astype(float), table, atol=tolerance)


def test_a_checkpoint_goes_from_either_backend_to_the_other(ported, tmp_path):
    def creator(config):
        import keras

        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.set_weights([WEIGHTS, np.zeros(1)])
        model.compile(keras.optimizers.Adam(0.1), "mse")
        return model

    first, last = (ported.estimator("keras", WEIGHTS, optimizer="Adam") for _ in range(2))
    native = Estimator.from_keras(backend="ray", workers_per_node=2)
    first.fit((X, Y), **IN_ORDER)
    first.save(tmp_path / "model.keras")
    native.load(tmp_path / "model.keras")
    native.fit((X, Y), **IN_ORDER)
    last.load_checkpoint(native.save_checkpoint(tmp_path / "state.ckpt"))
    last.fit((X, Y), **IN_ORDER)

    plain = creator({})
    plain.fit(X, Y, epochs=3, **IN_ORDER)
    assert_close(last.get_model().get_weights(), plain.get_weights())
