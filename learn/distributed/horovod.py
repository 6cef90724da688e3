"""What the Horovod strategies of both frameworks share. `hvd` is a framework's Horovod module."""

import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from learn.distributed.worker_info import WorkerInfo
from learn.errors import ArgumentError

_ALONE = {
    "HOROVOD_GLOO_IFACE": "lo",
    "HOROVOD_GLOO_ADDRESS": "127.0.0.1",
    # Milliseconds between the wakings of Horovod's thread, which has next to nothing to do.
    "HOROVOD_CYCLE_TIME": "20",
}
_OPS = ("Sum", "Adasum", "Min", "Max", "Product")
_ONE_PROCESS = "each step takes the gradient of the whole batch, as one process would"
_REMEDIES = {
    "op": f"Leave it at hvd.Average: {_ONE_PROCESS}.",
    "compression": f"Leave it out: {_ONE_PROCESS}, at full precision.",
    "backward_passes_per_step": "Leave it out, and raise batch_size for larger steps.",
    "process_set": "Leave it out: all the workers train one model.",
}


def join(hvd: ModuleType, worker_info: WorkerInfo) -> None:
    """Meets the peers at the rendezvous that the driver has put in the environment."""
    hvd.shutdown()  # init() does nothing if imported code has called it, or an earlier runner
    hvd.init()
    # With no variables, Horovod silently makes each process rank 0 of 1.
    if (hvd.rank(), hvd.size()) != (worker_info.rank, worker_info.size):
        raise RuntimeError(
            f"Horovod made this worker rank {hvd.rank()} of {hvd.size()}, not "
            f"{worker_info.rank} of "
            f"{worker_info.size}. Code in a worker must leave the HOROVOD_* rank variables alone."
        )


def init_single_process(hvd: ModuleType) -> None:
    """Rank 0 of 1, for creators that call `hvd` on the driver or in a Spark task.

    It stays so, since the model that they make may call `hvd` too.
    """
    if hvd.is_initialized():
        return
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("HOROVOD")}
    os.environ.update(_ALONE)
    try:
        hvd.init()
    finally:
        for name in _ALONE:
            del os.environ[name]
        os.environ.update(hidden)


def check_options(hvd: ModuleType, wrapper: str, options: Mapping[str, Any]) -> None:
    """Refuses those options of one of Horovod's wrappers that would change the result."""
    defaults = {
        "op": hvd.Average,
        "compression": hvd.Compression.none,
        "backward_passes_per_step": 1,
        "process_set": hvd.global_process_set,
    }
    for name, default in defaults.items():
        if (value := options.get(name, default)) != default:
            if name == "op":  # a bare number
                value = next((f"hvd.{op}" for op in _OPS if getattr(hvd, op) == value), value)
            raise ArgumentError(
                f"An estimator cannot honour hvd.{wrapper}({name}="
                f"{getattr(value, '__name__', value)}). {_REMEDIES[name]} HorovodRayRunner runs "
                "your own loop with any option."
            )
