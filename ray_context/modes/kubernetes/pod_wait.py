"""Waits for the executors' pods, and asks Kubernetes why one does not start. Spark cannot tell."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from py4j.protocol import Py4JError
from pyspark import SparkContext

from ray_context.errors import ContextError, ResourceError
from ray_context.modes.kubernetes import api
from ray_context.modes.kubernetes.api import Pod, Pods
from ray_context.settings import Settings
from ray_context.spark import executors

_POLL_SECONDS = 1.0
_STARTING_REASONS = ("ContainerCreating", "PodInitializing")
_LOG_ADVICE = (
    "To keep a failed pod for `kubectl logs`, set spark.kubernetes.executor.deleteOnTermination="
    "false. The image must have Spark's entry point, and the pod must reach the driver."
)


def wait_for_executors(sc: SparkContext, settings: Settings) -> None:
    conf = dict(sc.getConf().getAll())
    requested = executors.requested_count(conf) or 1
    count, seconds = min(requested, settings.nodes or requested), settings.cluster.start_timeout
    with api.pods(conf) as pods, _PodMonitor(pods, sc.applicationId).running() as monitor:
        try:
            executors.wait_for(sc, count, seconds)
        except ResourceError as error:
            raise ResourceError(f"{error}\n{monitor.report()}") from None
        except (ContextError, Py4JError, OSError):
            # Past spark.executor.maxNumFailures, Spark ends its JVM.
            raise ContextError(
                f"Spark gave up before its executors had started. {monitor.report()} {_LOG_ADVICE}"
            ) from None


def problems(pod: Pod) -> Iterator[tuple[str, str]]:
    """Yields what keeps a pod from running: Kubernetes's `reason`, and a sentence about it."""
    status = pod.get("status", {})
    for condition in status.get("conditions", ()):
        if (condition["type"], condition["status"]) == ("PodScheduled", "False"):
            yield _problem(condition, "Ask for less by lowering num_nodes, cores or memory.")
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        waiting, terminated = (container.get("state", {}).get(k) for k in ("waiting", "terminated"))
        if waiting and waiting.get("reason") not in (None, *_STARTING_REASONS):
            remedy = "Check container_image and spark.kubernetes.container.image.pullSecrets."
            yield _problem(waiting, remedy if "Image" in waiting["reason"] else "")
        if terminated and terminated["exitCode"]:
            yield _problem({"message": f"exit status {terminated['exitCode']}", **terminated}, "")


def _problem(state: dict[str, str], remedy: str) -> tuple[str, str]:
    reason = state.get("reason", "Unknown")
    return reason, f"{reason} ({state.get('message', 'no message')}). {remedy}".strip()


class _PodMonitor:
    """Polls the pods and remembers their problems, since Spark deletes a failed pod at once."""

    def __init__(self, pods: Pods, application: str) -> None:
        self._pods, self._application = pods, application
        self._phases: dict[str, str] = {}
        self._problems: dict[str, str] = {}

    @contextmanager
    def running(self) -> Iterator[_PodMonitor]:
        done = threading.Event()

        def poll_until_done() -> None:
            while not done.wait(_POLL_SECONDS):
                with suppress(ContextError, Py4JError, OSError):
                    self._poll()

        thread = threading.Thread(target=poll_until_done, name="orca-pods", daemon=True)
        thread.start()
        try:
            yield self
        finally:
            done.set()
            thread.join(_POLL_SECONDS)

    def _poll(self) -> None:
        for pod in self._pods.executors(self._application):
            name, phase = pod["metadata"]["name"], pod.get("status", {}).get("phase", "Pending")
            self._phases = {**self._phases, name: phase}
            for reason, text in problems(pod):
                if reason not in self._problems:
                    print(f"orca: Waiting for the pod {name}: {text}", file=sys.stderr, flush=True)
                self._problems = {**self._problems, reason: f"{name}: {text}"}

    def report(self) -> str:
        if self._problems:
            return "Kubernetes said of " + " And of ".join(self._problems.values())
        if self._phases:
            latest = [f"{name} was {phase}" for name, phase in self._phases.items()][-3:]
            return f"When last seen, {', '.join(latest)}. See `kubectl get events`."
        return (
            "No pod was seen. Check `kubectl auth can-i create pods` and the namespace's quota. "
            "With OrcaContext.log_output = True, Spark prints the refusal."
        )
