"""Runs child processes that write to a log, have a time limit, and never outlive the command."""

import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from orca._horovod_install.errors import InstallError

POLL_SECONDS = 0.1
_EXCERPT_LINES = 25
_FIRST_ERROR = re.compile(r"CMake Error|: (fatal )?error\b|^ERROR: ")


@contextmanager
def child_process(
    command: Sequence[str], log: Path, env: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs `command` in a process group of its own, and kills the whole group on exit."""
    with log.open("ab") as output:
        output.write(os.fsencode(f"$ {shlex.join(command)}\n"))
        output.flush()
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=env,
            process_group=0,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait(timeout=60)


def run_logged(
    step: str,
    command: Sequence[str],
    log: Path,
    *,
    remedy: str,
    env: Mapping[str, str] | None = None,
    on_output: Callable[[str], None] = lambda text: None,
    silence_limit: float = 1800,
) -> None:
    """Runs `command` to its end. Raises InstallError if it fails, or is silent for too long.

    `on_output` gets the new output at each poll, which is often empty.
    """
    log.touch()
    start = log.stat().st_size
    with log.open(errors="replace") as reader, child_process(command, log, env) as process:
        reader.seek(start)
        last_output_at = time.monotonic()
        while process.poll() is None:
            time.sleep(POLL_SECONDS)
            on_output(text := reader.read())
            if text:
                last_output_at = time.monotonic()
            elif time.monotonic() - last_output_at > silence_limit:
                cause = f"{step} printed nothing for {silence_limit:g} s and was stopped"
                raise error_with_log(cause, log, remedy, start)
    if process.returncode:
        raise error_with_log(f"{step} failed with status {process.returncode}", log, remedy, start)


def error_with_log(cause: str, log: Path, remedy: str, start: int = 0) -> InstallError:
    """Returns an error that quotes the log from its first error, which pip's traceback buries."""
    lines = log.read_bytes()[start:].decode(errors="replace").splitlines()
    errors = (number for number, line in enumerate(lines) if _FIRST_ERROR.search(line))
    first = max(0, min(next(errors, len(lines)) - 3, len(lines) - _EXCERPT_LINES))
    # A compiler's command line runs to thousands of characters.
    excerpt = "\n".join(f"  | {line[:300]}" for line in lines[first : first + _EXCERPT_LINES])
    return InstallError(f"{cause}:\n{excerpt}\nThe full log is {log}\n{remedy}")
