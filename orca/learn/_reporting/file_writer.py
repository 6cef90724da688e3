"""Writes the files that callbacks send from the workers, such as a ModelCheckpoint's."""

import logging
from collections import deque

from learn.distributed.channel import File
from learn.errors import CheckpointError
from orca.data import storage

_MOST_WAITING_BYTES = 1 << 30

_LOG = logging.getLogger("orca")


class FileWriter:
    """Keeps a file that cannot be written in memory, so that training need not stop for it."""

    def __init__(self) -> None:
        self._waiting: deque[File] = deque()

    def write(self, file: File) -> None:
        self._waiting.append(file)
        if len(self._waiting) == 1 and (error := self.retry()):
            _LOG.warning("A callback's file was not written, and is tried again. %s", error)
        elif sum(len(part.content) for part in self._parts()) > _MOST_WAITING_BYTES:
            self.flush()

    def retry(self) -> CheckpointError | None:
        """Tries every waiting file in order, and returns the first error."""
        errors: dict[str, CheckpointError] = {}
        for _ in range(len(self._waiting)):
            file = self._waiting.popleft()
            try:
                if file.path not in errors:  # or an earlier version would later replace this one
                    _write(file)
                    continue
            except CheckpointError as error:
                errors[file.path] = error
            self._waiting.append(file)
        return next(iter(errors.values()), None)

    def flush(self) -> None:
        """Tries the waiting files once more, and raises if one of them still fails."""
        if (error := self.retry()) is not None:
            raise error

    def _parts(self) -> list[File]:
        return [part for file in self._waiting for part in (file, *file.companions)]


def _write(file: File) -> None:
    if file.append:
        storage.append(file.path, file.content)
    else:
        storage.write_all({part.path: part.content for part in (file, *file.companions)})
