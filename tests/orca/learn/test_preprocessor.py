"""An estimator's preprocessor through fits, failures, files and resuming, all in this process."""

import importlib
import json
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from orca.data import TabularPreprocessor
from orca.errors import ArgumentError, CheckpointError, DataError
from orca.learn._estimator import trainer_of
from orca.learn._recovery.checkpoint_file import unpack_identity
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import ModelCheckpoint
from tests.conformance import reference
from tests.conformance.kits import Entry
from tests.conformance.reference import RAW_COLUMNS, assert_close, logits_after, raw_table
from tests.conformance.torch_kit import Tabular, TorchKit

pytestmark = pytest.mark.usefixtures("in_process")

FIXTURES = Path(__file__).parents[2] / "fixtures"
IN_ORDER = {"batch_size": 4, "shuffle": False}
TRAIN, NEW = raw_table(22), raw_table(9, seed=1)
TORCH = TorchKit()
KERAS = [
    pytest.param(
        Entry("tests.conformance.keras_kit", "KerasKit", (name,)), id=name, marks=pytest.mark.slow
    )
    for name in ("keras", "tf_keras")
]


@pytest.fixture(params=[pytest.param(None, id="torch"), *KERAS])
def kit(request):
    return request.param.load() if request.param else TORCH


@pytest.fixture(params=KERAS)
def keras_kit(request):
    return request.param.load()


def fitted(kit, table=TRAIN, fit=None, **arguments):
    estimator = kit.tabular("ce", **arguments)
    kit.fit(estimator, table, **RAW_COLUMNS, **IN_ORDER, **fit or {})
    return estimator


def logits(estimator, table=NEW):
    return np.stack(list(map(np.ravel, estimator.predict(table)["prediction"])))


def assert_trained_on(estimator, *fits):
    assert_close([logits(estimator)], [logits_after(fits, NEW)])


def halve_a(batch):
    return batch | {"a": batch["a"] / 2}


@pytest.mark.parametrize("loss", ["ce", "bce"])
def test_it_learns_from_the_first_training_rows_alone(kit, loss):
    train, new, config = raw_table(22, loss), raw_table(9, loss, seed=1), {"own": 1}
    estimator = kit.tabular(loss, config=config)
    assert estimator.preprocessor is None
    [stats] = kit.fit(estimator, train, validation_data=new, **RAW_COLUMNS, **IN_ORDER)
    expected = logits_after([train], new, loss)
    val_loss, _ = reference.loss_and_slope(loss, expected, reference.encode(new, train)[1])
    assert stats["val_loss"] == pytest.approx(val_loss, rel=1e-5)
    assert kit.evaluate(estimator, new)["loss"] == pytest.approx(val_loss, rel=1e-5)

    kit.fit(estimator, new, **IN_ORDER)
    assert_close([logits(estimator, new)], [logits_after([train, new], new, loss)])
    assert estimator.preprocessor.statistics["age"].mean == pytest.approx(train["age"].mean())
    assert config == {"own": 1}


def test_no_creator_runs_before_the_first_fit(kit, tmp_path):
    estimator = kit.tabular("ce", model_dir=tmp_path)  # Its creator would raise a KeyError.
    assert "not fitted yet" in repr(estimator)
    assert "not built yet" in estimator._repr_html_()
    for call in (
        estimator.get_model,
        partial(estimator.predict, NEW),
        partial(estimator.evaluate, NEW),
        partial(estimator.save, tmp_path / f"model{kit.suffix}"),
        partial(estimator.save_checkpoint, tmp_path / "model.ckpt"),
        lambda: estimator.remote_workers,
    ):
        with pytest.raises(ArgumentError, match="Call fit first, or load"):
            call()


def test_a_data_creator_and_other_columns_are_refused():
    estimator = fitted(TORCH)
    with pytest.raises(ArgumentError, match="data creator"):
        estimator.fit(lambda config, batch_size: [])
    with pytest.raises(ArgumentError, match="differ from them in 'job'"):
        estimator.fit(NEW, feature_cols=["age", "user"])
    with pytest.raises(ArgumentError, match="no column 'job'"):
        estimator.predict(NEW.drop(columns="job"))
    assert_trained_on(estimator, TRAIN)


