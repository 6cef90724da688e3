"""A Spark application's executors: how many there are, and a way to run something on each."""

from __future__ import annotations

import math
import re
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from py4j.protocol import Py4JError, Py4JJavaError
from pyspark import RDD, InheritableThread, SparkContext, StorageLevel, cloudpickle

from ray_context.environment import comparison
from ray_context.errors import ContextError, ResourceError
from ray_context.spark import probe, session

cloudpickle.register_pickle_by_value(probe)

_POLL_SECONDS = 0.2
_SETTLE_SECONDS = 3.0  # without a new executor, where nothing says how many will come
_ENDED = (
    "The Spark application has ended, as it does when its executors keep failing. Its log says "
    "why: set OrcaContext.log_output = True, or see the cluster's web page. Call "
    "stop_orca_context() before starting another."
)
_T = TypeVar("_T")


@dataclass(frozen=True)
class Executor:
    id: str
    host: str
    cores: int
    is_excluded: bool  # Spark gives it no tasks for now
    gpus: tuple[str, ...] | None = None  # their addresses, where Spark has assigned any


class Visit(NamedTuple):
    result: Any
    rdd: RDD[Any]  # whose task it was
    partition: int


def list_live(sc: SparkContext) -> list[Executor]:
    """Oldest first, and the excluded last. pyspark's status tracker does not give their ids."""
    try:
        listed = sc._jsc.sc().statusStore().executorList(True)
        found = [
            Executor(s.id(), _host(s.hostPort()), s.totalCores(), s.isExcluded(), _gpus(s))
            for s in map(listed.apply, range(listed.size()))
        ]
        if not sc._jsc.sc().isStopped():
            return sorted((e for e in found if e.id != "driver" and e.cores), key=_preference)
    except (Py4JError, OSError) as error:
        raise ContextError(_ENDED) from error
    raise ContextError(_ENDED)


def _gpus(summary: Any) -> tuple[str, ...] | None:
    found = summary.resources().get("gpu")
    return None if found.isEmpty() else tuple(found.get().addresses())


def _host(address: str) -> str:
    """An executor that has only just come has no port yet."""
    return re.sub(r":\d+$", "", address)


def _preference(executor: Executor) -> tuple[bool, int]:
    return executor.is_excluded, int(executor.id)


def is_dynamic(conf: Mapping[str, str]) -> bool:
    return conf.get("spark.dynamicAllocation.enabled", "").strip().lower() == "true"


def requested_count(conf: Mapping[str, str]) -> int | None:
    """How many executors Spark's settings ask for, where they say."""
    instances = int(conf.get("spark.executor.instances", 0))
    if is_dynamic(conf):
        keys = ("minExecutors", "initialExecutors")
        return max(1, instances, *(int(conf.get(f"spark.dynamicAllocation.{k}", 0)) for k in keys))
    if conf.get("spark.master", "").startswith(("yarn", "k8s:")):
        return instances or 2
    # The standalone manager goes by cores alone.
    if "spark.cores.max" in conf and "spark.executor.cores" in conf:
        return int(conf["spark.cores.max"]) // int(conf["spark.executor.cores"]) or None
    return None


def max_count(conf: Mapping[str, str]) -> int | None:
    """How many executors Spark's settings allow, where they say."""
    if not is_dynamic(conf):
        return requested_count(conf)
    return int(conf.get("spark.dynamicAllocation.maxExecutors", 0)) or None


def wait_for(sc: SparkContext, count: int | None, seconds: float) -> list[Executor]:
    """Waits for `count` executors, or with None for all that come together."""
    conf = dict(sc.getConf().getAll())
    deadline, found, changed = time.monotonic() + seconds, list_live(sc), time.monotonic()
    with ExitStack() as stack:
        if count is not None and len(found) < count and is_dynamic(conf):
            # Dynamic allocation adds executors only for tasks that are waiting.
            slots = count * _slots(sc, int(conf.get("spark.executor.cores", 1)))
            ratio = float(conf.get("spark.dynamicAllocation.executorAllocationRatio", 1))
            tasks = math.ceil(slots / ratio)
            waiting = sc.parallelize([seconds] * tasks, tasks).map(time.sleep)
            stack.enter_context(_job(sc, waiting.count, "Ask for executors for Ray"))
        while len(found) < (count or 1) or (
            count is None and time.monotonic() < changed + _SETTLE_SECONDS
        ):
            if time.monotonic() > deadline:
                raise ResourceError(_shortage(conf, count or 1, len(found), seconds))
            time.sleep(_POLL_SECONDS)
            if (now := list_live(sc)) != found:
                found, changed = now, time.monotonic()
    return found


