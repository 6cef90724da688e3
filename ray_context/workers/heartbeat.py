"""Tells a frozen Ray actor from one that is in a slow step.

An actor cannot answer a call while native code holds its GIL, which a slow step may do for
minutes. Its gRPC server runs on threads that need no GIL, so the heartbeat is a connection to that
server: the kernel accepts it in any case, but only a process that is running replies.
"""

import socket
import threading
import time
from collections import Counter
from collections.abc import Sequence

from ray._private import state

PERIOD_SECONDS = 5.0
# Missed heartbeats are counted rather than timed, so a pause of the driver costs at most one.
MISSES = 7

Address = tuple[str, int]


def address_of(actor_id: str) -> Address:
    """Gives the address of a live actor's gRPC server."""
    address = state.actors(actor_id)["Address"]
    return address["IPAddress"], address["Port"]


class Heartbeat:
    """Watches the actors at some addresses, which it numbers from 0."""

    def __init__(self, addresses: Sequence[Address]) -> None:
        self._addresses = addresses
        self._due = [time.monotonic() + PERIOD_SECONDS] * len(addresses)
        self._missed = Counter[int]()

    def heard_from(self, number: int) -> None:
        """Records an answer from the actor, which makes a heartbeat needless for a while."""
        self._missed[number] = 0
        self._due[number] = time.monotonic() + PERIOD_SECONDS

    def is_frozen(self, number: int) -> bool:
        """Asks for a heartbeat in the background if one is due. Call it often; it never waits."""
        if time.monotonic() > self._due[number]:
            self._due[number] = time.monotonic() + PERIOD_SECONDS
            threading.Thread(target=self._ask, args=(number,), daemon=True).start()
        return self._missed[number] >= MISSES

    def _ask(self, number: int) -> None:
        try:
            with socket.create_connection(self._addresses[number], PERIOD_SECONDS) as server:
                # The server greets or, under TLS, hangs up in turn. Either shows that it runs.
                server.shutdown(socket.SHUT_WR)
                server.recv(1)
        except TimeoutError:
            self._missed[number] += 1
        except OSError:
            pass  # Ray reports a process that has ended, and the driver may only lack descriptors.
        else:
            self._missed[number] = 0
