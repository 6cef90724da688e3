"""Keeps the newest checkpoint of a run in the file that `checkpoint_path=` names."""

from __future__ import annotations

import hashlib
import logging
import time
from typing import Any

from learn.errors import CheckpointError, DamagedFileError
from learn.own_loop.checkpoint import CheckpointData, pack, unpack
from orca.data import storage
from orca.learn._output_folder import check_folder

# After a write that was slow to fail, reports without a checkpoint leave the store alone for this
# many times as long. Otherwise a store that hangs would hold the driver up at every report.
_BACKOFF = 10
_QUICK_FAILURE_SECONDS = 0.5

_LOG = logging.getLogger("orca")


class CheckpointWriter:
    """Writes each checkpoint over the one before. A failed write is remembered, and never raised.

    `resumed` is the checkpoint from which the run starts, which the file may already hold.
    """

    def __init__(self, path: Any, resumed: CheckpointData | None) -> None:
        self.file, self._resumed = storage.resolve(path), resumed
        if storage.is_folder(self.file):
            raise CheckpointError(
                f"checkpoint_path= must name a file, and {self.file.redacted} is a folder. Add a "
                "file name, such as last.ckpt."
            )
        check_folder(self.file.parent)
        self.failure: CheckpointError | None = None  # why the newest checkpoint is not saved
        self._unsaved: bytes | None = None
        self._retry_at = 0.0
        self._may_replace = False

    def write(self, checkpoint: CheckpointData) -> None:
        self._unsaved = pack(checkpoint)
        self.flush()

    def retry(self) -> None:
        """Tries a failed write again, unless the store has just been slow to refuse it."""
        if time.monotonic() >= self._retry_at:
            self.flush()

    def flush(self) -> None:
        """Writes the newest checkpoint if it is not saved yet."""
        if self._unsaved is None:
            return
        started_at = time.monotonic()
        try:
            if not self._may_replace:
                self._back_up_unfinished_run()
                self._may_replace = True
            storage.write(self.file, self._unsaved)
        except CheckpointError as error:
            if self.failure is None:
                _LOG.warning("A checkpoint was not saved, and is tried again later. %s", error)
            self.failure, took = error, time.monotonic() - started_at
            if took > _QUICK_FAILURE_SECONDS:
                self._retry_at = time.monotonic() + _BACKOFF * took
        else:
            self._unsaved, self.failure = None, None

    def _back_up_unfinished_run(self) -> None:
        """Copies the file to another name if it holds the checkpoint of another unfinished run."""
        if not storage.is_file(self.file):
            return
        try:
            content = storage.read(self.file)
            # Unpacking runs no code from the file. Only decoding a value would.
            found = unpack(content, self.file.redacted, trusted=True)
        except DamagedFileError:  # Any other failure, such as a timeout, says nothing of the file.
            return
        if found.finished or found == self._resumed:
            return
        stem, suffix = self.file.name.removesuffix(self.file.suffix), self.file.suffix
        digest = hashlib.sha256(content).hexdigest()[:8]
        backup = self.file.parent / f"{stem}.unfinished-{digest}{suffix}"
        storage.write(backup, content)
        _LOG.warning(
            "%s held the checkpoint of a run that has not finished. That checkpoint is now at %s.",
            self.file.redacted,
            backup.redacted,
        )
