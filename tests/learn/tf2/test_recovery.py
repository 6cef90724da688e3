"""A fit that is resumed from any of its snapshots ends as the uninterrupted one does."""

import numpy as np
import pytest
import tensorflow as tf

from learn.distributed.channel import File
from learn.errors import ArgumentError
from learn.tf2.options import Options
from learn.tf2.saving import checkpoint
from orca.learn.tf2._framework import STATE_FORMAT
from tests.learn.resume_points import EVERY_STEP, attempts, timeless
from tests.learn.tf2.libraries import creator, only_on, quick_on
from tests.learn.tf2.models import assert_close, mlp, regression
from tests.learn.tf2.workers import Result, feed, local_runner

DATA = regression(25)
ROWS = feed(DATA, 6, shuffle=True)


def assert_same(resumed, whole):
    for ours, theirs in zip(resumed.weights, whole.weights, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    ends = whole.value[len(whole.value) - len(resumed.value) :]
    assert list(map(timeless, resumed.value)) == list(map(timeless, ends))


def noisy(keras):
    middle = keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)
    return mlp(keras, middle=middle, metrics=["mae", keras.metrics.RootMeanSquaredError()])


@quick_on("keras")
@pytest.mark.parametrize(
    "places",  # each is the number of finished epochs, and of steps in the next one
    [[(2, 4)], pytest.param([(0, 2), (4, 0)], marks=pytest.mark.slow)],
    ids=["within a later epoch", "within the first epoch and after the last"],
)
def test_a_resumed_fit_has_the_same_weights_and_csv_log(workers, keras, places):
    def fit(resume_point):
        callbacks = (
            keras.callbacks.EarlyStopping(min_delta=9, patience=3, restore_best_weights=True),
            keras.callbacks.ReduceLROnPlateau(min_delta=9, patience=2),
            keras.callbacks.CSVLogger("/logs/log.csv"),
        )
        model = creator(noisy, keras)
        return workers.fit(
            model, ROWS, feed(DATA, 9), epochs=9, callbacks=callbacks, resume_point=resume_point
        )[0]

    def table(result):
        files = [file for file in result.sent if isinstance(file, File)]
        assert not files[0].append
        return b"".join(file.content for file in files)

    whole = fit(EVERY_STEP)
    assert len(whole.value) == 4
    assert len(set(whole.logged("learning_rate" if keras.__name__ == "keras" else "lr"))) == 2
    found = attempts(whole.sent, STATE_FORMAT)
    for place in places:
        resumed = fit(found[place])
        assert len(resumed.value) == 4 - place[0]
        assert_same(resumed, whole)
        assert table(resumed) == table(whole)


@quick_on("keras")
def test_one_worker_resumes_an_epoch_of_three(workers, keras):
    model = creator(lambda keras: mlp(keras, metrics=["mae"]), keras)
    whole = workers.fit(model, ROWS, epochs=2, resume_point=EVERY_STEP)[0]
    runner = local_runner(model)
    resume_point = attempts(whole.sent, STATE_FORMAT)[1, 3]
    (logs,) = runner.fit(ROWS, None, Options(epochs=range(2)), resume_point)
    assert_close(checkpoint.state_of(runner.snapshot()).weights, whole.weights)
    assert timeless(logs) == pytest.approx(timeless(whole.value[1]), rel=1e-5)


@pytest.mark.slow
def test_three_workers_finish_what_one_began_though_two_get_no_more_rows(workers, keras):
    model = creator(lambda keras: mlp(keras, metrics=["mae"]), keras)
    runner = local_runner(model)
    (logs,) = runner.fit(ROWS, None, Options(), EVERY_STEP)
    resume_point = attempts(runner.state.channel.sent, STATE_FORMAT)[0, 4]
    resumed = workers.fit(model, ROWS, resume_point=resume_point)[0]
    assert_close(resumed.weights, checkpoint.state_of(runner.snapshot()).weights)
    assert timeless(resumed.value[0]) == pytest.approx(timeless(logs), rel=1e-5)


def shuffled(config, batch_size):
    return tf.data.Dataset.from_tensor_slices(DATA).shuffle(25).batch(batch_size)


def subclassed(keras):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.last = keras.layers.Dense(1)

        def call(self, x):
            return self.last(x)

    model = Net()
    model.compile("adam", "mse")
    return model


@quick_on("keras")
@pytest.mark.parametrize(
    ("data", "steps"),
    [pytest.param(shuffled, None, marks=pytest.mark.slow), (shuffled, 3), (DATA, 3)],
)
def test_a_resumed_fit_reads_the_same_batches(keras, data, steps):
    def fit(resume_point):
        runner, options = (
            local_runner(creator(subclassed, keras)),
            Options(epochs=range(3), steps=steps, validation_steps=2),
        )
        logs = runner.fit(feed(data, 6, shuffle=data is DATA), feed(data, 6), options, resume_point)
        return Result(logs, runner.snapshot(), runner.state.channel.sent)

    whole = fit(EVERY_STEP)
    assert_same(fit(attempts(whole.sent, STATE_FORMAT)[1, 2]), whole)


@pytest.mark.slow
def test_workers_with_shards_of_different_lengths_take_snapshots_together(workers, keras):
    def own_shard(config, batch_size):
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        rows = tf.data.Dataset.from_tensor_slices(DATA).shard(config["size"], config["rank"])
        return rows.batch(4).with_options(options)

    whole = workers.fit(creator(mlp, keras), feed(own_shard, 6), resume_point=EVERY_STEP)[0]
    assert whole.logged("num_samples") == [25]
    resume_point = attempts(whole.sent, STATE_FORMAT)[0, 2]
    assert_same(
        workers.fit(creator(mlp, keras), feed(own_shard, 6), resume_point=resume_point)[0], whole
    )


@pytest.mark.slow
@only_on("keras")
def test_a_loss_goes_on_with_the_draws_of_keras_random(workers, keras):
    def make(keras):
        def loss(y, output):
            return (y * keras.random.uniform(tf.shape(y)) - output) ** 2

        return mlp(keras, loss, middle=[keras.layers.Dropout(0.3)])

    whole = workers.fit(creator(make, keras), ROWS, epochs=2, resume_point=EVERY_STEP)[0]
    resume_point = attempts(whole.sent, STATE_FORMAT)[0, 2]
    assert_same(
        workers.fit(creator(make, keras), ROWS, epochs=2, resume_point=resume_point)[0], whole
    )


@quick_on("keras")
def test_draws_that_cannot_be_resumed_are_warned_of(keras):
    def sampling(keras):
        return mlp(keras, middle=[keras.layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)))])

    first, second = (local_runner(creator(sampling, keras)) for _ in range(2))
    first.fit(ROWS, None, Options(), EVERY_STEP)
    with pytest.warns(UserWarning, match="draws from tf.random"):
        second.fit(ROWS, None, Options(), attempts(first.state.channel.sent, STATE_FORMAT)[0, 2])


@quick_on("keras")
def test_a_callback_that_compiles_again_is_refused(keras):
    class Stages(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.compile("sgd", "mse")

    with pytest.raises(ArgumentError, match="compiled the model again"):
        local_runner(creator(mlp, keras)).fit(ROWS, None, Options(callbacks=(Stages(),)))
