"""What a checkpoint holds, and its file."""

import json
import os
import threading
import zipfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

from orca import OrcaContext
from orca.errors import ArgumentError, CheckpointError
from orca.train import Checkpoint

FIXTURES = Path(__file__).parents[2] / "fixtures"


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    index = json.loads(members["orca-train.json"])
    change(index, members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"orca-train.json": json.dumps(index)}).items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("store", ["{}", "memory://{}"])
def test_a_model_and_its_optimizer_come_back_as_they_were_when_copied(store, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 2)).square().sum().backward()
    optimizer.step()
    weight = model[0].weight.detach().clone()
    values = {"model": model.state_dict(), "adam": optimizer.state_dict(), "n": np.int64(3)}
    checkpoint = Checkpoint.from_dict(values | {"half": weight.bfloat16()})
    optimizer.step()
    checkpoint.save(path := store.format(tmp_path / "own.ckpt"))

    loaded = Checkpoint.load(path)
    model.load_state_dict(loaded["model"])
    optimizer.load_state_dict(loaded["adam"])
    assert torch.equal(model[0].weight, weight)
    assert torch.equal(loaded["half"], weight.bfloat16())
    assert (loaded.to_dict()["n"], optimizer.state[model[0].weight]["step"]) == (3, 1)


def test_a_prepared_model_opens_without_a_process_group():
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        checkpoint = Checkpoint.from_dict({"models": [model]})
    finally:
        dist.destroy_process_group()
    (opened,) = checkpoint["models"]
    assert type(opened) is torch.nn.Linear
    assert torch.equal(opened.weight, model.module.weight)


def test_a_gpus_tensor_inside_an_object_comes_on_the_cpu():
    class AsOnAGpu(torch.Tensor):
        is_cuda = True

        def cpu(self):
            return torch.tensor(self.tolist())

    holder = torch.nn.Module()
    holder.register_buffer("mean", torch.ones(2).as_subclass(AsOnAGpu))
    mean = Checkpoint.from_dict({"model": holder})["model"].mean
    assert (mean.is_cuda, mean.tolist()) == (False, [1, 1])


def test_a_folder_comes_back_whole(tmp_path):
    (tmp_path / "made/deep é").mkdir(parents=True)
    files = {"deep é/a #1.bin": b"\0\1", ".hidden": b""}
    for name, content in files.items():
        (tmp_path / "made" / name).write_bytes(content)
    Checkpoint.from_directory(tmp_path / "made").save(tmp_path / "own.ckpt")
    loaded = Checkpoint.load(tmp_path / "own.ckpt")
    assert loaded
    with loaded.as_directory() as folder:
        assert {name: (folder / name).read_bytes() for name in files} == files
    assert not folder.exists()
    with pytest.raises(CheckpointError, match="as_directory"):
        loaded.to_dict()


def test_objects_load_only_when_trusted(tmp_path):
    Checkpoint.from_dict({"step": 1, "share": Fraction(1, 3)}).save(path := tmp_path / "own.ckpt")
    with pytest.raises(CheckpointError, match=r"\['share'\].*trusted=True"):
        Checkpoint.load(path)
    assert Checkpoint.load(path, trusted=True)["share"] == Fraction(1, 3)
    OrcaContext.trust_saved_code = True
    try:
        assert Checkpoint.load(path)["share"] == Fraction(1, 3)
    finally:
        OrcaContext.trust_saved_code = False


def test_an_object_that_the_index_calls_plain_is_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    Checkpoint.from_dict({"x": MakesAFolder()}).save(path := tmp_path / "own.ckpt")
    rewritten(path, lambda index, _: index["values"][0].update(plain=True))
    with pytest.raises(CheckpointError, match="not a plain type"):
        Checkpoint.load(path)["x"]
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda index, _: index.update(format=3), "newer orca"),
        (lambda _, members: members.pop("values/0"), "damaged"),
        (lambda i, m: (i.update(files=["../x"]), m.update({"files/../x": b""})), "outside its"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(change, words, tmp_path):
    Checkpoint.from_dict({"step": 1}).save(path := tmp_path / "own.ckpt")
    with pytest.raises(CheckpointError, match=words):
        Checkpoint.load(rewritten(path, change))


def test_what_cannot_be_a_checkpoint_is_named(tmp_path):
    with pytest.raises(CheckpointError, match="'guard', a lock"):
        Checkpoint.from_dict({"guard": threading.Lock()})
    with pytest.raises(ArgumentError, match="text for keys"):
        Checkpoint.from_dict({1: 2})
    with pytest.raises(CheckpointError, match="has no files"):
        Checkpoint.from_directory(tmp_path)


def test_the_samples_of_format_1_open():
    values = Checkpoint.load(FIXTURES / "train-format-1-dict.ckpt")
    assert (values["epoch"], values["array"].tolist()) == (2, [0, 1, 2])
    assert torch.equal(values["model"]["weight"], torch.tensor([[0.5, -1.0]]))
    with Checkpoint.load(FIXTURES / "train-format-1-folder.ckpt").as_directory() as folder:
        assert (folder / "state/step.txt").read_text() == "12"
