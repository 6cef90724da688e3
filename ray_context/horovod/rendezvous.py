"""Where Horovod's processes meet, and the variables that tell each who it is. Needs no Ray."""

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
    """Runs the server on this one address, and gives its port."""
    http = server_module()
    # Not RendezvousServer, which listens on every interface. And with no plan of the hosts: each
    # rank then deletes its own entry, so that hvd.init() after hvd.shutdown() finds no stale one.
    with http.RendezvousHTTPServer((ip, 0), http.RendezvousHandler, False) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[_POLL_SECONDS], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def takes_an_address() -> bool:
    """Whether this is the build of `orca install-horovod`, which reads HOROVOD_GLOO_ADDRESS."""
    try:
        return "+orca" in metadata.version("horovod")
    except metadata.PackageNotFoundError:
        return False


def check_host_name(ip: str, *, has_remote_peers: bool) -> None:
    """Other builds move tensors through the host name's address, whatever HOROVOD_GLOO_IFACE says.

    They abort the process, with no message to the driver, if that address is of no use. `ip` is the
    address of the worker's Ray node, which is loopback in local mode.
    """
    name = socket.gethostname()
    remedy = (
        f"Horovod listens there. In that node's /etc/hosts, map it to {ip} alone, or use the build "
        "of `orca install-horovod`."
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
    """For one of the ranks that run on `hosts`, and meet at `ip` and `port`.

    A rank's cross group is those of its local rank, one on each host that has so many.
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
