"""Gives a user's TensorFlow loop its `tf.data.Dataset`, and prepares its Keras model."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf

from learn.distributed.worker_info import WorkerInfo
from learn.errors import ArgumentError
from learn.own_loop.batch_layouts import map_leaves
from learn.own_loop.reader import ReadOptions, ShardReader
from learn.tf2 import strategy as strategies

is_from_a_peer = strategies.is_from_a_peer


def device(worker_info: WorkerInfo) -> str:
    return "/GPU:0" if worker_info.has_gpu else "/CPU:0"


def check_mirrored(model: Any, worker_info: WorkerInfo) -> Any:
    """Returns the model if it was made in a strategy's scope. Nothing can mirror it afterwards."""
    strategy = model.distribute_strategy or tf.distribute.get_strategy()
    if strategy.num_replicas_in_sync < worker_info.size:
        raise ArgumentError(
            "The model was made outside a strategy, so each worker would train a model of its "
            "own. Make and compile it in `with tf.distribute.MultiWorkerMirroredStrategy()"
            ".scope():`, with tf_keras."
        )
    return model


def broadcast_weights(model: Any, worker_info: WorkerInfo, hvd: ModuleType) -> Any:
    if not model.built:
        raise ArgumentError(
            "The model has no weights to send to the other workers yet. Give it an Input, or "
            "call its build(), before prepare_model."
        )
    # Horovod's broadcast_variables fails on Keras 3.
    model.set_weights(hvd.broadcast_object(model.get_weights(), name="orca.prepare_model"))
    return model


def make_dataset(
    reader: ShardReader,
    options: ReadOptions,
    *,
    epoch: int | None,
    first_step: int | None,
    strategy: tf.distribute.Strategy | None,
    signature: Any,
) -> Any:
    """Implements `DatasetShard.to_tf`."""
    options = options.with_transform(partial(map_leaves, np.asarray))
    if signature is None:
        signature = map_leaves(_tensor_spec, reader.sample(options))
        options = options.with_transform(partial(_check_shapes, signature))
    steps, first_steps = reader.steps(options.batch_size, options.drop_last), iter([first_step])

    def batches() -> Iterator[Any]:
        return reader.read(options, epoch, next(first_steps, None))

    # TensorFlow must not read ahead, or a checkpoint would count batches that the loop never had.
    # The reader's own thread makes them early.
    tf_options = tf.data.Options()
    tf_options.experimental_optimization.inject_prefetch = False
    tf_options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    dataset = tf.data.Dataset.from_generator(batches, output_signature=signature)
    dataset = dataset.with_options(tf_options)
    if strategy is not None:
        if epoch is None:
            # Keras reads all its epochs from one iterator of a distributed data set. `repeat` alone
            # would stop at a first pass that has no batch left.
            dataset = (dataset.concatenate(dataset) if first_step == steps else dataset).repeat()
        on_demand = tf.distribute.InputOptions(experimental_per_replica_buffer_size=0)
        return strategy.distribute_datasets_from_function(lambda _: dataset, on_demand)
    if _cluster_size() > 1:
        raise ArgumentError(
            "Under a strategy, Keras would cut each batch of a plain tf.data.Dataset into a part "
            "for each worker, and take steps of the wrong size. Pass strategy= to to_tf, and "
            "shard.steps(batch_size) as steps_per_epoch= to fit or steps= to evaluate. To read "
            "the batches yourself, use iter_batches."
        )
    if not first_step:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(steps))
    return dataset


def _check_shapes(signature: Any, batch: Any) -> Any:
    for spec, column in zip(tf.nest.flatten(signature), tf.nest.flatten(batch), strict=False):
        if not spec.shape.is_compatible_with(column.shape):
            raise ArgumentError(
                f"A batch has the shape {column.shape} where to_tf expected {spec.shape} from the "
                "data's first row. Pass output_signature=, with None for each size that varies, "
                "such as {'tokens': tf.TensorSpec((None, None), tf.int64)}."
            )
    return batch


def _cluster_size() -> int:
    """Returns the number of workers in the TensorFlow cluster that this process has joined."""
    if not any("/job:worker" in found.name for found in tf.config.list_logical_devices()):
        return 1
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    return resolver.cluster_spec().num_tasks("worker")


def _tensor_spec(column: np.ndarray) -> tf.TensorSpec:
    kind = tf.string if column.dtype.kind in "OSU" else tf.as_dtype(column.dtype)
    return tf.TensorSpec((None, *column.shape[1:]), kind)
