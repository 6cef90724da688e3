import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from learn.errors import ArgumentError, DataError
from orca.data import read_images

NAMES = ["cat/1.jpg", "cat/2.JPG", "dog/3.jpg"]


@pytest.fixture
def folder(tmp_path):
    for number, name in enumerate(NAMES, 1):
        image, mask = tmp_path / "images" / name, (tmp_path / "masks" / name).with_suffix(".png")
        for file in (image, mask):
            file.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L" if number == 2 else "RGB", (6, 4), number * 50).save(image, "PNG")
        Image.new("L", (6, 4), number).save(mask)
    for junk in ("_SUCCESS", "._1.jpg", "cat/notes.txt"):
        (tmp_path / "images" / junk).write_text("junk")
    return tmp_path


def check_labelled(folder):
    shards = read_images(folder / "images", lambda path: int(Path(path).stem))
    resized = shards.transform_shard(lambda pair: (np.array(pair[0].resize((2, 3))), pair[1]))
    stacked = resized.stack_feature_labels().collect()
    x, y = (np.concatenate([shard[role] for shard in stacked]) for role in "xy")
    assert (x.shape, x.dtype) == ((3, 3, 2, 3), np.float32)
    assert (x[:, 0, 0, 0].tolist(), y.tolist()) == ([50, 100, 150], [1, 2, 3])


def test_labelled_images(fake_sc, folder):
    check_labelled(folder)


@pytest.mark.slow
def test_labelled_images_on_spark(spark, folder):
    check_labelled(folder)


def test_images_with_targets_are_never_cut(fake_sc, folder):
    shards = read_images(folder / "images", target_path=folder / "masks")
    arrays = shards.transform_shard(lambda pair: tuple(map(np.array, pair)))
    assert len(arrays) == 3
    (found,) = arrays.repartition(1).stack_feature_labels().collect()
    assert (found["x"].shape, found["y"].shape) == ((3, 4, 6, 3), (3, 4, 6))
    assert found["y"][:, 0, 0].tolist() == [1, 2, 3]


def test_images_alone(fake_sc, folder):
    (found,) = read_images(folder / "images" / NAMES[0]).stack_feature_labels().collect()
    assert {role: array.shape for role, array in found.items()} == {"x": (1, 4, 6, 3)}


def test_bad_input(fake_sc, folder, monkeypatch):
    with pytest.raises(ArgumentError, match="nothing at"):
        read_images(folder / "absent")
    with pytest.raises(ArgumentError, match=r"no files that end in \.bmp"):
        read_images(folder / "images", image_type="bmp")
    (folder / "masks/dog/3.png").unlink()
    with pytest.raises(DataError, match=r"3\.jpg has no target"):
        read_images(folder / "images", target_path=folder / "masks")
    damaged = folder / "images" / NAMES[0]
    damaged.write_bytes(damaged.read_bytes()[:45])
    with pytest.raises(DataError, match=r"cat/1\.jpg is damaged"):
        read_images(folder / "images")
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ImportError, match=r"orca-estimator\[images\]"):
        read_images(folder / "images")


@pytest.mark.parametrize("lazy", [False, True])
def test_training_shards_made_from_images_are_rows(fake_sc, folder, lazy):
    images = read_images(folder / "images")
    images = images.to_lazy() if lazy else images
    batches = images.transform_shard(lambda image: {"x": np.stack([image] * 2), "y": np.ones(2)})
    frames = images.transform_shard(lambda image: pd.DataFrame({"side": image.size}))
    for shards in (batches, batches["x"], frames):
        assert len(shards) == 6
        assert len(shards.repartition(1).collect()) == 1
    examples = images.transform_shard(lambda image: {"x": np.array(image), "y": np.ones(1)})
    assert len(examples.repartition(1).collect()) == 3  # As rows, they would be refused as ragged.
