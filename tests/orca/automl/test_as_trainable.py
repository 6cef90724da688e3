"""Tests `Estimator.as_trainable` under the user's own Tuner."""

import gc

import pytest
import ray
import torch
from ray import tune

from orca.automl import hp
from orca.errors import ArgumentError
from orca.learn.metrics import MAE
from orca.learn.pytorch import Estimator
from tests.orca.automl import reference
from tests.orca.automl.reference import COLUMNS, FULL_BATCH, TRAIN
from tests.orca.automl.torch_models import Line, weights_of
from tests.waiting import eventually


def estimator(**arguments):
    parts = {"model": Line, "optimizer": torch.optim.SGD, "loss": torch.nn.MSELoss()}
    return Estimator.from_torch(**parts, config={"lr": 0.05}, metrics=[MAE()], **arguments)


def test_the_arguments_are_checked_on_the_driver(frames):
    with pytest.raises(ArgumentError, match="unexpected keyword argument 'epoch'"):
        estimator().as_trainable(TRAIN, epoch=1)
    with pytest.raises(ArgumentError, match="Pass feature_cols="):
        estimator().as_trainable(frames[0])
    with pytest.raises(ArgumentError, match="takes no resume="):
        estimator().as_trainable(TRAIN, resume=True)


def test_the_rows_are_freed_with_the_trainable(spark):
    trainable = estimator().as_trainable(TRAIN)
    assert (name := trainable.environment.store_name) in ray.util.list_named_actors()
    del trainable
    gc.collect(), gc.collect()
    assert eventually(lambda: name not in ray.util.list_named_actors())


@pytest.mark.slow
def test_trials_continue_from_a_trained_estimator_whose_workers_hold_all_cores(frames, tmp_path):
    trained = estimator(workers_per_node=2)
    trained.fit(TRAIN, batch_size=FULL_BATCH)
    results = tune.Tuner(
        trained.as_trainable(frames[0], epochs=2, validation_data=frames[1], **COLUMNS),
        param_space={"lr": hp.grid_search([0.3, "bad", 0.1]), "batch_size": FULL_BATCH},
        tune_config=tune.TuneConfig(metric="val_mae", mode="min", reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
    ).fit()

    assert ["no such rate" in str(error) for error in results.errors] == [True]
    assert weights_of(trained.get_model()) == pytest.approx(reference.weights([0.05])[0], 1e-5)
    best = results.get_best_result()
    assert (best.config["lr"], best.metrics["num_samples"]) == (0.3, len(TRAIN[1]))
    trained.load_checkpoint(f"{best.checkpoint.path}/model.ckpt")
    expected = reference.weights([0.05, 0.3, 0.3])[-1]
    assert weights_of(trained.get_model()) == pytest.approx(expected, rel=1e-5)
    assert len(list(tmp_path.rglob("model.ckpt"))) == 2


@pytest.mark.slow
def test_a_trials_schedule_is_sized_for_all_of_its_epochs(spark, tmp_path):
    def falling(optimizer, config):
        total = config["total_steps"]
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)

    scheduled = estimator(scheduler_creator=falling)
    [result] = tune.Tuner(
        scheduled.as_trainable(TRAIN, epochs=3),
        param_space={"lr": 0.3, "batch_size": FULL_BATCH},
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
    ).fit()
    scheduled.load_checkpoint(f"{result.checkpoint.path}/model.ckpt")
    expected = reference.weights([0.3, 0.2, 0.1])[-1]
    assert weights_of(scheduled.get_model()) == pytest.approx(expected, rel=1e-5)
