"""Starts Horovod and checks its options, for the Horovod strategies of both frameworks.

`hvd` is always a framework's Horovod module, such as `horovod.torch`.
"""

import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from learn.distributed.worker_info import WorkerInfo
from learn.errors import ArgumentError

_SINGLE_PROCESS_ENV = {
    "HOROVOD_GLOO_IFACE": "lo",
    "HOROVOD_GLOO_ADDRESS": "127.0.0.1",
    # Horovod's background thread has almost nothing to do, so it wakes only every 20 ms.
    "HOROVOD_CYCLE_TIME": "20",
}
_OPS = ("Sum", "Adasum", "Min", "Max", "Product")
_REASON = "each step takes the gradient of the whole batch, as one process would"
_REMEDIES = {
    "op": f"Leave it at hvd.Average: {_REASON}.",
    "compression": f"Leave it out: {_REASON}, at full precision.",
    "backward_passes_per_step": "Leave it out, and raise batch_size for larger steps.",
    "process_set": "Leave it out: all the workers train one model.",
}


def join(hvd: ModuleType, worker_info: WorkerInfo) -> None:
    """Initializes Horovod at the rendezvous that the driver has put into the environment."""
    # init() would do nothing if imported code or an earlier runner had already called it.
    hvd.shutdown()
    hvd.init()
    # Without its environment variables, Horovod silently makes each process rank 0 of 1.
    if (hvd.rank(), hvd.size()) != (worker_info.rank, worker_info.size):
        raise RuntimeError(
            f"Horovod made this worker rank {hvd.rank()} of {hvd.size()}, not {worker_info.rank} "
            f"of {worker_info.size}. Code in a worker must not change the HOROVOD_* environment "
            "variables that give its rank."
        )


def init_single_process(hvd: ModuleType) -> None:
    """Initializes Horovod as rank 0 of 1, for creators that run on the driver or in a Spark task.

    It is never shut down, since the model that they make may call `hvd` too.
    """
    if hvd.is_initialized():
        return
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("HOROVOD")}
    os.environ.update(_SINGLE_PROCESS_ENV)
    try:
        hvd.init()
    finally:
        for name in _SINGLE_PROCESS_ENV:
            del os.environ[name]
        os.environ.update(hidden)


def check_options(hvd: ModuleType, wrapper: str, options: Mapping[str, Any]) -> None:
    """Raises for options that would change the result. `wrapper` is the name of what got them."""
    defaults = {
        "op": hvd.Average,
        "compression": hvd.Compression.none,
        "backward_passes_per_step": 1,
        "process_set": hvd.global_process_set,
    }
    for name, default in defaults.items():
        if (value := options.get(name, default)) != default:
            if name == "op":  # Its value is a bare number, so the message looks up its name.
                value = next((f"hvd.{op}" for op in _OPS if getattr(hvd, op) == value), value)
            raise ArgumentError(
                "An estimator cannot honour "
                f"hvd.{wrapper}({name}={getattr(value, '__name__', value)}). {_REMEDIES[name]} To "
                "use that option, run your own loop with HorovodRayRunner."
            )
