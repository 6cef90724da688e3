"""Runs the user's own Horovod code on a worker group."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Real
from typing import Any, Self

import ray

from ray_context.arguments import positive_int
from ray_context.context import RayContext
from ray_context.errors import ContextError, WorkerError, WorkerLostError
from ray_context.horovod.group import arrange_rendezvous
from ray_context.horovod.rendezvous import server_module
from ray_context.horovod.result_refs import Promise
from ray_context.sizing import WorkerShape
from ray_context.workers.call import GRACE_SECONDS
from ray_context.workers.group import RemoteWorker, WorkerGroup
from ray_context.workers.worker import Worker

_BINDINGS = ("horovod.torch", "horovod.tensorflow")


class HorovodRayRunner:
    """Starts ranked workers in which `hvd.init()` works, and holds their cores until `shutdown`.

    Args:
        ray_ctx: The context, as `OrcaContext.get_ray_context()` gives it.
        worker_cls: Each worker hosts one `worker_cls(**worker_param)`.
        workers_per_node: The workers of a node share its cores evenly.
        num_workers: The workers on all nodes together, in place of `workers_per_node`.
        use_gpu: Takes a GPU from Ray for each worker.
        extra_env_vars: Set in the workers before any of your code is imported.
        start_timeout: Seconds to wait for free cores, for `worker_cls`, and in `hvd.init()`.
        timeout: Ends a call in which no worker has printed or returned for so many seconds.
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
            raise ContextError("worker_param is for worker_cls. Pass that too.")
        self._make_hosted = (
            None if worker_cls is None else _pickled("worker_cls", worker_cls, None, worker_param)
        )
        self._variables = {name: str(value) for name, value in (extra_env_vars or {}).items()}
        self._start_timeout = _seconds("start_timeout", start_timeout)
        self._timeout = _seconds("timeout", timeout)
        server_module()  # without Horovod, fails before anything starts

        self._context = ray_ctx
        self._shape = _shape(ray_ctx, workers_per_node, num_workers, use_gpu)
        self._background: threading.Thread | None = None  # the last call of run_remote
        self._lease = ExitStack()
        self._end = weakref.finalize(self, self._lease.close)
        self._end.atexit = False  # the context ends its workers itself
        self._group = self._start()

    @property
    def num_workers(self) -> int:
        """The workers on all nodes together."""
        return self._shape.workers

    @property
    def num_nodes(self) -> int:
        """Orca's name for `num_workers`."""
        return self._shape.workers

    @property
    def cores_per_node(self) -> int:
        """Orca's name for the cores of each worker."""
        return self._shape.cores

    @property
    def remote_workers(self) -> list[RemoteWorker]:
        """The hosted objects by rank, as handles for `.method.remote()`."""
        return self._live_group().remote_workers

    def run(
        self,
        func: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Calls `func(*args, **kwargs)` on every worker, and gives the results by rank."""
        return self._call(self._background, _run, _pickled("func", func, args, kwargs))

    def run_remote(
        self,
        func: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[ray.ObjectRef]:
        """`run` without waiting. Gives a reference for each rank, all ready when the call ends."""
        bound = _pickled("func", func, args, kwargs)
        self._check_open()
        promise, earlier = (
            Promise(self.num_workers, self._context.cluster.worker_env),
            self._background,
        )

        def call() -> None:
            try:
                promise.settle(self._call(earlier, _run, bound))
            except Exception as error:
                promise.settle(error)

        self._background = threading.Thread(target=call, name="orca-run-remote", daemon=True)
        self._background.start()
        return promise.refs

    def execute(self, fn: Callable[[Any], Any]) -> list[Any]:
        """Calls `fn(hosted object)` on every worker, and gives the results by rank."""
        return self._call(self._background, _execute, _pickled("fn", fn), self.num_workers)

    def execute_single(self, fn: Callable[[Any], Any]) -> Any:
        """Calls `fn(hosted object)` on rank 0 alone, and gives its result."""
        return self._call(self._background, _execute, _pickled("fn", fn), 1)[0]

    def shutdown(self) -> None:
        """Ends the workers, with any call that they are in, and frees their cores."""
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _start(self) -> WorkerGroup:
        context, seconds = self._context, self._start_timeout
        context.cluster.wait_for_nodes(self._shape)
        with ExitStack() as stack:
            # A lease that lasts, and of a kind of its own: the pool neither takes these workers
            # away, nor gives us processes that have run other code.
            key = object()
            leased = context.cluster.pool.lease(
                key, self._shape, key, wait=seconds, runtime_env=context.cluster.worker_env
            )
            group = stack.enter_context(leased).group
            stack.callback(group.close)
            arrange_rendezvous(group, seconds)
            if self._shape.gpus:
                group.run(_see_gpus_of_node, group.run(_own_gpus))
            try:
                group.run(_host, self._variables, self._make_hosted, timeout=seconds)
            except WorkerLostError as error:
                error.add_note(f"While the workers start, that is start_timeout={seconds:g}.")
                raise
            self._check_open()  # shutdown() may have come while run_remote restarted the workers
            self._lease.push(stack.pop_all())
        return group

    def _live_group(self) -> WorkerGroup:
        self._check_open()
        if self._group.closed:
            self._lease.close()
            if self._make_hosted is not None:
                raise ContextError(
                    "An earlier failure ended this runner's workers, and their objects of "
                    "worker_cls were lost with them. Make a new HorovodRayRunner, and restore "
                    "any state that those objects held."
                )
            self._group = self._start()
        return self._group

    def _check_open(self) -> None:
        if not (self._end.alive and self._context.initialized):
            raise ContextError("This HorovodRayRunner or its Ray is shut down. Make a new one.")

    def _call(
        self, after: threading.Thread | None, function: Callable[..., Any], *args: Any
    ) -> list[Any]:
        if after is not None:
            after.join()
        group = self._live_group()
        try:
            return group.run(function, *args, timeout=self._timeout)
        except WorkerError:
            # The hosted objects are worth keeping, unless the failure has broken Horovod.
            if not group.closed and not _can_communicate(group):
                group.close()
            raise


def _shape(
    context: RayContext, workers_per_node: int, num_workers: int | None, use_gpu: bool
) -> WorkerShape:
    context.init()
    if num_workers is not None and workers_per_node != 1:
        raise ContextError("Pass num_workers or workers_per_node, not both.")
    workers = None if num_workers is None else positive_int("num_workers", num_workers)
    return context.worker_shape(workers_per_node, workers, gpus=int(use_gpu))


def _seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < 1e9:
        raise ContextError(f"{name} must be a positive number of seconds, not {value!r}.")
    return float(value)


def _pickled(
    name: str,
    function: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> bytes:
    """With the arguments as they are now. Opened in the call, where a failed import is reported."""
    if not callable(function):
        raise ContextError(f"{name} must be a function or a class, not {function!r}.")
    return ray.cloudpickle.dumps(partial(function, *(args or ()), **(kwargs or {})))


def _can_communicate(group: WorkerGroup) -> bool:
    try:
        group.run(_greet_peers, timeout=GRACE_SECONDS)
    except WorkerError:
        return False
    return True


# The rest runs in the workers.


def _own_gpus(worker: Worker) -> str:
    return os.environ["CUDA_VISIBLE_DEVICES"]


def _see_gpus_of_node(worker: Worker, gpus_by_rank: list[str]) -> None:
    """Ray shows a worker its own GPU alone, and Horovod scripts pick theirs by local rank."""
    first = worker.slot.rank - worker.slot.local_rank
    of_node = gpus_by_rank[first : first + worker.slot.local_size]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(of_node)


def _host(worker: Worker, variables: dict[str, str], make: bytes | None) -> None:
    os.environ.update(variables)
    worker.instance = None if make is None else _run(worker, make)


def _run(worker: Worker, call: bytes) -> Any:
    return ray.cloudpickle.loads(call)()


def _execute(worker: Worker, call: bytes, ranks: int) -> Any:
    return ray.cloudpickle.loads(call)(worker.instance) if worker.slot.rank < ranks else None


def _greet_peers(worker: Worker) -> None:
    for name in _BINDINGS:
        if (hvd := sys.modules.get(name)) and hvd.is_initialized():
            hvd.allgather_object(None, name="orca.greeting")
