"""Lists, reads, writes and prunes the checkpoints in a model_dir."""

from __future__ import annotations

import logging
import re
import threading
from dataclasses import dataclass

from learn.errors import CheckpointError
from orca.data import storage
from orca.data.storage import Location
from orca.learn._recovery.checkpoint_file import SavedRun, StateFormat, pack, unpack
from orca.learn._recovery.identity import Run

KEPT = 3
# The files of format 1 name no run, so they count as one, with this id.
FORMAT_1_RUN = "00000000"

_NAME = re.compile(r"(\d{8,})(?:-([0-9a-f]{16})-([0-9a-f]{8})(-finished)?)?\.ckpt")
_LOG = logging.getLogger("orca")


@dataclass(frozen=True, kw_only=True)
class CheckpointFile:
    """What a checkpoint's name says, which is enough to prune without reading the file."""

    location: Location
    number: int
    identity_key: str | None  # None in format 1
    run_id: str
    is_finished: bool


class CheckpointFolder:
    """Writes in the background, so that a slow or failing store never holds up training."""

    def __init__(self, model_dir: Location, states: StateFormat) -> None:
        self.location, self._states = model_dir / "checkpoints", states
        self._lock = threading.Lock()
        self._waiting: dict[str, tuple[Run, SavedRun]] = {}
        self._writer: threading.Thread | None = None
        self._is_swept = False
        self._unwritten: tuple[Run, SavedRun] | None = None
        self.failure: str | None = None  # why the last write failed, if it did

    def files(self) -> list[CheckpointFile]:
        """Returns the checkpoints, newest first."""
        entries = storage.entries(self.location) if storage.is_folder(self.location) else []
        files = [
            CheckpointFile(
                location=entry.location,
                number=int(name[1]),
                identity_key=name[2],
                run_id=name[3] or FORMAT_1_RUN,
                is_finished=bool(name[4]),
            )
            for entry in entries
            if (name := _NAME.fullmatch(entry.location.name))
        ]
        return sorted(files, key=lambda file: file.number, reverse=True)

    def read(self, file: CheckpointFile) -> SavedRun:
        return unpack(storage.read(file.location), file.location.redacted, self._states)

    def write_soon(self, run: Run, point: SavedRun) -> None:
        """Queues the checkpoint in place of any older one of its run that still waits."""
        with self._lock:
            self._waiting[run.id] = run, point
            if self._writer is None:
                self._writer = threading.Thread(target=self._work, name="orca-ckpt", daemon=True)
                self._writer.start()

    def wait(self, seconds: float) -> bool:
        """Waits for the queued writes, and returns whether they have all been tried."""
        if (writer := self._writer) is not None:
            writer.join(seconds)
        return self._writer is None

    def flush(self, seconds: float) -> None:
        """Waits for the queued writes, tries a failed last one again, and raises if it fails."""
        if self.wait(seconds) and self._unwritten is not None:
            self.write_soon(*self._unwritten)
            self.wait(seconds)
        if self._writer is not None:
            raise CheckpointError(
                f"Writing a checkpoint to {self.location.redacted} has taken over {seconds:g} s. "
                "Check the store, or pass a larger timeout=."
            )
        if self.failure is not None:
            raise CheckpointError(self.failure)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._writer = None
                    return
                run, point = self._waiting.pop(next(iter(self._waiting)))
            try:
                self._write(run, point)
            except Exception as error:
                if str(error) != self.failure:
                    _LOG.warning("A checkpoint was not written, and is tried again. %s", error)
                self._unwritten, self.failure = (run, point), str(error)
            else:
                self._unwritten = self.failure = None
                self._prune()

    def _write(self, run: Run, point: SavedRun) -> None:
        number = max((file.number for file in self.files()), default=0) + 1
        ending = "-finished" if point.is_finished else ""
        name = f"{number:08}-{run.identity.key}-{run.id}{ending}.ckpt"
        storage.write(self.location / name, pack(point, self._states))

    def _prune(self) -> None:
        """Keeps the newest few checkpoints, and the newest of every unfinished run."""
        try:
            files = self.files()
            newest = {file.run_id: file for file in reversed(files)}
            for file in reversed(files[KEPT:]):
                if file.is_finished or file is not newest[file.run_id]:
                    storage.remove(file.location)
            if not self._is_swept:
                self._is_swept = True
                storage.remove_temporary_files(self.location)
        except Exception as error:  # nothing is lost, and the next write prunes again
            _LOG.warning("Old checkpoints were not removed. %s", error)
