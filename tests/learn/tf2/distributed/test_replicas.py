"""A model whose copies cannot be kept equal on all workers is refused, with the reason."""

import numpy as np
import pytest
import tensorflow as tf

from learn.errors import ArgumentError
from learn.tf2.distributed import replicas
from learn.tf2.options import Options
from learn.tf2.saving import checkpoint
from tests.learn.tf2.libraries import creator, only_on, quick_on
from tests.learn.tf2.models import ITEMS, LABELS, mlp, ranker, regression, trained_scores
from tests.learn.tf2.workers import feed, local_runner

X, Y = regression(6)


def stateful(keras):
    shape = {"shape": (3, 1), "batch_size": 2}
    model = keras.Sequential([keras.Input(**shape), keras.layers.SimpleRNN(1, stateful=True)])
    model.compile("sgd", "mse")
    return model


REFUSED = {
    "jit_compile=True": lambda k: mlp(k, jit_compile=True),
    "stateful=True": stateful,
}


@pytest.mark.parametrize("setting", REFUSED)
def test_a_setting_is_refused_on_several_workers_only(keras, setting):
    model = REFUSED[setting](keras)
    replicas.check_model(model, workers=1)
    with pytest.raises(ArgumentError, match=f"{setting}.*or use one worker"):
        replicas.check_model(model, workers=2)


@only_on("keras")
def test_a_loss_of_the_whole_batch_is_refused_for_a_step_of_the_model_s_own(keras):
    def model(loss):
        made = type("Own", (keras.Sequential,), {"train_step": lambda self, data: {}})()
        made.compile("sgd", loss)
        return made

    replicas.check_model(model(keras.losses.Dice(axis=1)), workers=2)
    with pytest.raises(ArgumentError, match="Dice is computed over the whole batch"):
        replicas.check_model(model(keras.losses.Dice()), workers=2)


def test_a_fit_of_the_model_s_own_is_refused(keras):
    class Net(keras.Sequential):
        def fit(self):
            pass

    with pytest.raises(ArgumentError, match=r"overrides fit\(\)"):
        replicas.check_model(Net(), workers=1)


def test_an_uncompiled_model_is_named(keras):
    runner = local_runner(creator(lambda keras: keras.Sequential([keras.layers.Dense(1)]), keras))
    with pytest.raises(ArgumentError, match=r"needs a compiled model.*compile_args_creator="):
        runner.fit(feed((X, Y), 6), None, Options())


@quick_on("keras")
def test_weights_that_come_apart_are_named(workers, keras):
    def make(keras):
        class Net(keras.Sequential):
            def train_step(self, data):
                self.layers[0].bias.assign_add(tf.reduce_mean(data[1], 0))
                return {}

        model = Net([keras.Input((3,)), keras.layers.Dense(1, name="head")])
        model.compile("sgd", "mse")
        return model

    with pytest.raises(ArgumentError, match=r"head/bias.* differs between the workers"):
        workers.fit(creator(make, keras), feed((X, Y), 6))


