"""Arrow streams from Spark's tasks to a receiver, over TCP.

A task sends the receiver's secret and then an Arrow IPC stream. The answer is a receipt, which the
task returns to Spark. Spark keeps one attempt's result for each partition, so the receipts that
the driver collects name the streams that count, whatever was retried or run twice.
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

RECEIPT_SCHEMA = "receiver long, receipt string"
_SECRET_BYTES = 32
_RECEIPT_CHARS = 32
_GREETING_SECONDS = 30.0
# For one write or the receipt. Long, because a full object store first spills to disk.
_SEND_SECONDS = 600.0
_BUFFER_BYTES = 1 << 20

_T = TypeVar("_T")
Batches = Iterable[pa.RecordBatch]
Sender = Callable[[Batches], Batches]


class Endpoint(NamedTuple):
    host: str
    port: int
    secret: bytes
    executor: str | None = None  # the Spark executor that its node runs in


def sender(endpoints: Sequence[Endpoint]) -> Sender:
    """The function for `mapInArrow`. It is pickled by value, so executors need only pyarrow."""
    hosts, ports, keys, executors = zip(*endpoints, strict=True)

    def nearest() -> int:
        """This executor's own receiver, else one on its machine, else any."""
        if len(hosts) > 1 and (own := probe.executor()) and own[0] in executors:
            return executors.index(own[0])
        here = [number for number, host in enumerate(hosts) if probe.is_own_address(host)]
        return secrets.choice(here or range(len(hosts)))

    def send(batches: Batches) -> Iterator[pa.RecordBatch]:
        probe.clear_zip_importers()
        batches = iter(batches)
        first = next(batches, None)
        if first is None:
            return
        chosen = nearest()
        with socket.create_connection((hosts[chosen], ports[chosen]), _SEND_SECONDS) as link:
            link.sendall(keys[chosen])
            with (
                link.makefile("wb", _BUFFER_BYTES) as sink,
                pa.ipc.new_stream(sink, first.schema) as writer,
            ):
                for batch in itertools.chain([first], batches):
                    writer.write_batch(batch)
            with link.makefile("rb") as answer:
                receipt = answer.read(_RECEIPT_CHARS).decode()
        if len(receipt) != _RECEIPT_CHARS:
            raise ConnectionError("Ray's object store did not take this partition.")
        yield pa.RecordBatch.from_pydict({"receiver": [chosen], "receipt": [receipt]})

    return send


class Receiver(Generic[_T]):
    """Serves one conversion. Each stream goes to `store`, whose result is kept by receipt."""

    def __init__(self, host: str, store: Callable[[Batches], _T]) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._server = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        port = self._server.getsockname()[1]
        self.endpoint = Endpoint(host, port, secrets.token_bytes(_SECRET_BYTES))
        self.failure: Exception | None = None  # why a stream that arrived could not be stored
        self._store = store
        self._stored: dict[str, _T] = {}
        self._sockets = {self._server}
        self._closed = False
        self._lock = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self, receipts: Iterable[str] = ()) -> list[_T]:
        """Gives what was stored under these receipts, and lets go of everything else."""
        with self._lock:
            self._closed = True
            stored, self._stored = self._stored, {}
            for link in self._sockets:
                with contextlib.suppress(OSError):
                    link.shutdown(socket.SHUT_RDWR)  # wakes the thread that waits on it
        self._server.close()
        return [stored[receipt] for receipt in receipts]

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                link, _ = self._server.accept()
                threading.Thread(target=self._serve, args=(link,), daemon=True).start()

    def _serve(self, link: socket.socket) -> None:
        with self._lock:
            if self._closed:
                link.close()
                return
            self._sockets.add(link)
        try:
            self._receive(link)
        except _SenderLostError:
            pass  # The task died or was cancelled, which is for Spark to retry or report.
        except Exception as error:
            self.failure = error.with_traceback(None)  # whose frames hold the blocks
        finally:
            with self._lock:
                self._sockets.discard(link)
            link.close()

    def _receive(self, link: socket.socket) -> None:
        with link.makefile("rb") as source:
            with _talking_to_sender():
                link.settimeout(_GREETING_SECONDS)
                if not hmac.compare_digest(source.read(_SECRET_BYTES), self.endpoint.secret):
                    return
                # Spark may take any time over a batch. This wait ends with the job, at `close`.
                link.settimeout(None)
            result = self._store(_batches_from(source))
        receipt = secrets.token_hex(_RECEIPT_CHARS // 2)
        with self._lock:
            if self._closed:
                return
            self._stored[receipt] = result
        with _talking_to_sender():
            link.sendall(receipt.encode())


class _SenderLostError(Exception):
    """The stream broke off. Any other error is the receiver's own, and goes to the driver."""


@contextlib.contextmanager
def _talking_to_sender() -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowInvalid) as error:
        raise _SenderLostError from error


def _batches_from(source: BinaryIO) -> Batches:
    with _talking_to_sender():
        yield from pa.ipc.open_stream(source)
