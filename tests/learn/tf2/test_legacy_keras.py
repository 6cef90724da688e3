"""A program for Keras 2 that fails under Keras 3 is told to set TF_USE_LEGACY_KERAS."""

import os
import subprocess
import sys
import traceback

import pytest
import tensorflow as tf
import tf_keras

from ray_context.tracebacks import short_tracebacks
from ray_context.workers.messages import ErrorReport

HINT = "TF_USE_LEGACY_KERAS"
IDIOMS = [
    "keras.optimizers.legacy.SGD(lr=0.1)",
    "keras.optimizers.SGD(lr=0.1)",
    "keras.optimizers.SGD().lr",
    "keras.optimizers.SGD().minimize",
    "keras.backend.set_value(keras.optimizers.SGD().learning_rate, 0.1)",
    "keras.layers.experimental.preprocessing",
    "keras.layers.DenseFeatures",
    "keras.layers.Dense(1, batch_input_shape=(1, 2))",
    "keras.Input(shape=2)",
    "keras.Input((2,)).shape.as_list()",
    "keras.losses.Huber(reduction=keras.losses.Reduction.AUTO)",
    "keras.callbacks.ModelCheckpoint('model-{epoch}')",
    "keras.callbacks.ModelCheckpoint('model.ckpt', save_weights_only=True)",
    "keras.callbacks.ModelCheckpoint('model.keras', period=2)",
    "tf.concat([model.input, model.output], 1)",
    "model.add_loss(model.output)",
    "model.compile(tf.compat.v1.train.AdamOptimizer(), 'mse')",
    "model.save_weights('weights.h5')",
    pytest.param("model.save('folder')", marks=pytest.mark.slow),
    pytest.param("model.save('folder', save_format='tf')", marks=pytest.mark.slow),
]


def run(code, keras):
    inputs = keras.Input((2,))
    model = keras.Model(inputs, keras.layers.Dense(1)(inputs))
    exec(code, {"os": os, "tf": tf, "keras": keras, "model": model})


def printed_on_the_driver_and_from_a_worker(code):
    with pytest.raises(Exception) as on_driver:
        short_tracebacks(run)(code, tf.keras)
    with pytest.raises(Exception) as on_worker:
        run(code, tf.keras)

    @short_tracebacks
    def fit():
        raise ErrorReport.of(on_worker.value).to_error(0)

    with pytest.raises(Exception) as from_worker:
        fit()
    return ["".join(traceback.format_exception_only(e.value)) for e in (on_driver, from_worker)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("code", IDIOMS)
def test_what_only_keras_2_can_do_names_the_variable_once(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(code, tf_keras)
    assert [text.count(HINT) for text in printed_on_the_driver_and_from_a_worker(code)] == [1, 1]


@pytest.mark.parametrize("code", ["1 / 0", "model.weihgts", "model(tf.ones((1, 3)))", "os.lr"])
def test_other_errors_get_no_such_advice(code):
    assert HINT not in "".join(printed_on_the_driver_and_from_a_worker(code))


@pytest.mark.slow
@pytest.mark.parametrize("legacy", ["0", "1"])
def test_an_error_outside_any_call_of_orca_gets_the_advice_which_mends_it(legacy):
    program = "import orca; from tensorflow.keras.layers.experimental import preprocessing"
    env = os.environ | {"TF_USE_LEGACY_KERAS": legacy}
    ended = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert (ended.returncode, HINT in ended.stderr) == ((0, False) if legacy == "1" else (1, True))
