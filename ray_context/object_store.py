"""Puts values into Ray's object store and gets them back, with errors that say what is wrong."""

from contextlib import suppress
from typing import Any

import psutil
import ray
from ray import exceptions

from ray_context.errors import NodeLostError, StoreFullError

# What Ray raises when a process or a node has been lost.
LOSS_ERRORS = (
    *(exceptions.RayActorError, exceptions.ActorUnschedulableError, exceptions.ObjectLostError),
    *(exceptions.NodeDiedError, exceptions.LocalRayletDiedError, exceptions.OutOfMemoryError),
    *(exceptions.WorkerCrashedError, exceptions.ActorPlacementGroupRemoved),
)
# What Ray raises when neither the object store nor its spill folder has room.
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
        raise NodeLostError(
            "Rows were lost with their node, which has died or cannot be reached "
            f"({type(error).__name__})."
        ) from None


def store_full_error(ip: str | None = None) -> StoreFullError:
    """Returns the error for a full object store on the node at `ip`, by default this node."""
    own_ip = ray.util.get_node_ip_address()
    folder = _spill_folder() if ip in (None, own_ip) else None
    return StoreFullError(
        f"Ray's object store on {ip or own_ip} is full, and so is the disk of "
        f"{folder or 'the folder'}, to which it spills (Ray leaves 5% of a disk free). Free space "
        "there, or name a larger folder: init_orca_context(extra_params="
        "{'object-spilling-directory': ...}), or the same flag of `ray start`."
    )


def _spill_folder() -> str | None:
    """Reads the spill folder from the raylet's command line, since Ray has no API for it."""
    current = psutil.Process()
    # The raylet is a parent of a worker, and a child of the driver.
    for process in (*current.parents(), *current.children()):
        with suppress(psutil.Error):
            for argument in process.cmdline() if process.name() == "raylet" else ():
                if argument.startswith("--fallback_directory="):
                    return argument.partition("=")[2]
    return None
