"""The messages that every worker sends to the driver, in addition to those of its function."""

from __future__ import annotations

import contextlib
import linecache
import re
import traceback
from dataclasses import dataclass
from typing import Any

import cloudpickle

from ray_context.errors import WorkerError

_FRAME_WITHOUT_SOURCE = re.compile(r'^  File "(.+)", line (\d+), in .*\n(?!    )', re.MULTILINE)
# Matches the errors that Horovod's and Gloo's collectives raise when another worker has gone.
_PEER_LOST = re.compile(r"Horovod has been shut down|gloo/transport/")


@dataclass(frozen=True)
class OutputLine:
    """One line that the worker printed."""

    stream: str  # "stdout" or "stderr"
    line: str


@dataclass(frozen=True)
class WarningReport:
    """A warning that was raised in the worker, to be raised again on the driver."""

    category: type[Warning]
    text: str


@dataclass(frozen=True)
class ReturnValue:
    """The result of a function that has returned."""

    value: Any


@dataclass(frozen=True)
class ErrorReport:
    """The exception of a function that has raised."""

    summary: str
    trace: str
    # The exception is pickled separately, so that the report arrives even if unpickling it fails.
    pickled: bytes | None
    caused_by_peer: bool  # it only follows from another worker's failure

    @staticmethod
    def of(error: BaseException) -> ErrorReport:
        pickled = None
        with contextlib.suppress(Exception):
            pickled = cloudpickle.dumps(error)
        summary = "".join(traceback.format_exception_only(error)).strip()
        return ErrorReport(
            summary=summary,
            trace="".join(traceback.format_exception(error)),
            pickled=pickled,
            caused_by_peer=bool(getattr(error, "caused_by_peer", _PEER_LOST.search(summary))),
        )

    def to_error(self, rank: int) -> WorkerError:
        trace = _FRAME_WITHOUT_SOURCE.sub(_with_source, self.trace)
        error = WorkerError(f"The worker of rank {rank} raised {self.summary}\n\n{trace}", rank)
        if self.pickled is not None:
            with contextlib.suppress(Exception):
                error.__cause__ = cloudpickle.loads(self.pickled)
        return error


def _with_source(frame: re.Match[str]) -> str:
    """Adds the source line to a traceback frame. Only the driver has the text of notebook cells."""
    line = linecache.getline(frame[1], int(frame[2])).strip()
    return f"{frame[0]}    {line}\n" if line else frame[0]
