"""Callbacks that write files run once, and their files go to the driver."""

import csv
import importlib
import io

import pytest
import tensorflow as tf

from learn.distributed.channel import File, Progress
from learn.errors import ArgumentError
from learn.tf2.options import Options
from tests.learn.tf2.libraries import creator, quick_on
from tests.learn.tf2.models import assert_close, mlp, regression
from tests.learn.tf2.workers import feed, local_runner

X, Y = regression(15)


@quick_on("keras")
def test_files_go_to_the_driver_once(workers, keras, tmp_path):
    writers = (
        keras.callbacks.ModelCheckpoint(f"{tmp_path}/{{epoch}}/model.keras"),
        keras.callbacks.CSVLogger(f"{tmp_path}/log.csv"),
        keras.callbacks.TensorBoard(f"{tmp_path}/board", update_freq=1),
    )
    data = feed((X, Y), 7)
    first, *others = workers.fit(creator(mlp, keras), data, data, epochs=2, callbacks=writers)
    assert list(tmp_path.iterdir()) == []
    assert all(isinstance(message, Progress) for other in others for message in other.sent)

    files = {}
    for file in (message for message in first.sent if isinstance(message, File)):
        name = file.path.removeprefix(f"{tmp_path}/")
        assert file.append == (name in files)
        files[name] = files.get(name, b"") + file.content
    rows = list(csv.DictReader(io.StringIO(files.pop("log.csv").decode())))
    assert [float(row["val_loss"]) for row in rows] == first.logged("val_loss")

    del files["1/model.keras"]
    (tmp_path / "last.keras").write_bytes(files.pop("2/model.keras"))
    assert_close(keras.models.load_model(tmp_path / "last.keras").get_weights(), first.weights)

    losses = {"train": [], "validation": []}
    for name, content in files.items():
        (tmp_path / "events").write_bytes(content)
        for event in tf.compat.v1.train.summary_iterator(str(tmp_path / "events")):
            found = (v.tensor for v in event.summary.value if v.tag == "epoch_loss")
            losses[name.split("/")[1]] += map(tf.make_ndarray, found)
    assert_close(losses.values(), [first.logged("loss"), first.logged("val_loss")])


def test_a_callback_of_the_other_keras_is_named(keras):
    other = importlib.import_module("keras" if keras.__name__ == "tf_keras" else "tf_keras")
    options = Options(callbacks=(other.callbacks.EarlyStopping(),))
    with pytest.raises(ArgumentError, match=f"EarlyStopping.* from {keras.__name__}.callbacks"):
        local_runner(creator(mlp, keras)).fit(feed((X, Y), 8), None, options)