@pytest.mark.parametrize("fault", ["creator", "first step", "validation rows"])
def test_a_first_fit_that_fails_before_training_leaves_no_state(tmp_path, fault):
    def model(config):
        if config["vocab_sizes"]["user"] == 2 and fault != "validation rows":
            return nn.Bilinear(1, 1, 1) if fault == "first step" else 1 / 0
        return Tabular(config)

    estimator, bad = TORCH.tabular("ce", model=model, model_dir=tmp_path), NEW.assign(user=1)
    with pytest.raises((ZeroDivisionError, RuntimeError, DataError)):
        estimator.fit(
            bad,
            validation_data=bad.assign(age=[[1.0]] * 9) if "rows" in fault else None,
            **RAW_COLUMNS,
        )
    assert estimator.preprocessor is None
    estimator.fit(TRAIN, **RAW_COLUMNS, **IN_ORDER)
    assert_trained_on(estimator, TRAIN)


def test_a_fit_that_fails_after_an_epoch_keeps_the_preprocessor_of_its_weights():
    epochs = iter([1, 0])
    estimator = TORCH.tabular("ce")
    callback = TORCH.failing(0, 0, lambda: 1 / next(epochs))
    with pytest.raises(ZeroDivisionError):
        estimator.fit(TRAIN, epochs=2, callbacks=[callback], **RAW_COLUMNS, **IN_ORDER)
    assert_trained_on(estimator, TRAIN)


def test_a_config_may_not_contradict_the_preprocessor():
    with pytest.raises(ArgumentError, match=r"config\['num_features'\] is 2, but .* found 6"):
        fitted(TORCH, config={"num_features": 2})
    with pytest.raises(ArgumentError, match="num_classes"):
        fitted(TORCH, config={"num_classes": 5})
    assert logits(fitted(TORCH, config={"num_classes": 3})).shape == (9, 3)
    numbered = TRAIN.assign(kind=np.arange(22) % 3)
    assert logits(fitted(TORCH, numbered, config={"num_classes": 5})).shape == (9, 5)


@pytest.mark.parametrize("loss", ["mse", "bce"])
def test_text_classes_are_not_trained_as_quantities(kit, loss):
    estimator = kit.tabular(loss)
    with pytest.raises(DataError, match=r"'kind' holds text with 3 .* as quantities"):
        kit.fit(estimator, TRAIN, **RAW_COLUMNS)
    assert estimator.preprocessor is None


def test_ids_in_another_order_than_that_of_forward_are_refused():
    class Recommender(nn.Embedding):
        def forward(self, job, user):
            return super().forward(job) + super().forward(user)

    preprocessor = TabularPreprocessor(ids=["user", "job"])
    estimator = TORCH.tabular("ce", model=Recommender(9, 3), preprocessor=preprocessor)
    with pytest.raises(ArgumentError, match=r"'job' .* for 'user'.*forward\(self, user, job\)"):
        estimator.fit(TRAIN, feature_cols=["job", "user"], label_cols=["kind"])


def test_a_text_label_without_a_preprocessor_has_two_remedies():
    estimator = TORCH.linear(np.ones((1, 1), "float32"), "mse")
    with pytest.raises(DataError, match=r"'kind' holds text.*yourself.*TabularPreprocessor"):
        estimator.fit(TRAIN, feature_cols=["user"], label_cols=["kind"])


def test_a_single_column_for_a_linear_layer_gets_a_remedy():
    estimator = TORCH.linear(np.ones((1, 1), "float32"), "mse")
    table = pd.DataFrame({"x": [1.0, 2.0], "y": [2.0, 4.0]})
    with pytest.raises(RuntimeError) as caught:
        estimator.fit(table, feature_cols=["x"], label_cols=["y"])
    assert 'feature_cols=[["x"]]' in caught.value.full_traceback
    estimator.fit(table, feature_cols=[["x"]], label_cols=["y"])


def test_text_labels_in_the_validation_data_alone_are_refused_before_training():
    estimator, numbered = TORCH.tabular("ce"), TRAIN.assign(kind=np.arange(22) % 3)
    with pytest.raises(DataError, match="fitted without text labels"):
        estimator.fit(numbered, validation_data=NEW, **RAW_COLUMNS)
    assert estimator.history.empty


