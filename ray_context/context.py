"""The one object that starts, joins and stops Ray and Spark."""

from __future__ import annotations

import atexit
import os
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, ClassVar, TypeVar

import ray
from pyspark import SparkContext
from pyspark.sql import SparkSession

from ray_context import modes, overview
from ray_context.environment import versions
from ray_context.errors import ContextError
from ray_context.modes.submitted import is_submitted
from ray_context.runtime import liveness, local_ray, ray_on_spark, spark_on_ray, termination
from ray_context.runtime.local_ray import Connection
from ray_context.settings import DEFAULT_CORES, Settings
from ray_context.sizing import WorkerShape, shape_workers, with_gpus
from ray_context.spark import session as spark
from ray_context.workers import exit_reason
from ray_context.workers.pool import GroupPool

_LOCK = threading.RLock()
_T = TypeVar("_T")
# The settings of a cluster that decide which code and files a job sees.
_CLUSTER_CONTENTS = (
    *("container_image", "penv_archive", "additional_archive", "jars"),
    *("hadoop_conf", "hadoop_user_name"),
)


class RayContext:
    """Ray and Spark for one driver. Making one makes it the active one, and starts nothing.

    Under `runtime="spark"` Ray starts beside a local Spark, or inside the executors of any other.
    Under `runtime="ray"` Spark starts on Ray. The other arguments are those of
    `init_orca_context`, and `sc`, a live SparkContext.
    """

    _active: ClassVar[RayContext | None] = None

    def __init__(
        self,
        runtime: str = "spark",
        cores: int | None = None,
        num_nodes: int | None = None,
        **kwargs: Any,
    ) -> None:
        versions.require("ray")
        versions.require("pyspark")
        sc = kwargs.pop("sc", None)
        if sc is not None and sc is not spark.live_context():
            raise ContextError("sc is not the running SparkContext. Start Spark, or leave sc out.")
        self._settings = Settings.parse(runtime, cores, num_nodes, kwargs)
        self.runtime = runtime
        self.redis_password: str | None = kwargs.get("redis_password")
        self._groups = GroupPool()
        self._connection: Connection | None = None
        self._session: SparkSession | None = None
        self._local_cores = self._settings.cores or DEFAULT_CORES
        self._layout: ray_on_spark.Layout | None = None  # of the session's executors
        self._nodes: ray_on_spark.Nodes | None = None
        self._companions: dict[Callable[..., Any], Any] = {}
        # Each undoes a start. What was only joined is not in them, and so keeps running.
        self._ray_life = ExitStack()
        self._spark_life = ExitStack()
        self._companion_life = ExitStack()
        self._pid = os.getpid()
        self._activate()

    def __repr__(self) -> str:
        return str(overview.table_of(self))

    def _repr_html_(self) -> str:
        return overview.table_of(self).html()

    @classmethod
    def get(cls, initialize: bool = True) -> RayContext:
        """The active context, or a new one around the Spark or Ray that the user has started."""
        with _LOCK:
            context = RayContext._active
            if context is None:
                sc = spark.live_context()
                if sc is None and not ray.is_initialized():
                    raise ContextError(
                        'No context is active. Call init_orca_context(cluster_mode="local") first.'
                    )
                context = cls("ray" if sc is None or spark_on_ray.is_raydp(sc) else "spark")
            context._join_live_spark()
            if initialize:
                context.init()
            return context

    @classmethod
    def _ensure(
        cls, runtime: str, cores: int | None, num_nodes: int | None, **kwargs: Any
    ) -> RayContext:
        """The running context, or a new one with its first half started: Spark, or Ray."""
        with _LOCK:
            running = RayContext._active
            if running is not None and liveness.is_lost():
                running._stop_ray()  # a Spark that does not run on that Ray keeps its DataFrames
            if running is not None and running._is_in_use():
                running._check_same(Settings.parse(runtime, cores, num_nodes, kwargs))
                running._join_live_spark()
                return running
            if running is not None:
                running._close()
            context = cls(runtime, cores, num_nodes, **kwargs)
            try:
                context._start()
            except BaseException:
                context._close()
                raise
            return context

    def init(self, driver_cores: int = 0) -> dict[str, Any]:
        """Starts or joins Ray unless that is done, and gives its addresses.

        `driver_cores` has no effect: on a cluster, workers run in the executors alone.
        """
        with _LOCK:
            liveness.check()
            if self._nodes is not None and self._nodes.sc is not spark.live_context():
                self._stop_ray()  # its nodes went with that session's executors
                self._spark_session()
            if not self.initialized:
                self._activate()
                if self._connection is not None:  # the user has shut it down
                    self._stop_ray()
                self._join_live_spark()
                self._connection = self._ray_life.enter_context(self._connect())
                try:
                    if self._joins_ray:
                        local_ray.check_other_nodes()
                except BaseException:
                    self._stop_ray()
                    raise
            return self.address_info

    def stop(self) -> None:
        """Ends the workers and the Ray that it started, with any Spark on that Ray.

        A local Spark keeps running until `stop_orca_context`.
        """
        with _LOCK:
            if self.runtime == "ray":
                self._close()
            else:
                self._stop_ray()

    def worker_shape(
        self,
        workers_per_node: int,
        num_workers: int | None = None,
        min_workers: int | None = None,
        *,
        gpus: int = 0,
    ) -> WorkerShape:
        """The workers that the context's cores make. ResourceError if they can never fit.

        `gpus` are each worker's.
        """
        sc = spark.live_context()
        shape = shape_workers(
            workers_per_node,
            nodes=self.num_ray_nodes,
            node_cores=self.ray_node_cpu_cores,
            cpus=self._node_cpus(),
            held=spark_on_ray.held_cpus(sc) if sc and spark_on_ray.is_raydp(sc) else 0,
            workers=num_workers,
            fewest=min_workers,
        )
        if not gpus:
            return shape
        self.init()
        return with_gpus(shape, gpus, local_ray.node_resources())

    @property
    def initialized(self) -> bool:
        """Whether it has started or joined Ray, and is still connected."""
        return self._connection is not None and self._connection.is_open

    @property
    def is_local(self) -> bool:
        """Whether all of Ray is on the driver's machine."""
        if not self._joins_ray:
            return self._on_executors() is None
        self.init()
        return local_ray.is_one_machine()

    @property
    def num_ray_nodes(self) -> int:
        """How many nodes the workers are spread over."""
        if self._joins_ray:
            return self._settings.nodes or len(self._node_cpus()) or 1
        layout = self._on_executors()
        return layout.nodes if layout else 1

    @property
    def ray_node_cpu_cores(self) -> int:
        """The cores that the workers of one node share."""
        if self._settings.node_cores:
            return self._settings.node_cores
        if self._joins_ray:
            return self._settings.cores or min(self._node_cpus(), default=1)
        layout = self._on_executors()
        return layout.cores if layout else self._local_cores

    @property
    def address_info(self) -> dict[str, Any]:
        """Ray's addresses, as `init` gives them. ContextError before Ray has started."""
        if self._connection is None:
            raise ContextError("Ray has not started. Call init() on the context first.")
        return dict(self._connection.address_info)

    @property
    def redis_address(self) -> str:
        """Orca's name for the address that `ray.init` takes."""
        return self.address_info["address"]

    @property
    def sc(self) -> SparkContext | None:
        """The running SparkContext, if there is one."""
        return spark.live_context()

    @property
    def _joins_ray(self) -> bool:
        """Whether Ray is someone else's, and so has a size of its own."""
        if self._connection is not None and self._connection.is_open:
            return not self._connection.is_own_node
        return self._settings.ray.address is not None or ray.is_initialized()

    @property
    def _worker_env(self) -> dict[str, Any]:
        """The runtime_env for workers' actors, beyond the job's."""
        return self._connection.worker_env if self._connection else {}

    def _await_nodes(self, shape: WorkerShape | None = None) -> None:
        """Before rows or workers are placed: lost nodes are given up, and replaced if possible."""
        with _LOCK:
            self.init()
            exit_reason.await_verdicts()
            if self._nodes is not None:
                workers = 1 if shape is None else shape.fewest or shape.workers
                on_each = max(1, self.ray_node_cpu_cores // (shape.cores if shape else 1))
                self._nodes.top_up(needed=-(-workers // on_each))

    def _companion(self, make: Callable[[], AbstractContextManager[_T]]) -> _T:
        """The one value that `make` gives for this run of Ray. It is closed before Ray stops."""
        with _LOCK:
            self.init()
            if make not in self._companions:
                self._companions[make] = self._companion_life.enter_context(make())
            return self._companions[make]

    def _spark_session(self, *, start: bool = False) -> SparkSession:
        """The live session. Without one, starts Spark on Ray, or the mode's if so told."""
        with _LOCK:
            if self._session is not None and spark.is_running(self._session):
                return self._session
            if spark.live_context() is None:
                self._stop_spark()  # what is left of a session that the user stopped
            session = self._spark_life.enter_context(self._open_spark(start))
            spark.ship(session.sparkContext, self._settings.libraries)
            if spark.is_local(session.sparkContext) and not self.initialized:
                self._local_cores = spark.local_cores(session.sparkContext)
            self._session, self._layout = session, None
            return session

    def _on_executors(self) -> ray_on_spark.Layout | None:
        """Ray's size if it runs, or is to run, in Spark's executors. It waits for them."""
        with _LOCK:
            self._join_live_spark()
            sc = spark.live_context()
            if sc is None or spark.is_local(sc) or self.runtime == "ray" or self._joins_ray:
                return None
            if self.initialized and self._nodes is None:  # started beside an earlier, local one
                return None
            self._layout = self._layout or ray_on_spark.layout(sc, self._settings)
            return self._layout

    def _start(self) -> None:
        settings = self._settings
        sized = self._joins_ray if self.runtime == "ray" else spark.live_context() is not None
        if settings.is_for_a_cluster or (self.runtime == "spark" and (sized or is_submitted())):
            self._spark_session(start=True)
            if not sized:  # so that a failure ends the application that was started here
                self._on_executors()
            if (settings.nodes or 1) > 1 and spark.is_local(self._spark_session().sparkContext):
                _warn(f"num_nodes={settings.nodes} has no effect: the running Spark is local.")
            return
        if not (sized or settings.cores or settings.node_cores):
            _warn(f'Using {DEFAULT_CORES} cores. Pass cores=, or cluster_mode="local" for all.')
        if (settings.nodes or 1) > 1 and not self._joins_ray:
            _warn(f"num_nodes={settings.nodes} has no effect: a local Ray has one node.")
        if self.runtime == "ray":
            self.init()
        else:
            self._spark_session(start=True)

    def _is_in_use(self) -> bool:
        """Whether it has started its first half, and the user has not stopped that since."""
        if self.runtime == "ray":
            return self.initialized
        return spark.live_context() is not None

    def _check_same(self, asked: Settings) -> None:
        if asked.runtime != self.runtime:
            raise ContextError(
                f"A context with runtime={self.runtime!r} is running. Call stop_orca_context() "
                f"before starting one with runtime={asked.runtime!r}."
            )
        if missing := self._missing_from(asked):
            raise ContextError(
                f"The running context was started without this {' and '.join(missing)}. Call "
                "stop_orca_context() first, or pass the same arguments as the first time."
            )
        if asked != self._settings:  # in sizes or in logging, on which no result depends
            _warn(
                "The running context keeps its settings. Call stop_orca_context() to change them."
            )

    def _missing_from(self, asked: Settings) -> list[str]:
        """Names the arguments in `asked` that decide what runs where, and do not hold here."""
        own, sc = self._settings, spark.live_context()
        is_local = sc is not None and spark.is_local(sc)
        conf = {**dict(sc.getConf().getAll() if sc else ()), **own.spark.conf}
        holds = {
            "cluster_mode": asked.mode in (None, "local", "spark-submit", own.mode) or not is_local,
            "master": asked.cluster.master in (None, own.cluster.master, sc and sc.master),
            "address": asked.ray.address in (None, own.ray.address)
            or (self.initialized and asked.ray.address in ("auto", self.redis_address)),
            "conf": asked.spark.conf.items() <= conf.items(),
            "env": asked.ray.env.items() <= own.ray.env.items(),
            "extra_python_lib": set(asked.libraries) <= set(own.libraries),
            "python_location": asked.spark.python in (None, own.spark.python),
            "runtime_env": asked.ray.options.get("runtime_env")
            in (None, own.ray.options.get("runtime_env")),
            **{
                name: getattr(asked.cluster, name) in (None, getattr(own.cluster, name))
                for name in _CLUSTER_CONTENTS
            },
        }
        return [name for name, held in holds.items() if not held]

    def _join_live_spark(self) -> None:
        if spark.live_context() is not None:
            self._spark_session()

    def _open_spark(self, start: bool) -> AbstractContextManager[SparkSession]:
        sc, settings = spark.live_context(), self._settings.spark
        if sc is not None:
            here = str(sc.master).startswith("local") or (
                spark_on_ray.is_raydp(sc) and local_ray.is_one_machine()
            )
            return spark.joined(sc, settings.python, on_this_machine=here)
        if self.runtime == "ray":
            self.init()
            self._groups.drop_idle()
            cores = self._settings.cores or self.ray_node_cpu_cores
            return spark_on_ray.started(self.num_ray_nodes, cores, settings)
        if start and (
            self._settings.is_for_a_cluster or (self._settings.mode is None and is_submitted())
        ):
            return modes.started(self._settings)
        if start:
            return spark.local(self._local_cores, settings)
        raise ContextError('Spark is not running. Call init_orca_context(cluster_mode="local").')

    def _connect(self) -> AbstractContextManager[Connection]:
        settings, paths = self._settings.ray, self._settings.libraries
        if ray.is_initialized():
            return local_ray.adopted(paths)
        if settings.address is not None:
            return local_ray.connected(settings.address, settings, paths)
        if layout := self._on_executors():
            self._nodes = ray_on_spark.Nodes(
                self._spark_session().sparkContext, layout, self._settings
            )
            return self._nodes.running()
        return local_ray.started(self.ray_node_cpu_cores, settings, paths)

    def _node_cpus(self) -> list[int]:
        if not self._joins_ray:
            return [self.ray_node_cpu_cores] * self.num_ray_nodes
        self.init()
        return local_ray.node_cpus()

    def _activate(self) -> None:
        with _LOCK:
            previous = RayContext._active
            if previous is not None and previous is not self:
                if previous.initialized:
                    raise ContextError(
                        "Another RayContext is running. Use it, with RayContext.get(), or call "
                        "stop_orca_context() first."
                    )
                # Whichever context is active must stop the Spark that init_orca_context started.
                self._spark_life.push(previous._spark_life.pop_all())
                previous._session = None
            RayContext._active = self
            termination.install()

    def _stop_ray(self) -> None:
        with ExitStack() as steps:  # last first, and each even if another fails
            steps.callback(self._ray_life.close)
            if self.runtime == "ray":
                steps.callback(self._stop_spark)
            steps.callback(self._companion_life.close)
            steps.callback(self._groups.close)
            self._connection, self._nodes, self._layout, self._companions = None, None, None, {}

    def _stop_spark(self) -> None:
        self._session = None
        self._spark_life.close()

    def _close(self) -> None:
        """Stops all that it started, and is no longer the active context."""
        with _LOCK, ExitStack() as steps:  # last first, and each even if another fails
            if RayContext._active is self:
                RayContext._active = None
                steps.callback(termination.uninstall)
            steps.callback(self._stop_spark)
            self._stop_ray()


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)  # the caller of init_orca_context


@atexit.register
def _close_at_exit() -> None:
    context = RayContext._active
    if context is not None and context._pid == os.getpid():  # not in a forked child
        context._close()
