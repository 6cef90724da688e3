"""What a callback changes is brought back by recovery, `resume` and `load`, or is refused."""

import numpy as np
import pytest
import tensorflow as tf

from learn.errors import ArgumentError
from learn.state.snapshot import Snapshot
from learn.tf2.options import Options
from learn.tf2.saving import checkpoint
from orca.learn.tf2._framework import STATE_FORMAT
from tests.learn.resume_points import EVERY_STEP, attempts
from tests.learn.tf2.libraries import creator, quick_on
from tests.learn.tf2.models import assert_close, mlp, regression
from tests.learn.tf2.workers import feed, local_runner

X, Y = regression(12)
ROWS = feed((X, Y), 4)


def adjustable(keras):
    class Scale(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.factor, self.offsets = 1.0, [0.0]
            self.shift = tf.Variable(0.0, trainable=False)  # which Keras 3 takes for no weight

        def call(self, x):
            return x * self.factor + sum(self.offsets) + self.shift

    class Loss(keras.losses.Loss):
        power = 2.0

        def call(self, y_true, y_pred):
            return tf.abs(y_true - y_pred) ** self.power

    return mlp(keras, Loss(), keras.optimizers.Adam(0.05), [Scale()])


def adjust(model):
    scale = model.layers[1]
    scale.factor, model.loss.power, model.optimizer.beta_1 = 0.5, 3.0, 0.5
    scale.offsets.append(0.25)
    scale.shift.assign(-1.0)


def after_step(keras, step, change):
    def hook(batch, logs):
        if int(callback.model.optimizer.iterations.numpy()) == step:
            change(callback.model)

    callback = keras.callbacks.LambdaCallback(on_batch_end=hook)
    return callback


def fit(keras, epochs, step, snapshot=None, resume_point=None):
    runner = local_runner(creator(adjustable, keras), snapshot)
    runner.fit(
        ROWS,
        None,
        Options(epochs=epochs, callbacks=(after_step(keras, step, adjust),)),
        resume_point,
    )
    return runner


@quick_on("tf_keras")
def test_changed_attributes_take_effect_and_are_restored(keras):
    model = local_runner(creator(adjustable, keras)).model
    model.fit(X, Y, 4, shuffle=False, verbose=0)
    adjust(model)
    model.make_train_function(force=True)
    model.fit(X, Y, 4, epochs=2, shuffle=False, verbose=0)

    whole = fit(keras, range(3), 3, resume_point=EVERY_STEP)
    resume_point = attempts(whole.state.channel.sent, STATE_FORMAT)[2, 1]
    saved = checkpoint.from_file(checkpoint.to_file(resume_point.start), "file", 0, trusted=False)
    for runner in (
        whole,
        fit(keras, range(3), 3, None, resume_point),
        fit(keras, range(2, 3), 3, saved),
    ):
        assert_close(runner.model.get_weights(), model.get_weights())
    for_predicting = local_runner(
        creator(adjustable, keras), checkpoint.weights_of(whole.snapshot())
    )
    assert_close([for_predicting.state.steps.predict(tf.constant(X))], [model(X)])


@pytest.mark.slow
def test_a_change_within_an_epoch_takes_effect_at_the_same_step_after_a_restart(keras):
    whole = fit(keras, range(2), 1, resume_point=EVERY_STEP)
    resume_point = attempts(whole.state.channel.sent, STATE_FORMAT)[0, 2]
    resumed = fit(keras, range(2), 1, None, resume_point)
    np.testing.assert_equal(resumed.model.get_weights(), whole.model.get_weights())


@quick_on("keras")
def test_what_needs_a_new_compile_is_refused_before_a_snapshot_has_it(keras):
    def schedule(model):
        model.optimizer.learning_rate = keras.optimizers.schedules.CosineDecay(0.1, 9)

    changes = {
        "changed `trainable` of 'dense": lambda model: setattr(model.layers[0], "trainable", False),
        "replaced the optimizer's learning rate schedule": schedule,
    }
    for message, change in changes.items():
        runner = local_runner(creator(mlp, keras))
        with pytest.raises(ArgumentError, match=message):
            runner.fit(ROWS, None, Options(callbacks=(after_step(keras, 2, change),)), EVERY_STEP)
        assert [x.global_step for x in runner.state.channel.sent if isinstance(x, Snapshot)] == [1]


@pytest.mark.slow
def test_a_fit_without_such_callbacks_saves_no_attributes(keras):
    def make(keras):
        return mlp(keras, middle=[keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)])

    runner = local_runner(creator(make, keras))
    callbacks = (keras.callbacks.EarlyStopping(), keras.callbacks.ReduceLROnPlateau())
    runner.fit(ROWS, ROWS, Options(epochs=range(2), callbacks=callbacks))
    state = checkpoint.state_of(runner.snapshot())
    assert (state.attributes, state.settings) == ({}, {})
