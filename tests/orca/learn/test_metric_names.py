"""A torch estimator uses one name for each metric, in its results and in its callbacks."""

import io
import json

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from learn.state.resume_point import ResumePoint
from orca.errors import ArgumentError
from orca.learn._estimator import trainer_of
from orca.learn._reporting.listener import FitListener
from orca.learn.metrics import MAE
from orca.learn.pytorch import Estimator, TrainingOperator
from orca.learn.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint
from tests.orca.learn.local_workers import LocalWorkers

X = torch.linspace(-1, 1, 8)[:, None]


def data(config, batch_size):
    return DataLoader(TensorDataset(X, 2 * X), batch_size)


@pytest.fixture
def build(context):
    """Builds estimators whose one worker is this process."""
    managers, threads = [], torch.get_num_threads()

    def build(operator=None, **options):
        parts = {"model": lambda config: nn.Linear(1, 1), "loss": nn.MSELoss(), "metrics": [MAE()]}
        estimator = Estimator.from_torch(
            **parts, optimizer=torch.optim.SGD, config={"lr": 0.1}, training_operator_cls=operator
        )
        for manager in managers:
            manager.release()
        spec = trainer_of(estimator).spec
        managers.append(LocalWorkers(spec.worker_settings))
        return spec.build(workers=managers[-1], **options)

    yield build
    for manager in managers:
        manager.release()
    torch.set_num_threads(threads)


def test_fit_evaluate_and_the_history_agree_on_the_names(build):
    estimator = build()
    [epoch], scores = estimator.fit(data, validation_data=data), estimator.evaluate(data)
    assert list(scores) == ["num_samples", "loss", "mae", "val_loss", "MAE"]
    assert list(estimator.history)[:3] == ["loss", "val_loss", "val_mae"]
    assert set(epoch.by_name()) == {"epoch", *estimator.history}
    error = (estimator.get_model()(X) - 2 * X).abs().mean().item()
    assert [scores["MAE"], scores["mae"], epoch["val_mae"]] == pytest.approx([error] * 3)
    assert torch.is_tensor(scores["mae"])
    assert repr(scores) == repr(scores.by_name() | {"mae": float(scores["mae"])})
    assert json.loads(json.dumps(scores.by_name()))["mae"] == pytest.approx(error)
    assert (scores["val_loss"], epoch["train_loss"]) == (epoch["val_loss"], epoch["loss"])

    torch.save([epoch], file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()))[0]["train_loss"] == epoch["loss"]


def test_callbacks_take_any_spelling(build, tmp_path):
    stoppers = [EarlyStopping(name, 9) for name in ("MAE", "mae", "val_mae", "validation_mae")]
    callbacks = [*stoppers, ModelCheckpoint(tmp_path / "{MAE:.2f}-{train_loss:.2f}")]
    estimator = build()
    last = estimator.fit(data, 2, validation_data=data, callbacks=callbacks)[-1]
    mae, loss = float(last["val_mae"]), last["train_loss"]
    assert [stopper.best for stopper in stoppers] == [mae] * 4
    assert (tmp_path / f"MAE={mae:.2f}-train_loss={loss:.2f}.ckpt").exists()


def test_a_name_that_matches_nothing_is_refused_before_training(build, tmp_path):
    estimator = build()
    with pytest.raises(ArgumentError, match=r"'val_auc', but .*: 'loss', 'val_loss', 'val_mae'\."):
        estimator.fit(data, validation_data=data, callbacks=[EarlyStopping("val_auc")])
    with pytest.raises(ArgumentError, match="file name is 'los'"):
        estimator.fit(data, callbacks=[ModelCheckpoint(tmp_path / "{los}")])
    assert not trainer_of(estimator).workers.group.calls
    # Only the worker can tell that this creator returns no validation data.
    with pytest.raises(ArgumentError, match="needs validation data"):
        estimator.fit(data, callbacks=[EarlyStopping()])
    assert estimator.history.empty


def test_statistics_of_the_users_own_can_be_monitored(build):
    class AddsError(Callback):
        def after_train_epoch(self, runner):
            runner.epoch_stats["val_Error"] = runner.epoch_stats["loss"] / 2

    class AddsNorm(TrainingOperator):
        def train_batch(self, batch, batch_info):
            return super().train_batch(batch, batch_info) | {"norm": 3.0}

    [epoch] = build().fit(data, callbacks=[AddsError(), stopper := EarlyStopping("val_error")])
    assert stopper.best == epoch["val_Error"] == epoch["train_loss"] / 2
    build(AddsNorm).fit(data, callbacks=[stopper := EarlyStopping("norm", mode="min")])
    assert stopper.best == 3
    with pytest.raises(ArgumentError, match=r"'nrom', but .*'loss', 'norm'"):
        build(AddsNorm).fit(data, callbacks=[EarlyStopping("nrom", mode="min")])


def test_the_statistics_that_a_callback_keeps_outlive_a_restart(build):
    class Keeps(Callback):
        def __init__(self):
            self.epochs = []

        def after_train_epoch(self, runner):
            self.epochs.append(runner.epoch_stats)
            runner.epoch_stats["total"] = sum(epoch["train_loss"] for epoch in self.epochs)

    class KeepsPoints(FitListener):
        def on_resume_point(self, point):
            points.append(point)

    points: list[ResumePoint] = []
    first, second = build(listeners=[KeepsPoints()]).fit(data, 2, callbacks=[Keeps()])
    point = next(point for point in points if point.start and point.start.epoch == 1)
    resumed = build(resume_point=point).fit(data, 2, callbacks=[Keeps()])
    assert resumed[-1]["total"] == pytest.approx(first["train_loss"] + second["train_loss"])
