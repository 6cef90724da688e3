"""Tests searches on a raw table, whose preprocessor is fitted once for all trials."""

import numpy as np
import pytest
from ray import tune

import orca
from orca.automl import hp
from orca.automl.auto_estimator import AutoEstimator
from orca.learn import _spec
from orca.learn.pytorch import Estimator
from tests.conformance.reference import assert_close
from tests.serving import raw_table as raw

COLUMNS = {"feature_cols": raw.FEATURES, "label_cols": ["y"]}
# Only the validation rows have this job and this user.
VALIDATION = [(*row[:2], "judge", 7, row[4]) for row in raw.TRAIN[:3]] + raw.TRAIN


def scores_of(model):
    return np.stack(model.predict(raw.new_rows())["prediction"])


@pytest.mark.parametrize("framework", ["torch", "keras"])
def test_the_best_model_keeps_the_one_preprocessor(spark, tmp_path, monkeypatch, framework):
    fits, fit = [], _spec.fit_preprocessor
    monkeypatch.setattr(_spec, "fit_preprocessor", lambda *args: fits.append(1) or fit(*args))
    if framework == "torch":
        creators = {
            "model_creator": raw.torch_model,
            "optimizer": "SGD",
            "loss": "CrossEntropyLoss",
        }
        auto = AutoEstimator.from_torch(**creators, preprocessor=raw.preprocessor())
    else:
        auto = AutoEstimator.from_keras(
            model_creator=raw.keras_model, preprocessor=raw.preprocessor()
        )
    auto.fit(
        raw.training_frame(spark),
        epochs=raw.EPOCHS,
        validation_data=spark.createDataFrame(VALIDATION, f"{raw.SCHEMA}, y string"),
        search_space={"lr": hp.grid_search([1e-4, raw.RATE]), "batch_size": raw.FULL_BATCH},
        max_concurrent_trials=1,
        **COLUMNS,
    )
    assert (fits, auto.results()["status"].tolist()) == ([1], ["completed"] * 2)
    assert auto.get_best_config() == {"lr": raw.RATE, "batch_size": raw.FULL_BATCH}
    auto.get_best_estimator().export(tmp_path / "best")
    assert_close([scores_of(orca.load_predictor(tmp_path / "best"))], [raw.logits()])


def test_a_trials_checkpoint_has_the_preprocessor(spark, tmp_path):
    estimator = Estimator.from_torch(**raw.torch_creators(), preprocessor=raw.preprocessor())
    arguments = {"epochs": raw.EPOCHS, "batch_size": raw.FULL_BATCH, **COLUMNS}
    [result] = tune.Tuner(
        estimator.as_trainable(raw.training_frame(spark), workers_per_trial=1, **arguments),
        param_space={"lr": raw.RATE},
        run_config=tune.RunConfig(
            storage_path=str(tmp_path),
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True),
        ),
    ).fit()
    assert estimator.preprocessor is None
    best = Estimator.from_torch(model=raw.torch_model)
    best.load_checkpoint(f"{result.checkpoint.path}/model.ckpt")
    assert_close([scores_of(best)], [raw.logits()])