@quick_on("tf_keras")
def test_row_weights_that_would_have_no_effect_are_refused(keras):
    def ignoring(keras):
        class Net(keras.Sequential):
            def train_step(self, data):
                return super().train_step(data[:2])

        model = Net([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    def one_number(keras):
        return mlp(keras, lambda y, output: tf.reduce_mean((y - output) ** 2))

    for make, message in (
        (ignoring, "does not use them"),
        (one_number, "one number for the whole"),
    ):
        with pytest.raises(ArgumentError, match=message):
            local_runner(creator(make, keras)).fit(feed((X, Y, np.ones(6)), 6), None, Options())


@quick_on("keras")
def test_vocabularies_in_different_orders_become_the_first_worker_s(workers, keras):
    def make(keras):
        words = np.random.default_rng().permutation([f"w{n}" for n in range(20)]).tolist()
        lookup = keras.layers.StringLookup(vocabulary=words)
        return keras.Sequential([keras.Input((1,), dtype="string"), lookup])

    def numbered(runner):
        return runner.model(tf.constant([[f"w{n}"] for n in range(20)])).numpy().tolist()

    results = workers.run(creator(make, keras), numbered)
    assert results[0].value == results[1].value == results[2].value
    words = checkpoint.state_of(results[0].snapshot).vocabularies[0]["vocabulary"]
    assert results[0].value == [[words.index(f"w{n}")] for n in range(20)]


def with_codebook(keras, only_in_training=True, is_weight=True):
    class Codebook(keras.layers.Layer):
        def build(self, shape):
            if is_weight:
                self.codes = self.add_weight(name="codes", shape=shape[1:], trainable=False)
            else:
                self.codes = tf.Variable(np.zeros(shape[1:], "f4"), trainable=False)

        def call(self, x, training=None):
            if training or not only_in_training:
                self.codes.assign(0.9 * self.codes + 0.1 * tf.reduce_mean(x, 0))
            return x - self.codes

    return mlp(keras, middle=[Codebook()])


@pytest.mark.slow
def test_a_weight_that_a_layer_takes_from_its_rows_is_refused_after_one_step(workers, keras):
    def fit(runner):
        with pytest.raises(
            ArgumentError, match=r"codes.* differs between the workers.*or use one worker"
        ):
            runner.fit(feed((X, Y), 2), None, Options())
        return runner.state.progress.global_step

    assert [result.value for result in workers.run(creator(with_codebook, keras), fit)] == [1, 1, 1]
    with pytest.raises(ArgumentError, match=r"codes.* differs between the workers"):
        workers.evaluate(creator(lambda k: with_codebook(k, False), keras), feed((X, Y), 6))


@pytest.mark.slow
@only_on("keras")
def test_a_variable_that_keras_does_not_count_as_a_weight_is_refused_too(workers, keras):
    with pytest.raises(ArgumentError, match=r"'codebook/codes' differs between the workers"):
        workers.fit(creator(lambda k: with_codebook(k, is_weight=False), keras), feed((X, Y), 6))


@pytest.mark.slow
def test_generators_and_metrics_may_differ_and_a_filler_counts_steps_too(workers, keras):
    def make(keras):
        class Noisy(keras.layers.Layer):
            def __init__(self):
                super().__init__()
                self.generator = tf.random.Generator.from_seed(1)
                self.state, self.mean = self.generator.state, keras.metrics.Mean("level")
                self.calls = self.add_weight(
                    name="calls", shape=(), initializer="zeros", trainable=False
                )

            def call(self, x, training=None):
                if training:
                    self.calls.assign_add(1.0)
                    self.mean.update_state(x)
                    x += self.generator.normal(tf.shape(x))
                return x

        return mlp(keras, middle=[Noisy(), keras.layers.Dropout(0.5)])

    def fit(runner):
        runner.fit(feed((X, Y), 5), None, Options(epochs=range(2)))
        return float(runner.model.layers[1].calls.numpy())

    assert [result.value for result in workers.run(creator(make, keras), fit)] == [4, 4, 4]


@pytest.mark.slow
def test_the_metrics_of_a_model_that_reads_a_dict_are_not_compared_as_weights(workers, keras):
    data = feed({"x": {"item": ITEMS, "label": LABELS}}, 3)

    def run(runner):
        runner.fit(data, None, Options())
        predicted = runner.state.steps.predict({"item": tf.constant(ITEMS)}).numpy()[:, 0]
        return runner.evaluate(data, Options())["error"], predicted

    scores = trained_scores()[ITEMS]
    error, predicted = workers.run(creator(ranker, keras), run)[0].value
    assert error == pytest.approx(np.mean((scores - LABELS) ** 2), rel=1e-5)
    assert predicted == pytest.approx(scores, rel=1e-5)