def on_each(
    sc: SparkContext,
    wanted: Collection[str],
    task: Callable[[], Any],
    description: str,
    seconds: float,
    *,
    cached: list[RDD[Any]] | None = None,
) -> dict[str, Visit]:
    """Runs `task`, at least once, on each of these executors. With `cached`, the jobs' RDDs are.

    Not a barrier job: dynamic allocation refuses those, and two tasks may go to one executor.
    """
    deadline, visits = time.monotonic() + seconds, dict[str, Visit]()
    present = list_live(sc)
    tasks, pause = len(present), 0.0  # Spark offers one task to each idle executor in turn
    while pending := {e.id for e in present if e.id in wanted and e.id not in visits}:
        rdd = sc.parallelize(range(tasks), tasks).map(partial(probe.visit, task, pending, pause))
        if cached is not None:
            cached.append(rdd.persist(StorageLevel.MEMORY_AND_DISK))
        with _job(sc, rdd.collect, description) as job:
            try:
                results = job.result(max(0.0, deadline - time.monotonic()))
            except TimeoutError:
                raise ResourceError(
                    f"The job {description!r} did not run on executor(s) {sorted(pending)} in "
                    f"{seconds:g} s. It needs a free task slot on each: let other jobs finish, or "
                    "raise start_timeout."
                ) from None
            except Py4JJavaError as error:
                raise ContextError(_task_failure(sc, error)) from None
        for partition, (name, result) in enumerate(results):
            if name is not None and (name not in visits or visits[name].result is None):
                visits[name] = Visit(result, rdd, partition)
        present = list_live(sc)
        tasks, pause = sum(_slots(sc, e.cores) for e in present), 0.5
    return visits


def _slots(sc: SparkContext, cores: int) -> int:
    return max(1, int(cores / float(sc.getConf().get("spark.task.cpus", "1"))))


@contextmanager
def _job(sc: SparkContext, action: Callable[[], _T], description: str) -> Iterator[Future[_T]]:
    """Runs a Spark action on another thread, and cancels what is left of it at the end."""
    group, result = f"orca-{uuid.uuid4().hex}", Future[_T]()

    def run() -> None:
        try:
            sc.setJobGroup(group, description, interruptOnCancel=True)
            result.set_result(action())
        except BaseException as error:
            result.set_exception(error)

    thread = InheritableThread(run, daemon=True)
    thread.start()
    try:
        yield result
    finally:
        # Again, since a job that has yet to be submitted is not cancelled.
        for _ in range(50):
            if result.done() or session.live_context() is not sc:
                break
            sc.cancelJobGroup(group)
            thread.join(_POLL_SECONDS)


def _shortage(conf: Mapping[str, str], count: int, came: int, seconds: float) -> str:
    sizes = [
        f"{key}={conf[key]}"
        for key in (f"spark.executor.{name}" for name in ("cores", "memory", "memoryOverhead"))
        if key in conf
    ]
    return (
        f"Only {came} of {count} executor(s) came in {seconds:g} s ({', '.join(sizes)}). The "
        "cluster may have no room for them, or they may be unable to start or to reach the driver "
        f"at {conf.get('spark.driver.host')}: its web page says which. Ask for less with "
        "num_nodes, cores and memory, or raise start_timeout."
    )


def _task_failure(sc: SparkContext, error: Py4JJavaError) -> str:
    text = str(error.java_exception.getMessage()).partition("Driver stacktrace:")[0]
    lines = [line for line in text.splitlines() if re.match(r"\S", line)]
    return (
        f"The executors cannot run a task with the Python {sc.pythonExec!r}. {comparison.REMEDY}\n"
        + "\n".join(dict.fromkeys(lines[:1] + lines[-3:]))
    )
