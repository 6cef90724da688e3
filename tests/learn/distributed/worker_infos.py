import secrets

from learn.distributed.handshake import listen
from learn.distributed.worker_info import WorkerInfo


def worker_infos_on(nodes, timeout=100):
    """Returns a group's WorkerInfos. `nodes` has the last byte of each one's loopback address."""
    listeners, urls = zip(*(listen(f"127.0.0.{node}") for node in nodes), strict=True)
    common = {
        "size": len(urls),
        "urls": urls,
        "secret": secrets.token_bytes(32),
        "timeout": timeout,
    }
    return [
        WorkerInfo(rank=r, threads=1, listener=own, **common) for r, own in enumerate(listeners)
    ]
