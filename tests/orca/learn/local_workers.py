"""Runs an estimator's fit in the test's own process, with no Ray."""

from contextlib import nullcontext

from orca.learn._workers import WorkerManager
from ray_context.sizing import WorkerShape
from ray_context.workers.pool import Lease
from ray_context.workers.worker import LOOPBACK, Worker, WorkerSlot


class LocalGroup(Worker):
    """A group of one worker, whose calls run on the caller's thread."""

    closed = False

    def __init__(self):
        super().__init__()
        ranks = {"rank": 0, "size": 1, "local_rank": 0, "local_size": 1, "node_rank": 0}
        self.slot = WorkerSlot(**ranks, cores=1, ip=LOOPBACK)
        self.slots = [self.slot]
        self.calls = []  # the names of the functions that it has run

    def run(self, function, *args, on_message=None, **options):
        self.calls.append(function.__name__)
        self.on_message = on_message
        return [function(self, *args)]

    def fetch(self, ref):
        return ref

    def send(self, message):
        self.on_message(0, message)


class LocalWorkers(WorkerManager):
    def __init__(self, settings):
        super().__init__(settings)
        self.group = LocalGroup()
        self._lease = Lease(self.group, None)

    def shape(self):
        return WorkerShape(1, 1, 1, 0)

    def drop_lost(self):
        return False

    def await_nodes(self, shape):
        pass

    def lease(self, shape, kind):
        return nullcontext(self._lease)

    def release(self):
        if self.group.instance is not None:
            self.group.instance.close()
            self.group.instance = None
        self._lease.loaded_state = None
