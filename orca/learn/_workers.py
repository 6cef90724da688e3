"""An estimator's workers: a disposable cache of its snapshot, built when a call needs them."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from learn.data.batches import Feed
from learn.distributed.channel import File, Notice, Progress
from learn.errors import ArgumentError, InputError
from learn.prediction.outputs import Output, concatenate
from learn.runner import RunnerFactory
from learn.serialization import Serialized
from learn.state.resume_point import ResumePoint
from learn.state.snapshot import Snapshot
from orca.learn import _arguments as arguments
from orca.learn import _in_worker as in_worker
from orca.learn._converted_data import ConvertedData
from orca.learn._reporting.file_writer import FileWriter
from orca.learn._reporting.progress import Display
from ray_context import background
from ray_context.context import RayContext
from ray_context.errors import ResourceError, StoreFullError, WorkerError
from ray_context.horovod.group import arrange_rendezvous
from ray_context.sizing import WorkerShape
from ray_context.workers.call import GRACE_SECONDS
from ray_context.workers.group import START_SECONDS, RemoteWorker, WorkerGroup
from ray_context.workers.pool import GroupPool, Lease

# How long to wait for cores that something else holds. A shared cluster may be scaling up.
_LOCAL_WAIT_SECONDS = 15.0
_CLUSTER_WAIT_SECONDS = 120.0

_LOG = logging.getLogger("orca")


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    workers_per_node: int
    num_workers: int | None
    min_workers: int | None
    max_failures: int
    timeout: float
    log_to_driver: bool
    use_gpu: bool = False

    def checked(self) -> WorkerSettings:
        """For those made of a user's arguments."""
        if self.num_workers is not None and self.workers_per_node != 1:
            raise ArgumentError("Pass num_workers or workers_per_node, not both.")
        return WorkerSettings(
            workers_per_node=arguments.count("workers_per_node", self.workers_per_node),
            num_workers=arguments.optional_count("num_workers", self.num_workers),
            min_workers=arguments.optional_count("min_workers", self.min_workers),
            max_failures=arguments.count("max_failures", self.max_failures, least=0),
            timeout=arguments.seconds("timeout", self.timeout),
            log_to_driver=arguments.flag("log_to_driver", self.log_to_driver),
            use_gpu=arguments.flag("use_gpu", self.use_gpu),
        )

    def shape(self) -> WorkerShape:
        return RayContext.get(initialize=False).worker_shape(
            self.workers_per_node, self.num_workers, self.min_workers, gpus=int(self.use_gpu)
        )


