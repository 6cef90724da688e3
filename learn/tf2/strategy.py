"""The collectives through which a Keras runner talks to the other workers, for each backend."""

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
    """The base class of all strategies, and itself the strategy of a single process.

    `all_reduce` and `all_gather` work both inside a graph and eagerly. Their `key` names the call
    site. It must be the same on every worker and in every trace, because one worker may retrace
    while the others do not. All-reduces run in the order in which they were traced, so several with
    one shape may have the same key.
    """

    def __init__(self, worker_info: WorkerInfo) -> None:
        self.worker_info = worker_info
        if worker_info.threads is not None:  # None on the driver, whose settings are the user's
            tf.get_logger().setLevel(logging.ERROR)
            with contextlib.suppress(RuntimeError):  # They cannot change after the first op.
                tf.config.threading.set_intra_op_parallelism_threads(worker_info.threads)
                tf.config.threading.set_inter_op_parallelism_threads(1)
        if worker_info.has_gpu and not tf.config.list_physical_devices("GPU"):
            raise ArgumentError(
                f"Worker {worker_info.rank} was given a GPU, but its TensorFlow sees none. Install "
                "tensorflow[and-cuda] on every node, or leave use_gpu out."
            )

    def all_reduce(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        """Sums a float tensor of known shape over all workers. Each gets the same bits."""
        return tensor

    def all_gather(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        """Concatenates the workers' tensors in rank order. Their first axes may differ in size."""
        return tensor

    def all_gather_objects(self, value: Any) -> list[Any]:
        """Returns every worker's value, in rank order. It cannot be used inside a graph."""
        return [value]

    def broadcast_object(self, value: Any) -> Any:
        """Returns rank 0's value. It cannot be used inside a graph."""
        return self.all_gather_objects(None if self.worker_info.rank else value)[0]

    def run_in_order(self, collective: Callable[[], Any]) -> Any:
        """Runs a collective so that all workers run their collectives in the same order."""
        return collective()

    def filter_callbacks(self, callbacks: Sequence[Any]) -> tuple[Any, ...]:
        """Returns the callbacks, without those of the backend whose work the runner does itself."""
        return tuple(callbacks)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Encloses all code that may run a collective. A peer's failure becomes a PeerError."""
        yield

    def close(self) -> None:
        """Leaves the group of workers, as far as the backend allows that."""


class ConnectedStrategy(Strategy):
    """The base class of the strategies for a group of workers.

    On every backend, Python objects travel over orca's own authenticated connections.
    """

    def __init__(self, worker_info: WorkerInfo) -> None:
        super().__init__(worker_info)
        self._connections = Connections(worker_info)
        # The user's callbacks and creators may read these.
        os.environ.update(RANK=str(worker_info.rank), WORLD_SIZE=str(worker_info.size))

    def all_gather_objects(self, value: Any) -> list[Any]:
        return [value] if self.worker_info.size == 1 else self._connections.all_gather(value)

    def close(self) -> None:
        self._connections.close()

    def run_in_order(self, collective: Callable[[], Any]) -> Any:
        """Makes a graph run the collective after all earlier ones, and before all later ones.

        TensorFlow may run independent branches in any order, even if they call functions that hold
        collectives. It does keep the writes to one variable in order at every depth, so the
        collective is placed between two such writes.
        """
        if tf.executing_eagerly():
            return collective()
        with tf.control_dependencies([self._ordering_variable.assign(0.0, read_value=False)]):
            result = collective()
        with tf.control_dependencies(tf.nest.flatten(result)):
            self._ordering_variable.assign(0.0, read_value=False)
        return result

    @cached_property
    def _ordering_variable(self) -> tf.Variable:
        """It is created on first use, because TensorFlow must join its cluster before any op."""
        with tf.init_scope(), self._on_cpu():
            return tf.Variable(0.0, trainable=False)

    def _on_cpu(self) -> contextlib.AbstractContextManager[Any]:
        return tf.device("CPU:0") if self.worker_info.has_gpu else contextlib.nullcontext()


class DistributedStrategy(ConnectedStrategy):
    """The default strategy, which sums through shared memory and TCP with orca's `Reducer`.

    It starts no TensorFlow server. A graph calls back into Python for each collective. These calls
    run in the order in which they were traced, which is the same on every worker, so the keys are
    not needed.
    """

    title = "shared memory and TCP"

    def __init__(self, worker_info: WorkerInfo) -> None:
        super().__init__(worker_info)
        self._reducer = Reducer(self._connections)
        self._peer_error: PeerError | None = None

    def all_reduce(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        def sum_arrays(own: np.ndarray) -> np.ndarray:
            total = np.array(own, order="C")  # a copy, since `own` may be the tensor's memory
            self._reducer.all_reduce(total)
            return total

        return self._run_in_python(sum_arrays, tensor, tensor.shape)

    def all_gather(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        def join_arrays(own: np.ndarray) -> np.ndarray:
            return np.concatenate(self._connections.all_gather(own))

        return self._run_in_python(join_arrays, tensor, [None, *tensor.shape[1:]])

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError:
            if self._peer_error is None:
                raise
            raise self._peer_error from None

    def close(self) -> None:
        self._reducer.close()

    def _run_in_python(
        self, collective: Callable[[np.ndarray], np.ndarray], tensor: tf.Tensor, shape: Any
    ) -> tf.Tensor:
        """Runs a collective on NumPy arrays as a TensorFlow op whose result has this shape."""
        if self.worker_info.size == 1:  # XLA may compile the step, and cannot call Python.
            return tensor

        def call(own: np.ndarray) -> np.ndarray:
            try:
                return collective(own)
            except PeerError as error:  # TensorFlow turns it into an UnknownError.
                self._peer_error = self._peer_error or error
                raise

        # Without a gradient function, a tape would silently treat the result as a constant.
        @tf.custom_gradient
        def operation(own: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
            with self._on_cpu():
                result = tf.numpy_function(call, [own], own.dtype, stateful=True)
            result.set_shape(shape)
            return result, _refuse_gradient

        return self.run_in_order(partial(operation, tensor))


def _refuse_gradient(_: tf.Tensor) -> tf.Tensor:
    raise ArgumentError(
        "The step differentiates a value that was summed over the workers, such as a gradient by "
        "the weights or the denominator of a loss. Wrap that value in tf.stop_gradient, or use one "
        "worker."
    )


@dataclass
class _Cluster:
    """The TensorFlow cluster of this process. A process can join only one, and only once."""

    handle: Any = None  # the MultiWorkerMirroredStrategy that started the cluster
    next_instance: int = 1
    is_broken: bool = False


_CLUSTER = _Cluster()
_GROUP_KEY = 1 << 20  # far from the keys that tf.distribute gives its own groups, which start at 1
# One all-gather needs an instance key for its lengths, and one for each padded size.
_KEYS_PER_GATHER = 33
_PEER_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)


def is_from_a_peer(error: BaseException) -> bool:
    """Returns whether TensorFlow raised the error because another worker failed."""
    return isinstance(error, _PEER_ERRORS) or (
        isinstance(error, tf.errors.OpError) and "Collective ops is aborted" in error.message
    )


def is_cluster_broken() -> bool:
    """Returns whether TensorFlow's collectives have failed here. Only a new process cures that."""
    return _CLUSTER.is_broken


class MultiWorkerStrategy(ConnectedStrategy):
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
        with self.scope():
            if _CLUSTER.handle is None:
                task = {"type": "worker", "index": worker_info.rank}
                os.environ["TF_CONFIG"] = json.dumps(
                    {"cluster": {"worker": list(worker_info.urls)}, "task": task}
                )
                # This only starts the cluster. Keras 3 cannot train inside this strategy's scope.
                _CLUSTER.handle = tf.distribute.MultiWorkerMirroredStrategy()
            # An earlier runner that failed may have got further on some workers than on others.
            _CLUSTER.next_instance = max(self.all_gather_objects(_CLUSTER.next_instance))

    def all_reduce(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        if self.worker_info.size == 1:
            return tensor
        instance = self._instance_key((key, tuple(tensor.shape), tensor.dtype), 1)
        arguments = {"merge_op": "Add", "final_op": "Id"} | self._op_arguments(instance)
        with self._on_cpu():
            return self.run_in_order(
                partial(tf.raw_ops.CollectiveReduceV2, input=tensor, **arguments)
            )

    def all_gather(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        if self.worker_info.size == 1:
            return tensor
        first = self._instance_key((key, tuple(tensor.shape[1:]), tensor.dtype), _KEYS_PER_GATHER)
        length = tf.shape(tensor)[:1]
        lengths = self._gather_same_shape(length, first)  # (W,)
        # An instance key is bound to the shape of its first use. So the tensor is padded to a power
        # of two, and each power has a key of its own.
        powers = tf.constant([1 << power for power in range(31)])
        power = tf.reduce_sum(tf.cast(powers < tf.reduce_max(lengths), tf.int32))
        padding = [[0, powers[power] - length[0]]] + [[0, 0]] * (tensor.shape.rank - 1)
        padded = self._gather_same_shape(tf.pad(tensor, padding), first + 1 + power)
        padded.set_shape([None, *tensor.shape[1:]])
        return tf.boolean_mask(padded, tf.reshape(tf.sequence_mask(lengths, powers[power]), [-1]))

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            if self.worker_info.size == 1:
                raise
            # Whichever op failed, TensorFlow has cancelled the collectives of its graph halfway.
            _CLUSTER.is_broken = True
            if is_from_a_peer(error):
                raise PeerError(
                    f"Another worker did not take part in a collective: {error.message}"
                ) from None
            raise

    def _gather_same_shape(self, tensor: tf.Tensor, instance: Any) -> tf.Tensor:
        """Concatenates tensors that have the same shape on every worker."""
        with self._on_cpu():  # A group has one kind of device, and only CPUs gather every type.
            return tf.raw_ops.CollectiveGatherV2(input=tensor, **self._op_arguments(instance))

    def _op_arguments(self, instance: Any) -> dict[str, Any]:
        """Returns the arguments that all of TensorFlow's collective ops take."""
        return {
            "group_size": self.worker_info.size,
            "group_key": _GROUP_KEY,
            "instance_key": instance,
            "ordering_token": [],
            "communication_hint": "ring",
        }

    def _instance_key(self, key: Hashable, count: int) -> int:
        """Returns the first of `count` instance keys for this call site.

        All workers reach the call sites in the same order, so they give them the same numbers.
        """
        if key not in self._instances:
            self._instances[key] = _CLUSTER.next_instance
            _CLUSTER.next_instance += count
        return self._instances[key]
