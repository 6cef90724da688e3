"""TensorFlow's model and data set, for a user's own loop."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf

from learn.distributed.worker_info import WorkerInfo
from learn.errors import ArgumentError
from learn.own_loop.batch_forms import map_leaves
from learn.own_loop.reader import Reader, Reading
from learn.tf2 import strategy as strategies

is_from_a_peer = strategies.is_from_a_peer


def device(worker_info: WorkerInfo) -> str:
    return "/GPU:0" if worker_info.has_gpu else "/CPU:0"


def mirrored(model: Any, worker_info: WorkerInfo) -> Any:
    """Variables are mirrored when they are made, so all that is left is to check."""
    strategy = model.distribute_strategy or tf.distribute.get_strategy()
    if strategy.num_replicas_in_sync < worker_info.size:
        raise ArgumentError(
            "The model was made outside a strategy, so each worker would train a model of its "
            "own. Make and compile it in `with tf.distribute.MultiWorkerMirroredStrategy()"
            ".scope():`, with tf_keras."
        )
    return model


def broadcast(model: Any, worker_info: WorkerInfo, hvd: ModuleType) -> Any:
    if not model.built:
        raise ArgumentError(
            "The model has no weights to send to the other workers yet. Give it an Input, or "
            "call its build(), before prepare_model."
        )
    # Not broadcast_variables, which fails on Keras 3.
    model.set_weights(hvd.broadcast_object(model.get_weights(), name="orca.prepare_model"))
    return model


def dataset(
    reader: Reader,
    reading: Reading,
    *,
    epoch: int | None,
    first_step: int | None,
    strategy: tf.distribute.Strategy | None,
    signature: Any,
) -> Any:
    reading = reading.then(partial(map_leaves, np.asarray))
    if signature is None:
        signature = map_leaves(_spec, reader.sample(reading))
        reading = reading.then(partial(_checked, signature))
    steps, first_steps = reader.steps(reading.batch_size, reading.drop_last), iter([first_step])

    def batches() -> Iterator[Any]:
        return reader.read(reading, epoch, next(first_steps, None))

    # TensorFlow must not read ahead, or a checkpoint would count batches that the loop never had.
    # The reader's own thread makes them early.
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    made = tf.data.Dataset.from_generator(batches, output_signature=signature).with_options(options)
    if strategy is not None:
        if epoch is None:  # Keras reads all its epochs from one iterator of a distributed data set
            # `repeat` would stop at a first pass that has no batch left.
            made = (made.concatenate(made) if first_step == steps else made).repeat()
        on_demand = tf.distribute.InputOptions(experimental_per_replica_buffer_size=0)
        return strategy.distribute_datasets_from_function(lambda _: made, on_demand)
    if _cluster_size() > 1:
        raise ArgumentError(
            "Under a strategy, Keras would cut each batch of a plain tf.data.Dataset into a part "
            "for each worker, and take steps of the wrong size. Pass strategy= to to_tf, and "
            "shard.steps(batch_size) as steps_per_epoch= to fit or steps= to evaluate. To read "
            "the batches yourself, use iter_batches."
        )
    if not first_step:
        made = made.apply(tf.data.experimental.assert_cardinality(steps))
    return made


def _checked(signature: Any, batch: Any) -> Any:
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
    return (
        tf.distribute.cluster_resolver.TFConfigClusterResolver().cluster_spec().num_tasks("worker")
    )


def _spec(column: np.ndarray) -> tf.TensorSpec:
    kind = tf.string if column.dtype.kind in "OSU" else tf.as_dtype(column.dtype)
    return tf.TensorSpec((None, *column.shape[1:]), kind)
