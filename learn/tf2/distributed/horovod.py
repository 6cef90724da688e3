"""The strategies of `backend="horovod"`. Importing this module imports Horovod."""

import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import horovod._keras as hvd_keras
import horovod.tensorflow as hvd
import tensorflow as tf

from learn.distributed import horovod
from learn.distributed.worker_info import WorkerInfo
from learn.errors import ArgumentError, PeerError
from learn.tf2.adapters.patching import patch_attribute
from learn.tf2.strategy import ConnectedStrategy, Strategy

# Horovod's ops raise UnknownError for every failure, so a lost peer is recognised by the message.
_PEER_HAS_GONE = re.compile(r"Horovod has been shut down|gloo/transport/")
_SUBSTITUTE_DTYPES = {tf.bfloat16: tf.float32}  # Horovod has no kernels for bfloat16.
_TAPE_SIGNATURE = inspect.signature(hvd.DistributedGradientTape)


class _HorovodCompatibility(Strategy):
    """Disables the wrappers and callbacks that code written for Horovod adds.

    The runner exchanges the gradients and broadcasts the weights itself.
    """

    @contextmanager
    def scope(self) -> Iterator[None]:
        # Every DistributedOptimizer for Keras is made by this one function, however it was
        # imported. Unwrapping afterwards is too late: compile() has bound the wrapper by then.
        with (
            patch_attribute(hvd_keras, "create_distributed_optimizer", _plain_optimizer),
            patch_attribute(hvd, "DistributedGradientTape", _plain_tape),
        ):
            yield

    def filter_callbacks(self, callbacks: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(callback for callback in callbacks if not _is_redundant(callback))


class SingleProcessHorovodStrategy(_HorovodCompatibility):
    """The strategy of a single process in which the user's calls of `hvd` still work."""

    def __init__(self, worker_info: WorkerInfo) -> None:
        super().__init__(worker_info)
        horovod.init_single_process(hvd)


class HorovodStrategy(_HorovodCompatibility, ConnectedStrategy):
    """Runs the collectives through Horovod.

    Horovod matches them by name. Its default names vary from trace to trace, so the keys are used.
    """

    title = "Horovod"

    def __init__(self, worker_info: WorkerInfo) -> None:
        super().__init__(worker_info)
        horovod.join(hvd, worker_info)

    def all_reduce(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        if self.worker_info.size == 1:  # XLA may compile the step, and cannot run Horovod.
            return tensor
        summed = self.run_in_order(
            lambda: hvd.allreduce(_cast_for_horovod(tensor), op=hvd.Sum, **_name_arguments(key))
        )
        return tf.cast(summed, tensor.dtype)

    def all_gather(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        if self.worker_info.size == 1:
            return tensor
        return tf.cast(
            hvd.allgather(_cast_for_horovod(tensor), **_name_arguments(key)), tensor.dtype
        )

    @contextmanager
    def scope(self) -> Iterator[None]:
        try:
            with super().scope():
                yield
        except tf.errors.OpError as error:
            if not _PEER_HAS_GONE.search(error.message):
                raise
            raise PeerError(
                f"Another worker did not take part in a collective: {error.message}"
            ) from None

    def close(self) -> None:
        super().close()
        hvd.shutdown()


def _name_arguments(key: str) -> dict[str, Any]:
    return {"name": f"orca.{key}", "ignore_name_scope": True}


def _cast_for_horovod(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, _SUBSTITUTE_DTYPES.get(tensor.dtype, tensor.dtype))


def _plain_optimizer(*, optimizer: Any, **options: Any) -> Any:
    """Stands in for `hvd.DistributedOptimizer`, and returns the optimizer unwrapped."""
    horovod.check_options(hvd, "DistributedOptimizer", options)
    # Without this method, PartialDistributedOptimizer would silently share its local layers too.
    vars(optimizer)["register_local_var"] = _refuse_local_variable
    return optimizer


def _refuse_local_variable(_: Any) -> None:
    raise ArgumentError(
        "An estimator cannot honour local_layers or register_local_var, because all its workers "
        "train one model. Leave that out, or run your own loop with HorovodRayRunner."
    )


@tf.autograph.experimental.do_not_convert
def _plain_tape(*args: Any, **kwargs: Any) -> tf.GradientTape:
    """Stands in for `hvd.DistributedGradientTape`, and returns the tape unwrapped."""
    options = _TAPE_SIGNATURE.bind(*args, **kwargs).arguments
    horovod.check_options(hvd, "DistributedGradientTape", options)
    return options["gradtape"]


def _is_redundant(callback: Any) -> bool:
    """Returns whether this is a Horovod callback whose work the runner does. Refuses others."""
    name = type(callback).__name__
    if not type(callback).__module__.startswith("horovod."):
        return False
    if name == "MetricAverageCallback":
        return True
    if name != "BroadcastGlobalVariablesCallback":
        raise ArgumentError(
            f"An estimator cannot run Horovod's {name}, which does not work with this Keras. Use "
            "Keras's own callbacks, or give the optimizer a learning rate schedule."
        )
    if callback.root_rank != 0 or callback._local_vars:
        option = "local_variables" if callback._local_vars else f"root_rank={callback.root_rank}"
        raise ArgumentError(
            f"An estimator cannot honour {name}({option}), because every worker starts from all of "
            "rank 0's variables. Leave the callback out."
        )
    return True
