"""Horovod's rendezvous server, and the variables that tell a process its rank. It needs no Ray."""

import importlib
import ipaddress
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from types import ModuleType

from ray_context.errors import ContextError

_POLL_SECONDS = 0.05


def server_module() -> ModuleType:
    """Imports Horovod's HTTP server. Raises ContextError if Horovod is not installed."""
    # Horovod may have been installed since this process started.
    importlib.invalidate_caches()
    try:
        return importlib.import_module("horovod.runner.http.http_server")
    except ImportError as error:
        raise ContextError(
            f"Horovod cannot be imported ({error}). Run `pip install 'orca-estimator[horovod]'`, "
            "then `orca install-horovod`, on every node."
        ) from error


@contextmanager
def running_server(ip: str) -> Iterator[int]:
    """Runs the rendezvous server on this address during the block, and yields its port."""
    http = server_module()
    # Horovod's RendezvousServer would listen on every interface. This one also gets no host
    # allocation plan. Each rank then deletes its own entry, so that hvd.init() after
    # hvd.shutdown() finds no stale one.
    with http.RendezvousHTTPServer((ip, 0), http.RendezvousHandler, False) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[_POLL_SECONDS], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def is_orca_build() -> bool:
    """Returns whether `orca install-horovod` built Horovod, so it reads HOROVOD_GLOO_ADDRESS."""
    try:
        return "+orca" in metadata.version("horovod")
    except metadata.PackageNotFoundError:
        return False


def check_host_name(ip: str, *, has_remote_peers: bool) -> None:
    """Raises ContextError if a Horovod that orca did not build would listen on a wrong address.

    Such a build exchanges tensors on the address of the host name, whatever HOROVOD_GLOO_IFACE
    says. If that address is unusable, it aborts the process with no message to the driver. `ip` is
    the address of the worker's Ray node, which is loopback in local mode.
    """
    name = socket.gethostname()
    remedy = (
        "Horovod listens at the address of that name. In that node's /etc/hosts, map the name "
        f"only to {ip}, or use the Horovod that is built by `orca install-horovod`."
    )
    try:
        address = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0]
    except OSError as error:
        raise ContextError(f"The host name {name!r} has no address, and {remedy}") from error
    if has_remote_peers and ipaddress.ip_address(address).is_loopback:
        raise ContextError(
            f"The host name {name!r} stands for {address}, which other nodes cannot reach, and "
            + remedy
        )
    if ipaddress.ip_address(ip).is_loopback and not ipaddress.ip_address(address).is_loopback:
        raise ContextError(
            f"In local mode nothing may listen beyond loopback, but the host name {name!r} stands "
            f"for {address}, and {remedy}"
        )


def rank_variables(hosts: Sequence[str], rank: int, ip: str, port: int) -> dict[str, str]:
    """Returns the HOROVOD_* variables of one rank.

    `hosts` has the host of each rank, and `ip` and `port` are the rendezvous server's. A rank's
    "cross" group consists of the ranks with the same local rank, at most one on each host.
    """
    local_ranks = [hosts[:other].count(host) for other, host in enumerate(hosts)]
    local_rank = local_ranks[rank]
    values = {
        "HOSTNAME": hosts[rank],
        "RANK": rank,
        "SIZE": len(hosts),
        "LOCAL_RANK": local_rank,
        "LOCAL_SIZE": hosts.count(hosts[rank]),
        "CROSS_RANK": local_ranks[:rank].count(local_rank),
        "CROSS_SIZE": local_ranks.count(local_rank),
        "GLOO_RENDEZVOUS_ADDR": ip,
        "GLOO_RENDEZVOUS_PORT": port,
        "CONTROLLER": "gloo",
        "CPU_OPERATIONS": "gloo",
    }
    return {f"HOROVOD_{name}": str(value) for name, value in values.items()}
