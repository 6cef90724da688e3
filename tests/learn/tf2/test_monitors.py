"""Keras's callbacks take a metric by any spelling, and refuse an unknown one before training."""

import numpy as np
import pytest

from learn.distributed.channel import File
from learn.errors import ArgumentError
from learn.tf2.options import Options
from tests.learn.tf2.libraries import quick_on
from tests.learn.tf2.workers import feed, local_runner

X = np.array([[-2], [-1], [1], [2]], "float32")
DATA = feed((X, (X > 0).astype("float32")), 4)


def runner_of(keras, **compile_arguments):
    """Returns a runner whose model is wrong on every row until its second epoch."""
    library = keras.__name__

    def creator(config):
        keras = __import__(library)
        first = keras.initializers.Constant(-0.15)
        dense = keras.layers.Dense(1, "sigmoid", use_bias=False, kernel_initializer=first)
        model = keras.Sequential([keras.Input((1,)), dense])
        optimizer, metrics = keras.optimizers.SGD(0.15), ["accuracy", "AUC"]
        model.compile(optimizer, "binary_crossentropy", metrics=metrics, **compile_arguments)
        return model

    return local_runner(creator)


def fit(runner, *callbacks, validation=DATA, **options):
    return runner.fit(DATA, validation, Options(callbacks=callbacks, epochs=range(9), **options))


@quick_on("keras")
def test_callbacks_follow_a_metric_by_another_spelling(keras, tmp_path):
    runner = runner_of(keras)
    saving = keras.callbacks.ModelCheckpoint(
        f"{tmp_path}/{{epoch}}-{{validation_acc:.1f}}.keras", "val_Accuracy", save_best_only=True
    )
    history = fit(runner, saving, keras.callbacks.EarlyStopping("validation_AUC", patience=2))
    assert [epoch["val_accuracy"] for epoch in history] == [0, 1, 1, 1]
    files = [message.path for message in runner.state.channel.sent if isinstance(message, File)]
    assert files == [f"{tmp_path}/1-0.0.keras", f"{tmp_path}/2-1.0.keras"]


@quick_on("keras")
def test_a_name_that_matches_nothing_is_refused_before_the_first_step(keras):
    runner, callbacks = runner_of(keras), keras.callbacks
    with pytest.raises(ArgumentError, match=r"'val_uac', but .*'val_accuracy', 'val_auc'"):
        fit(runner, callbacks.TerminateOnNaN(), callbacks.EarlyStopping("val_uac"))
    with pytest.raises(ArgumentError, match=r"ReduceLROnPlateau's .* needs validation data"):
        fit(runner, callbacks.ReduceLROnPlateau(), validation=None)
    with pytest.raises(ArgumentError, match="file name is 'los'"):
        fit(runner, callbacks.ModelCheckpoint("{los}.keras"))
    with pytest.raises(ArgumentError, match="metric= is 'val_recall'"):
        fit(runner, search_metric="val_recall")
    assert runner.state.progress.global_step == 0


@quick_on("keras")
def test_a_misspelt_name_is_refused_once_the_users_callback_has_not_added_it(keras):
    runner, callbacks = runner_of(keras), keras.callbacks
    printing = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: print(logs))
    with pytest.raises(ArgumentError, match=r"'val_acuracy', but .*'val_accuracy'"):
        fit(runner, printing, callbacks.EarlyStopping("val_acuracy", mode="max"))
    assert runner.state.progress.global_step == 1
    with pytest.raises(ArgumentError, match="needs validation data"):
        fit(runner, printing, callbacks.EarlyStopping(), validation=None)

    adding = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(val_loss2=1.0))
    assert len(fit(runner, adding, callbacks.EarlyStopping("val_loss2", 0, 1, mode="min"))) == 2


@pytest.mark.slow
def test_a_model_that_runs_eagerly_is_checked_after_its_first_epoch(keras):
    runner = runner_of(keras, run_eagerly=True)
    with pytest.raises(ArgumentError, match="'val_uac', but"):
        fit(runner, keras.callbacks.EarlyStopping("val_uac"))
    assert runner.state.progress.global_step == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Early stopping conditioned")
def test_names_that_appear_later_or_are_unused_are_not_refused(keras, tmp_path):
    def add_score(epoch, logs):
        logs.update({"val_Gini": 1.0} if epoch else {})

    runner, callbacks = runner_of(keras), keras.callbacks
    unused = callbacks.ModelCheckpoint(f"{tmp_path}/model.keras")  # Its monitor is "val_loss".
    stopping = callbacks.EarlyStopping("val_gini", mode="max", patience=1)
    adding = callbacks.LambdaCallback(on_epoch_end=add_score)
    assert len(fit(runner, unused, adding, stopping, validation=None)) == 3
    assert len(fit(runner, adding, callbacks.EarlyStopping(patience=9), validation_freq=4)) == 9
    rate = callbacks.LearningRateScheduler(lambda epoch: 0.1)
    assert len(fit(runner, rate, callbacks.EarlyStopping("lr", mode="min", patience=1))) == 2
