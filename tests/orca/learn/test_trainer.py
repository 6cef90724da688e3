"""The driver's side of a fit, with one real torch runner in the test's own process."""

import pickle

import cloudpickle
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from learn.state.resume_point import ResumePoint
from orca.learn._estimator import trainer_of
from orca.learn._recovery.checkpoint_file import unpack_identity
from orca.learn._reporting.listener import FitListener
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint
from ray_context.errors import WorkerLostError
from tests.orca.learn.local_workers import LocalWorkers


def data(config, batch_size):
    x = torch.linspace(-1, 1, 8)[:, None]
    return DataLoader(TensorDataset(x, 2 * x), batch_size)


def sgd(model, config):
    return torch.optim.SGD(model.parameters(), config["lr"], momentum=0.9)


def weights(estimator):
    return [parameter.tolist() for parameter in estimator.get_model().parameters()]


class Recorder(FitListener):
    def __init__(self, stops_after=None):
        self.epochs, self.points, self.stops_after = [], [], stops_after

    def on_resume_point(self, point):
        self.points.append(point)

    def on_epoch_end(self, stats):
        self.epochs.append(stats["epoch"])
        self.should_stop = stats["epoch"] == self.stops_after


@pytest.fixture
def new_spec(context):
    def new_spec(model=lambda config: nn.Linear(1, 1), **arguments):
        estimator = Estimator.from_torch(
            model=model, optimizer=sgd, loss=nn.MSELoss(), config={"lr": 0.1}, seed=3, **arguments
        )
        return trainer_of(estimator).spec

    return new_spec


@pytest.fixture
def build():
    """Builds estimators from specs. Each replaces the last, since they share this process."""
    managers = []

    def build(spec, **options):
        for manager in managers:
            manager.release()
        managers.append(LocalWorkers(spec.worker_settings))
        return spec.build(workers=managers[-1], **options)

    threads = torch.get_num_threads()
    yield build
    for manager in managers:
        manager.release()
    torch.set_num_threads(threads)


def test_a_listener_can_stop_a_fit_and_another_estimator_can_finish_it(new_spec, build):
    spec, first, second = new_spec(), Recorder(stops_after=2), Recorder()
    (whole := build(spec)).fit(data, epochs=3, batch_size=4)

    stopped = build(spec, listeners=[first])
    assert [stats["epoch"] for stats in stopped.fit(data, epochs=3, batch_size=4)] == [1, 2]
    assert len(stopped.history) == 2

    point = ResumePoint(start=first.points[-1].start)
    resumed = build(spec, listeners=[second], resume_point=point)
    assert len(resumed.fit(data, epochs=3, batch_size=4)) == 3
    assert (second.epochs, second.points[-1].is_finished) == ([3], True)
    assert weights(resumed) == weights(whole)


def test_a_listener_can_stop_a_fit_before_anything_starts(new_spec, build, tmp_path):
    class StopsAtOnce(FitListener):
        def on_data_checked(self, train, validation):
            self.should_stop = True

    estimator = build(new_spec(), listeners=[StopsAtOnce()])
    assert estimator.fit(data, callbacks=[ModelCheckpoint(tmp_path / "new/model")]) == []
    assert (trainer_of(estimator).workers.group.calls, list(tmp_path.iterdir())) == ([], [])


def test_a_lost_worker_changes_only_the_count_of_restarts(new_spec, build):
    class LosesTheWorkerOnce(FitListener):
        def on_epoch_end(self, stats):
            if stats["epoch"] == 1:
                raise WorkerLostError("It is gone.")

    spec, recorder = new_spec(), Recorder()
    (whole := build(spec)).fit(data, epochs=2, batch_size=4)
    estimator = build(spec, listeners=[recorder, LosesTheWorkerOnce()])
    stats = estimator.fit(data, epochs=2, batch_size=4)
    assert ([epoch["restarts"] for epoch in stats], recorder.epochs) == ([0, 1], [1, 2])
    assert weights(estimator) == weights(whole)


def test_runners_are_built_again_only_for_a_state_from_outside(new_spec, build):
    estimator = build(new_spec())
    calls = trainer_of(estimator).workers.group.calls
    estimator.fit(data)
    estimator.evaluate(data)
    estimator.fit(data)
    assert calls.count("build") == 1
    estimator.load_state_dict(estimator.get_state_dict())
    estimator.evaluate(data)
    assert calls.count("build") == 2


def test_a_pickled_spec_builds_an_estimator_with_another_config(new_spec, build, context):
    spec = new_spec(model=(module := nn.Linear(1, 1)))
    expected = [parameter.tolist() for parameter in module.parameters()]
    nn.init.zeros_(module.weight)  # The spec has the module as it was.
    context.cluster.close()
    estimator = build(pickle.loads(cloudpickle.dumps(spec)).with_config({"lr": 0.0}))
    estimator.fit(data)
    assert (weights(estimator), spec.config) == (expected, {"lr": 0.1})


def test_early_stopping_gives_a_run_the_same_identity_each_time(new_spec, build, tmp_path):
    def identity(name, patience):
        callback = EarlyStopping("train_loss", patience)
        build(new_spec(model_dir=tmp_path / name)).fit(data, callbacks=[callback])
        assert callback.best_epoch == 1
        newest = max((tmp_path / name / "checkpoints").iterdir())
        return unpack_identity(newest.read_bytes(), str(newest))

    assert identity("first", 1) == identity("second", 1) != identity("third", 2)


def test_early_stopping_has_its_results_when_a_resumed_call_had_finished(new_spec, build):
    spec, recorder = new_spec(), Recorder()
    first, second = EarlyStopping("train_loss"), EarlyStopping("train_loss")
    build(spec, listeners=[recorder]).fit(data, epochs=2, callbacks=[first])
    build(spec, resume_point=recorder.points[-1]).fit(data, epochs=2, callbacks=[second])
    assert (second.best, second.best_epoch) == (first.best, 2)


def test_saving_and_loading_read_no_weights_to_hash_them(new_spec, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to_dense", lambda _: hashed.append(1))
    estimator, hashed = new_spec().build(), []
    estimator.load(estimator.save(tmp_path / "model.pt"))
    assert not hashed


def test_listeners_hear_a_statistic_that_is_a_tensor_of_one_value(new_spec, build):
    class AddsTensors(Callback):
        def after_train_epoch(self, runner):
            runner.epoch_stats.update(temperature=torch.tensor([0.5]), by_class=torch.ones(2))

    class KeepsStats(FitListener):
        def on_epoch_end(self, stats):
            self.stats = stats

    listener = KeepsStats()
    build(new_spec(), listeners=[listener]).fit(data, callbacks=[AddsTensors()])
    assert listener.stats["temperature"] == 0.5
    assert "by_class" not in listener.stats
