"""Waits for the executors' pods. Why one does not come is known to Kubernetes, and not to Spark."""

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
_ON_THE_WAY = ("ContainerCreating", "PodInitializing")
_READ_THE_LOG = (
    "To keep a failed pod for `kubectl logs`, set spark.kubernetes.executor.deleteOnTermination="
    "false. The image must have Spark's entry point, and the pod must reach the driver."
)


def await_executors(sc: SparkContext, settings: Settings) -> None:
    conf = dict(sc.getConf().getAll())
    promised = executors.requested_count(conf) or 1
    count, seconds = min(promised, settings.nodes or promised), settings.cluster.start_timeout
    with api.pods(conf) as pods, _Observer(pods, sc.applicationId).running() as seen:
        try:
            executors.wait_for(sc, count, seconds)
        except ResourceError as error:
            raise ResourceError(f"{error}\n{seen.report()}") from None
        except (ContextError, Py4JError, OSError):
            # Past spark.executor.maxNumFailures, Spark ends its JVM.
            raise ContextError(
                f"Spark gave up before its executors came. {seen.report()} {_READ_THE_LOG}"
            ) from None


def troubles(pod: Pod) -> Iterator[tuple[str, str]]:
    """What keeps a pod from running: Kubernetes's word for it, and a sentence."""
    status = pod.get("status", {})
    for condition in status.get("conditions", ()):
        if (condition["type"], condition["status"]) == ("PodScheduled", "False"):
            yield _trouble(condition, "Ask for less with num_nodes, cores and memory.")
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        waiting, ended = (container.get("state", {}).get(k) for k in ("waiting", "terminated"))
        if waiting and waiting.get("reason") not in (None, *_ON_THE_WAY):
            remedy = "Check container_image and spark.kubernetes.container.image.pullSecrets."
            yield _trouble(waiting, remedy if "Image" in waiting["reason"] else "")
        if ended and ended["exitCode"]:
            yield _trouble({"message": f"exit status {ended['exitCode']}", **ended}, "")


def _trouble(state: dict[str, str], remedy: str) -> tuple[str, str]:
    reason = state.get("reason", "Unknown")
    return reason, f"{reason} ({state.get('message', 'no message')}). {remedy}".strip()


class _Observer:
    """Keeps looking, since Spark deletes a failed pod within a second."""

    def __init__(self, pods: Pods, application: str) -> None:
        self._pods, self._application = pods, application
        self._phases: dict[str, str] = {}
        self._troubles: dict[str, str] = {}

    @contextmanager
    def running(self) -> Iterator[_Observer]:
        done = threading.Event()

        def observe() -> None:
            while not done.wait(_POLL_SECONDS):
                with suppress(ContextError, Py4JError, OSError):
                    self._look()

        thread = threading.Thread(target=observe, name="orca-pods", daemon=True)
        thread.start()
        try:
            yield self
        finally:
            done.set()
            thread.join(_POLL_SECONDS)

    def _look(self) -> None:
        for pod in self._pods.executors(self._application):
            name, phase = pod["metadata"]["name"], pod.get("status", {}).get("phase", "Pending")
            self._phases = {**self._phases, name: phase}
            for reason, text in troubles(pod):
                if reason not in self._troubles:
                    print(f"orca: Waiting for the pod {name}: {text}", file=sys.stderr, flush=True)
                self._troubles = {**self._troubles, reason: f"{name}: {text}"}

    def report(self) -> str:
        if self._troubles:
            return "Kubernetes said of " + " And of ".join(self._troubles.values())
        if self._phases:
            latest = [f"{name} was {phase}" for name, phase in self._phases.items()][-3:]
            return f"When last seen, {', '.join(latest)}. See `kubectl get events`."
        return (
            "No pod was seen. Check `kubectl auth can-i create pods` and the namespace's quota. "
            "With OrcaContext.log_output = True, Spark prints the refusal."
        )
