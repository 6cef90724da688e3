"""Tests how a predict task builds and keeps its model, and which GPUs it shows it."""

import gc
import os
import sys
import weakref
from types import SimpleNamespace

import pytest

from orca._predict import scoring, spark
from orca.data._convert import ray_datasets

VARIABLE = "CUDA_VISIBLE_DEVICES"


@pytest.fixture(autouse=True)
def own_allocator(monkeypatch):
    monkeypatch.setattr(scoring, "keep_freed_memory", lambda: None)


@pytest.mark.parametrize("is_edited", [False, True])
def test_sparks_collections_skip_the_modules_and_free_what_is_replaced(
    monkeypatch, request, is_edited
):
    monkeypatch.setenv("SPARK_REUSE_WORKER", "1")
    monkeypatch.setattr(scoring.stale_modules, "any_modified", lambda since: False)
    request.addfinalizer(gc.unfreeze)
    for number in range(1 + is_edited):  # The two cases share a cache, which counts the modules.
        monkeypatch.setitem(sys.modules, f"framework_{number}", os)
    built, in_users_module = [], []
    if is_edited:
        monkeypatch.setattr(scoring.stale_modules, "any_modified", lambda since: True)
        monkeypatch.setattr(scoring.stale_modules, "unload_user_modules", in_users_module.clear)

    class Runner:
        def __init__(self, *args, **kwargs):
            self.cycle = self
            built.append(weakref.ref(self))
            in_users_module.extend([self] * is_edited)

    def scorer():
        factory = SimpleNamespace(initialize=lambda: None, build_single_process=Runner)
        model = SimpleNamespace(factory=factory, snapshot=None, outputs=lambda _, tables: tables)
        return scoring.Scorer(lambda: model, spark.worker_info_of_task, script_folder=sys.path[0])

    first = scorer()
    assert [list(first.outputs(iter([task]))) for task in range(3)] == [[0], [1], [2]]
    assert len(built) == 1
    assert not any(found is built[0]() for found in gc.get_objects())
    for later in scorer(), scorer():
        assert [list(later.outputs(iter([task]))) for task in range(2)] == [[0], [1]]
        gc.collect()
        assert [reference() for reference in built[:-1]] == [None] * (len(built) - 1)
        assert not any(found is vars(scoring) for found in gc.get_objects())
    assert len(built) == 3


@pytest.mark.parametrize("before", ["0,1", None])
@pytest.mark.parametrize(
    ("worker_info", "assigned", "use_gpu", "expected"),
    [
        (spark.worker_info_of_task, None, False, ""),
        (spark.worker_info_of_task, "1", True, "1"),
        (ray_datasets.worker_info_of_task, None, False, ""),
        (ray_datasets.worker_info_of_task, None, True, None),
    ],
    ids=["Spark", "Spark with a GPU", "Ray", "Ray with a GPU"],
)
def test_the_variable_is_set_only_for_the_model(
    monkeypatch, before, worker_info, assigned, use_gpu, expected
):
    monkeypatch.setenv(VARIABLE, before or "")
    if before is None:
        monkeypatch.delenv(VARIABLE)
    resources = {"gpu": SimpleNamespace(addresses=[assigned])} if assigned else {}
    task = SimpleNamespace(resources=lambda: resources, cpus=lambda: 1)
    monkeypatch.setattr(spark.TaskContext, "get", lambda: task)
    monkeypatch.setattr(scoring.stale_modules, "any_modified", lambda since: False)
    seen = []

    def record(*args, **kwargs):
        seen.append(os.environ.get(VARIABLE))

    def predict(runner, tables):
        for table in tables:
            record()
            yield 1 / table

    factory = SimpleNamespace(initialize=record, build_single_process=record)
    model = SimpleNamespace(factory=factory, snapshot=None, use_gpu=use_gpu, outputs=predict)
    scorer = scoring.Scorer(lambda: model, worker_info, script_folder=sys.path[0])

    assert list(scorer.outputs(iter([1, 2]))) == [1, 0.5]
    assert os.environ.get(VARIABLE) == before
    later_task = scorer.outputs(iter([1, 0]))
    assert next(later_task) == 1
    assert os.environ.get(VARIABLE) == before
    with pytest.raises(ZeroDivisionError):
        next(later_task)
    assert os.environ.get(VARIABLE) == before
    assert seen == [before if expected is None else expected] * 6
