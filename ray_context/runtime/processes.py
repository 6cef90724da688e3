"""Lets Spark or Ray start their processes, and takes back what that does to the driver."""

from __future__ import annotations

import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ray_context.errors import ContextError
from ray_context.runtime import watchdog

_TAIL_LINES = 20
MARK_PREFIX = "ORCA_LAUNCH_"
_LONGEST_TEMP = 16


def short_temp_folder() -> str:
    """Ray keeps sockets under its temporary folder, and a socket's path holds 107 bytes."""
    folder = tempfile.gettempdir()
    return folder if len(os.fsencode(folder)) <= _LONGEST_TEMP else "/tmp"


def private_folder(parent: Path) -> Path:
    """Gives a folder in `parent` that only this user can enter, and makes it if it is missing."""
    folder = parent.expanduser().absolute() / f"ray-{os.getuid()}"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise ContextError(
            f"{folder} is a link or belongs to another user, so Ray cannot keep your rows private "
            "there. Remove it, or set RAY_TMPDIR or object-spilling-directory to another folder."
        )
    folder.chmod(0o700)
    return folder


class ChildProcesses:
    """Owns every process started inside `starting`. They end at `close`, or with the driver."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="orca-", dir=short_temp_folder()))
        self._log = self.folder / "output.log"
        self._mark = f"{MARK_PREFIX}{uuid.uuid4().hex}"
        self._undo = ExitStack()
        self._spared = False
        self.timed_out = False
        # In its own session, so that a signal to the driver's process group misses it.
        self._watchdog = subprocess.Popen(
            [sys.executable, "-P", watchdog.__file__, str(os.getpid()), self._mark, self.folder],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @contextmanager
    def starting(self, env: Mapping[str, str], *, quiet: bool = False) -> Iterator[None]:
        """Processes started in here inherit `env`, and if `quiet` print to a file for good."""
        found = dict(os.environ)
        handler = signal.getsignal(signal.SIGINT)
        # Without SPT_NOENV, Ray writes its process titles over the environment, mark included.
        lent = {**env, self._mark: "1", "SPT_NOENV": "1"}
        os.environ.update(lent)
        try:
            with ExitStack() as stack:
                if quiet:
                    stack.enter_context(_output_to(self._log))
                yield
        finally:
            for name in lent:
                _set_variable(name, found.get(name))
            for name, value in os.environ.items() - found.items():
                self._undo.callback(_restore_variable, name, value, found.get(name))
            self._undo.callback(_restore_handler, signal.getsignal(signal.SIGINT), handler)

    @contextmanager
    def ending_after(self, seconds: float | None) -> Iterator[None]:
        """Kills the processes if the block lasts that long, which frees a call waiting on one."""

        def end() -> None:
            self.timed_out = True
            watchdog.end_marked(self._mark)

        timer = threading.Timer(seconds or 0, end)
        timer.daemon = True
        if seconds is not None:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def last_output(self) -> str:
        with suppress(FileNotFoundError):
            return "\n".join(self._log.read_text(errors="replace").splitlines()[-_TAIL_LINES:])
        return ""

    def spare(self) -> None:
        """Leaves the processes running at `close`: the user has built on them."""
        self._spared = True

    def close(self) -> None:
        if not self._spared:
            watchdog.end_marked(self._mark)
            self._undo.close()
        self._watchdog.kill()
        self._watchdog.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def _output_to(path: Path) -> Iterator[None]:
    # By descriptor, because raydp gives no way to choose the streams of the JVM that it starts.
    with ExitStack() as stack, path.open("ab") as log:
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            if stream is not None:
                stream.flush()
            original = os.dup(descriptor)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, descriptor)
            os.dup2(log.fileno(), descriptor)
        yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _restore_variable(name: str, theirs: str, original: str | None) -> None:
    if os.environ.get(name) == theirs:
        _set_variable(name, original)


def _restore_handler(theirs: object, original: signal._HANDLER) -> None:
    # pyspark's handler for Ctrl-C raises AttributeError once its context has stopped.
    in_main = threading.current_thread() is threading.main_thread()
    if in_main and original is not None and signal.getsignal(signal.SIGINT) is theirs:
        signal.signal(signal.SIGINT, original)
