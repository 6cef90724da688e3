"""Each worker gets its share of the batches of a table or of a tf.data.Dataset."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

from learn.errors import ArgumentError, DataError
from learn.tf2.data.sources import open_source
from learn.tf2.options import Options
from tests.learn.tf2.libraries import creator, quick_on
from tests.learn.tf2.models import mlp, regression
from tests.learn.tf2.workers import feed, local_runner

IDS = np.arange(10, dtype="f4")[:, None]


def identity(config):
    import keras

    return keras.Sequential([keras.Input((1,)), keras.layers.Identity()])


def read(runner, data, epochs, steps=None, training=True):
    """For each epoch, the ids of this worker's share of each step."""
    state = replace(runner.state, options=Options(data_config={"k": 1}))
    source = open_source(state, data, steps, training=training)
    return [
        [share.batch[0].numpy()[: share.rows, 0].tolist() for share in source.epoch(epoch)]
        for epoch in epochs
    ]


def global_batches(workers, data, epochs, **arguments):
    results = workers.run(identity, lambda runner: read(runner, data, epochs, **arguments))
    return [
        [sorted(id for share in step for id in share) for step in zip(*shares, strict=True)]
        for shares in zip(*(result.value for result in results), strict=True)
    ]


def in_order(config, batch_size):
    return tf.data.Dataset.from_tensor_slices((IDS, IDS)).batch(batch_size)


def shuffled(config, batch_size):
    return tf.data.Dataset.from_tensor_slices((IDS, IDS)).shuffle(10).batch(batch_size)


@pytest.mark.parametrize("data", [(IDS, IDS), in_order], ids=["rows", "dataset"])
def test_epochs_with_a_step_count_continue_through_the_data_and_repeat_it(workers, data):
    assert global_batches(workers, feed(data, 4), range(2), steps=2) == [
        [[0, 1, 2, 3], [4, 5, 6, 7]],
        [[8, 9], [0, 1, 2, 3]],
    ]


@pytest.mark.parametrize("data", [(IDS, IDS), in_order], ids=["rows", "dataset"])
@pytest.mark.parametrize(("steps", "rows"), [(2, 8), (9, 10)])
def test_given_steps_of_evaluation_never_repeat_a_row(data, steps, rows):
    [batches] = read(local_runner(identity), feed(data, 4), [0], steps, training=False)
    assert np.concatenate(batches).tolist() == list(range(rows))


def test_a_shuffled_dataset_gives_each_row_once_in_an_order_that_resumes(workers):
    epochs = global_batches(workers, feed(shuffled, 4), range(3))
    assert all(sorted(np.concatenate(epoch)) == list(range(10)) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]
    [resumed] = read(local_runner(identity), feed(shuffled, 4), [2])
    assert list(map(sorted, resumed)) == epochs[2]


def own_rows(config, batch_size):
    rows = IDS[[slice(0, 7), slice(7, 10), slice(0)][config["rank"]]]
    return tf.data.Dataset.from_tensor_slices((rows, rows)).batch(batch_size // config["size"])


def test_a_dataset_that_shards_itself_may_be_uneven(workers):
    def dataset(config, batch_size):
        return unsharded(own_rows(config, batch_size))

    assert global_batches(workers, feed(dataset, 6), [0]) == [
        [[0, 1, 7, 8], [2, 3, 9], [4, 5], [6]]
    ]


def unsharded(dataset):
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)


@pytest.mark.parametrize("divides", [False, True], ids=["global batches", "a worker's share"])
def test_a_dataset_that_only_claims_to_shard_itself_is_split(workers, divides):
    def dataset(config, batch_size):
        size = batch_size // config["size"] if divides else batch_size
        texts = tf.ragged.constant([["a"] * n for n in range(10)])
        return unsharded(tf.data.Dataset.from_tensor_slices((IDS, {"text": texts})).batch(size))

    epoch = [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9]]
    assert global_batches(workers, feed(dataset, 6), range(2)) == [epoch, epoch]
    assert (
        global_batches(workers, feed(dataset, 6), range(3), steps=1) == [[b] for b in epoch * 2][:3]
    )


def test_datasets_that_differ_unannounced_are_refused(workers):
    with pytest.raises(DataError, match=r"different batches.*auto_shard_policy to OFF"):
        global_batches(workers, feed(own_rows, 6), [0])


def test_ragged_and_sparse_batches_are_split(workers):
    def dataset(config, batch_size):
        ragged = tf.ragged.constant([[1], [2, 2], [3, 3, 3]])
        return tf.data.Dataset.from_tensors((ragged, ragged.to_sparse()))

    def own(runner):
        source = open_source(runner.state, feed(dataset, 3), training=True)
        [(ragged, sparse)] = [share.batch for share in source.epoch(0)]
        return ragged.to_list(), sparse.values.numpy().tolist()

    expected = [([[n] * n], [n] * n) for n in (1, 2, 3)]
    assert [result.value for result in workers.run(identity, own)] == expected


def test_the_creator_s_config_has_orca_s_keys():
    def dataset(config, batch_size):
        raise LookupError(config, batch_size)

    with pytest.raises(LookupError) as caught:
        read(local_runner(identity), feed(dataset, 4), [0])
    config, batch_size = caught.value.args
    assert config.items() >= {"batch_size": 4, "rank": 0, "size": 1}.items()
    assert (config["data_config"], config["inter_op_parallelism"], batch_size) == ({"k": 1}, 1, 4)


@pytest.mark.parametrize(
    ("dataset", "error", "message"),
    [
        (lambda config, size: [IDS], DataError, "not a batched tf.data.Dataset"),
        (lambda config, size: tf.data.Dataset.range(3), DataError, r"\.batch\(batch_size\)"),
        (lambda config, size: in_order(config, size).repeat(), ArgumentError, "steps_per_epoch="),
    ],
    ids=["a list", "unbatched", "endless"],
)
def test_an_unusable_dataset_is_refused(dataset, error, message):
    with pytest.raises(error, match=message):
        read(local_runner(identity), feed(dataset, 4), [0])


@quick_on("keras")
def test_each_fit_of_a_few_steps_shuffles_a_dataset_anew(keras):
    x, y = regression(17)

    def data(config, batch_size):
        return tf.data.Dataset.from_tensor_slices((x, y)).shuffle(17).repeat().batch(batch_size)

    runner = local_runner(
        creator(lambda keras: mlp(keras, optimizer=keras.optimizers.SGD(0.0)), keras)
    )
    losses = [runner.fit(feed(data, 4), None, Options(steps=1))[0]["loss"] for _ in range(3)]
    assert len(np.unique(losses)) == 3