def test_a_function_keeps_the_variables_that_it_was_given_with(tmp_path):
    x, y, weights = reference.problem(8)
    table, scale = pd.DataFrame(x, columns=reference.FEATURES).assign(y=y), 2
    estimator = TORCH.linear(weights, "mse", preprocessor=lambda b: b | {"a": b["a"] / scale})
    estimator.fit(table, feature_cols=reference.FEATURES, label_cols=["y"])
    expected, scale = logits(estimator, table), 100
    (loaded := TORCH.linear(weights, "mse")).load(estimator.save(tmp_path / "m"), trusted=True)
    assert_close([logits(estimator, table), logits(loaded, table)], [expected, expected])


def test_a_fitted_preprocessor_serves_another_estimator():
    first = fitted(TORCH, fit={"epochs": 0})
    second = TORCH.tabular("ce", preprocessor=first.preprocessor)
    second.fit(NEW, label_cols=["kind"], **IN_ORDER)
    assert second.preprocessor.statistics["age"].mean == pytest.approx(TRAIN["age"].mean())


@pytest.mark.slow
def test_every_torch_file_has_it(tmp_path):
    callbacks = [
        ModelCheckpoint(tmp_path / "all/{epoch}"),
        ModelCheckpoint(tmp_path / "weights/{epoch}", save_weights_only=True),
    ]
    estimator = fitted(TORCH, fit={"callbacks": callbacks}, model_dir=tmp_path)
    estimator.save(tmp_path / "saved.ckpt")
    estimator.save(tmp_path / "entire.ckpt", entire=True)
    torch.save(estimator.get_state_dict(), tmp_path / "dict.ckpt")
    paths = [path for path in tmp_path.rglob("*.ckpt") if path.parent.name != "checkpoints"]
    assert len(paths) == 8

    other = fitted(TORCH, NEW.assign(user=1))
    for path in paths:
        trusted = path.stem == "entire"
        for loaded in (TORCH.tabular("ce"), TORCH.tabular("ce", preprocessor=None), other):
            loaded.load(path, trusted=trusted)
            assert_trained_on(loaded, TRAIN)
        (warm := TORCH.tabular("ce")).load_weights(path, trusted=trusted)
        warm.fit(NEW, **IN_ORDER)
        assert_trained_on(warm, TRAIN, NEW)

    (bare := Estimator.from_torch()).load(tmp_path / "entire.ckpt", trusted=True)
    assert_trained_on(bare, TRAIN)
    assert not [name for name in vars(bare.get_model()) if "orca" in name]

    opened = torch.load(tmp_path / "entire.ckpt", weights_only=False)
    path = Estimator.from_torch(model=opened).save(tmp_path / "plain", entire=True)
    (bare := Estimator.from_torch()).load(path, trusted=True)
    assert bare.preprocessor is None


def test_every_keras_file_has_it(keras_kit, tmp_path):
    kit, checkpoint = (
        keras_kit,
        importlib.import_module(keras_kit.library).callbacks.ModelCheckpoint,
    )
    is_keras_2 = kit.library == "tf_keras"
    models = ["model.keras", "model.h5", "folder"]
    weights = ["model.weights.h5", *["prefix"] * is_keras_2]
    by_callback = models if is_keras_2 else models[:2]
    callbacks = [checkpoint(str(tmp_path / f"callback-{name}")) for name in by_callback]
    callbacks += [
        checkpoint(str(tmp_path / f"callback-{name}"), save_weights_only=True) for name in weights
    ]
    estimator = fitted(kit, fit={"callbacks": callbacks}, model_dir=tmp_path)

    for name in models:
        estimator.save(tmp_path / name)
    for name in [*models, *(f"callback-{name}" for name in by_callback)]:
        loaded = type(estimator).from_keras()
        loaded.load(tmp_path / name, trusted=is_keras_2)
        assert_trained_on(loaded, TRAIN)
    for name in weights:
        estimator.save_weights(tmp_path / name)
    for name in [*weights, *(f"callback-{name}" for name in weights), "last.ckpt"]:
        loaded = kit.tabular("ce", preprocessor=None)
        loaded.load_weights(tmp_path / name)
        kit.fit(loaded, NEW, **IN_ORDER)
        assert_trained_on(loaded, TRAIN, NEW)
    (loaded := kit.tabular("ce")).load_checkpoint(tmp_path / "last.ckpt")
    assert_trained_on(loaded, TRAIN)


