from types import SimpleNamespace

import pyarrow as pa
import pytest
import ray
import torch

from orca import OrcaContext
from ray_context.cluster import Cluster
from tests import summary_tables
from tests.orca.learn.local_workers import LocalWorkers

context = summary_tables.context


@pytest.fixture
def in_process(monkeypatch):
    """Lets estimators train on pandas frames in this process, with no context, Spark or Ray."""
    managers, threads = [], torch.get_num_threads()

    class OneAtATime(LocalWorkers):
        def __init__(self, settings):
            super().__init__(settings)
            managers.append(self)

        def lease(self, shape, kind):
            for other in managers:
                if other is not self:
                    other.release()
            return super().lease(shape, kind)

    connected = SimpleNamespace(cluster=SimpleNamespace(connection=None))
    monkeypatch.setattr(Cluster, "active", None)
    monkeypatch.setattr(OrcaContext, "get_ray_context", lambda: connected)
    monkeypatch.setattr("orca.learn._trainer.WorkerManager", OneAtATime)
    monkeypatch.setattr("orca.learn._converted_data.is_intact", lambda blocks: True)
    monkeypatch.setattr("ray_context.object_store.put", lambda block: block)
    monkeypatch.setattr(
        "orca.data._blocks.summaries.apply_to_blocks",
        lambda function, blocks: function(pa.concat_tables(blocks)),
    )
    yield
    for manager in managers:
        manager.release()
    torch.set_num_threads(threads)
    assert not ray.is_initialized()
