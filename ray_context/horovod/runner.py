"""Runs the user's own Horovod code on a worker group."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import ray

from ray_context import background
from ray_context.arguments import positive_int, positive_seconds
from ray_context.context import RayContext
from ray_context.errors import ContextError, WorkerError, WorkerLostError
from ray_context.horovod.group import arrange_rendezvous
from ray_context.horovod.rendezvous import server_module
from ray_context.horovod.result_refs import ResultRefs
from ray_context.sizing import WorkerShape
from ray_context.tracebacks import short_tracebacks
from ray_context.workers.call import GRACE_SECONDS
from ray_context.workers.group import RemoteWorker, WorkerGroup
from ray_context.workers.worker import Worker

_HOROVOD_MODULES = ("horovod.torch", "horovod.tensorflow")


@short_tracebacks
class HorovodRayRunner:
    """Starts ranked workers in which `hvd.init()` works, and holds their cores until `shutdown`.

    Args:
        ray_ctx: The context that `OrcaContext.get_ray_context()` returns.
        worker_cls: A class, of which each worker creates one object, for `execute` to work on.
        worker_param: The keyword arguments with which `worker_cls` is called.
        workers_per_node: The number of workers on each node, which share its cores evenly.
        num_workers: The number of workers on all nodes together, in place of `workers_per_node`.
        use_gpu: Whether to take a GPU from Ray for each worker.
        extra_env_vars: Variables that are set in the workers before any of your code is imported.
        start_timeout: The seconds to wait for free cores, for `worker_cls`, and in `hvd.init()`.
        timeout: A call fails if no worker has printed or returned for this many seconds.
    """

    def __init__(
        self,
        ray_ctx: RayContext,
        worker_cls: Callable[..., Any] | None = None,
        worker_param: Mapping[str, Any] | None = None,
        workers_per_node: int = 1,
        *,
        num_workers: int | None = None,
        use_gpu: bool = False,
        extra_env_vars: Mapping[str, Any] | None = None,
        start_timeout: float = 120.0,
        timeout: float = 86400.0,
    ) -> None:
        if not isinstance(ray_ctx, RayContext):
            raise ContextError(f"ray_ctx must be OrcaContext.get_ray_context(), not {ray_ctx!r}.")
        if worker_cls is None and worker_param:
            raise ContextError(
                "worker_param holds the arguments of worker_cls, which was not given. Pass "
                "worker_cls too, or leave worker_param out."
            )
        self._instance_factory = (
            None
            if worker_cls is None
            else _pickle_call("worker_cls", worker_cls, None, worker_param)
        )
        self._env_vars = {name: str(value) for name, value in (extra_env_vars or {}).items()}
        self._start_timeout = positive_seconds("start_timeout", start_timeout)
        self._timeout = positive_seconds("timeout", timeout)
        server_module()  # raises before anything starts if Horovod is missing

        self._context = ray_ctx
        self._shape = _worker_shape(ray_ctx, workers_per_node, num_workers, use_gpu)
        self._last_remote_call: Future[None] | None = None
        self._lease = ExitStack()
        self._finalizer = weakref.finalize(self, self._lease.close)
        self._finalizer.atexit = False  # at exit, the context stops the workers
        self._group = self._start()

    @property
    def num_workers(self) -> int:
        """The number of workers on all nodes together."""
        return self._shape.workers

    @property
    def num_nodes(self) -> int:
        """The same as `num_workers`, under the name that BigDL Orca gave it."""
        return self._shape.workers

    @property
    def cores_per_node(self) -> int:
        """The number of cores of each worker, under the name that BigDL Orca gave it."""
        return self._shape.cores

    @property
    def remote_workers(self) -> list[RemoteWorker]:
        """A handle to each worker's `worker_cls` object, in rank order, for `.method.remote()`."""
        return self._live_group().remote_workers

    def run(
        self,
        func: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Calls `func(*args, **kwargs)` on every worker, and returns the results in rank order.

        If a worker raises an exception or dies, the call raises a `WorkerError`. It is not retried.

        Args:
            func: The function to call. It runs on a thread other than the main one.
            args: Its positional arguments.
            kwargs: Its keyword arguments.
        """
        return self._call(self._last_remote_call, _run, _pickle_call("func", func, args, kwargs))

    def run_remote(
        self,
        func: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[ray.ObjectRef]:
        """Starts `run` without waiting for it. Calls run in the order in which they were made.

        Args:
            func: The function to call. It runs on a thread other than the main one.
            args: Its positional arguments.
            kwargs: Its keyword arguments.

        Returns:
            An `ObjectRef` for each rank, for `ray.get`. All become ready when the call ends.
        """
        pickled_call = _pickle_call("func", func, args, kwargs)
        self._check_open()
        results = ResultRefs(self.num_workers, self._context.cluster.worker_env)
        previous = self._last_remote_call

        def call() -> None:
            try:
                results.set_results(self._call(previous, _run, pickled_call))
            except Exception as error:
                results.set_exception(error)

        self._last_remote_call = background.submit(call)
        return results.refs

    def execute(self, fn: Callable[[Any], Any]) -> list[Any]:
        """Calls `fn` with each worker's `worker_cls` object, and returns the results by rank."""
        return self._call(
            self._last_remote_call, _execute, _pickle_call("fn", fn), self.num_workers
        )

    def execute_single(self, fn: Callable[[Any], Any]) -> Any:
        """Calls `fn` with the `worker_cls` object of rank 0 alone, and returns its result."""
        return self._call(self._last_remote_call, _execute, _pickle_call("fn", fn), 1)[0]

    def shutdown(self) -> None:
        """Stops the workers, with any call that they are in, and frees their cores."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _start(self) -> WorkerGroup:
        context, seconds = self._context, self._start_timeout
        context.cluster.wait_for_nodes(self._shape)
        with ExitStack() as stack:
            # The lease stays open, so the pool never takes these workers away. Its kind is
            # unique, so the pool never gives us processes that have run other code.
            key = object()
            lease = context.cluster.pool.lease(
                key, self._shape, key, wait=seconds, runtime_env=context.cluster.worker_env
            )
            group = stack.enter_context(lease).group
            stack.callback(group.close)
            arrange_rendezvous(group, seconds)
            if self._shape.gpus:
                group.run(_expose_node_gpus, group.run(_visible_gpus))
            try:
                group.run(_create_instance, self._env_vars, self._instance_factory, timeout=seconds)
            except WorkerLostError as error:
                error.add_note(
                    "The workers were still starting, so the limit that applies is "
                    f"start_timeout={seconds:g}. Raise it if they need longer."
                )
                raise
            self._check_open()  # shutdown() may have been called while run_remote restarted them
            self._lease.push(stack.pop_all())
        return group

    def _live_group(self) -> WorkerGroup:
        """Returns the worker group, and starts a new one if a failure has closed it."""
        self._check_open()
        if self._group.closed:
            self._lease.close()
            if self._instance_factory is not None:
                raise ContextError(
                    "An earlier failure ended this runner's workers, and their objects of "
                    "worker_cls were lost with them. Make a new HorovodRayRunner, and restore "
                    "any state that those objects held."
                )
            self._group = self._start()
        return self._group

    def _check_open(self) -> None:
        if not (self._finalizer.alive and self._context.initialized):
            raise ContextError("This HorovodRayRunner or its Ray is shut down. Make a new one.")

    def _call(
        self, after: Future[None] | None, function: Callable[..., Any], *args: Any
    ) -> list[Any]:
        """Runs `function` on every worker, once the `run_remote` call `after` has ended."""
        if after is not None:
            wait([after])
        group = self._live_group()
        try:
            return group.run(function, *args, timeout=self._timeout)
        except WorkerError:
            # Keep the workers and their objects, unless the failure has broken Horovod.
            if not group.closed and not _can_communicate(group):
                group.close()
            raise


def _worker_shape(
    context: RayContext, workers_per_node: int, num_workers: int | None, use_gpu: bool
) -> WorkerShape:
    context.init()
    if num_workers is not None and workers_per_node != 1:
        raise ContextError("Pass num_workers or workers_per_node, not both.")
    workers = None if num_workers is None else positive_int("num_workers", num_workers)
    return context.worker_shape(workers_per_node, workers, gpus=int(use_gpu))


def _pickle_call(
    name: str,
    function: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> bytes:
    """Pickles the function together with its arguments, as they are now.

    Our own code unpickles it in the worker, so that a failed import is reported like any other
    error.
    """
    if not callable(function):
        raise ContextError(f"{name} must be a function or a class, not {function!r}.")
    return ray.cloudpickle.dumps(partial(function, *(args or ()), **(kwargs or {})))


def _can_communicate(group: WorkerGroup) -> bool:
    try:
        group.run(_test_collective, timeout=GRACE_SECONDS)
    except WorkerError:
        return False
    return True


# The functions below run in the workers.


def _visible_gpus(worker: Worker) -> str:
    return os.environ["CUDA_VISIBLE_DEVICES"]


def _expose_node_gpus(worker: Worker, gpus_by_rank: list[str]) -> None:
    """Makes the GPUs of all workers on this node visible.

    Ray shows a worker only its own GPU, but Horovod scripts pick theirs by local rank.
    """
    first = worker.slot.rank - worker.slot.local_rank
    node_gpus = gpus_by_rank[first : first + worker.slot.local_size]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(node_gpus)


def _create_instance(worker: Worker, env_vars: dict[str, str], factory: bytes | None) -> None:
    os.environ.update(env_vars)
    worker.instance = None if factory is None else _run(worker, factory)


def _run(worker: Worker, call: bytes) -> Any:
    return ray.cloudpickle.loads(call)()


def _execute(worker: Worker, call: bytes, ranks: int) -> Any:
    return ray.cloudpickle.loads(call)(worker.instance) if worker.slot.rank < ranks else None


def _test_collective(worker: Worker) -> None:
    """Runs a trivial collective, which fails or hangs if Horovod is broken."""
    for name in _HOROVOD_MODULES:
        if (hvd := sys.modules.get(name)) and hvd.is_initialized():
            hvd.allgather_object(None, name="orca.greeting")
