"""How a Keras runner talks to its peers: three collectives, on which all else is built."""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import tensorflow as tf

from learn.distributed.connections import Connections
from learn.distributed.reducer import Reducer
from learn.distributed.worker_info import WorkerInfo
from learn.errors import ArgumentError, PeerError


class Strategy:
    """One process on its own.

    `sum` and `gather` work inside a graph and outside. Their `key` names the place of the call,
    and is the same on every worker and in every trace: one worker may retrace while others do not.
    Sums run in the order in which they were traced, so several of one shape may share a key.
    """

    def __init__(self, worker_info: WorkerInfo) -> None:
        self.worker_info = worker_info
        if worker_info.threads is not None:  # a process of ours, not the user's driver
            tf.get_logger().setLevel(logging.ERROR)
            with contextlib.suppress(RuntimeError):  # fixed for good by the process's first op
                tf.config.threading.set_intra_op_parallelism_threads(worker_info.threads)
                tf.config.threading.set_inter_op_parallelism_threads(1)
        if worker_info.has_gpu and not tf.config.list_physical_devices("GPU"):
            raise ArgumentError(
                f"Worker {worker_info.rank} was given a GPU, but its TensorFlow sees none. Install "
                "tensorflow[and-cuda] on every node, or leave use_gpu out."
            )

    def sum(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        """The sum over all workers of a float tensor of known shape, the same bits on each."""
        return tensor

    def gather(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        """Every worker's tensor, joined by rank along the first axis, whose length may differ."""
        return tensor

    def gather_objects(self, value: Any) -> list[Any]:
        """Every worker's value, by rank. Not for use inside a graph."""
        return [value]

    def in_order(self, collective: Callable[[], Any]) -> Any:
        """Runs a collective in the same place among the others on every worker."""
        return collective()

    def adopt(self, callbacks: Sequence[Any]) -> tuple[Any, ...]:
        """The user's callbacks, less any of the library's that would keep the workers in step."""
        return tuple(callbacks)

    @contextlib.contextmanager
    def communicating(self) -> Iterator[None]:
        """Held round all that may run a collective. Raises PeerError for a peer's failure."""
        yield

    def close(self) -> None:
        """Leaves the group, where the library has a way to."""


class Connected(Strategy):
    """A worker of a group. It gathers objects over connections that check the group's secret."""

    def __init__(self, worker_info: WorkerInfo) -> None:
        super().__init__(worker_info)
        self._connections = Connections(worker_info)
        os.environ.update(
            RANK=str(worker_info.rank), WORLD_SIZE=str(worker_info.size)
        )  # for the user's code

    def gather_objects(self, value: Any) -> list[Any]:
        return [value] if self.worker_info.size == 1 else self._connections.all_gather(value)

    def close(self) -> None:
        self._connections.close()

    def in_order(self, collective: Callable[[], Any]) -> Any:
        """Makes a graph run the collective after all earlier ones, and before all later ones.

        TensorFlow may run independent branches in any order, also if they call functions that hold
        collectives. It does keep the writes to one variable in order, at every depth.
        """
        if tf.executing_eagerly():
            return collective()
        with tf.control_dependencies([self._order.assign(0.0, read_value=False)]):
            result = collective()
        with tf.control_dependencies(tf.nest.flatten(result)):
            self._order.assign(0.0, read_value=False)
        return result

    @cached_property
    def _order(self) -> tf.Variable:
        """It is made late, since TensorFlow must not run an op before it has joined its cluster."""
        with tf.init_scope(), self._on_cpu():
            return tf.Variable(0.0, trainable=False)

    def _on_cpu(self) -> contextlib.AbstractContextManager[Any]:
        return tf.device("CPU:0") if self.worker_info.has_gpu else contextlib.nullcontext()


class Distributed(Connected):
    """The default strategy. It sums with a Reducer, and starts no TensorFlow server.

    A graph calls back into Python for each collective. They run in the order in which they were
    traced, which is the same on every worker, so the keys are not needed.
    """

    title = "shared memory and TCP"

    def __init__(self, worker_info: WorkerInfo) -> None:
        super().__init__(worker_info)
        self._reducer = Reducer(self._connections)
        self._peer_error: PeerError | None = None

    def sum(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        def all_reduce(own: np.ndarray) -> np.ndarray:
            total = np.array(own, order="C")  # a copy, since `own` may be the tensor's memory
            self._reducer.all_reduce(total)
            return total

        return self._run(all_reduce, tensor, tensor.shape)

    def gather(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        def all_gather(own: np.ndarray) -> np.ndarray:
            return np.concatenate(self._connections.all_gather(own))

        return self._run(all_gather, tensor, [None, *tensor.shape[1:]])

    @contextlib.contextmanager
    def communicating(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError:
            if self._peer_error is None:
                raise
            raise self._peer_error from None

    def close(self) -> None:
        self._reducer.close()

    def _run(
        self, collective: Callable[[np.ndarray], np.ndarray], tensor: tf.Tensor, shape: Any
    ) -> tf.Tensor:
        if self.worker_info.size == 1:  # where the step may be compiled by XLA
            return tensor

        def call(own: np.ndarray) -> np.ndarray:
            try:
                return collective(own)
            except PeerError as error:  # TensorFlow turns it into an UnknownError
                self._peer_error = self._peer_error or error
                raise

        # Without this, a tape would silently take the result for a constant.
        @tf.custom_gradient
        def operation(own: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
            with self._on_cpu():
                result = tf.numpy_function(call, [own], own.dtype, stateful=True)
            result.set_shape(shape)
            return result, _refuse_gradient

        return self.in_order(partial(operation, tensor))


def _refuse_gradient(_: tf.Tensor) -> tf.Tensor:
    raise ArgumentError(
        "The step differentiates a value that was summed over the workers, such as a gradient by "
        "the weights or the denominator of a loss. Wrap that value in tf.stop_gradient, or use one "
        "worker."
    )


@dataclass
class _Cluster:
    """TensorFlow lets a process join one cluster, once. The runners that it hosts share this."""

    handle: Any = None
    next_instance: int = 1
    is_broken: bool = False


_CLUSTER = _Cluster()
_GROUP = 1 << 20  # apart from the groups that tf.distribute numbers from 1
_SIZE_CLASSES = 33  # the instances of one gather: its lengths, and each power of two
_PEER_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)


def is_from_a_peer(error: BaseException) -> bool:
    return isinstance(error, _PEER_ERRORS) or (
        isinstance(error, tf.errors.OpError) and "Collective ops is aborted" in error.message
    )


def is_spent() -> bool:
    """Whether this process's collectives have failed, which only a new process cures."""
    return _CLUSTER.is_broken


class MultiWorker(Connected):
    """The strategy of `backend="tf2"`: TensorFlow's ring collectives, in a multi-worker cluster.

    Each worker starts TensorFlow's server, which listens on every interface and runs any graph that
    it is sent. TensorFlow has no setting that binds it to one address or authenticates a caller.

    The collectives have no timeout of their own, for which TensorFlow would park a thread on every
    call. The driver bounds the wait, by ending a group that sends no progress.
    """

    title = "TensorFlow's collectives"

    def __init__(self, worker_info: WorkerInfo) -> None:
        super().__init__(worker_info)
        self._instances: dict[Hashable, int] = {}
        if worker_info.size == 1:
            return
        with self.communicating():
            if _CLUSTER.handle is None:
                task = {"type": "worker", "index": worker_info.rank}
                os.environ["TF_CONFIG"] = json.dumps(
                    {"cluster": {"worker": list(worker_info.urls)}, "task": task}
                )
                # Only to start the cluster. Keras 3 cannot train inside its scope.
                _CLUSTER.handle = tf.distribute.MultiWorkerMirroredStrategy()
            # An earlier runner that failed may have got further on some workers than on others.
            _CLUSTER.next_instance = max(self.gather_objects(_CLUSTER.next_instance))

    def sum(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        if self.worker_info.size == 1:
            return tensor
        instance = self._reserve((key, tuple(tensor.shape), tensor.dtype), 1)
        arguments = {"merge_op": "Add", "final_op": "Id"} | self._among_all(instance)
        with self._on_cpu():
            return self.in_order(partial(tf.raw_ops.CollectiveReduceV2, input=tensor, **arguments))

    def gather(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        if self.worker_info.size == 1:
            return tensor
        first = self._reserve((key, tuple(tensor.shape[1:]), tensor.dtype), _SIZE_CLASSES)
        length = tf.shape(tensor)[:1]
        lengths = self._gather_equal(length, first)  # (W,)
        # An instance keeps its first shape for good, so pad to a power of two, each with its own.
        powers = tf.constant([1 << power for power in range(31)])
        power = tf.reduce_sum(tf.cast(powers < tf.reduce_max(lengths), tf.int32))
        padding = [[0, powers[power] - length[0]]] + [[0, 0]] * (tensor.shape.rank - 1)
        padded = self._gather_equal(tf.pad(tensor, padding), first + 1 + power)
        padded.set_shape([None, *tensor.shape[1:]])
        return tf.boolean_mask(padded, tf.reshape(tf.sequence_mask(lengths, powers[power]), [-1]))

    @contextlib.contextmanager
    def communicating(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            if self.worker_info.size == 1:
                raise
            # Whichever op failed, the collectives of its graph were cancelled halfway.
            _CLUSTER.is_broken = True
            if is_from_a_peer(error):
                raise PeerError(
                    f"Another worker did not take part in a collective: {error.message}"
                ) from None
            raise

    def _gather_equal(self, tensor: tf.Tensor, instance: Any) -> tf.Tensor:
        with self._on_cpu():  # A group has one kind of device, and only CPUs gather every type.
            return tf.raw_ops.CollectiveGatherV2(input=tensor, **self._among_all(instance))

    def _among_all(self, instance: Any) -> dict[str, Any]:
        return {
            "group_size": self.worker_info.size,
            "group_key": _GROUP,
            "instance_key": instance,
            "ordering_token": [],
            "communication_hint": "ring",
        }

    def _reserve(self, key: Hashable, count: int) -> int:
        """All workers meet the keys in the same order, so they number them alike."""
        if key not in self._instances:
            self._instances[key] = _CLUSTER.next_instance
            _CLUSTER.next_instance += count
        return self._instances[key]
