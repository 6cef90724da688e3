"""Tests that training fails when its weights stop being finite, and that a search skips it."""

import numpy as np
import pytest
import torch
from ray import tune

from learn.errors import NonFiniteError
from orca.automl import hp
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import Callback
from tests.orca.automl import reference
from tests.orca.automl.reference import FULL_BATCH, TRAIN, VALIDATION
from tests.orca.automl.torch_models import Line, search, weights_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spark")]


def estimator(rate, **arguments):
    parts = {"model": Line, "optimizer": torch.optim.SGD, "loss": torch.nn.MSELoss()}
    return Estimator.from_torch(**parts, config={"lr": rate}, **arguments)


def test_the_estimator_and_its_checkpoints_stay_finite(tmp_path):
    finite = [weights for weights in reference.weights([1e6] * 9) if abs(weights).max() < 1e38]
    with estimator(1e6, workers_per_node=2, model_dir=tmp_path) as diverging:
        with pytest.raises(NonFiniteError, match=f"is from step {len(finite)}"):
            diverging.fit(TRAIN, epochs=9, batch_size=FULL_BATCH)
        assert weights_of(diverging.get_model()) == pytest.approx(finite[-1], rel=1e-3)
    assert not (tmp_path / "last.ckpt").exists()


def test_a_search_skips_a_trial_that_diverges():
    auto = search(resources_per_trial={"cpu": 2})
    space = {"lr": hp.grid_search([1e6, 0.1]), "batch_size": FULL_BATCH}
    auto.fit(TRAIN, 9, VALIDATION, "mse", search_space=space)

    table = auto.results().set_index("config/lr")
    assert table.status.to_dict() == {0.1: "completed", 1e6: "failed"}
    assert "stopped being finite" in table.error[1e6]
    assert auto.get_best_config()["lr"] == 0.1


def test_a_tuner_skips_a_trial_that_led_until_it_diverged(tmp_path):
    class NaNInjector(Callback):
        def before_train_epoch(self, runner):
            if runner.config["lr"] == 0.3 and runner.epochs == 2:
                runner.model.bias.data.fill_(np.nan)

    trainable = estimator(0.1, workers_per_node=1).as_trainable(
        TRAIN, epochs=3, validation_data=VALIDATION, callbacks=[NaNInjector()]
    )
    results = tune.Tuner(
        trainable,
        param_space={"lr": hp.grid_search([0.001, 0.3]), "batch_size": FULL_BATCH},
        tune_config=tune.TuneConfig(metric="val_loss", mode="min", reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
    ).fit()

    assert ["stopped being finite" in str(error) for error in results.errors] == [True]
    assert results.get_best_result().config["lr"] == 0.001
