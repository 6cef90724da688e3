"""The cache folder that holds the wheel and the logs of one build target."""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from orca._horovod_install.errors import InstallError
from orca._horovod_install.target import Target


def default_cache_dir() -> Path:
    # The XDG specification says to ignore a relative path.
    configured = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (configured if configured.is_absolute() else Path.home() / ".cache") / "orca" / "horovod"


class CacheEntry:
    def __init__(self, cache_dir: Path, target: Target) -> None:
        self.folder = cache_dir.expanduser().absolute() / target.version
        environment = hashlib.sha256(os.fsencode(sys.prefix)).hexdigest()[:12]
        # This file exists once the wheel has passed the self-test in this environment.
        self.self_test_marker = self.folder / f"passed-{environment}"

    def wheel(self) -> Path | None:
        return next(self.folder.glob("*.whl"), None)

    def store(self, wheel: Path) -> Path:
        """Copies `wheel` into the cache atomically. The caller must hold the lock."""
        partial = self.folder / "wheel.partial"
        with wheel.open("rb") as source, partial.open("wb") as copy:
            shutil.copyfileobj(source, copy)
            copy.flush()
            os.fsync(copy.fileno())
        return partial.replace(self.folder / wheel.name)

    def new_log(self, step: str) -> Path:
        log = self.folder / f"{step}.log"
        log.write_bytes(b"")
        return log

    @contextmanager
    def locked(self, say: Callable[[str], None], timeout: float = 7200) -> Iterator[None]:
        """Locks the entry, so that a second command waits for this wheel and builds none."""
        lock = FileLock(self.folder / "lock")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=0)
            except Timeout:
                say(f"Waiting for another `orca install-horovod` that is using {self.folder}")
                lock.acquire(timeout=timeout)
        except OSError as error:  # includes filelock's Timeout
            raise InstallError(
                f"The cache cannot be used ({error}). Choose another folder with --cache-dir."
            ) from error
        try:
            yield
        finally:
            lock.release()
