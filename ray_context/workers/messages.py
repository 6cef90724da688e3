"""What a worker sends to the driver, besides what the hosted code sends itself."""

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
# What the user's own collectives say, in Horovod and in Gloo, when another worker has gone.
_PEER_HAS_GONE = re.compile(r"Horovod has been shut down|gloo/transport/")


@dataclass(frozen=True)
class OutputLine:
    stream: str  # "stdout" or "stderr"
    line: str


@dataclass(frozen=True)
class WarningReport:
    category: type[Warning]
    text: str


@dataclass(frozen=True)
class ReturnValue:
    value: Any


@dataclass(frozen=True)
class ErrorReport:
    summary: str
    trace: str
    # Pickled apart, so that an exception which cannot be rebuilt does not take the report with it.
    pickled: bytes | None
    caused_by_peer: bool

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
            caused_by_peer=bool(getattr(error, "caused_by_peer", _PEER_HAS_GONE.search(summary))),
        )

    def to_error(self, rank: int) -> WorkerError:
        trace = _FRAME_WITHOUT_SOURCE.sub(_with_source, self.trace)
        error = WorkerError(f"The worker of rank {rank} raised {self.summary}\n\n{trace}", rank)
        if self.pickled is not None:
            with contextlib.suppress(Exception):
                error.__cause__ = cloudpickle.loads(self.pickled)
        return error


def _with_source(frame: re.Match[str]) -> str:
    """The text of a notebook's cells is known to the driver alone."""
    line = linecache.getline(frame[1], int(frame[2])).strip()
    return f"{frame[0]}    {line}\n" if line else frame[0]