def test_a_keras_model_that_is_saved_over_another_does_not_get_its_preprocessor(
    keras_kit, tmp_path
):
    fitted(keras_kit).save(path := tmp_path / "folder")
    other = fitted(keras_kit, TRAIN.assign(age=TRAIN["age"] ** 2)).get_model()
    other.save(str(path), **{"zipped": False} if keras_kit.library == "keras" else {})
    with pytest.raises(CheckpointError, match=r"have changed since .*folder/orca\.ckpt"):
        keras_kit.tabular("ce").load(path, trusted=True)


def test_a_partial_load_takes_the_preprocessor_unless_that_would_mix_two(kit, tmp_path):
    path, partly = tmp_path / f"model{kit.suffix}", {"strict": False}
    if kit is not TORCH:
        partly = {"skip_mismatch": True}
    (first := fitted(kit)).save(path)
    for estimator in (kit.tabular("ce"), first):
        estimator.load_weights(path, **partly)
        kit.fit(estimator, NEW, **IN_ORDER)
        assert_trained_on(estimator, TRAIN, NEW)

    other = fitted(kit, shifted := TRAIN.assign(age=TRAIN["age"] + 5))
    with pytest.raises(CheckpointError, match="cannot be mixed"):
        other.load_weights(path, **partly)
    assert_trained_on(other, shifted)


def test_a_model_that_was_trained_without_one_is_not_given_one(tmp_path):
    config = {"num_features": 6, "vocab_sizes": {"user": 6}, "num_classes": 3}
    plain = TORCH.tabular("ce", preprocessor=None, config=config)
    plain.fit(([np.ones((4, 6), "float32"), np.arange(4)], np.arange(4) % 3))
    path = plain.save(tmp_path / "plain.pt")
    estimator = fitted(TORCH)
    for load in (TORCH.tabular("ce").load, estimator.load, estimator.load_weights):
        with pytest.raises(CheckpointError, match="saved without a preprocessor"):
            load(path)
    assert_trained_on(estimator, TRAIN)

    plain.load(estimator.save(tmp_path / "with.pt"))
    assert plain.preprocessor is not None
    plain.load(path)
    assert plain.preprocessor is None


def test_bare_weights_need_a_fitted_preprocessor_and_get_a_warning(tmp_path):
    torch.save(fitted(TORCH).get_model().state_dict(), path := tmp_path / "bare.pt")
    estimator = TORCH.tabular("ce")
    with pytest.raises(CheckpointError, match="epochs=0"):
        estimator.load_weights(path)
    estimator.fit(TRAIN, epochs=0, **RAW_COLUMNS)
    with pytest.warns(UserWarning, match="keeps its own"):
        estimator.load_weights(path)
    assert_trained_on(estimator, TRAIN)


def test_a_function_is_applied_everywhere_and_loaded_only_if_trusted(kit, tmp_path):
    x, y, weights = reference.problem(8)
    table = pd.DataFrame(x, columns=reference.FEATURES).assign(y=y)
    estimator, path = kit.linear(weights, "mse", preprocessor=halve_a), tmp_path / "model.ckpt"
    assert estimator.preprocessor is halve_a
    kit.fit(estimator, table, feature_cols=reference.FEATURES, label_cols=["y"], **IN_ORDER)
    estimator.save_checkpoint(path)

    loaded = kit.linear(0 * weights, "mse")
    with pytest.raises(CheckpointError, match="trusted=True"):
        loaded.load_checkpoint(path)
    assert loaded.preprocessor is None
    loaded.load_checkpoint(path, trusted=True)
    x = x / [2, 1, 1]
    trained, bias = reference.descend(weights, x, y, "mse", reference.in_order(8, 4))
    assert_close([logits(loaded, table)], [x @ trained + bias])


def test_a_run_stores_it_once_and_resumes_with_it(kit, tmp_path):
    fitted(kit, fit={"epochs": 3}, model_dir=tmp_path)
    [stored] = (tmp_path / "checkpoints").glob("*.preprocessor")
    others = [path for path in stored.parent.iterdir() if path != stored]
    assert b"nurse" in stored.read_bytes()
    assert others and not any(b"nurse" in path.read_bytes() for path in others)

    resumed = fitted(kit, fit={"epochs": 4, "resume": True}, model_dir=tmp_path)
    assert len(list(stored.parent.glob("*.preprocessor"))) == 1  # It is the same run.
    assert_trained_on(resumed, *[TRAIN] * 4)


