"""One application at the ResourceManager. It is known by a tag, since Spark may die unheard."""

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
_FAMILY = "orca"
_WAITING = ("NEW", "NEW_SAVING", "SUBMITTED", "ACCEPTED")
_LIVE = (*_WAITING, "RUNNING")
_DIAGNOSTIC_CHARACTERS = 3000
_FINISH_SECONDS = 20.0


@dataclass(frozen=True)
class Report:
    id: str
    state: str
    outcome: str
    queue: str
    url: str
    diagnostics: str

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def is_over(self) -> bool:
        return self.state not in _LIVE

    def explanation(self) -> str:
        said = f" YARN says: {self.diagnostics}" if self.diagnostics else ""
        if self.is_waiting:
            return (
                f"{self.id} was still waiting in the queue {self.queue!r}. Choose one with room by "
                f'conf={{"spark.yarn.queue": ...}}, or raise start_timeout.{said}'
            )
        state = self.outcome if self.is_over else self.state
        return f"{self.id} is {state}.{said}\nIts logs: yarn logs -applicationId {self.id}"


class Application:
    def __init__(self, hadoop: Hadoop) -> None:
        self.tag = f"{_FAMILY}-{uuid.uuid4().hex}"
        self._hadoop = hadoop
        self._yarn = hadoop.jvm.org.apache.hadoop.yarn
        self._id: Any = None
        self._name: str | None = None
        self._patience = 0.0
        self._is_over = False
        self._client = self._ask(self._connect)

    def conf(self) -> dict[str, str]:
        return self._hadoop.listed("spark.yarn.tags", _FAMILY, self.tag)

    def largest_container(self) -> tuple[int, int]:
        """Its MiB and cores."""

        def largest() -> tuple[int, int]:
            # This only draws a number: nothing is submitted.
            answer = self._client.createApplication().getNewApplicationResponse()
            most = answer.getMaximumResourceCapability()
            return most.getMemorySize(), most.getVirtualCores()

        return self._ask(largest)

    def oldest_start(self) -> float:
        """When the oldest of orca's applications that still run began, or else now."""

        def starts() -> list[float]:
            records = self._yarn.api.records.YarnApplicationState
            live = self._hadoop.jvm.java.util.EnumSet.copyOf([records.valueOf(s) for s in _LIVE])
            found = self._client.getApplications(None, live, {_FAMILY})
            return [report.getStartTime() / 1000 for report in found]

        return min([time.time(), *self._ask(starts)])

    def report(self) -> Report | None:
        """None if YARN does not know it: before it is submitted, or after losing its records."""
        return self._ask(self._report)

    def allow_to_finish(self) -> None:
        """Makes `end` patient: after an orderly stop, a kill would put a failure on record."""
        self._patience = _FINISH_SECONDS

    def end(self) -> None:
        """Kills it, unless it is over. Raises if it may be left running."""
        deadline = time.monotonic() + self._patience
        try:
            while not self._is_over and (report := self.report()) and not report.is_over:
                if time.monotonic() >= deadline:
                    self._ask(lambda: self._client.killApplication(self._id))
                    return
                time.sleep(0.2)
        except ContextError as error:
            if not self._patience:  # after an orderly stop it ends by itself
                name = self._name or f"ID, for the application tagged {self.tag}"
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
            self._name = self._id.toString()
        try:
            found = self._client.getApplicationReport(self._id)
        except Py4JJavaError as error:
            if error.java_exception.getClass().getSimpleName() == "ApplicationNotFoundException":
                return None
            raise
        report = Report(
            id=self._id.toString(),
            state=found.getYarnApplicationState().toString(),
            outcome=found.getFinalApplicationStatus().toString(),
            queue=found.getQueue(),
            url=found.getTrackingUrl(),
            diagnostics=(found.getDiagnostics() or "").strip()[:_DIAGNOSTIC_CHARACTERS],
        )
        self._is_over = report.is_over
        return report

    def _ask(self, call: Callable[[], _T]) -> _T:
        return self._hadoop.ask(
            call,
            "YARN's ResourceManager could not be asked",
            "Check that it runs, and that yarn-site.xml in HADOOP_CONF_DIR or hadoop_conf= has "
            "its address.",
        )
