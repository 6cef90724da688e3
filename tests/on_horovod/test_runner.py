import gc
import os
import signal
import sys
import time
from unittest import mock

import cloudpickle
import psutil
import pytest
import ray

from orca.errors import ContextError, ResourceError, WorkerError, WorkerLostError
from orca.learn.horovod import HorovodRayRunner
from tests.conformance.reference import assert_close, descend, in_order, problem
from tests.on_horovod import scripts

pytestmark = pytest.mark.horovod

RANKS = [(0, 0, 2, 0, 1), (1, 1, 2, 0, 1)]


def counter_class():
    """Defines the class inside a function, so that no worker has to import this module."""

    class Counter:
        def __init__(self, start):
            self.count = start + int(os.environ["HOROVOD_RANK"])

        def add(self, amount):
            self.count += amount
            return self.count

    return Counter


def assert_trains_as_one_process(runner, script):
    x, y, weights = problem(scripts.STEPS * scripts.BATCH)
    expected = descend(weights, x, y, "mse", in_order(len(x), scripts.BATCH), scripts.RATE)
    first, second = runner.run(script, [x, y], {"weights": weights})
    assert_close(first, expected)
    assert_close(second, expected)


class TestOneRunner:
    @pytest.fixture(scope="class")
    @classmethod
    def runner(cls, context):
        with pytest.MonkeyPatch.context() as driver:
            driver.setenv("HOROVOD_FUSION_THRESHOLD", "4096")
            driver.setenv("HOROVOD_RANK", "7")
            runner = HorovodRayRunner(context, counter_class(), {"start": 10}, 2)
        with runner:
            yield runner

    def test_sizes_and_variables(self, runner):
        assert (runner.num_workers, runner.num_nodes, runner.cores_per_node) == (2, 2, 1)
        names = ["HOROVOD_RANK", "HOROVOD_FUSION_THRESHOLD", "OMP_NUM_THREADS"]
        names += ["HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_TIMEOUT_SECONDS"]
        assert runner.run(lambda: [os.environ[name] for name in names]) == [
            [rank, "4096", "1", "127.0.0.1", "120"] for rank in "01"
        ]

    def test_a_torch_script_matches_one_process(self, runner):
        assert_trains_as_one_process(runner, scripts.train_torch)

    def test_a_script_may_shut_horovod_down_and_start_it_again(self, runner):
        def again_and_again():
            import horovod.torch as hvd

            for _ in range(10):
                hvd.shutdown()
                seen = scripts.ranks()
            return seen

        assert runner.run(again_and_again) == [RANKS, RANKS]

    def test_every_way_of_calling_reaches_the_same_objects(self, runner):
        assert runner.execute(lambda counter: counter.add(1)) == [11, 12]
        assert runner.execute_single(lambda counter: counter.add(100)) == 111
        assert ray.get([worker.add.remote(1) for worker in runner.remote_workers]) == [112, 13]

    def test_run_remote_returns_at_once_and_calls_keep_their_order(self, runner, tmp_path):
        def note(word, after):
            deadline = time.monotonic() + 30
            while not after.exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            os.environ["NOTES"] = os.environ.get("NOTES", os.environ["HOROVOD_RANK"]) + word
            return os.environ["NOTES"]

        first = runner.run_remote(note, ["a", tmp_path / "go"])
        second = runner.run_remote(note, ["b"], {"after": tmp_path})
        assert ray.wait(first + second, timeout=0.5)[0] == []
        (tmp_path / "go").touch()
        assert runner.run(note, ["c", tmp_path]) == ["0abc", "1abc"]
        assert ray.get(first + second, timeout=30) == ["0a", "1a", "0ab", "1ab"]

    def test_an_error_that_leaves_horovod_whole_keeps_the_objects(self, runner):
        runner.run(scripts.ranks)
        before = runner.execute(lambda counter: counter.add(1))
        with pytest.raises(WorkerError, match="raised AttributeError"):
            runner.execute(lambda counter: counter.misspelt)
        assert runner.execute(lambda counter: counter.count) == before

    def test_nothing_of_horovod_listens_beyond_loopback(self, runner):
        def addresses():
            import horovod.torch as hvd

            hvd.shutdown()
            before = set(psutil.Process().net_connections())
            scripts.ranks()
            port = int(os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"])
            sockets = psutil.Process().net_connections()
            return {s.laddr.ip for s in sockets if s not in before or s.laddr.port == port}

        assert runner.run(addresses) == [{"127.0.0.1"}] * 2

    def test_an_object_without_the_group_s_signature_is_not_unpickled(self, runner):
        def receive_a_plain_pickle():
            import horovod.torch as hvd
            from horovod.torch import functions

            hvd.init()
            assert hvd.broadcast_object(hvd.rank()) == 0
            sender = cloudpickle if hvd.rank() == 0 else functions.cloudpickle
            with mock.patch.object(functions, "cloudpickle", sender):
                return hvd.broadcast_object("unsigned" * 10)

        with pytest.raises(
            WorkerError, match=r"rank 1 raised .*no worker of this group has signed"
        ):
            runner.run(receive_a_plain_pickle)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raises", "rank 1 raised KeyError"),
        ("shuts down and raises late", "rank 1 raised KeyError"),
        ("dies", "rank 1 was lost"),
    ],
)
def test_a_failure_frees_the_peer_and_the_next_call_works_unless_objects_were_lost(
    context, tmp_path, fault, message
):
    def script():
        import horovod.torch as hvd

        hvd.init()
        if hvd.rank() == 0:
            hvd.barrier()
            return
        (tmp_path / "fired").touch()
        if fault == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault != "raises":  # so that the peer's error comes first
            hvd.shutdown()
            time.sleep(0.5)
        raise KeyError("the user's bug")

    hosted = (counter_class(), {"start": 10}) if fault == "dies" else ()
    with HorovodRayRunner(context, *hosted, workers_per_node=2) as runner:
        with pytest.raises(WorkerError, match=message):
            ray.get(runner.run_remote(script), timeout=60)
        assert (tmp_path / "fired").exists()
        if hosted:
            with pytest.raises(ContextError, match="objects of worker_cls were lost"):
                runner.execute(lambda counter: counter.count)
        else:
            assert runner.run(scripts.ranks) == [RANKS, RANKS]


