"""Keras runners in plain processes, joined by real collectives: no Ray, no Spark."""

import importlib
import multiprocessing
import traceback
from dataclasses import dataclass, field

import cloudpickle
import numpy as np
import pandas as pd
import pytest

from learn.data.batches import CreatorFeed, TableFeed
from learn.distributed.channel import LocalChannel
from learn.distributed.worker_info import WorkerInfo
from learn.serialization import Serialized
from learn.state.snapshot import Snapshot
from learn.tf2 import strategy as strategies
from learn.tf2.options import Options
from learn.tf2.runner import TFRunner
from learn.tf2.saving import checkpoint
from learn.tf2.spec import KerasSpec
from orca.data._convert import local
from orca.data._convert.selection import ColumnArguments
from tests.learn.distributed.seats import worker_infos_on

SIZE = 3
LIBRARIES = ("keras", "tf_keras")
_ANSWER_SECONDS = 120


def pairwise(*cases):
    """Each case on one Keras in turn. `make test-all` runs it on the other too."""
    return [
        pytest.param(
            case,
            library,
            id=f"{getattr(case, '__name__', case)}-{library}",
            marks=[pytest.mark.slow] * ((number + place) % 2),
        )
        for number, case in enumerate(cases)
        for place, library in enumerate(LIBRARIES)
    ]


def on(quick):
    """Runs a test on both, and on the other only in `make test-all`."""
    both = [pytest.param(name, marks=[pytest.mark.slow] * (name != quick)) for name in LIBRARIES]
    return pytest.mark.parametrize("keras", both, indirect=True)


def creator(make, keras):
    """Of a function that takes the Keras to use."""
    name = keras.__name__
    return lambda config: make(importlib.import_module(name))


def feed(data, batch_size, shuffle=False, **columns):
    if callable(data):
        return CreatorFeed(creator=Serialized.of(data), batch_size=batch_size)
    columns = ColumnArguments(**columns, takes_text=True, takes_names=True)
    if isinstance(data, pd.DataFrame):
        selection = columns.resolve(list(data.columns))
        table = local.frame_table(data, selection.names)
    else:
        table, selection = local.arrays_table(data, columns, labelled=True)
    blocks = [table.slice(start, 5) for start in range(0, table.num_rows, 5)]
    return TableFeed(
        refs=tuple(blocks),
        block_rows=tuple(map(len, blocks)),
        row_bytes=1,
        selection=Serialized.of(selection),
        batch_size=batch_size,
        shuffle=shuffle,
    )


@dataclass
class Mailbox(LocalChannel):
    sent: list = field(default_factory=list)
    wants_stop: bool = False

    def send(self, message):
        self.sent.append(message)

    def stop_requested(self):
        return self.wants_stop


def alone(model_creator, snapshot=None):
    """A runner in this process."""
    return _runner(model_creator, strategies.Strategy(WorkerInfo()), snapshot)


def _runner(model_creator, strategy, snapshot):
    is_spec = isinstance(model_creator, KerasSpec)
    sealed = (
        (model_creator if is_spec else KerasSpec(model_creator=model_creator)).serialize().open()
    )
    return TFRunner(sealed, strategy, Mailbox(), snapshot or Snapshot(seed=0))


@dataclass
class Result:
    value: object
    snapshot: Snapshot
    sent: list

    @property
    def weights(self):
        return checkpoint.state_of(self.snapshot).weights

    def logged(self, name):
        return [epoch[name] for epoch in self.value]


class Team:
    def __init__(self, size=SIZE, strategy=strategies.DistributedStrategy):
        context = multiprocessing.get_context("spawn")
        self._pipes, self._processes = [], []
        for _ in range(size):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            self._processes.append(context.Process(target=_serve, args=(theirs, strategy)))
            self._processes[-1].start()
            theirs.close()

    def fit(
        self,
        model_creator,
        train,
        validation=None,
        *,
        snapshot=None,
        epochs=1,
        resume_point=None,
        **options,
    ):
        options = Options(epochs=range(epochs), **options)
        return self.run(
            model_creator, lambda r: r.fit(train, validation, options, resume_point), snapshot
        )

    def evaluate(self, model_creator, data, **options):
        return self.run(model_creator, lambda r: r.evaluate(data, Options(**options)))[0].value

    def run(self, model_creator, function, snapshot=None):
        """What `function(runner)` leaves on each worker. All must fail, or none."""
        results = self.outcomes(model_creator, function, snapshot)
        errors = [result for result in results if isinstance(result, Exception)]
        if errors:
            assert len(errors) == len(results), errors
            raise errors[0]
        return results

    def outcomes(self, model_creator, function, snapshot=None):
        for pipe, worker_info in zip(
            self._pipes, worker_infos_on([1] * len(self._pipes)), strict=True
        ):
            with worker_info.listener:
                pipe.send(worker_info)
            pipe.send_bytes(cloudpickle.dumps((model_creator, function, snapshot)))
        return [self._answer(pipe) for pipe in self._pipes]

    def _answer(self, pipe):
        if not pipe.poll(_ANSWER_SECONDS):
            self.close()
            raise TimeoutError("A worker did not answer.")
        try:
            return cloudpickle.loads(pipe.recv_bytes())
        except EOFError as error:
            return error

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def _serve(pipe, strategy_class):
    while True:
        worker_info, job = pipe.recv(), pipe.recv_bytes()
        strategy = strategy_class(worker_info)
        try:
            model_creator, function, snapshot = cloudpickle.loads(job)
            runner = _runner(model_creator, strategy, snapshot)
            result = Result(function(runner), runner.snapshot(), runner.state.channel.sent)
        except Exception as error:
            error.add_note(traceback.format_exc())
            error.spent = strategies.is_cluster_broken()
            result = error
        strategy.close()
        pipe.send_bytes(cloudpickle.dumps(result))


def regression(rows, width=3, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, width)).astype("f4")
    return x, (x.sum(1, keepdims=True) + random.normal(size=(rows, 1))).astype("f4")


def mlp(keras, loss="mse", optimizer="adam", middle=(), **arguments):
    layers = keras.layers
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4, "tanh"), *middle, layers.Dense(1)])
    model.compile(optimizer, loss, **arguments)
    return model


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-6)


def assert_identical(results):
    for result in results[1:]:
        for ours, first in zip(result.weights, results[0].weights, strict=True):
            np.testing.assert_array_equal(ours, first)