def test_a_resumed_run_uses_the_stored_one_if_fitting_gives_another(tmp_path, monkeypatch):
    fitted(TORCH, model_dir=tmp_path)
    shifted = fitted(TORCH, TRAIN.assign(age=TRAIN["age"] + 5)).preprocessor
    monkeypatch.setattr("orca.learn._spec.fit_preprocessor", lambda *_: shifted)
    resume = partial(fitted, TORCH, fit={"epochs": 2, "resume": True}, model_dir=tmp_path)
    assert_trained_on(resume(), TRAIN, TRAIN)

    next(tmp_path.rglob("*.preprocessor")).unlink()
    with pytest.raises(CheckpointError, match=r"preprocessor .* is missing"):
        resume()


def test_other_settings_are_another_run_and_old_runs_take_their_preprocessor_along(
    tmp_path, caplog
):
    for most in range(10, 15):
        preprocessor = TabularPreprocessor(ids=["user"], max_categories=most)
        fitted(TORCH, fit={"resume": True}, model_dir=tmp_path, preprocessor=preprocessor)
    assert caplog.text.count("differs in the preprocessor.") == 4
    runs = {path.name.split("-")[2][:8] for path in tmp_path.glob("checkpoints/*.ckpt")}
    assert {path.stem for path in tmp_path.rglob("*.preprocessor")} == runs
    assert len(runs) < 5


def test_only_files_with_a_preprocessor_have_the_new_version(tmp_path):
    x, y, weights = reference.problem(8)
    TORCH.linear(weights, "mse", model_dir=tmp_path / "2").fit((x, y))
    fitted(TORCH, model_dir=tmp_path / "3")
    for version in (2, 3):
        folder = tmp_path / str(version)
        assert torch.load(folder / "last.ckpt")["orca"]["format"] == version
        with zipfile.ZipFile(path := max(folder.glob("checkpoints/*.ckpt"))) as file:
            assert json.loads(file.read("orca-checkpoint.json"))["format"] == version
        identity = unpack_identity(path.read_bytes(), "")
        assert ("preprocessor" in repr(identity)) == (version == 3)


def test_workers_get_it_only_with_their_rows():
    estimator = fitted(TORCH)
    trainer = trainer_of(estimator)
    assert b"nurse" not in trainer.spec.factory.spec.content + trainer.store.snapshot.state.read()
    assert "nurse" not in repr(trainer.store.snapshot.metadata)


def test_the_samples_of_format_3_load_and_resume(kit, tmp_path):
    name = getattr(kit, "library", "torch")
    samples = list(FIXTURES.glob("torch-format-3*" if kit is TORCH else f"keras-format-3-{name}.*"))
    assert len(samples) == 2
    for path in samples:
        loaded = kit.tabular("ce", preprocessor=None)
        load = loaded.load if path.suffix == ".keras" else loaded.load_checkpoint
        load(path, trusted="entire" in path.name)
        kit.fit(loaded, NEW, **IN_ORDER)
        assert_trained_on(loaded, TRAIN, NEW)

    shutil.copytree(FIXTURES / f"checkpoint-format-3-{name}", tmp_path / "checkpoints")
    resumed = fitted(kit, fit={"epochs": 2, "resume": True}, model_dir=tmp_path)
    assert len(list(tmp_path.rglob("*.preprocessor"))) == 1  # It is the same run.
    assert_trained_on(resumed, TRAIN, TRAIN)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["pytorch", "tf2"])
def test_a_saved_model_loads_without_pyspark_or_a_context(framework, tmp_path):
    program = {
        "pytorch": "from tests.conformance.torch_kit import TorchKit\n"
        "estimator = TorchKit().tabular('ce')\n"
        f"estimator.load({str(FIXTURES / 'torch-format-3.pt')!r})\n",
        "tf2": "from orca.learn.tf2 import Estimator\n"
        "estimator = Estimator.from_keras()\n"
        f"estimator.load({str(FIXTURES / 'keras-format-3-keras.keras')!r})\n",
    }[framework]
    program = (
        f"import sys\nsys.modules['pyspark'] = sys.modules['py4j'] = None\n{program}"
        f"estimator.get_model()\nestimator.save_checkpoint({str(tmp_path / 'again')!r})\n"
        "print(estimator)"
    )
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=170, check=False
    )
    assert "fitted on 3 columns" in result.stdout, result.stderr
