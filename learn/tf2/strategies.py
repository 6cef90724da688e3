"""How a Keras runner talks to its peers: three collectives, on which all else is built."""

import contextlib
import json
import logging
import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import tensorflow as tf

from learn.errors import ArgumentError, PeerError
from learn.seat import Seat


class Strategy:
    """One process on its own.

    `sum` and `gather` work inside a graph and outside. Their `key` names the place of the call,
    and is the same on every worker and in every trace: one worker may retrace while others do not.
    """

    def __init__(self, seat: Seat) -> None:
        self.seat = seat
        if seat.threads is not None:  # a process of ours, not the user's driver
            tf.get_logger().setLevel(logging.ERROR)
            with contextlib.suppress(RuntimeError):  # fixed for good by the process's first op
                tf.config.threading.set_intra_op_parallelism_threads(seat.threads)
                tf.config.threading.set_inter_op_parallelism_threads(1)
        if seat.has_gpu and not tf.config.list_physical_devices("GPU"):
            raise ArgumentError(
                f"Worker {seat.rank} was given a GPU, but its TensorFlow sees none. Install "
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

    def adopt(self, callbacks: Sequence[Any]) -> tuple[Any, ...]:
        """The user's callbacks, less any of the library's that would keep the workers in step."""
        return tuple(callbacks)

    @contextlib.contextmanager
    def communicating(self) -> Iterator[None]:
        """Held round all that may run a collective. Raises PeerError for a peer's failure."""
        yield

    def close(self) -> None:
        """Leaves the group, where the library has a way to."""


@dataclass
class _Cluster:
    """TensorFlow lets a process join one cluster, once. The runners that it hosts share this."""

    handle: Any = None
    next_instance: int = 64  # those below are gather_objects's
    is_broken: bool = False


_CLUSTER = _Cluster()
_GROUP = 1 << 20  # apart from the groups that tf.distribute numbers from 1
_SIZE_CLASSES = 33  # the instances of one gather: its lengths, and each power of two
_SMALL_WORDS = 64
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


class MultiWorker(Strategy):
    """TensorFlow's ring collectives, in the multi-worker cluster that TF_CONFIG describes.

    The collectives have no timeout of their own, for which TensorFlow would park a thread on every
    call. The driver bounds the wait, by ending a group that sends no progress.
    """

    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        self._instances: dict[Hashable, int] = {}
        if seat.size == 1:
            return
        with self.communicating():
            if _CLUSTER.handle is None:
                task = {"type": "worker", "index": seat.rank}
                os.environ["TF_CONFIG"] = json.dumps(
                    {"cluster": {"worker": list(seat.urls)}, "task": task}
                )
                # Only to start the cluster. Keras 3 cannot train inside its scope.
                _CLUSTER.handle = tf.distribute.MultiWorkerMirroredStrategy()
            # An earlier runner that failed may have got further on some workers than on others.
            _CLUSTER.next_instance = max(self.gather_objects(_CLUSTER.next_instance))

    def sum(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        if self.seat.size == 1:
            return tensor
        instance = self._reserve((key, tuple(tensor.shape), tensor.dtype), 1)
        with self._on_cpu():
            return tf.raw_ops.CollectiveReduceV2(
                input=tensor, merge_op="Add", final_op="Id", **self._among_all(instance)
            )

    def gather(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        if self.seat.size == 1:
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

    def gather_objects(self, value: Any) -> list[Any]:
        if self.seat.size == 1:
            return [value]
        content = cloudpickle.dumps(value)
        framed = len(content).to_bytes(8, "little") + content
        # A vote fits in the first round, which also tells all how long the longest value is.
        frames = self._gather_bytes(framed, _SMALL_WORDS)
        longest = 8 + max(int.from_bytes(frame[:8], "little") for frame in frames)
        if longest > len(frames[0]):
            frames = self._gather_bytes(framed, 1 << (longest // 8).bit_length())
        return [cloudpickle.loads(frame[8:]) for frame in frames]  # pickle ignores the padding

    @contextlib.contextmanager
    def communicating(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            if self.seat.size == 1:
                raise
            # Whichever op failed, the collectives of its graph were cancelled halfway.
            _CLUSTER.is_broken = True
            if is_from_a_peer(error):
                raise PeerError(
                    f"Another worker did not take part in a collective: {error.message}"
                ) from None
            raise

    def _gather_bytes(self, content: bytes, words: int) -> list[bytes]:
        """Each worker's content, cut or padded to a power of two of 8-byte words."""
        own = np.frombuffer(content[: 8 * words].ljust(8 * words, b"\0"), np.int64)
        gathered = self._gather_equal(tf.constant(own), words.bit_length()).numpy()
        return [row.tobytes() for row in gathered.reshape(self.seat.size, words)]

    def _gather_equal(self, tensor: tf.Tensor, instance: Any) -> tf.Tensor:
        with self._on_cpu():
            return tf.raw_ops.CollectiveGatherV2(input=tensor, **self._among_all(instance))

    def _on_cpu(self) -> contextlib.AbstractContextManager[Any]:
        """A group has one kind of device, and only CPUs have every type that is gathered."""
        return tf.device("CPU:0") if self.seat.has_gpu else contextlib.nullcontext()

    def _among_all(self, instance: Any) -> dict[str, Any]:
        return {
            "group_size": self.seat.size,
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
