"""Writes the files that callbacks send from the workers, such as a ModelCheckpoint's."""

import logging
from collections import deque
from collections.abc import Callable

from learn.distributed.channel import File
from learn.errors import CheckpointError
from learn.state.snapshot import Snapshot
from orca.data import storage
from orca.learn._reporting.listener import FitListener

_MAX_QUEUED_BYTES = 1 << 30

_LOG = logging.getLogger("orca")


class FileWriter(FitListener):
    """Writes each file as it arrives.

    A file that cannot be written is queued in memory and tried again at each snapshot, so that
    training does not stop for it. The call fails only if the queue grows too large, or is not empty
    at the end.
    """

    def __init__(self, complete: Callable[[File], File] = lambda file: file) -> None:
        """`complete` adds to each file what only the driver has, such as the preprocessor."""
        self._complete = complete
        self._queue: deque[File] = deque()

    def on_file(self, file: File) -> None:
        self._queue.append(self._complete(file))
        if len(self._queue) == 1 and (error := self._write_queue()):
            _LOG.warning("A callback's file was not written, and orca will try again. %s", error)
        elif self._queued_bytes() > _MAX_QUEUED_BYTES:
            self._flush()

    def on_snapshot(self, snapshot: Snapshot) -> None:
        self._write_queue()

    def on_end(self) -> None:
        self._flush()

    def on_error(self, error: BaseException) -> None:
        if (failure := self._write_queue()) is not None:
            error.add_note(f"A callback's file was not written. {failure}")

    def _flush(self) -> None:
        if (error := self._write_queue()) is not None:
            raise error

    def _write_queue(self) -> CheckpointError | None:
        """Tries every queued file in order, and returns the first error."""
        errors: dict[str, CheckpointError] = {}  # by path
        for _ in range(len(self._queue)):
            file = self._queue.popleft()
            try:
                # A file waits behind a failed earlier version, which would later overwrite it.
                if file.path not in errors:
                    _write(file)
                    continue
            except CheckpointError as error:
                errors[file.path] = error
            self._queue.append(file)
        return next(iter(errors.values()), None)

    def _queued_bytes(self) -> int:
        return sum(len(part.content) for file in self._queue for part in (file, *file.companions))


def _write(file: File) -> None:
    if file.append:
        storage.append(file.path, file.content)
    else:
        storage.write_all({part.path: part.content for part in (file, *file.companions)})
