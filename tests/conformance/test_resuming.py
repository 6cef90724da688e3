"""fit(resume=True) continues the same job from its checkpoint in model_dir, and no other."""

import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from orca.errors import ArgumentError, CheckpointError, NonFiniteError, WorkerError
from orca.learn._estimator import trainer_of
from tests.conformance.reference import assert_close, descend, in_order, problem
from tests.conformance.test_recovery import (
    IN_ORDER,
    STEPS,
    WEIGHTS,
    X,
    Y,
    after,
    assert_undisturbed,
)
from tests.faults import Fault

FIXTURES = Path(__file__).parents[1] / "fixtures"


def interrupt(kit, estimator, folder, epoch, **arguments):
    """Sends Ctrl-C to a fit of 3 epochs, two or three steps into the given epoch (from 1)."""
    driver = os.getpid()

    def press():
        os.kill(driver, signal.SIGINT)
        time.sleep(1)

    fault = Fault(folder / "fault", (epoch,), press)
    with pytest.raises(KeyboardInterrupt):
        kit.fit(
            estimator,
            (X, Y),
            epochs=3,
            callbacks=[kit.failing(0, 1, fault)],
            **IN_ORDER,
            **arguments,
        )
    assert fault.victims
    kept, before = kit.weights(estimator)[0], (epoch - 1) * STEPS
    assert any(np.allclose(kept, after(before + steps)[0], atol=1e-5) for steps in (2, 3))
    trainer_of(estimator).runs.flush()


@pytest.mark.slow
def test_an_interrupted_call_is_finished_once(kit, tmp_path):
    def new():
        return kit.linear(WEIGHTS, "mse", model_dir=tmp_path / "model", seed=None)

    interrupt(kit, first := new(), tmp_path, 2, resume=True)  # an empty folder starts afresh
    for marked_steps in (3, 0):  # the second epoch's last, and the third's first and last
        estimator, steps = new(), Fault(tmp_path / f"{marked_steps} steps", ())
        callbacks = [kit.failing(0, STEPS - 1, steps), kit.failing(1, 0, steps)]
        stats = kit.fit(estimator, (X, Y), epochs=3, resume=True, callbacks=callbacks, **IN_ORDER)
        assert_undisturbed(kit, estimator, stats, [0, 0, 0])
        assert (estimator.seed, steps.count) == (first.seed, marked_steps)


@pytest.mark.slow
def test_epochs_count_from_where_the_call_began_and_more_can_be_asked_for(kit, tmp_path):
    first, second = (kit.linear(WEIGHTS, "mse", model_dir=tmp_path) for _ in range(2))
    kit.fit(first, (X, Y), **IN_ORDER)
    kit.fit(first, (X, Y), **IN_ORDER)
    assert len(kit.fit(second, (X, Y), epochs=2, resume=True, **IN_ORDER)) == 2
    assert_close(kit.weights(second), after(3 * STEPS))


@pytest.mark.slow
def test_the_same_rows_in_another_order_start_the_epoch_again(kit, tmp_path):
    estimator = kit.linear(WEIGHTS, "mse", model_dir=tmp_path / "model")
    interrupt(kit, estimator, tmp_path, 2)
    with pytest.warns(UserWarning, match="order have changed.*Epoch 2 starts again"):
        kit.fit(estimator, (X[::-1], Y[::-1]), epochs=2, resume=True, **IN_ORDER)
    batches = [*in_order(22, 4), *(21 - rows for rows in in_order(22, 4))]
    assert_close(kit.weights(estimator), descend(WEIGHTS, X, Y, "mse", batches))


def test_another_job_in_the_same_folder_trains_from_the_start(kit, tmp_path, caplog):
    def trained(x, y, loss="mse", **arguments):
        estimator = kit.linear(WEIGHTS, loss, model_dir=tmp_path, **arguments)
        caplog.clear()
        kit.fit(estimator, (x, y), resume=True, **IN_ORDER)
        return kit.weights(estimator)

    trained(X[:9], Y[:9])
    assert_close(trained(X, Y), after(STEPS))
    assert "differs in the rows." in caplog.text
    slower = trained(X, Y, rate=0.01, config={"lr": 0.01})
    assert_close(slower, descend(WEIGHTS, X, Y, "mse", in_order(22, 4), rate=0.01))
    assert "config['lr'], the optimizer's l" in caplog.text
    summed = trained(X, Y, "sse", rate=0.01, config={"lr": 0.01})
    assert_close(summed, descend(WEIGHTS, X, Y, "sse", in_order(22, 4), rate=0.01))
    assert "the finished run differs in the" in caplog.text


