"""Tests the estimators on a remote store. The importing module provides `spark` and `remote`."""

import csv
import importlib
import io

import numpy as np
import pytest

X = np.random.default_rng(0).normal(size=(12, 3)).astype("float32")
Y = X @ np.float32([[1], [-2], [3]])
FOLDER = "run [1] 100%20 é"


def torch_estimator(**arguments):
    import torch

    from orca.learn.pytorch import Estimator

    return Estimator.from_torch(
        model=lambda config: torch.nn.Linear(3, 1),
        optimizer=lambda model, config: torch.optim.SGD(model.parameters(), 0.1),
        loss=torch.nn.MSELoss(),
        **arguments,
    )


def keras_estimator(library, **arguments):
    from orca.learn.tf2 import Estimator

    def make(config):
        keras = importlib.import_module(library)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        return model

    return Estimator.from_keras(model_creator=make, **arguments)


def kernel(estimator):
    return estimator.get_model().get_weights()[0].tolist()


def test_torch_reads_data_and_saves_models_on_the_store(spark, remote, tmp_path):
    import torch

    from orca.data import file
    from orca.errors import CheckpointError
    from orca.learn.pytorch.callbacks import Callback

    folder = f"{remote.url}/{FOLDER}"

    class Saver(Callback):
        def after_train_epoch(self, runner):
            runner.save_checkpoint(f"{folder}/epoch.ckpt")

    def rows(config, batch_size):  # This runs in a worker, which has no Spark.
        stored = file.load_numpy(f"{folder}/rows.npz")
        return torch.utils.data.TensorDataset(torch.tensor(stored["x"]), torch.tensor(stored["y"]))

    np.savez(tmp_path / "rows.npz", x=X, y=Y)
    file.put_local_file_to_remote(tmp_path / "rows.npz", f"{folder}/rows.npz")
    with torch_estimator(model_dir=folder, seed=0) as estimator:
        with pytest.raises(CheckpointError, match=r"holds no last\.ckpt"):
            estimator.latest_checkpoint(folder)
        expected = estimator.get_model()
        estimator.fit(rows, batch_size=len(X), callbacks=[Saver()])
    torch.nn.functional.mse_loss(expected(torch.tensor(X)), torch.tensor(Y)).backward()
    expected = expected.weight - 0.1 * expected.weight.grad

    assert estimator.save(f"{folder}/m.pt") == f"{folder}/m.pt"
    assert estimator.latest_checkpoint(folder) == f"{folder}/last.ckpt"
    files = remote.files()
    for name in ("m.pt", "last.ckpt", "epoch.ckpt"):
        plain = torch.load(io.BytesIO(files.pop(f"{FOLDER}/{name}")))
        torch.testing.assert_close(plain["models"][0]["weight"], expected)
        (loaded := torch_estimator(seed=1)).load(f"{folder}/{name}")
        torch.testing.assert_close(loaded.get_model().weight, expected)
    checkpoints = [name for name in files if name.startswith(f"{FOLDER}/checkpoints/0")]
    assert sorted(files) == [*sorted(checkpoints), f"{FOLDER}/rows.npz"]
    with torch_estimator(model_dir=folder, seed=0) as second:
        second.fit(rows, batch_size=len(X), resume=True)  # It reads the saved run, and retrains.
    torch.testing.assert_close(second.get_model().weight, expected)


@pytest.mark.parametrize(
    ("library", "suffix", "name"),
    [
        ("keras", "", "m.keras"),
        ("keras", "", "folder"),
        ("keras", "_weights", "m.weights.h5"),
        ("keras", "_checkpoint", "last.ckpt"),
        ("tf_keras", "_weights", "prefix"),
        pytest.param("tf_keras", "", "folder", marks=pytest.mark.slow),
    ],
)
def test_keras_saves_and_loads_on_the_store(spark, remote, library, suffix, name):
    path = f"{remote.url}/{FOLDER}/{name}"
    older, saved, loaded = (keras_estimator(library, seed=seed) for seed in (0, 1, 2))
    for estimator in (older, saved):
        getattr(estimator, f"save{suffix}")(path)
    getattr(loaded, f"load{suffix}")(path, **({} if suffix else {"trusted": library == "tf_keras"}))
    assert kernel(loaded) == kernel(saved) != kernel(older)
    assert not [name for name in remote.files() if ".orca-" in name]
    latest = loaded.latest_checkpoint(f"{remote.url}/{FOLDER}")
    assert latest == (path if name in ("prefix", "last.ckpt") else None)


def test_the_files_of_keras_callbacks_reach_the_store(spark, remote, tmp_path):
    import tensorflow as tf
    import tf_keras as keras

    folder = f"{remote.url}/{FOLDER}"
    writers = [
        keras.callbacks.CSVLogger(f"{folder}/{{log}}.csv", append=True),
        keras.callbacks.ModelCheckpoint(f"{folder}/{{{{}}}}/w-{{epoch}}", save_weights_only=True),
        keras.callbacks.TensorBoard(f"{folder}/board"),
    ]
    with keras_estimator("tf_keras", model_dir=folder) as trained:
        losses = trained.fit((X, Y), 2, verbose=0, callbacks=writers)["loss"]
        losses += trained.fit((X, Y), 3, verbose=0, callbacks=writers[:2], initial_epoch=2)["loss"]

    files = {name.removeprefix(f"{FOLDER}/"): content for name, content in remote.files().items()}
    rows = csv.DictReader(io.StringIO(files["{log}.csv"].decode()))
    assert [(int(row["epoch"]), float(row["loss"])) for row in rows] == list(enumerate(losses))

    [events] = (content for name, content in files.items() if name.startswith("board/train/"))
    (tmp_path / "events").write_bytes(events)
    summaries = (e.summary for e in tf.compat.v1.train.summary_iterator(str(tmp_path / "events")))
    logged = [
        tf.make_ndarray(v.tensor) for s in summaries for v in s.value if v.tag == "epoch_loss"
    ]
    assert logged == pytest.approx(losses[:2])

    from_callback, from_model_dir = keras_estimator("tf_keras"), keras_estimator("tf_keras")
    assert trained.latest_checkpoint(f"{folder}/{{}}") == f"{folder}/{{}}/w-3"
    from_callback.load_weights(f"{folder}/{{}}/w-3")
    from_model_dir.load_checkpoint(trained.latest_checkpoint(folder))
    assert kernel(from_callback) == kernel(from_model_dir) == kernel(trained)
