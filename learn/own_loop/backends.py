"""Readies a process for each backend. A framework is loaded only once it is known to be wanted."""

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
_SIDES = {"torch": "learn.own_loop.pytorch", "tensorflow": "learn.own_loop.tf2"}


def side(framework: str) -> Any:
    return importlib.import_module(_SIDES[framework])


def announce(worker_info: WorkerInfo, *, local_size: int, node_rank: int) -> None:
    """Sets torchrun's variables. Libraries read them on import, so this comes first."""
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


def load(backend: str) -> None:
    if backend != HOROVOD:
        side(_framework(backend))


def join(backend: str, worker_info: WorkerInfo) -> None:
    if backend == TORCH:
        side("torch").join(worker_info)
    elif backend == TF2:
        task = {"type": "worker", "index": worker_info.rank}
        os.environ["TF_CONFIG"] = json.dumps(
            {"cluster": {"worker": list(worker_info.urls)}, "task": task}
        )
    elif len(bindings := _horovod_bindings()) == 1:  # or else only the loop knows which it wants
        horovod.join(bindings[0], worker_info)


def leave(backend: str) -> None:
    """Makes a collective fail in which a peer still waits. TensorFlow has no way to."""
    if backend == TORCH:
        side("torch").leave()
    elif backend == HOROVOD:
        for hvd in _horovod_bindings():
            hvd.shutdown()


def device(backend: str, worker_info: WorkerInfo) -> Any:
    return side(_framework(backend)).device(worker_info)


def prepare_model(
    backend: str, worker_info: WorkerInfo, model: Any, options: dict[str, Any]
) -> Any:
    libraries = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    is_keras = bool(libraries & {"keras", "tf_keras"})
    if not (is_keras or "torch" in libraries):
        raise ArgumentError(f"prepare_model takes a torch or Keras model, not {type(model)}.")
    if backend == TORCH and not is_keras:
        return side("torch").distributed(model, worker_info, options)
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
        return side("tensorflow").mirrored(model, worker_info)
    framework = "tensorflow" if is_keras else "torch"
    hvd = importlib.import_module(f"horovod.{framework}")
    hvd.init()  # which does nothing the second time
    return side(framework).broadcast(model, worker_info, hvd)


def is_from_a_peer(error: BaseException) -> bool:
    """Whether a framework raises this when another worker has gone."""
    return any(side(name).is_from_a_peer(error) for name in _SIDES if name in sys.modules)


def _framework(backend: str) -> str:
    if backend != HOROVOD:
        return "torch" if backend == TORCH else "tensorflow"
    loaded = [name for name in _SIDES if f"horovod.{name}" in sys.modules]
    loaded += [name for name in _SIDES if name in sys.modules]
    return loaded[0] if loaded else "torch"


def _horovod_bindings() -> list[ModuleType]:
    return [sys.modules[f"horovod.{name}"] for name in _SIDES if f"horovod.{name}" in sys.modules]
