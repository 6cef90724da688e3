"""Readies a worker group for `hvd.init()`. HorovodRayRunner and the estimators both use it."""

import math
import os
import secrets
from contextlib import ExitStack

import ray

from ray_context.horovod.patches import patching_horovod
from ray_context.horovod.rendezvous import (
    check_host_name,
    rank_variables,
    running_server,
    server_module,
    takes_an_address,
)
from ray_context.workers.group import WorkerGroup
from ray_context.workers.worker import Worker

# In a worker: undoes its last rendezvous, since a process can be in several, one after another.
_rendezvous = ExitStack()


def arrange_rendezvous(group: WorkerGroup, timeout: float) -> None:
    """Starts a new server in rank 0, which its peers can reach and which ends with the group.

    `timeout` is how long Gloo waits for a peer, in `hvd.init()` and afterwards.
    """
    settings = {"HOROVOD_GLOO_TIMEOUT_SECONDS": str(math.ceil(timeout))}
    settings |= {name: value for name, value in os.environ.items() if name.startswith("HOROVOD")}
    # Not addresses or host names, which two of Ray's nodes may share.
    hosts = [f"node{place.node_rank}" for place in group.slots]
    has_remote_peers = len({place.ip for place in group.slots}) > 1
    port = group.run(_serve, has_remote_peers, secrets.token_bytes(32))[0]
    group.run(_set_variables, settings, hosts, group.slots[0].ip, port)


def _serve(worker: Worker, has_remote_peers: bool, secret: bytes) -> int | None:
    _rendezvous.close()
    server_module()  # on every rank, so that a node without Horovod is told the remedy
    if not takes_an_address():
        check_host_name(ray.util.get_node_ip_address(), has_remote_peers=has_remote_peers)
    _rendezvous.enter_context(patching_horovod(secret, worker.slot.size))
    return (
        _rendezvous.enter_context(running_server(worker.slot.ip)) if worker.slot.rank == 0 else None
    )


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
            _rendezvous.callback(os.environ.__setitem__, name, os.environ[name])
        else:
            _rendezvous.callback(os.environ.pop, name, None)
        os.environ[name] = value
