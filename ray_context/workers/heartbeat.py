"""Distinguishes a frozen Ray actor from one that is in a slow step.

An actor cannot answer a call while native code holds its GIL, which a slow step may do for
minutes. Its gRPC server runs on threads that need no GIL, so the heartbeat is a connection to that
server. The kernel accepts the connection in any case, but only a running process replies.
"""

import socket
import threading
import time
from collections import Counter
from collections.abc import Sequence

from ray._private import state

PERIOD_SECONDS = 5.0
# An actor is frozen once it misses this many heartbeats in a row. They are counted rather than
# timed, so that a pause of the driver itself adds at most one.
MISSES = 7

Address = tuple[str, int]


def address_of(actor_id: str) -> Address:
    """Returns the address of a live actor's gRPC server."""
    address = state.actors(actor_id)["Address"]
    return address["IPAddress"], address["Port"]


class Heartbeat:
    """Tracks the heartbeats of several actors. Its methods take an index into `addresses`."""

    def __init__(self, addresses: Sequence[Address]) -> None:
        self._addresses = addresses
        self._due = [time.monotonic() + PERIOD_SECONDS] * len(addresses)
        self._missed = Counter[int]()

    def record_reply(self, index: int) -> None:
        """Records a reply from the actor, which postpones its next heartbeat."""
        self._missed[index] = 0
        self._due[index] = time.monotonic() + PERIOD_SECONDS

    def is_frozen(self, index: int) -> bool:
        """Returns whether the actor has missed too many heartbeats.

        Call it often. It never waits, and it starts a heartbeat on another thread when one is due.
        """
        if time.monotonic() > self._due[index]:
            self._due[index] = time.monotonic() + PERIOD_SECONDS
            threading.Thread(target=self._ping, args=(index,), daemon=True).start()
        return self._missed[index] >= MISSES

    def _ping(self, index: int) -> None:
        try:
            with socket.create_connection(self._addresses[index], PERIOD_SECONDS) as server:
                # A running server sends its greeting or, with TLS, closes the connection.
                server.shutdown(socket.SHUT_WR)
                server.recv(1)
        except TimeoutError:
            self._missed[index] += 1
        except OSError:
            # This is no sign of a freeze. Either the process has ended, which Ray reports itself,
            # or the driver has run out of file descriptors.
            pass
        else:
            self._missed[index] = 0
