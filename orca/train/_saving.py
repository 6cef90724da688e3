"""Keeps the newest checkpoint of a run in the file that `checkpoint_path=` names."""

from __future__ import annotations

import hashlib
import logging
import time
from typing import Any

from learn.errors import CheckpointError, DamagedFileError
from learn.own_loop import contents_file
from learn.own_loop.contents import Contents
from orca.data import storage
from orca.learn._output_folder import check_folder

# After a write that was slow to fail, reports without a checkpoint leave the store alone for this
# many times as long. Otherwise a store that hangs would hold the driver up at every report.
_BACKOFF = 10
_QUICK_FAILURE_SECONDS = 0.5

_LOG = logging.getLogger("orca")


class CheckpointWriter:
    """Writes each checkpoint over the last. A failed write is remembered, and never raised."""

    def __init__(self, path: Any, start: Contents | None) -> None:
        self.file, self._start = storage.resolve(path), start
        if storage.is_folder(self.file):
            raise CheckpointError(
                f"checkpoint_path= names a file, and {self.file.redacted} is a folder."
            )
        check_folder(self.file.parent)
        self.failure: CheckpointError | None = None  # why the newest checkpoint is not saved
        self._unsaved: bytes | None = None
        self._retry_at = 0.0
        self._may_replace = False

    def write(self, contents: Contents) -> None:
        self._unsaved = contents_file.pack(contents)
        self.flush()

    def retry(self) -> None:
        """Tries a failed write again, unless the store has just been slow to refuse it."""
        if time.monotonic() >= self._retry_at:
            self.flush()

    def flush(self) -> None:
        if self._unsaved is None:
            return
        began = time.monotonic()
        try:
            if not self._may_replace:
                self._keep_unfinished_run()
                self._may_replace = True
            storage.write(self.file, self._unsaved)
        except CheckpointError as error:
            if self.failure is None:
                _LOG.warning("A checkpoint was not saved, and is tried again later. %s", error)
            self.failure, took = error, time.monotonic() - began
            if took > _QUICK_FAILURE_SECONDS:
                self._retry_at = time.monotonic() + _BACKOFF * took
        else:
            self._unsaved, self.failure = None, None

    def _keep_unfinished_run(self) -> None:
        """Copies the file to another name if it holds the checkpoint of another unfinished run."""
        if not storage.is_file(self.file):
            return
        try:
            content = storage.read(self.file)
            # Unpacking runs no code. Only looking a value up would.
            found = contents_file.unpack(content, self.file.redacted, trusted=True)
        except DamagedFileError:  # Any other failure, such as a timeout, says nothing of the file.
            return
        if found.finished or found == self._start:
            return
        stem, suffix = self.file.name.removesuffix(self.file.suffix), self.file.suffix
        digest = hashlib.sha256(content).hexdigest()[:8]
        kept = self.file.parent / f"{stem}.unfinished-{digest}{suffix}"
        storage.write(kept, content)
        _LOG.warning(
            "%s held the checkpoint of a run that has not finished. That checkpoint is now at %s.",
            self.file.redacted,
            kept.redacted,
        )
