"""The loop calls the hooks as Keras does, and all workers stop at the same step."""

import numpy as np
import pytest

from learn.tf2.options import Options
from learn.tf2.saving import checkpoint
from tests.learn.tf2.libraries import creator, quick_on
from tests.learn.tf2.models import assert_close, mlp, regression
from tests.learn.tf2.workers import assert_identical, feed, local_runner

X, Y = regression(15)


@quick_on("keras")
def test_early_stopping_and_a_falling_rate_decide_as_in_one_process(workers, keras):
    def make(keras):
        return mlp(keras, optimizer=keras.optimizers.SGD(0.1))

    def callbacks():
        return (
            keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.5),
            keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True),
        )

    validation = (X[:8], Y[:8] * np.where(np.arange(8) % 3, -0.2, 1)[:, None].astype("f4"))
    results = workers.fit(
        creator(make, keras), feed((X, Y), 7), feed(validation, 7), epochs=20, callbacks=callbacks()
    )
    model = local_runner(creator(make, keras)).model
    history = model.fit(
        X, Y, 7, 20, 0, list(callbacks()), validation_data=validation, shuffle=False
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


@quick_on("tf_keras")
def test_a_stop_on_one_worker_ends_all_at_that_step(workers, keras):
    # In the second step, on the second worker, the loss overflows and its gradient does not.
    y = np.where(np.arange(15)[:, None] == 4, 1e20, Y)
    stopping = (keras.callbacks.TerminateOnNaN(),)
    results = workers.fit(creator(mlp, keras), feed((X, y), 3), epochs=3, callbacks=stopping)
    assert [result.logged("batch_count") for result in results] == [[2]] * 3


@quick_on("keras")
def test_a_stop_request_reaches_all_workers_and_the_epoch_does_not_count(workers, keras):
    def fit(runner):
        runner.state.channel.wants_stop = runner.state.strategy.worker_info.rank == 2
        return runner.fit(feed((X, Y), 3), None, Options(epochs=range(3)))

    results = workers.run(creator(mlp, keras), fit)
    assert_identical(results)
    assert [(r.value, r.snapshot.epoch, r.snapshot.global_step) for r in results] == [
        ([], 0, 1)
    ] * 3


@quick_on("tf_keras")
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
    runner = local_runner(creator(mlp, keras))
    runner.fit(data, data, options)
    arguments = {"validation_data": (X, Y), "initial_epoch": 1, "validation_freq": 2}
    runner.model.fit(X, Y, 8, 4, 0, [recorder(stock)], **arguments)
    assert ours == stock
    assert ("on_test_batch_end", 1) in ours
