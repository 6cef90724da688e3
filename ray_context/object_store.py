"""Puts values into Ray's object store and gets them back, with errors that say what is wrong."""

from contextlib import suppress
from typing import Any

import psutil
import ray
from ray import exceptions

from ray_context.errors import NodeLostError, StoreFullError

# What Ray raises when a process or a node has gone, and when there is no room.
LOSS_ERRORS = (
    *(exceptions.RayActorError, exceptions.ActorUnschedulableError, exceptions.ObjectLostError),
    *(exceptions.NodeDiedError, exceptions.LocalRayletDiedError, exceptions.OutOfMemoryError),
    *(exceptions.WorkerCrashedError, exceptions.ActorPlacementGroupRemoved),
)
STORE_FULL_ERRORS = (exceptions.OutOfDiskError, exceptions.ObjectStoreFullError)


def put(value: Any) -> Any:
    with suppress(*STORE_FULL_ERRORS):
        return ray.put(value)
    raise store_full_error()


def get(ref: Any) -> Any:
    try:
        return ray.get(ref)
    except STORE_FULL_ERRORS:
        raise store_full_error() from None
    except LOSS_ERRORS as error:
        raise NodeLostError(f"Rows were lost with their node ({type(error).__name__}).") from None


def store_full_error(ip: str | None = None) -> StoreFullError:
    """On this node, unless another's address is given."""
    own = ray.util.get_node_ip_address()
    folder = _spill_folder() if ip in (None, own) else None
    return StoreFullError(
        f"Ray's object store on {ip or own} is full, and so is the disk of "
        f"{folder or 'the folder'}, to which it spills (Ray leaves 5% of a disk free). Free space "
        "there, or name a larger folder: init_orca_context(extra_params="
        "{'object-spilling-directory': ...}), or the same flag of `ray start`."
    )


def _spill_folder() -> str | None:
    """Ray has no public way to ask, and only the raylet's command line has the final word."""
    own = psutil.Process()
    for process in (*own.parents(), *own.children()):  # of a worker, and of a driver
        with suppress(psutil.Error):
            for argument in process.cmdline() if process.name() == "raylet" else ():
                if argument.startswith("--fallback_directory="):
                    return argument.partition("=")[2]
    return None
