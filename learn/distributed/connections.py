"""Sends messages among a group's workers over authenticated TCP connections."""

import select
import socket
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np

from learn.distributed.handshake import close_everywhere, connect_to_peers
from learn.distributed.worker_info import WorkerInfo
from learn.errors import OutOfStepError, PeerError

_HEADER = struct.Struct("!qQ")  # the collective's tag, and the number of bytes that follow
_ALL_GATHER_TAG = -1  # the tag of all_gather; an all-reduce uses `array_tag`


class Connections:
    """One worker's connections to all its peers.

    All ranks must make one together. By the time it is made, every rank has closed its listener, so
    another server may use the ports of `worker_info.urls`.
    """

    def __init__(self, worker_info: WorkerInfo) -> None:
        self.worker_info = worker_info
        self._sockets = connect_to_peers(worker_info)
        self._is_closed = False
        for connection in self._sockets.values():
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setblocking(False)
        self.all_gather(None)

    def all_gather(self, value: Any) -> list[Any]:
        """Returns a copy of every worker's value, by rank."""
        own = np.frombuffer(cloudpickle.dumps(value), np.uint8)
        pickles = self.exchange(dict.fromkeys(self._sockets, own), _ALL_GATHER_TAG)
        return [cloudpickle.loads(pickles.get(rank, own)) for rank in range(self.worker_info.size)]

    def exchange(self, messages: Mapping[int, np.ndarray], tag: int) -> dict[int, np.ndarray]:
        """Sends a flat array to each of some ranks, and returns the bytes that each sends back.

        The other side must give the same tag. After any failure the connections are closed, since
        a part of a message may have been sent.
        """
        if self._is_closed:
            raise collective_error("this worker has left the group after an earlier failure")
        transfers = [_Transfer(r, self._sockets[r], sent, tag) for r, sent in messages.items()]
        try:
            self._complete(transfers)
        except BaseException:
            self.close()
            raise
        return {transfer.rank: transfer.received for transfer in transfers}

    def close(self) -> None:
        """Leaves the group, so that a peer that waits for this worker gets a PeerError."""
        self._is_closed = True
        for connection in self._sockets.values():
            close_everywhere(connection)

    def _complete(self, transfers: list["_Transfer"]) -> None:
        """Advances all the transfers side by side until each is done."""
        unfinished = {transfer.socket.fileno(): transfer for transfer in transfers}
        ready, poll = list(unfinished), select.poll()
        for descriptor in ready:
            poll.register(descriptor)
        while True:
            for descriptor in ready:
                if events := unfinished[descriptor].advance():
                    poll.modify(descriptor, events)
                else:
                    poll.unregister(descriptor)
                    del unfinished[descriptor]
            if not unfinished:
                return
            ready = [descriptor for descriptor, _ in poll.poll(poll_timeout(self.worker_info))]
            if not ready:
                ranks = [transfer.rank for transfer in unfinished.values()]
                raise collective_error(
                    f"rank {ranks} was silent for {self.worker_info.timeout:g} s"
                )


class _Transfer:
    """Sends one message and receives one. Doing both at once keeps full buffers from blocking."""

    def __init__(self, rank: int, connection: socket.socket, sent: np.ndarray, tag: int) -> None:
        self.rank, self.socket, self._tag = rank, connection, tag
        self._unsent = [memoryview(_HEADER.pack(tag, sent.nbytes)), sent.view(np.uint8).data]
        self.received = np.empty(_HEADER.size, np.uint8)  # first the header, then the content
        self._unfilled, self._has_header = self.received.data, False

    def advance(self) -> int:
        """Transfers until it would block. Returns the poll events to wait for, or 0 when done."""
        try:
            with suppress(BlockingIOError):
                self._send()
            with suppress(BlockingIOError):
                self._receive()
        except OSError as error:
            raise collective_error(f"rank {self.rank} has left ({error})") from None
        return select.POLLOUT * any(self._unsent) | select.POLLIN * bool(self._unfilled)

    def _send(self) -> None:
        header, content = self._unsent
        if header or content:
            count = self.socket.sendmsg(self._unsent, (), socket.MSG_NOSIGNAL)
            self._unsent = [header[count:], content[max(0, count - len(header)) :]]

    def _receive(self) -> None:
        while self._unfilled:
            if not (count := self.socket.recv_into(self._unfilled)):
                raise ConnectionError("it closed the connection")
            self._unfilled = self._unfilled[count:]
            if not (self._unfilled or self._has_header):
                tag, length = _HEADER.unpack(self.received.data)
                if tag != self._tag:
                    cause = "is in another collective, or its tensor has another size"
                    raise collective_error(f"rank {self.rank} {cause}", OutOfStepError)
                self.received = np.empty(length, np.uint8)
                self._unfilled, self._has_header = self.received.data, True


def array_tag(array: np.ndarray) -> int:
    """Returns a number for an array's size and type, which all workers in a sum must share."""
    return array.nbytes << 8 | ord(array.dtype.kind)


def collective_error(cause: str, kind: type[PeerError] = PeerError) -> PeerError:
    """Returns the error for a collective that a peer has not completed."""
    return kind(f"Another worker did not take part in a collective: {cause}.")


def poll_timeout(worker_info: WorkerInfo) -> float:
    """Returns the worker's timeout in milliseconds, of which poll() takes a 32-bit number."""
    return min(worker_info.timeout * 1000, 2**31 - 1)
