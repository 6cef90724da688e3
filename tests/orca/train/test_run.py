"""The arguments of `run`, and loops on real workers."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest

from orca import train
from orca.data import to_blocks
from orca.errors import ArgumentError, CheckpointError, DataError, ResourceError
from orca.train._in_worker import LINGER_SECONDS
from tests import faults
from tests.orca.train import loops
from tests.waiting import eventually

QUIET = {"workers_per_node": 2, "progress_bar": False}


@pytest.mark.smoke
def test_two_workers_share_the_rows_and_report_at_their_own_pace(spark, tmp_path):
    reports, seen = [], tmp_path / "seen"

    def loop(config):
        import torch

        rank, counts = train.world_rank(), torch.zeros(config["rows"])
        for batch in train.get_dataset_shard("train").to_torch(4):
            counts[batch["row.id"]] += 1
            torch.distributed.barrier()
        torch.distributed.all_reduce(counts)
        for number in range(2 - rank):
            train.report({"number": number}, checkpoint={"rank": torch.tensor(rank)})
        while not seen.exists():  # which the driver makes when it hears
            time.sleep(0.01)
        (whole,) = train.get_dataset_shard("val").iter_batches(8)
        variables = [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")]
        own = [rank, train.local_rank(), train.world_size(), str(train.get_device())]
        return counts.tolist(), sorted(whole["text"]), variables, own

    datasets = {
        "train": spark.range(17).toDF("row.id"),  # the last row has a step to itself
        "val": spark.sql("select * from values ('a'), ('é'), ('c') as t(text)"),
    }
    callbacks = [reports.append, lambda report: seen.touch()]
    result = train.run(
        loop, {"rows": 17}, datasets, replicate=["val"], callbacks=callbacks, timeout=60, **QUIET
    )
    assert result.returns == [
        ([1] * 17, ["a", "c", "é"], [str(rank), str(rank), "2"], [rank, rank, 2, "cpu"])
        for rank in range(2)
    ]
    assert result.history == [{"number": 0}, {"number": 1}]
    assert sorted(report.rank for report in reports) == [0, 0, 1]
    assert result.checkpoint["rank"] == 0
    assert eventually(lambda: not faults.workers())


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"backend": "horovd"}, ArgumentError, "Did you mean 'horovod'"),
        ({"fn": None}, ArgumentError, "without calling it"),
        ({"fn": lambda a, b: 0}, ArgumentError, "must take one argument"),
        ({"config": [1]}, ArgumentError, "config must be a dict"),
        ({"config": {"rows": (n for n in ())}}, ArgumentError, "'rows', a generator"),
        ({"datasets": [1]}, ArgumentError, "dict by name"),
        ({"datasets": {"val": 1}, "replicate": ["vall"]}, ArgumentError, "Did you mean 'val'"),
        ({"callbacks": [object()]}, ArgumentError, "functions of one Report"),
        ({"num_workers": 2, "workers_per_node": 2}, ArgumentError, "not both"),
        ({"seed": -1}, ArgumentError, "seed must be"),
        ({"resume_from_checkpoint": 3}, ArgumentError, "a dict, a path or a Checkpoint"),
        ({"resume_from_checkpoint": __file__}, CheckpointError, "from_directory"),
        ({"checkpoint_path": os.path.dirname(__file__)}, CheckpointError, "is a folder"),
    ],
)
def test_run_refuses_bad_arguments_before_it_needs_a_context(options, kind, words):
    with pytest.raises(kind, match=words):
        train.run(**{"fn": lambda config: 0} | options)


def test_what_cannot_run_is_refused_before_any_worker_starts(spark):
    def assert_refused(kind, words, **options):
        with pytest.raises(kind, match=words):
            train.run(lambda: None, **options)

    assert_refused(ResourceError, "needs a GPU", use_gpu=True)
    assert_refused(ResourceError, "needs 3 cores", workers_per_node=3)
    assert_refused(ArgumentError, r"datasets\['train'\]", datasets={"train": "rows.csv"})
    assert_refused(DataError, "'val' is empty", datasets={"val": spark.range(0)})
    few = {"datasets": {"val": loops.FRAME[:1]}, "workers_per_node": 2}
    assert_refused(DataError, r"1 row\(s\) for 2 workers.*replicate=\['val'\]", **few)
    with pytest.raises(ArgumentError, match="'spark', a SparkSession"):
        train.run(lambda: spark.version)


@pytest.mark.slow
def test_importing_loads_no_framework():
    code = "import sys, orca.train; assert not {'torch', 'tensorflow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@pytest.mark.slow
def test_stock_keras_fit_trains_as_one_process_does_after_a_lost_worker(spark, tmp_path):
    fault = faults.Fault(tmp_path / "fault", times=(3,))

    def fit(data, **options):
        import tf_keras as keras

        layers = [keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones")]
        model = keras.Sequential(layers)
        model.compile(keras.optimizers.SGD(0.02, 0.9), "mse")
        model.fit(data, epochs=loops.EPOCHS, verbose=0, **options)
        return model

    def loop():
        import tensorflow as tf
        import tf_keras as keras

        shard, strategy = train.get_dataset_shard(), tf.distribute.MultiWorkerMirroredStrategy()
        with strategy.scope():
            data = shard.to_tf(8, feature_cols=["a", "b.c"], label_cols="y", strategy=strategy)
            hook = keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: fault())
            hooks = [] if train.world_rank() else [hook]  # its peer fails at once, with an OpError
            model = fit(data, steps_per_epoch=shard.steps(8), callbacks=hooks)
            weights = train.prepare_model(model).get_weights()

            class Total(keras.metrics.Sum):
                def update_state(self, labels, outputs, sample_weight=None):
                    super().update_state(labels + 1)

            counter = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
            counter.compile(loss="mse", metrics=[Total()])
            normal = keras.Sequential([keras.Input((2,)), keras.layers.BatchNormalization()])
        if train.world_rank() == 0:  # reading its statistics would take a collective
            train.report({}, checkpoint={"weights": normal.weights})
        columns = {"feature_cols": ["a", "b.c"], "label_cols": "id"}
        with pytest.raises(ArgumentError, match="Pass strategy= to to_tf"):
            shard.to_tf(8, **columns)
        ids = shard.to_tf(8, **columns, strategy=strategy)
        total = counter.evaluate(ids, steps=shard.steps(8), verbose=0)[1]
        with pytest.raises(ArgumentError, match="outside a strategy"):
            train.prepare_model(keras.Sequential([keras.Input((2,))]))
        return weights, total, train.get_device()

    datasets = {"train": to_blocks(loops.FRAME)}
    result = train.run(loop, datasets=datasets, backend="tf2", seed=loops.SEED, **QUIET)
    fault.assert_fired()
    assert result.checkpoint["weights"][-1].tolist() == [1, 1]

    x, y = loops.FRAME[["a", "b.c"]].to_numpy(), loops.FRAME["y"].to_numpy()
    steps = [(x[rows], y[rows]) for epoch in loops.batches_of_one_process(16) for rows in epoch]
    expected = fit((step for step in steps), steps_per_epoch=6)
    for weights, total, device in result.returns:
        for own, theirs in zip(weights, expected.get_weights(), strict=True):
            np.testing.assert_allclose(own, theirs, atol=1e-5)
        assert (total, device) == (sum(range(1, 93)), "/CPU:0")


@pytest.mark.horovod
def test_horovod_gives_a_keras_model_the_weights_of_rank_0(spark):
    def loop():
        import horovod.tensorflow as hvd
        import keras

        first = keras.initializers.Constant(train.world_rank() + 1)
        layers = [keras.Input((1,)), keras.layers.Dense(1, kernel_initializer=first)]
        model = train.prepare_model(keras.Sequential(layers))
        total = hvd.allreduce(keras.ops.ones(()), op=hvd.Sum)
        train.report({"sum": total}, {"weights": model.weights})
        if train.world_rank() == 0:  # work of its own, after its peer has left the group
            time.sleep(LINGER_SECONDS + 1)
        return hvd.rank(), model.get_weights()[0].item(), train.get_device()

    result = train.run(loop, backend="horovod", **QUIET)
    assert result.returns == [(0, 1.0, "/CPU:0"), (1, 1.0, "/CPU:0")]
    assert (result.history, result.checkpoint["weights"][0].tolist()) == ([{"sum": 2}], [[1.0]])
