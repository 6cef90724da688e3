"""Sends Arrow streams over TCP from Spark's tasks to a receiver.

A task sends the receiver's secret and then an Arrow IPC stream. The answer is a receipt, which the
task returns to Spark. Spark keeps one attempt's result for each partition, so the receipts that
the driver collects identify the streams to keep, even if tasks were retried or ran twice.
"""

from __future__ import annotations

import contextlib
import hmac
import itertools
import secrets
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO, Generic, NamedTuple, TypeVar

import pyarrow as pa

from ray_context.spark import probe

_SECRET_BYTES = 32
_RECEIPT_CHARS = 32
_HANDSHAKE_SECONDS = 30.0
# The timeout for one write or for the receipt. It is long, since a full object store spills first.
_SEND_SECONDS = 600.0
_BUFFER_BYTES = 1 << 20

_T = TypeVar("_T")
Batches = Iterable[pa.RecordBatch]
# Sends the batches as one stream, and returns the index of its receiver and its receipt. It returns
# None if there are no batches.
Sender = Callable[[Batches], tuple[int, str] | None]


class Endpoint(NamedTuple):
    """Tells a task where a Receiver listens, and how to authenticate."""

    host: str
    port: int
    secret: bytes


def make_sender(endpoints: Sequence[Endpoint], executor_ids: Sequence[str | None]) -> Sender:
    """Returns a function with which a task sends its partition to the nearest receiver.

    `executor_ids` has, for each endpoint, the Spark executor in which its Ray node runs, if any.
    The function is pickled by value, so that executors do not need orca. It must therefore refer
    to none of this module's classes or functions.
    """
    hosts, ports, keys = zip(*endpoints, strict=True)

    def nearest_receiver() -> int:
        """Chooses this executor's own receiver, or else one on its machine, or else any."""
        if len(hosts) > 1 and (executor := probe.executor()) and executor[0] in executor_ids:
            return executor_ids.index(executor[0])
        local = [index for index, host in enumerate(hosts) if probe.is_own_address(host)]
        return secrets.choice(local or range(len(hosts)))

    def send(batches: Batches) -> tuple[int, str] | None:
        probe.clear_zip_importers()
        batches = iter(batches)
        first = next(batches, None)
        if first is None:
            return None
        receiver = nearest_receiver()
        address = hosts[receiver], ports[receiver]
        with socket.create_connection(address, _SEND_SECONDS) as connection:
            connection.sendall(keys[receiver])
            with (
                connection.makefile("wb", _BUFFER_BYTES) as sink,
                pa.ipc.new_stream(sink, first.schema) as writer,
            ):
                for batch in itertools.chain([first], batches):
                    writer.write_batch(batch)
            with connection.makefile("rb") as answer:
                receipt = answer.read(_RECEIPT_CHARS).decode()
        if len(receipt) != _RECEIPT_CHARS:
            raise ConnectionError(
                "Ray's object store did not take this partition. The driver's error says why."
            )
        return receiver, receipt

    return send


class Receiver(Generic[_T]):
    """Accepts one conversion's streams, passes each to `store`, and keeps the results."""

    def __init__(self, host: str, store: Callable[[Batches], _T]) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._server = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        port = self._server.getsockname()[1]
        self.endpoint = Endpoint(host, port, secrets.token_bytes(_SECRET_BYTES))
        self.failure: Exception | None = None  # why a stream that arrived could not be stored
        self._store = store
        self._stored: dict[str, _T] = {}  # by receipt
        self._sockets = {self._server}
        self._closed = False
        self._lock = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self, receipts: Iterable[str] = ()) -> list[_T]:
        """Stops listening, returns the results with these receipts, and drops all others."""
        with self._lock:
            self._closed = True
            stored, self._stored = self._stored, {}
            for connection in self._sockets:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)  # This wakes its thread.
        self._server.close()
        return [stored[receipt] for receipt in receipts]

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._server.accept()
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with self._lock:
            if self._closed:
                connection.close()
                return
            self._sockets.add(connection)
        try:
            self._receive(connection)
        except _SenderLostError:
            pass  # The task died or was cancelled, which is for Spark to retry or report.
        except Exception as error:
            self.failure = error.with_traceback(None)  # The frames would keep blocks alive.
        finally:
            with self._lock:
                self._sockets.discard(connection)
            connection.close()

    def _receive(self, connection: socket.socket) -> None:
        with connection.makefile("rb") as source:
            with _detect_lost_sender():
                connection.settimeout(_HANDSHAKE_SECONDS)
                if not hmac.compare_digest(source.read(_SECRET_BYTES), self.endpoint.secret):
                    return
                # Spark may take any time over a batch. This wait ends with the job, at `close`.
                connection.settimeout(None)
            result = self._store(_batches_from(source))
        receipt = secrets.token_hex(_RECEIPT_CHARS // 2)
        with self._lock:
            if self._closed:
                return
            self._stored[receipt] = result
        with _detect_lost_sender():
            connection.sendall(receipt.encode())


class _SenderLostError(Exception):
    """The stream broke off. Any other error is the receiver's own, and is sent to the driver."""


@contextlib.contextmanager
def _detect_lost_sender() -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowInvalid) as error:
        raise _SenderLostError from error


def _batches_from(source: BinaryIO) -> Batches:
    with _detect_lost_sender():
        yield from pa.ipc.open_stream(source)
