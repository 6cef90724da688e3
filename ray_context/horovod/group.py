"""Prepares a worker group for `hvd.init()`. HorovodRayRunner and the estimators both use it."""

import math
import os
import secrets
from contextlib import ExitStack

import ray

from ray_context.horovod.patches import patching_horovod
from ray_context.horovod.rendezvous import (
    check_host_name,
    is_orca_build,
    rank_variables,
    running_server,
    server_module,
)
from ray_context.workers.group import WorkerGroup
from ray_context.workers.worker import Worker

# In a worker, closing this undoes the last rendezvous. A reused worker goes through several.
_cleanup = ExitStack()


def arrange_rendezvous(group: WorkerGroup, timeout: float) -> None:
    """Starts a rendezvous server on rank 0, and sets Horovod's variables on every worker.

    The server runs on a worker so that the other workers can reach it, and so that it ends with the
    group. `timeout` is how long Gloo waits for a peer, in `hvd.init()` and afterwards.
    """
    settings = {"HOROVOD_GLOO_TIMEOUT_SECONDS": str(math.ceil(timeout))}
    settings |= {name: value for name, value in os.environ.items() if name.startswith("HOROVOD")}
    # These names are made up, because two Ray nodes may share an address and a host name.
    hosts = [f"node{place.node_rank}" for place in group.slots]
    has_remote_peers = len({place.ip for place in group.slots}) > 1
    port = group.run(_prepare_worker, has_remote_peers, secrets.token_bytes(32))[0]
    group.run(_set_variables, settings, hosts, group.slots[0].ip, port)


def _prepare_worker(worker: Worker, has_remote_peers: bool, secret: bytes) -> int | None:
    """Patches Horovod in this worker. On rank 0 it also starts the server, and returns its port."""
    _cleanup.close()
    server_module()  # on every rank, so that a node without Horovod gives a clear error
    if not is_orca_build():
        check_host_name(ray.util.get_node_ip_address(), has_remote_peers=has_remote_peers)
    _cleanup.enter_context(patching_horovod(secret, worker.slot.size))
    if worker.slot.rank != 0:
        return None
    return _cleanup.enter_context(running_server(worker.slot.ip))


def _set_variables(
    worker: Worker, settings: dict[str, str], hosts: list[str], ip: str, port: int
) -> None:
    variables = {
        "HOROVOD_GLOO_IFACE": os.environ.get("HOROVOD_GLOO_IFACE", worker.interface),
        **settings,
        "HOROVOD_GLOO_ADDRESS": worker.slot.ip,
        **rank_variables(hosts, worker.slot.rank, ip, port),
    }
    for name, value in variables.items():
        if name in os.environ:
            _cleanup.callback(os.environ.__setitem__, name, os.environ[name])
        else:
            _cleanup.callback(os.environ.pop, name, None)
        os.environ[name] = value