class WorkerManager:
    def __init__(
        self, factory: RunnerFactory, snapshot: Snapshot, settings: WorkerSettings
    ) -> None:
        self.factory, self.snapshot, self.settings = factory, snapshot, settings
        # Held for the length of a call, so that a call from another thread waits its turn.
        self.lock = threading.RLock()
        self._tenant = object()  # not self, which the pool would then keep alive
        self._pools: weakref.WeakSet[GroupPool] = weakref.WeakSet()
        weakref.finalize(self, _release_soon, self._pools, self._tenant).atexit = False

    def shape(self) -> WorkerShape:
        return self.settings.shape()

    def was_lost(self) -> bool:
        """Whether a worker has gone since the last call."""
        return RayContext.get().cluster.pool.drop_lost(self._tenant)

    def await_nodes(self, shape: WorkerShape) -> None:
        RayContext.get().cluster.wait_for_nodes(shape)

    @contextmanager
    def starting(self, shape: WorkerShape, *data: ConvertedData | None) -> Iterator[None]:
        """Workers start, import the framework and build the model while Spark converts `data`."""
        if not any(each.can_convert_while_workers_start() for each in filter(None, data)):
            yield
            return

        def start() -> None:
            with self._built(shape):
                pass

        with background.cancellable(start) as started:
            yield
            # Cores that were short during a long conversion may be free by now.
            if not (started.done() and isinstance(started.exception(), ResourceError)):
                started.result()

    def fit(
        self,
        shape: WorkerShape,
        display: Display,
        feeds: tuple[Feed, Feed | None],
        options: Serialized[Any],
        attempt: ResumePoint,
        keep: Callable[[Snapshot], None],
        files: FileWriter,
    ) -> list[Any]:
        """By rank. Snapshots go to `keep`, and this one stays that from which the call began."""
        with self._built(shape) as lease:
            held, lease.loaded_state = attempt.latest or self.snapshot, None
            display.goes_on_from(held)

            def receive(snapshot: Snapshot) -> None:
                nonlocal held
                keep(held := snapshot)
                display.reached(snapshot)
                files.retry()

            try:
                results = self._run(
                    lease, display, receive, files, in_worker.call, "fit", feeds, options, attempt
                )
            except KeyboardInterrupt:
                if lease.group.closed:
                    _LOG.warning(
                        "The workers did not stop in %g s, and were ended. The estimator has the "
                        "weights of step %d.",
                        GRACE_SECONDS,
                        held.global_step,
                    )
                raise
            # The workers have what the call leaves, and so need no building for the next.
            self.adopt(replace(held, metadata=attempt.metadata))
            lease.loaded_state = None if held is attempt.midway else self.snapshot
            return results

    def adopt(self, snapshot: Snapshot) -> None:
        self.snapshot = replace(snapshot, position=None)

    def evaluate(
        self, shape: WorkerShape, display: Display, feed: Feed, options: Serialized[Any]
    ) -> list[Any]:
        return self._read(shape, display, in_worker.call, "evaluate", (feed,), options)

    def predict(
        self, shape: WorkerShape, display: Display, feed: Feed, options: Serialized[Any]
    ) -> Output:
        outputs = self._read(shape, display, in_worker.predict, feed, options)
        return concatenate([output for own in outputs for output in own])

    def remote_workers(self) -> list[RemoteWorker]:
        self.await_nodes(shape := self.shape())
        with self._built(shape) as lease:
            lease.has_user_handles = True
            return lease.group.remote_workers

    def dismiss(self) -> None:
        for pool in self._pools:
            pool.release(self._tenant)

    def _read(self, shape: WorkerShape, display: Display, *call: Any) -> list[Any]:
        """A call that leaves the model as it is."""
        with self._built(shape) as lease:
            lease.loaded_state = None  # after a failure, the runners are in no known state
            files = FileWriter()
            results = self._run(lease, display, lambda snapshot: None, files, *call)
            lease.loaded_state = self.snapshot
            files.flush()
            return results

    def _run(
        self,
        lease: Lease,
        display: Display,
        keep: Callable[[Snapshot], None],
        files: FileWriter,
        *call: Any,
    ) -> list[Any]:
        return lease.group.run(
            *call,
            on_message=partial(_receive, display, keep, files),
            timeout=self.settings.timeout,
            echo=self.settings.log_to_driver,
        )

    def _lease(self, shape: WorkerShape) -> AbstractContextManager[Lease]:
        context = RayContext.get()
        self._pools.add(context.cluster.pool)
        return lease_workers(context, self._tenant, shape, self.factory.strategy)

    @contextmanager
    def _built(self, shape: WorkerShape) -> Iterator[Lease]:
        try:
            with ExitStack() as stack:
                lease = stack.enter_context(self._lease(shape))
                while lease.loaded_state is not self.snapshot and self._is_spent(lease.group):
                    lease.group.close()
                    stack.close()
                    lease = stack.enter_context(self._lease(shape))
                if lease.loaded_state is not self.snapshot:
                    warn_if_short(lease.group, shape)
                    self._build(lease)
                yield lease
        except WorkerError as error:
            if isinstance(error.__cause__, InputError | StoreFullError):  # ours, which says it all
                raise error.__cause__ from None
            raise

    def _is_spent(self, group: WorkerGroup) -> bool:
        """Never so for new workers."""
        is_spent = self.factory.is_spent
        return is_spent is not None and any(group.run(in_worker.ask, Serialized.of(is_spent)))

    def _build(self, lease: Lease) -> None:
        group, settings, lease.loaded_state = lease.group, self.settings, None
        timeout = max(settings.timeout, START_SECONDS)
        run = partial(group.run, timeout=timeout, echo=settings.log_to_driver)
        contacts = tuple(run(in_worker.prepare, self.factory))
        if self.factory.uses_horovod:
            arrange_rendezvous(group, timeout)
        built = run(in_worker.build, self.factory, self.snapshot, contacts, settings.timeout)
        lease.loaded_state = self.snapshot = built[0] or self.snapshot


def lease_workers(
    context: RayContext, tenant: object, shape: WorkerShape, kind: Hashable
) -> AbstractContextManager[Lease]:
    wait = patience_for_cores(context)
    return context.cluster.pool.lease(
        tenant, shape, kind, wait=wait, runtime_env=context.cluster.worker_env
    )


def warn_if_short(group: WorkerGroup, shape: WorkerShape) -> None:
    if (workers := len(group.slots)) < shape.workers:
        _LOG.warning("Going on with %d of %d workers.", workers, shape.workers)


def patience_for_cores(context: RayContext) -> float:
    return _LOCAL_WAIT_SECONDS if context.is_local else _CLUSTER_WAIT_SECONDS


def _receive(
    display: Display, keep: Callable[[Snapshot], None], files: FileWriter, rank: int, message: Any
) -> None:
    if isinstance(message, Snapshot):
        keep(message)
    elif isinstance(message, File):
        files.write(message)
    elif isinstance(message, Progress) and rank == 0:
        display.show(message)
    elif isinstance(message, Notice):
        display.deliver(message)


def _release_soon(pools: weakref.WeakSet[GroupPool], tenant: object) -> None:
    for pool in pools:
        pool.release_soon(tenant)
