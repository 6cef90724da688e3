"""The checkpoints in a model_dir: written in the background, and read back newest first."""

from __future__ import annotations

import logging
import re
import threading
import warnings

from learn.errors import CheckpointError
from orca.data import storage
from orca.data.storage import Location
from orca.learn._recovery.checkpoint_file import DamageError, ResumePoint, StateFormat, pack, unpack

KEPT = 3

_NAME = re.compile(r"\d{8,}\.ckpt")
_LOG = logging.getLogger("orca")


class CheckpointFolder:
    def __init__(self, model_dir: Location, states: StateFormat) -> None:
        self._folder, self._states = model_dir / "checkpoints", states
        self._lock = threading.Lock()
        self._waiting: ResumePoint | None = None
        self._writer: threading.Thread | None = None
        self._is_swept = False
        self._last_failure: str | None = None

    def newest(self) -> ResumePoint | None:
        """The newest that is whole. None if there are none at all."""
        damages = []
        for file in reversed(self._files()):
            try:
                trail = unpack(_read(file), file.shown, self._states)
            except DamageError as damage:
                damages.append(str(damage))
                continue
            if damages:
                warnings.warn(f"{'; '.join(damages)}. Resuming from {file.shown}.", stacklevel=4)
            return trail
        if damages:
            raise CheckpointError(
                f"No checkpoint can be resumed: {'; '.join(damages)}. Restore one, or leave out "
                "resume=True to start afresh."
            )
        return None

    def write_soon(self, trail: ResumePoint) -> None:
        """In place of any that still waits, so a slow store never holds up training."""
        with self._lock:
            self._waiting = trail
            if self._writer is None:
                self._writer = threading.Thread(target=self._work, name="orca-ckpt", daemon=True)
                self._writer.start()

    def wait(self, seconds: float) -> bool:
        """Whether all is written."""
        if (writer := self._writer) is not None:
            writer.join(seconds)
        return self._writer is None

    def flush(self, seconds: float) -> None:
        if not self.wait(seconds):
            raise CheckpointError(
                f"Writing a checkpoint to {self._folder.shown} has taken over {seconds:g} s. The "
                "estimator has the model. Check the store, or pass a larger timeout=."
            )

    def _work(self) -> None:
        while True:
            with self._lock:
                trail, self._waiting = self._waiting, None
                if trail is None:
                    self._writer = None
                    return
            try:
                self._write(trail)
            except Exception as error:  # the next may succeed, and training is worth more
                if str(error) != self._last_failure:
                    _LOG.warning("A checkpoint was not written. %s", error)
                self._last_failure = str(error)
            else:
                self._last_failure = None

    def _write(self, trail: ResumePoint) -> None:
        older = self._files()
        number = _number(older[-1]) + 1 if older else 1
        storage.write(self._folder / f"{number:08}.ckpt", pack(trail, self._states))
        for file in older[: 1 - KEPT]:
            storage.remove(file)
        if not self._is_swept:
            self._is_swept = True
            storage.sweep(self._folder)

    def _files(self) -> list[Location]:
        """Oldest first."""
        entries = storage.entries(self._folder) if storage.is_folder(self._folder) else []
        files = (entry.location for entry in entries if _NAME.fullmatch(entry.location.name))
        return sorted(files, key=_number)


def _read(file: Location) -> bytes:
    try:
        return storage.read(file)
    except CheckpointError as error:  # which is how HDFS reports a damaged block
        raise DamageError(str(error).rstrip(". ")) from None


def _number(file: Location) -> int:
    return int(file.name.partition(".")[0])
