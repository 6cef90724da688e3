import csv
import importlib
import io
import random

import numpy as np
import pytest
import tensorflow as tf

from learn.distributed.channel import File, Progress
from learn.errors import ArgumentError
from learn.state.snapshot import Snapshot
from learn.tf2.options import Options
from learn.tf2.saving import checkpoint
from tests.learn.tf2.workers import (
    alone,
    assert_close,
    assert_identical,
    creator,
    feed,
    mlp,
    on,
    regression,
)

X, Y = regression(15)


@on("keras")
def test_early_stopping_and_a_falling_rate_decide_as_in_one_process(team, keras):
    def make(keras):
        return mlp(keras, optimizer=keras.optimizers.SGD(0.1))

    def callbacks():
        return (
            keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.5),
            keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True),
        )

    checked = (X[:8], Y[:8] * np.where(np.arange(8) % 3, -0.2, 1)[:, None].astype("f4"))
    results = team.fit(
        creator(make, keras), feed((X, Y), 7), feed(checked, 7), epochs=20, callbacks=callbacks()
    )
    model = alone(creator(make, keras)).model
    history = model.fit(
        X, Y, 7, 20, 0, list(callbacks()), validation_data=checked, shuffle=False
    ).history
    rate = "learning_rate" if "learning_rate" in history else "lr"
    assert len(history["loss"]) < 20
    assert len(set(history[rate])) > 1
    for result in results:
        for name in ("val_loss", rate):
            assert result.logged(name) == pytest.approx(history[name], rel=1e-4)
    assert_identical(results)
    assert_close(results[0].weights, model.get_weights())
    assert_close(checkpoint.state_of(results[0].sent[-1]).weights, model.get_weights())


@on("tf_keras")
def test_a_stop_on_one_worker_ends_all_at_that_step(team, keras):
    # In the second step, on the second worker, the loss overflows and its gradient does not.
    y = np.where(np.arange(15)[:, None] == 4, 1e20, Y)
    stopping = (keras.callbacks.TerminateOnNaN(),)
    results = team.fit(creator(mlp, keras), feed((X, y), 3), epochs=3, callbacks=stopping)
    assert [result.logged("batch_count") for result in results] == [[2]] * 3


@on("keras")
def test_the_driver_s_wish_to_stop_reaches_all_and_the_epoch_does_not_count(team, keras):
    def fit(runner):
        runner.state.channel.wants_stop = runner.state.strategy.worker_info.rank == 2
        return runner.fit(feed((X, Y), 3), None, Options(epochs=range(3)))

    results = team.run(creator(mlp, keras), fit)
    assert_identical(results)
    assert [(r.value, r.snapshot.epoch, r.snapshot.global_step) for r in results] == [
        ([], 0, 1)
    ] * 3


def test_files_go_to_the_driver_once(team, keras, tmp_path):
    writers = (
        keras.callbacks.ModelCheckpoint(f"{tmp_path}/{{epoch}}/model.keras"),
        keras.callbacks.CSVLogger(f"{tmp_path}/log.csv"),
        keras.callbacks.TensorBoard(f"{tmp_path}/board", update_freq=1),
    )
    data = feed((X, Y), 7)
    first, *others = team.fit(creator(mlp, keras), data, data, epochs=2, callbacks=writers)
    assert list(tmp_path.iterdir()) == []
    assert all(isinstance(message, Progress) for other in others for message in other.sent)

    files = {}
    for file in (message for message in first.sent if isinstance(message, File)):
        name = file.path.removeprefix(f"{tmp_path}/")
        assert file.append == (name in files)
        files[name] = files.get(name, b"") + file.content
    rows = list(csv.DictReader(io.StringIO(files.pop("log.csv").decode())))
    assert [float(row["val_loss"]) for row in rows] == first.logged("val_loss")

    del files["1/model.keras"]
    (tmp_path / "last.keras").write_bytes(files.pop("2/model.keras"))
    assert_close(keras.models.load_model(tmp_path / "last.keras").get_weights(), first.weights)

    losses = {"train": [], "validation": []}
    for name, content in files.items():
        (tmp_path / "events").write_bytes(content)
        for event in tf.compat.v1.train.summary_iterator(str(tmp_path / "events")):
            found = (v.tensor for v in event.summary.value if v.tag == "epoch_loss")
            losses[name.split("/")[1]] += map(tf.make_ndarray, found)
    assert_close(losses.values(), [first.logged("loss"), first.logged("val_loss")])


@on("tf_keras")
def test_callbacks_are_called_as_keras_calls_them(keras):
    def recorder(calls):
        callback = keras.callbacks.Callback()
        stages = ("train", "epoch", "test", "train_batch", "test_batch")
        for hook in (f"on_{stage}_{moment}" for stage in stages for moment in ("begin", "end")):

            def record(*args, hook=hook, **kwargs):
                calls.append((hook, *(arg for arg in args if isinstance(arg, int))))

            setattr(callback, hook, record)
        return callback

    ours, stock, data = [], [], feed((X, Y), 8)
    options = Options(callbacks=(recorder(ours),), epochs=range(1, 4), validation_freq=2)
    runner = alone(creator(mlp, keras))
    runner.fit(data, data, options)
    arguments = {"validation_data": (X, Y), "initial_epoch": 1, "validation_freq": 2}
    runner.model.fit(X, Y, 8, 4, 0, [recorder(stock)], **arguments)
    assert ours == stock
    assert ("on_test_batch_end", 1) in ours


