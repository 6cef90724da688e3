"""Sets a worker up for each backend of `orca.train.run`.

What is specific to a framework is in `pytorch.py` and `tf2.py`. They are imported only when they
are needed, because either framework may be missing, and each takes seconds to import.
"""

import importlib
import json
import os
import sys
from types import ModuleType
from typing import Any

from learn.distributed import horovod
from learn.distributed.worker_info import WorkerInfo
from learn.errors import ArgumentError

TORCH, TF2, HOROVOD = BACKENDS = ("torch_distributed", "tf2", "horovod")
_FRAMEWORK_MODULES = {"torch": "learn.own_loop.pytorch", "tensorflow": "learn.own_loop.tf2"}


def framework_module(framework: str) -> Any:
    """Returns our module for "torch" or for "tensorflow"."""
    return importlib.import_module(_FRAMEWORK_MODULES[framework])


def set_rank_variables(worker_info: WorkerInfo, *, local_size: int, node_rank: int) -> None:
    """Sets torchrun's environment variables. Call it first, as libraries read them on import."""
    local_rank = worker_info.local_rank
    if worker_info.has_gpu:
        # Libraries take LOCAL_RANK for the device's number, and this process sees one device.
        local_rank, local_size, node_rank = 0, 1, worker_info.rank
    variables = {
        "RANK": worker_info.rank,
        "WORLD_SIZE": worker_info.size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_size,
        "NODE_RANK": node_rank,
        "GROUP_RANK": node_rank,
    }
    if worker_info.threads is not None:
        variables["TF_NUM_INTRAOP_THREADS"] = worker_info.threads
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def import_framework(backend: str) -> None:
    """Imports the backend's framework. With Horovod, only the loop knows which that is."""
    if backend != HOROVOD:
        framework_module(_framework(backend))


def join(backend: str, worker_info: WorkerInfo) -> None:
    """Joins the process group, or for "tf2" describes the cluster in TF_CONFIG."""
    if backend == TORCH:
        framework_module("torch").join(worker_info)
    elif backend == TF2:
        cluster = {"worker": list(worker_info.urls)}
        task = {"type": "worker", "index": worker_info.rank}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    elif len(bindings := _horovod_bindings()) == 1:  # Otherwise the loop's hvd.init() joins.
        horovod.join(bindings[0], worker_info)


def leave(backend: str) -> None:
    """Leaves the group, so that a peer that waits in a collective fails. TensorFlow cannot."""
    if backend == TORCH:
        framework_module("torch").leave()
    elif backend == HOROVOD:
        for hvd in _horovod_bindings():
            hvd.shutdown()


def device(backend: str, worker_info: WorkerInfo) -> Any:
    return framework_module(_framework(backend)).device(worker_info)


def prepare_model(
    backend: str, worker_info: WorkerInfo, model: Any, options: dict[str, Any]
) -> Any:
    """Implements `orca.train.prepare_model`. `options` are for DistributedDataParallel."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    is_keras = bool(libraries & {"keras", "tf_keras"})
    if not (is_keras or "torch" in libraries):
        raise ArgumentError(f"prepare_model takes a torch or Keras model, not {type(model)}.")
    if backend == TORCH and not is_keras:
        return framework_module("torch").wrap_in_ddp(model, worker_info, options)
    if backend != HOROVOD and is_keras == (backend == TORCH):
        raise ArgumentError(
            f"backend={backend!r} cannot train a {'Keras' if is_keras else 'torch'} model. Pass "
            f"backend={TF2 if is_keras else TORCH!r} to run."
        )
    if options:
        raise ArgumentError(
            f"prepare_model passes {list(options)} to DistributedDataParallel, which "
            f"backend={backend!r} does not use. Leave them out."
        )
    if backend == TF2:
        return framework_module("tensorflow").check_mirrored(model, worker_info)
    framework = "tensorflow" if is_keras else "torch"
    hvd = importlib.import_module(f"horovod.{framework}")
    hvd.init()  # This does nothing if the loop has already called it.
    return framework_module(framework).broadcast_weights(model, worker_info, hvd)


def is_from_a_peer(error: BaseException) -> bool:
    """Returns whether the error is one that a framework raises when another worker has gone."""
    imported = [framework_module(name) for name in _FRAMEWORK_MODULES if name in sys.modules]
    return any(module.is_from_a_peer(error) for module in imported)


def _framework(backend: str) -> str:
    """Returns the backend's framework. For Horovod, it goes by what the loop has imported."""
    if backend != HOROVOD:
        return "torch" if backend == TORCH else "tensorflow"
    loaded = [name for name in _FRAMEWORK_MODULES if f"horovod.{name}" in sys.modules]
    loaded += [name for name in _FRAMEWORK_MODULES if name in sys.modules]
    return loaded[0] if loaded else "torch"


def _horovod_bindings() -> list[ModuleType]:
    """Returns those of `horovod.torch` and `horovod.tensorflow` that the loop has imported."""
    names = (f"horovod.{framework}" for framework in _FRAMEWORK_MODULES)
    return [sys.modules[name] for name in names if name in sys.modules]
