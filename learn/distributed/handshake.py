"""Connects every two workers of a group by TCP, after each has proved that it knows the secret.

The worker of the higher rank connects. The other sends a random challenge, and gets back the
caller's rank, a second challenge and an HMAC of them all. It answers with an HMAC of its own. The
secret itself is never sent, and an answer is of no use on another connection.
"""

import secrets
import selectors
import socket
import struct
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from learn.distributed.signing import SIGNATURE_BYTES, is_signed, sign
from learn.distributed.worker_info import WorkerInfo
from learn.errors import PeerError

_TOKEN_BYTES = SIGNATURE_BYTES  # the length of a challenge, and of an HMAC
_ANSWER = struct.Struct(f"!I{_TOKEN_BYTES}s{_TOKEN_BYTES}s")  # rank, challenge, HMAC
# Each side signs its role too, so that neither side's proof can be replayed as the other's.
_CALLER, _LISTENER = b"caller", b"listener"
_MAX_WAIT_SECONDS = 2e6  # poll() takes a 32-bit number of milliseconds


def listen(ip: str) -> tuple[socket.socket, str]:
    """Opens a listening socket on a free port of one address, and returns it with its URL."""
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    listener = socket.create_server((ip, 0), family=family, backlog=socket.SOMAXCONN)
    return listener, f"{ip}:{listener.getsockname()[1]}"


def connect_to_peers(worker_info: WorkerInfo) -> dict[int, socket.socket]:
    """Returns a socket for each other rank, and closes the listener. All ranks must call it."""
    if worker_info.size > 1 and not worker_info.secret:
        raise ValueError("A group of several workers needs a secret.")
    deadline = time.monotonic() + min(worker_info.timeout, _MAX_WAIT_SECONDS)
    peers: dict[int, socket.socket] = {}
    try:
        for rank in range(worker_info.rank):
            peers[rank] = _connect(worker_info, rank, deadline)
        if worker_info.rank < worker_info.size - 1:
            _accept_higher_ranks(worker_info, peers, deadline)
    except BaseException:
        _close_all(peers.values())
        raise
    finally:
        if worker_info.listener is not None:
            close_everywhere(worker_info.listener)
    return peers


def close_everywhere(connection: socket.socket) -> None:
    """Closes a socket, also for any forked child that has inherited it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


def _close_all(connections: Iterable[socket.socket]) -> None:
    for connection in connections:
        connection.close()


def _connect(worker_info: WorkerInfo, rank: int, deadline: float) -> socket.socket:
    """Connects to the worker of a lower rank, as the caller of the handshake."""
    url, secret = worker_info.urls[rank], worker_info.secret
    host, _, port = url.rpartition(":")
    try:
        with ExitStack() as stack:
            connection = socket.create_connection((host, int(port)), _seconds_left(deadline))
            stack.callback(connection.close)
            theirs, ours = _read_token(connection, deadline), secrets.token_bytes(_TOKEN_BYTES)
            transcript = _transcript(worker_info.rank, rank, theirs + ours)
            proof = sign(secret, _CALLER + transcript)
            connection.sendall(_ANSWER.pack(worker_info.rank, ours, proof))
            if not is_signed(secret, _LISTENER + transcript, _read_token(connection, deadline)):
                raise ConnectionError("it does not know the group's secret")
            stack.pop_all()
            return connection
    except OSError as error:
        raise PeerError(
            f"The worker of rank {worker_info.rank} could not connect to rank {rank} at {url}: "
            f"{error}. If that worker is alive, check that the nodes can reach each other on all "
            "TCP ports."
        ) from None


def _accept_higher_ranks(
    worker_info: WorkerInfo, peers: dict[int, socket.socket], deadline: float
) -> None:
    """Accepts the workers of the higher ranks, and adds their sockets to `peers`.

    Callers are served side by side, so a silent stranger delays no worker.
    """
    listener = worker_info.listener
    assert listener is not None
    listener.setblocking(False)
    missing = set(range(worker_info.rank + 1, worker_info.size))
    # For each caller that has not finished: the challenge that it got, and its answer so far.
    callers: dict[socket.socket, tuple[bytes, bytearray]] = {}
    with selectors.PollSelector() as selector, ExitStack() as stack:
        stack.callback(_close_all, callers)
        selector.register(listener, selectors.EVENT_READ, listener)
        while missing:
            if time.monotonic() > deadline:
                raise PeerError(
                    f"The workers of rank {sorted(missing)} did not connect to rank "
                    f"{worker_info.rank} at {worker_info.urls[worker_info.rank]} in "
                    f"{worker_info.timeout:g} s. If they are alive, check that the nodes can reach "
                    "each other on all TCP ports."
                )
            for key, _ in selector.select(_seconds_left(deadline)):
                if key.data is listener:
                    with suppress(BlockingIOError, ConnectionError):  # the caller has hung up
                        caller, _address = listener.accept()
                        caller.setblocking(False)
                        callers[caller] = secrets.token_bytes(_TOKEN_BYTES), bytearray()
                        selector.register(caller, selectors.EVENT_READ, caller)
                        caller.sendall(callers[caller][0])
                    continue
                caller, rank = key.data, None
                challenge, answer = callers[caller]
                with suppress(OSError):
                    answer += _read_some(caller, _ANSWER.size - len(answer))
                    if len(answer) < _ANSWER.size:
                        continue
                    rank = _admit(worker_info, caller, challenge, answer)
                selector.unregister(caller)
                del callers[caller]
                if rank in missing:
                    missing.remove(rank)
                    peers[rank] = caller
                else:
                    caller.close()


def _admit(
    worker_info: WorkerInfo, caller: socket.socket, challenge: bytes, answer: bytearray
) -> int | None:
    """Returns the caller's rank and sends it our proof, or returns None if its own is wrong."""
    rank, theirs, proof = _ANSWER.unpack(answer)
    transcript = _transcript(rank, worker_info.rank, challenge + theirs)
    if not is_signed(worker_info.secret, _CALLER + transcript, proof):
        return None
    caller.sendall(sign(worker_info.secret, _LISTENER + transcript))
    return rank


def _transcript(caller_rank: int, listener_rank: int, challenges: bytes) -> bytes:
    """Returns what both sides sign, each after its own role."""
    return struct.pack("!II", caller_rank, listener_rank) + challenges


def _read_token(connection: socket.socket, deadline: float) -> bytes:
    token = b""
    while len(token) < _TOKEN_BYTES:
        connection.settimeout(_seconds_left(deadline))
        token += _read_some(connection, _TOKEN_BYTES - len(token))
    return token


def _read_some(connection: socket.socket, most: int) -> bytes:
    if not (received := connection.recv(most)):
        raise ConnectionError("it closed the connection")
    return received


def _seconds_left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 1e-3)  # 0 would make a socket non-blocking
