"""Asks Ray which nodes the cluster has, and checks whether they can still be reached."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray

_CONNECT_SECONDS = 3.0
_FAILURE_DETECTION_SECONDS = 90.0

Node = dict[str, Any]  # an entry of `ray.nodes()`


def live_nodes() -> list[Node]:
    return [node for node in ray.nodes() if node["Alive"]]


def compute_nodes() -> list[Node]:
    """Returns the live nodes that have CPUs. A head node often has none."""
    return [node for node in live_nodes() if "CPU" in node["Resources"]]


def node_resources() -> list[dict[str, float]]:
    """Returns the total resources of each live node."""
    return [node["Resources"] for node in live_nodes()]


def node_cpus() -> list[int]:
    """Returns the number of CPUs of each live node that has at least one."""
    counts = (int(resources.get("CPU", 0)) for resources in node_resources())
    return [count for count in counts if count]


def is_one_machine() -> bool:
    """Returns whether Ray is running and all its nodes are on this machine."""
    if not ray.is_initialized():
        return False
    own_ip = ray.util.get_node_ip_address()
    return all(node["NodeManagerAddress"] == own_ip for node in live_nodes())


def is_reachable(node: Node) -> bool:
    """Returns whether the node's raylet accepts a connection."""
    address = node["NodeManagerAddress"], node["NodeManagerPort"]
    try:
        socket.create_connection(address, _CONNECT_SECONDS).close()
    except OSError:
        return False
    return True


def wait_for_failure_detection() -> None:
    """Waits until Ray has marked every unreachable node as dead.

    Until then, Ray would still place workers and rows on those nodes.
    """
    deadline, nodes = time.monotonic() + _FAILURE_DETECTION_SECONDS, live_nodes()
    while nodes and time.monotonic() < deadline:
        with ThreadPoolExecutor(32) as threads:
            answers = zip(nodes, threads.map(is_reachable, nodes), strict=True)
            unreachable = {node["NodeID"] for node, answered in answers if not answered}
        if not unreachable:
            return
        time.sleep(0.25)
        nodes = [node for node in live_nodes() if node["NodeID"] in unreachable]