@pytest.mark.parametrize(("is_read", "reports"), [(True, 0), (False, 1)])
def test_ray_reports_a_failed_run_remote_only_if_nobody_reads_it(
    context, monkeypatch, is_read, reports
):
    unhandled = []
    monkeypatch.setattr(ray._private.worker, "_unhandled_error_handler", unhandled.append)
    with HorovodRayRunner(context, num_workers=2) as runner:
        refs = runner.run_remote(int, ["no number"])
        if is_read:
            with pytest.raises(WorkerError, match="raised ValueError"):
                ray.get(refs, timeout=60)
        else:
            assert ray.wait(refs[1:], timeout=60)[0]
        del refs
        gc.collect()
        time.sleep(2)
    assert len(unhandled) == reports


def test_keras_3_is_refused_a_distributed_optimizer_and_trains_with_allreduce(context):
    def wrap():
        import horovod.tensorflow.keras as hvd
        import keras

        hvd.init()
        hvd.DistributedOptimizer(keras.optimizers.SGD())

    with HorovodRayRunner(context, num_workers=2) as runner:
        with pytest.raises(WorkerError, match="does not average gradients on Keras 3"):
            runner.run(wrap)
        assert_trains_as_one_process(runner, scripts.train_keras_3)


def test_a_tf_keras_script_matches_one_process(context):
    variables = {"TF_USE_LEGACY_KERAS": 1}
    with HorovodRayRunner(context, num_workers=2, extra_env_vars=variables) as runner:
        assert_trains_as_one_process(runner, scripts.train_tf_keras)


def test_idle_groups_make_room_and_a_runner_keeps_its_cores_until_shutdown(context):
    shape = context.worker_shape(1)
    with context.cluster.pool.lease("an estimator", shape, "kind", wait=30, runtime_env={}) as idle:
        pass
    runner = HorovodRayRunner(context, timeout=1)
    assert idle.group.closed
    assert runner.cores_per_node == 2

    [pid] = runner.run(os.getpid)
    with pytest.raises(ResourceError, match="after 1 s only 0 of Ray's 2 are free"):
        HorovodRayRunner(context, start_timeout=1)
    assert runner.run(os.getpid) == [pid]
    with pytest.raises(WorkerLostError, match="longer than 1 s"):
        runner.run(time.sleep, [60])

    assert runner.run(os.getpid) != [pid]
    unfinished = runner.run_remote(time.sleep, [60])
    runner.shutdown()
    with pytest.raises(RuntimeError, match=r"shut down|was lost"):
        ray.get(unfinished, timeout=30)
    with pytest.raises(ContextError, match="is shut down"):
        runner.run(os.getpid)
    HorovodRayRunner(context, start_timeout=20).shutdown()


def test_a_start_that_fails_is_reported_and_frees_the_cores(context):
    with pytest.raises(WorkerLostError, match="start_timeout=3"):
        HorovodRayRunner(context, lambda: time.sleep(60), start_timeout=3)
    with pytest.raises(WorkerError, match="unexpected keyword argument 'begin'"):
        HorovodRayRunner(context, counter_class(), {"begin": 1}, start_timeout=20)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"use_gpu": True}, "needs a GPU, and Ray has none"),
        ({"workers_per_node": 3}, "needs 3 cores on each node"),
        ({"num_workers": 0}, "num_workers must be a whole number"),
        ({"num_workers": 2, "workers_per_node": 2}, "not both"),
        ({"start_timeout": 0}, "start_timeout must be a positive number"),
        ({"worker_cls": "Trainer"}, "worker_cls must be a function or a class"),
        ({"worker_param": {"start": 1}}, "holds the arguments of worker_cls"),
        ({"ray_ctx": None}, "ray_ctx must be"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_what_cannot_work_is_refused_before_any_worker_starts(context, monkeypatch, wrong, message):
    monkeypatch.setattr(
        context.cluster.pool, "lease", lambda *_, **__: pytest.fail("asked for workers")
    )
    with pytest.raises(ContextError, match=message):
        HorovodRayRunner(**{"ray_ctx": context, **wrong})


def test_without_horovod_the_error_names_the_command(context, monkeypatch):
    monkeypatch.setitem(sys.modules, "horovod.runner.http.http_server", None)
    with pytest.raises(ContextError, match="`orca install-horovod`"):
        HorovodRayRunner(context)


def test_an_error_shows_only_the_users_frames(context):
    def script():
        return {}["age"]

    with HorovodRayRunner(context, num_workers=2) as runner, pytest.raises(WorkerError) as caught:
        runner.run(script)
    assert str(caught.value).splitlines()[1:3] == [
        f'  File "{__file__}", line {script.__code__.co_firstlineno + 1}, in script',
        '    return {}["age"]',
    ]
    assert [entry.path.name for entry in caught.traceback] == ["test_runner.py"]
