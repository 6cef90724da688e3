import pytest

from ray_context.errors import ResourceError
from ray_context.sizing import WorkerShape, shape_workers, with_gpus


@pytest.mark.parametrize(
    ("per_node", "nodes", "node_cores", "node_cpus", "spark_cpus", "wanted"),
    [
        (1, 1, 2, [2], 0, WorkerShape(1, 1, 2)),
        (2, 1, 2, [2], 0, WorkerShape(1, 2, 1)),
        (3, 1, 8, [8], 0, WorkerShape(1, 3, 2)),
        (2, 3, 4, [4, 4, 16], 0, WorkerShape(3, 6, 2)),
        (1, 1, 4, [4], 1, WorkerShape(1, 1, 3)),
        (1, 1, 2, [8], 1, WorkerShape(1, 1, 2)),
    ],
)
def test_cores_are_divided_evenly_among_workers(
    per_node, nodes, node_cores, node_cpus, spark_cpus, wanted
):
    shape = shape_workers(
        per_node, nodes=nodes, node_cores=node_cores, node_cpus=node_cpus, spark_cpus=spark_cpus
    )
    assert shape == wanted


@pytest.mark.parametrize(
    ("per_node", "nodes", "node_cores", "node_cpus", "spark_cpus", "message"),
    [
        (3, 1, 2, [2], 0, "needs 3 cores on each node, and the context has 2"),
        (1, 1, 4, [2, 2], 0, r"need 4 CPUs, and Ray's nodes have 2 \+ 2"),
        (1, 1, 1, [], 0, "Ray's nodes have 0"),
        (2, 1, 2, [2], 1, "need at least 2 CPU.*1 of Ray's 2 are free"),
    ],
)
def test_what_can_never_fit_is_refused(per_node, nodes, node_cores, node_cpus, spark_cpus, message):
    with pytest.raises(ResourceError, match=message):
        shape_workers(
            per_node, nodes=nodes, node_cores=node_cores, node_cpus=node_cpus, spark_cpus=spark_cpus
        )


@pytest.mark.parametrize(
    ("asked", "node_cpus", "expected"),
    [
        ({"workers": 3}, [8, 8], (3, 4)),
        ({"workers": 1}, [8, 8], (1, 8)),
        ({"workers": 20, "min_workers": 4}, [8, 8], (16, 1)),
        ({"min_workers": 1}, [8], (2, 8)),
        ({"workers": 3, "spark_cpus": 13}, [8, 8], (3, 1)),
    ],
)
def test_a_number_of_workers_overrides_the_sizing_and_a_minimum_allows_fewer(
    asked, node_cpus, expected
):
    shape = shape_workers(1, nodes=2, node_cores=8, node_cpus=node_cpus, **asked)
    assert (shape.workers, shape.cores, shape.min_workers) == (*expected, asked.get("min_workers"))


@pytest.mark.parametrize(
    ("asked", "refusal"),
    [({"workers": 17}, "17 workers need"), ({"min_workers": 3}, "min_workers is 3")],
)
def test_an_impossible_number_of_workers_is_refused(asked, refusal):
    with pytest.raises(ResourceError, match=refusal):
        shape_workers(1, nodes=2, node_cores=8, node_cpus=[8, 8], **asked)


def test_each_worker_needs_its_gpu_on_a_node_that_has_its_cores():
    nodes = [{"CPU": 4, "GPU": 3}, {"CPU": 4, "GPU": 1}, {"GPU": 8}]
    assert with_gpus(WorkerShape(2, 3, 2), 1, nodes) == WorkerShape(2, 3, 2, gpus=1)
    assert with_gpus(WorkerShape(2, 4, 2, min_workers=3), 1, nodes).gpus == 1
    with pytest.raises(ResourceError, match=r"4 worker.* nodes have 3 \+ 1 GPU"):
        with_gpus(WorkerShape(2, 4, 2), 1, nodes)
    with pytest.raises(ResourceError, match="Ray has none"):
        with_gpus(WorkerShape(1, 1, 1), 1, [{"CPU": 1}, {"GPU": 8}])