@pytest.mark.slow
def test_weights_that_were_loaded_first_are_part_of_the_job(kit, tmp_path, caplog):
    for factor in (2, 3):
        kit.linear(factor * WEIGHTS, "mse").save_checkpoint(path := tmp_path / "first.ckpt")
        estimator = kit.linear(WEIGHTS, "mse", model_dir=tmp_path)
        estimator.load_checkpoint(path)
        kit.fit(estimator, (X, Y), resume=True, **IN_ORDER)
        expected = descend(factor * WEIGHTS, X, Y, "mse", in_order(22, 4))
        assert_close(kit.weights(estimator), expected)
    assert "differs in the weights that were loaded" in caplog.text


@pytest.mark.slow
def test_a_plain_fit_leaves_an_unfinished_run_in_place(kit, tmp_path):
    def new():
        return kit.linear(WEIGHTS, "mse", model_dir=tmp_path / "model")

    fault, starts = Fault(tmp_path / "fault", (3,), lambda: 1 / 0), Fault(tmp_path / "starts", ())
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        kit.fit(new(), (X, Y), epochs=3, callbacks=[kit.failing(0, 1, fault)], **IN_ORDER)
    kit.fit(plain := new(), (X, Y), epochs=12, **IN_ORDER)
    (loaded := new()).load_checkpoint(tmp_path / "model/last.ckpt")
    assert_close(kit.weights(loaded), kit.weights(plain))

    estimator, callbacks = new(), [kit.failing(0, STEPS - 1, starts)]
    stats = kit.fit(estimator, (X, Y), epochs=3, resume=True, callbacks=callbacks, **IN_ORDER)
    assert_undisturbed(kit, estimator, stats, [0, 0, 0])
    assert starts.count == 1  # only the third epoch was left
    loaded.load_checkpoint(tmp_path / "model/last.ckpt")
    assert_close(kit.weights(loaded), after(3 * STEPS))


@pytest.mark.slow
def test_a_last_write_that_fails_raises_and_keeps_the_model(kit, tmp_path):
    (tmp_path / "checkpoints").touch()  # a file, so nothing can be written under it
    estimator = kit.linear(WEIGHTS, "mse", model_dir=tmp_path)
    with pytest.raises(CheckpointError, match=r"Cannot write.*holds the trained model"):
        kit.fit(estimator, (X, Y), epochs=2, **IN_ORDER)
    assert_close(kit.weights(estimator), after(2 * STEPS))


@pytest.mark.slow
def test_a_fit_that_diverges_raises_and_leaves_only_finite_weights(kit, tmp_path):
    x, y, weights = problem(64)
    kit.fit(kit.linear(weights, "mse", model_dir=tmp_path), (x, y), batch_size=4)
    last = (tmp_path / "last.ckpt").read_bytes()
    estimator = kit.linear(weights, "mse", rate=1e6, model_dir=tmp_path)
    with pytest.raises(NonFiniteError, match=r"after step \d+"):
        kit.fit(estimator, (x, y), epochs=2, batch_size=4)
    assert all(np.isfinite(weight).all() for weight in kit.weights(estimator))
    assert (tmp_path / "last.ckpt").read_bytes() == last


def saved(kit, folder, version):
    """Copies in a checkpoint that two workers wrote for `linear`, in epoch two of three."""
    sample = FIXTURES / f"checkpoint-format-{version}-{getattr(kit, 'library', 'torch')}"
    if version == 1:
        (folder / "checkpoints").mkdir()
        shutil.copy(sample.with_suffix(".ckpt"), folder / "checkpoints/00000001.ckpt")
    else:
        shutil.copytree(sample, folder / "checkpoints")
    return folder


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_format_is_finished(kit, tmp_path, version):
    first = WEIGHTS if version > 1 else 0 * WEIGHTS  # since format 2 they are part of the job
    estimator = kit.linear(first, "mse", model_dir=saved(kit, tmp_path, version))
    ends = Fault(tmp_path / "ends of epochs", ())
    callbacks = [kit.failing(0, STEPS - 1, ends)]
    stats = kit.fit(estimator, (X, Y), epochs=3, resume=True, callbacks=callbacks, **IN_ORDER)
    assert_undisturbed(kit, estimator, stats, [0, 0, 0])
    assert ends.count == 2


@pytest.mark.slow
def test_a_checkpoint_of_format_1_with_other_rows_is_left_alone(kit, tmp_path):
    estimator = kit.linear(WEIGHTS, "mse", model_dir=saved(kit, tmp_path, 1))
    kit.fit(estimator, (X[:9], Y[:9]), epochs=4, resume=True, **IN_ORDER)
    assert_close(kit.weights(estimator), descend(WEIGHTS, X, Y, "mse", in_order(9, 4, epochs=4)))
    assert (tmp_path / "checkpoints/00000001.ckpt").exists()


@pytest.mark.workerless
def test_resuming_needs_a_model_dir(kit):
    with pytest.raises(ArgumentError, match="model_dir="):
        kit.fit(kit.deep(3), (X, Y), resume=True)