def test_a_callback_of_the_other_keras_is_named(keras):
    other = importlib.import_module("keras" if keras.__name__ == "tf_keras" else "tf_keras")
    options = Options(callbacks=(other.callbacks.EarlyStopping(),))
    with pytest.raises(ArgumentError, match=f"EarlyStopping.* from {keras.__name__}.callbacks"):
        alone(creator(mlp, keras)).fit(feed((X, Y), 8), None, options)


@on("keras")
def test_a_second_fit_and_other_batch_sizes_trace_nothing(keras):
    def make(keras):
        class Counting(keras.layers.Layer):
            def call(self, x):
                tf.counted_traces += not tf.executing_eagerly()
                return x

        return mlp(keras, middle=[Counting()])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tf, "counted_traces", 0, raising=False)
        runner = alone(creator(make, keras))
        tf.counted_traces = 0
        counts = []
        for batch_size in (7, 4):
            runner.fit(feed((X, Y), batch_size), feed((X, Y), batch_size), Options())
            counts.append(tf.counted_traces)
    assert 0 < counts[0] == counts[1]


@on("keras")
def test_one_worker_may_retrace_alone(team, keras):
    def make(keras):
        layers = [keras.layers.Embedding(9, 1), keras.layers.GlobalAveragePooling1D()]
        model = keras.Sequential([keras.Input((None,), dtype="int64"), *layers])
        model.compile("sgd", "mse")
        return model

    def lengthen(batch):  # repeats leave the mean as it is
        return {**batch, "x": np.tile(batch["x"], 5 if 4 in batch["x"] else 1)}

    x, y = np.arange(9)[:, None], Y[:9]
    results = team.fit(creator(make, keras), feed((x, y), 3, transform=lengthen))
    model = alone(creator(make, keras)).model
    model.fit(x, y, 3, shuffle=False, verbose=0)
    assert_close(results[1].weights, model.get_weights())


def test_dropout_draws_anew_each_epoch_and_resumes(keras):
    def make(keras):
        return mlp(keras, optimizer=keras.optimizers.SGD(0.0), middle=[keras.layers.Dropout(0.5)])

    def losses(snapshot, epochs):
        runner = alone(creator(make, keras), snapshot)
        return [
            e["loss"] for e in runner.fit(feed((X, Y), 15), None, Options(epochs=range(epochs)))
        ]

    straight = losses(Snapshot(seed=0), 3)
    assert len(set(straight)) == 3
    assert losses(Snapshot(seed=0, epoch=2), 1) == straight[2:]


@on("tf_keras")
def test_each_worker_draws_its_own_noise(team, keras):
    def make(keras):
        class Net(keras.Sequential):
            def test_step(self, data):
                return {"raw": tf.random.uniform(()), "layer": self(tf.ones((1, 3)), training=True)}

        model = Net([keras.Input((3,)), keras.layers.GaussianNoise(1.0)])
        model.compile("sgd", "mse")
        return model

    def draw(runner):
        data = (tf.constant(X), tf.constant(Y))
        runner.state.prepare_steps("test", data, seed=runner.state.strategy.worker_info.rank)
        logs, _ = runner.state.steps.run("test", data, len(X), wants_stop=False)
        return float(logs["raw"]), float(logs["layer"][0, 0])

    draws = [result.value for result in team.run(creator(make, keras), draw)]
    assert len({number for pair in draws for number in pair}) == 6


def test_building_leaves_the_driver_s_random_state_and_policy_alone(keras):
    def make(keras):
        keras.mixed_precision.set_global_policy("float64")
        return keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])

    def draws(between):
        random.seed(1), np.random.seed(1), tf.random.set_seed(1)
        first = float(tf.random.uniform(()))
        between()
        return first, random.random(), np.random.rand(), float(tf.random.uniform(()))

    assert draws(lambda: alone(creator(make, keras))) == draws(lambda: None)
    assert keras.mixed_precision.global_policy().name == "float32"


@pytest.mark.parametrize("keras", ["tf_keras"], indirect=True)
def test_tf_keras_keeps_autograph_and_the_trainable_layers_of_compile(keras):
    def make(keras):
        class Flip(keras.layers.Layer):
            def call(self, x):
                return -x if tf.reduce_sum(x) > 0 else x

        model = mlp(keras, middle=[Flip()])
        model.layers[0].trainable = False
        return model

    runner, stock = alone(creator(make, keras)), alone(creator(make, keras)).model
    runner.fit(feed((X, Y), 7), None, Options())
    stock.fit(X, Y, 7, shuffle=False, verbose=0)
    assert_close(runner.model.get_weights(), stock.get_weights())
