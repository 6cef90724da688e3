"""Holds serialized state that may be as large as a model, without copying it more than once.

A large state is written in chunks, travels to the driver in those chunks, and rests there in a
temporary file. A small one is an ordinary `bytes`.
"""

from __future__ import annotations

import io
import logging
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import numpy as np

# glibc returns a block of this size to the kernel as soon as it is freed.
CHUNK_BYTES = 32 << 20
_COPYING_THREADS = 4  # This many threads copy an array that is larger than a chunk.

_LOG = logging.getLogger("orca")


class LargeBytes:
    """Holds bytes whose first part is in a temporary file, and whose rest is in chunks in memory.

    The file has no name, so only this process can open it, and it disappears with this object or
    with the process. `bytes()` and pickling both give an ordinary `bytes`.
    """

    def __init__(self, chunks: Iterable[np.ndarray] = ()) -> None:
        self._chunks = list(chunks)
        self._file: IO[bytes] | None = None
        self._bytes_in_file = 0

    def __len__(self) -> int:
        return self._bytes_in_file + sum(map(len, self._chunks))

    def __bytes__(self) -> bytes:
        return b"".join(chunk.data for chunk in self.chunks())

    def __reduce__(self) -> tuple[Any, ...]:
        # Ray copies arrays straight into its object store, but bytes first into the pickle.
        return b"".join, (self.chunks(),)

    def chunks(self) -> list[np.ndarray]:
        """Returns the bytes as consecutive arrays, without copying them."""
        if self._file is None or not self._bytes_in_file:
            return self._chunks
        mapped = mmap.mmap(self._file.fileno(), self._bytes_in_file, access=mmap.ACCESS_READ)
        return [np.frombuffer(mapped, np.uint8), *self._chunks]

    def append(self, chunk: np.ndarray) -> None:
        """Copies a chunk to the end of the file, or into memory if the file cannot take it."""
        try:
            while len(chunk) and not self._chunks:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                    # At exit the file stays open, since a thread may still write a checkpoint.
                    weakref.finalize(self, self._file.close).atexit = False
                written = os.pwrite(self._file.fileno(), chunk.data, self._bytes_in_file)
                self._bytes_in_file += written
                chunk = chunk[written:]
        except OSError as error:
            _LOG.warning(
                "A snapshot is kept in memory, because its temporary file cannot be written: %s. "
                "To save that memory, set TMPDIR to a folder that has room.",
                error,
            )
        if len(chunk):
            self._chunks.append(chunk.copy())

    def read_into(self, target: memoryview, offset: int) -> int:
        """Reads from `offset`, at most to the end of the file or a chunk, and returns the count."""
        if self._file is not None and offset < self._bytes_in_file:
            return os.preadv(self._file.fileno(), [target], offset)
        offset -= self._bytes_in_file
        for chunk in self._chunks:
            if count := len(part := chunk[offset : offset + len(target)]):
                target[:count] = part.data
                return count
            offset -= len(chunk)
        return 0


Content = bytes | LargeBytes


def collect(write: Callable[[IO[bytes]], object]) -> Content:
    """Returns what a function writes to the file that it is given, in which it cannot seek."""
    writer: Any = _Writer()
    write(writer)
    last = writer.chunk[: writer.used]
    return LargeBytes([*writer.full_chunks, last]) if writer.full_chunks else last.tobytes()


def open_content(content: Content) -> IO[bytes]:
    """Returns a file for reading. Each has its own position, so threads can share the content."""
    if isinstance(content, bytes):
        return io.BytesIO(content)
    return io.BufferedReader(_Reader(content))


class _Writer(io.RawIOBase):
    """Copies into NumPy arrays, whose huge pages fill five times as fast as a BytesIO's pages."""

    def __init__(self) -> None:
        self.full_chunks: list[np.ndarray] = []
        # Most states are small, so the first chunk gets its full size only when that is needed.
        self.chunk, self.used = np.empty(CHUNK_BYTES // 32, np.uint8), 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        rest = whole = np.frombuffer(data, np.uint8)
        if len(self.chunk) < min(self.used + len(rest), CHUNK_BYTES):
            start, self.chunk = self.chunk[: self.used], np.empty(CHUNK_BYTES, np.uint8)
            self.chunk[: self.used] = start
        targets, sources = [], []
        while count := min(len(rest), CHUNK_BYTES - self.used):
            targets.append(self.chunk[self.used : self.used + count])
            sources.append(rest[:count])
            rest, self.used = rest[count:], self.used + count
            if self.used == CHUNK_BYTES:
                self.full_chunks.append(self.chunk)
                self.chunk, self.used = np.empty(CHUNK_BYTES, np.uint8), 0
        if len(whole) <= CHUNK_BYTES:
            list(map(np.copyto, targets, sources))
        else:  # The other workers wait for a snapshot, so their cores are free to help.
            with ThreadPoolExecutor(_COPYING_THREADS) as threads:
                list(threads.map(np.copyto, targets, sources))
        return len(whole)


class _Reader(io.RawIOBase):
    def __init__(self, content: LargeBytes) -> None:
        self._content, self._position = content, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, len(self._content))[whence] + offset)
        return self._position

    def readinto(self, target: Any) -> int:
        count = self._content.read_into(memoryview(target), self._position)
        self._position += count
        return count
