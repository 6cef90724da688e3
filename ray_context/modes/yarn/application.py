"""Tracks and kills one YARN application.

The application is found by a tag, because Spark may fail before it has told us the id.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from py4j.protocol import Py4JJavaError

from ray_context.errors import ContextError
from ray_context.modes.yarn.hadoop import Hadoop

_T = TypeVar("_T")
_COMMON_TAG = "orca"
_WAITING_STATES = ("NEW", "NEW_SAVING", "SUBMITTED", "ACCEPTED")
_LIVE_STATES = (*_WAITING_STATES, "RUNNING")
_DIAGNOSTIC_CHARACTERS = 3000
_FINISH_SECONDS = 20.0


@dataclass(frozen=True)
class Report:
    """The state of an application, as the ResourceManager reports it."""

    id: str
    state: str
    outcome: str  # such as SUCCEEDED or KILLED
    queue: str
    url: str
    diagnostics: str

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING_STATES

    @property
    def is_finished(self) -> bool:
        return self.state not in _LIVE_STATES

    def explanation(self) -> str:
        diagnostics = f" YARN says: {self.diagnostics}" if self.diagnostics else ""
        if self.is_waiting:
            return (
                f"{self.id} was still waiting in the queue {self.queue!r}. Choose a queue that "
                'has room with conf={"spark.yarn.queue": ...}, or raise '
                f"start_timeout.{diagnostics}"
            )
        state = self.outcome if self.is_finished else self.state
        return f"{self.id} is {state}.{diagnostics}\nIts logs: yarn logs -applicationId {self.id}"


class Application:
    """An application that Spark is about to submit with the settings from `conf`."""

    def __init__(self, hadoop: Hadoop) -> None:
        self.tag = f"{_COMMON_TAG}-{uuid.uuid4().hex}"
        self._hadoop = hadoop
        self._yarn = hadoop.jvm.org.apache.hadoop.yarn
        self._id: Any = None
        self._id_text: str | None = None
        self._grace_seconds = 0.0
        self._is_finished = False
        self._client = self._request(self._connect)

    def conf(self) -> dict[str, str]:
        """Returns the Spark setting that tags the application."""
        return self._hadoop.append_to_setting("spark.yarn.tags", _COMMON_TAG, self.tag)

    def largest_container(self) -> tuple[int, int]:
        """Returns the MiB and the cores of the largest container that YARN grants."""

        def largest() -> tuple[int, int]:
            # This only allocates an application id. Nothing is submitted.
            answer = self._client.createApplication().getNewApplicationResponse()
            maximum = answer.getMaximumResourceCapability()
            return maximum.getMemorySize(), maximum.getVirtualCores()

        return self._request(largest)

    def oldest_start(self) -> float:
        """Returns when the oldest live application of orca started, or now if there is none."""

        def starts() -> list[float]:
            records = self._yarn.api.records.YarnApplicationState
            live = self._hadoop.jvm.java.util.EnumSet.copyOf(
                [records.valueOf(s) for s in _LIVE_STATES]
            )
            reports = self._client.getApplications(None, live, {_COMMON_TAG})
            return [report.getStartTime() / 1000 for report in reports]

        return min([time.time(), *self._request(starts)])

    def report(self) -> Report | None:
        """Returns None if YARN does not know it, before its submission or after losing records."""
        return self._request(self._report)

    def allow_to_finish(self) -> None:
        """Makes `end` wait before it kills, which would record a clean stop as a failure."""
        self._grace_seconds = _FINISH_SECONDS

    def end(self) -> None:
        """Kills the application, unless it has finished. Raises if it may still be running."""
        deadline = time.monotonic() + self._grace_seconds
        try:
            while not self._is_finished and (report := self.report()) and not report.is_finished:
                if time.monotonic() >= deadline:
                    self._request(lambda: self._client.killApplication(self._id))
                    return
                time.sleep(0.2)
        except ContextError as error:
            if not self._grace_seconds:  # after a clean stop, it ends by itself
                name = self._id_text or f"ID, for the application tagged {self.tag}"
                raise ContextError(
                    f"The application could not be killed, and may still be running. When YARN "
                    f"answers again, run: yarn application -kill {name}\n{error}"
                ) from None

    def _connect(self) -> Any:
        client = self._yarn.client.api.YarnClient.createYarnClient()
        client.init(self._hadoop.configuration)
        client.start()
        return client

    def _report(self) -> Report | None:
        if self._id is None:
            tagged = self._client.getApplications(None, None, {self.tag})
            if not tagged:
                return None
            self._id = tagged[0].getApplicationId()
            self._id_text = self._id.toString()
        try:
            answer = self._client.getApplicationReport(self._id)
        except Py4JJavaError as error:
            if error.java_exception.getClass().getSimpleName() == "ApplicationNotFoundException":
                return None
            raise
        report = Report(
            id=self._id.toString(),
            state=answer.getYarnApplicationState().toString(),
            outcome=answer.getFinalApplicationStatus().toString(),
            queue=answer.getQueue(),
            url=answer.getTrackingUrl(),
            diagnostics=(answer.getDiagnostics() or "").strip()[:_DIAGNOSTIC_CHARACTERS],
        )
        self._is_finished = report.is_finished
        return report

    def _request(self, call: Callable[[], _T]) -> _T:
        return self._hadoop.request(
            call,
            "YARN's ResourceManager could not be asked",
            "Check that it runs, and that yarn-site.xml in HADOOP_CONF_DIR or hadoop_conf= has "
            "its address.",
        )
