"""The hooks, statistics and stopping rules of the training loop, on three workers."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from learn.distributed.channel import File
from learn.errors import ArgumentError
from learn.pytorch.callbacks import Callback, CallbackList, MainCallback
from learn.pytorch.saving import checkpoint
from learn.state.snapshot import Snapshot
from orca.learn.metrics import MAE
from tests.learn.pytorch.reference import SGD, SPEC, assert_matches, mlp, plain_loop
from tests.learn.pytorch.workers import record, regression


def test_hooks_run_in_order_with_the_main_callback_first(processes):
    def recording(name, base):
        def hook(self, runner):
            record(runner, name)
            getattr(base, name)(self, runner)

        return hook

    staged = [n for n in vars(Callback) if n.count("_") == 2 and not n.startswith("every")]
    plain = type("Plain", (Callback,), {n: recording(n, Callback) for n in [*staged, "after_run"]})
    own = ["on_train_forward", "on_val_forward", "on_iter_backward", "on_lr_adjust", "before_run"]
    main = type("Main", (MainCallback,), {n: recording(n, MainCallback) for n in own})
    data = regression(3)
    results = processes.fit(SPEC, data, 3, validation=data, callbacks=[plain(), main()])
    expected = (
        "before_run before_train_epoch before_train_iter on_train_forward on_iter_backward "
        "after_train_iter on_lr_adjust before_val_epoch before_val_iter on_val_forward "
        "after_val_iter after_val_epoch after_train_epoch after_run"
    )
    assert [result.records for result in results] == [expected.split()] * 3


def test_an_epochs_statistics_are_over_the_rows_of_all_workers(processes):
    class Extra(Callback):
        def after_train_iter(self, runner):
            runner.metrics_stats["label"] = runner.target.mean()

        def after_train_epoch(self, runner):
            record(runner, {k: float(runner.epoch_stats[k]) for k in ("epoch", "val_mae")})

    x, y = regression(11)
    spec = {**SPEC, "optimizer": partial(torch.optim.SGD, lr=0), "metrics": MAE()}
    results = processes.fit(
        spec, (x, y), 5, validation=(x[:4], y[:4]), epochs=2, callbacks=[Extra()]
    )
    torch.manual_seed(0)
    errors = (mlp()(torch.tensor(x)).detach().numpy() - y)[:, 0]
    stats = dict(results[0].stats[1].overall)
    assert 0 < stats.pop("data_wait_seconds") < stats["seconds"]
    assert stats.pop("rows_per_second") == 11 / stats.pop("seconds")
    assert stats == pytest.approx(
        {
            "epoch": 2,
            "restarts": 0,
            "batch_count": 3,
            "num_samples": 11,
            "val_num_samples": 4,
            "train_loss": np.mean(errors**2),
            "last_train_loss": errors[-1] ** 2,
            "label": y.mean(),
            "last_label": y[-1, 0],
            "val_loss": np.mean(errors[:4] ** 2),
            "val_mae": np.abs(errors[:4]).mean(),
        },
        rel=1e-5,
    )
    assert [result.stats[1].own["num_samples"] for result in results] == [5, 4, 2]
    assert results[0].records == results[2].records


def test_a_filler_is_hidden_from_callbacks(processes):
    class Watch(Callback):
        def before_train_iter(self, runner):
            record(runner, runner.batch[0][:, 0].tolist())

        def after_train_iter(self, runner):
            record(runner, (len(runner.output), int(runner.model.module[0].num_batches_tracked)))

    x = np.arange(4 * 2 * 3, dtype="f4").reshape(4, 2, 3)
    spec = {**SPEC, "model": lambda: nn.Sequential(nn.BatchNorm1d(2))}
    results = processes.fit(spec, (x, x), 3, callbacks=[Watch()])
    assert results[0].records == [[[0, 1, 2]], (1, 1), [[18, 19, 20]], (1, 2)]
    assert results[1].records == [[[6, 7, 8]], (1, 1), [], (0, 2)]
    assert_matches(results, results[0].weights)


@pytest.mark.parametrize("tracked", [True, False])
def test_batch_norm_takes_a_share_of_one_row(processes, tracked):
    def model():
        return nn.Sequential(nn.BatchNorm1d(3, track_running_stats=tracked), nn.Linear(3, 1))

    data = regression(9)
    results = processes.fit({**SPEC, "model": model}, data, 4, validation=data)
    assert np.isfinite([results[0].stats[0].overall[k] for k in ("train_loss", "val_loss")]).all()
    if tracked:  # the last batch, of one row, uses the running statistics
        assert results[0].weights["0.num_batches_tracked"] == 2


def test_a_model_that_squeezes_away_a_batch_of_one(processes):
    class Squeezing(nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    x, y = regression(7)
    for outputs, labels, loss in ((1, y, nn.MSELoss), (2, (y > 0) * 1, nn.CrossEntropyLoss)):
        spec = {"model": partial(Squeezing, 3, outputs), "optimizer": SGD, "loss": loss}
        target = labels[:, 0] if outputs == 2 else labels
        expected = plain_loop(partial(nn.Linear, 3, outputs), SGD, loss(), x, target, 3)
        assert_matches(processes.fit(spec, (x, labels), 3), expected)


def test_one_worker_stops_all_at_that_step(processes):
    class Stop(Callback):
        def after_train_iter(self, runner):
            runner.stop = runner.rank == 2 and runner.global_step == 2

    x, y = regression(20)
    results = processes.fit(SPEC, (x, y), 5, epochs=3, callbacks=[Stop()])
    assert len(results[0].stats) == 1
    assert_matches(results, plain_loop(mlp, SGD, nn.MSELoss(), x[:10], y[:10], 5))


def test_max_steps_overrides_epochs(processes):
    x, y = regression(10)
    results = processes.fit(SPEC, (x, y), 5, epochs=1, max_steps=3)
    assert [stats.overall["batch_count"] for stats in results[0].stats] == [2, 1]
    assert_matches(results, plain_loop(mlp, SGD, nn.MSELoss(), np.r_[x, x[:5]], np.r_[y, y[:5]], 5))


def test_reduce_lr_on_plateau_gets_the_global_validation_loss(processes):
    plateau = partial(torch.optim.lr_scheduler.ReduceLROnPlateau, patience=5)
    spec, data = {**SPEC, "scheduler_creator": plateau}, regression(10)
    for result in processes.fit(spec, data, 5, validation=data):
        assert result.state["schedulers"][0]["best"] == result.stats[0].overall["val_loss"]


def test_dropout_differs_between_workers_and_repeats_between_runs(processes):
    class Mask(Callback):
        def after_train_iter(self, runner):
            record(runner, (runner.output == 0).tolist())

    spec = {**SPEC, "model": lambda: nn.Sequential(nn.Linear(3, 40), nn.Dropout())}
    data = regression(3)[0], np.zeros((3, 40), "f4")
    first, second = (processes.fit(spec, data, 3, epochs=2, callbacks=[Mask()]) for _ in range(2))
    assert len({str(mask) for result in first for mask in result.records}) == 6
    assert [result.records for result in first] == [result.records for result in second]


def test_rank_0_alone_sends_snapshots_and_files(processes):
    class Save(Callback):
        def after_train_epoch(self, runner):
            if self.every_n_epoch(runner, 2):
                runner.save_checkpoint(f"m-{runner.epochs}.ckpt", save_weights_only=True)

    results = processes.fit(SPEC, regression(10), 5, epochs=2, callbacks=[Save()])
    kept = [[m for m in result.sent if isinstance(m, Snapshot | File)] for result in results]
    assert kept[1:] == [[], []]
    first, file, second = kept[0]
    assert [(s.epoch, s.global_step, len(s.history)) for s in (first, second)] == [
        (1, 2, 1),
        (2, 4, 2),
    ]
    saved = checkpoint.read(file.content, file.path, trusted=False)
    assert (file.path, "optimizers" in saved) == ("m-2.ckpt", False)
    torch.testing.assert_close(saved["models"][0], results[1].weights)


def test_a_main_callback_cannot_drop_the_row_weights_unnoticed(processes):
    class Own(MainCallback):
        def __init__(self, weighs):
            self.weighs = weighs

        def on_iter_forward(self, runner):
            each = (runner.model(runner.batch[0]) - runner.batch[1])[:, 0] ** 2
            runner.loss = (each * runner.sample_weight if self.weighs else each).mean()

    data = (*regression(7), np.arange(7.0))
    with pytest.raises(ArgumentError, match="weight_col had no effect"):
        processes.fit(SPEC, data, 5, callbacks=[Own(weighs=False)])
    assert_matches(
        processes.fit(SPEC, data, 5, callbacks=[Own(True)]), processes.fit(SPEC, data, 5)[0].weights
    )


def test_wrong_callbacks_are_refused():
    with pytest.raises(ArgumentError, match="at most one MainCallback"):
        CallbackList([MainCallback(), MainCallback()])
    with pytest.raises(ArgumentError, match="takes objects of"):
        CallbackList([Callback])


def test_reduce_lr_on_plateau_with_mode_max_is_refused(processes):
    plateau = partial(torch.optim.lr_scheduler.ReduceLROnPlateau, mode="max")
    with pytest.raises(ArgumentError, match="mode must be 'min'"):
        processes.fit({**SPEC, "scheduler_creator": plateau}, regression(3), 3)


def test_after_train_epoch_does_not_run_after_an_interrupted_validation(processes):
    class Interrupt(Callback):
        def after_val_iter(self, runner):
            runner.train_state.channel.stop_requested = lambda: runner.rank == 1

        def after_train_epoch(self, runner):
            record(runner, "judged")

    data = regression(12)
    for result in processes.fit(SPEC, data, 3, validation=data, epochs=2, callbacks=[Interrupt()]):
        [stats] = result.stats
        assert ("val_loss" in stats.overall, result.records, result.state["epoch"]) == (
            False,
            None,
            1,
        )


def test_a_callback_may_keep_its_own_attributes_on_the_runner(processes):
    class Attaches(Callback):
        def before_run(self, runner):
            runner.history = runner.seed = runner.metrics = runner.state = "the callback's"

        def after_run(self, runner):
            record(runner, runner.history)

    x, y = regression(10)
    results = processes.fit(SPEC, (x, y), 5, validation=(x, y), callbacks=[Attaches()])
    assert results[0].records == ["the callback's"]
    assert_matches(results, plain_loop(mlp, SGD, nn.MSELoss(), x, y, 5))
