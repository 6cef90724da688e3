"""The hash of the user's code is equal in every process, and changes when the code does."""

import os
import re
import subprocess
import sys
import threading
from argparse import Namespace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

from learn import metrics
from orca import train
from orca.learn._recovery.digest import digest

PROGRAM = """
import argparse, functools, logging, random, sys, threading
import numpy as np
import torch
from torch import nn
from learn.serialization import Serialized
from orca.learn._recovery.digest import digest

LOG, LOCK, NAMES = logging.getLogger("job"), threading.Lock, {"a", "b", "c", "d"}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(len(NAMES), 1)

    @torch.no_grad()
    def forward(self, x):
        import helpers
        LOG.debug(x in {"p", "q", "r"})
        return helpers.scaled(self.layer(x))

ARGS = argparse.Namespace(path="rows", script=sys.argv[0])

def creator(config):
    random.shuffle(rows := [ARGS.path, np.random.permutation(2)])
    return rows

torch.manual_seed(0)
ready = Net()
config = {"loss": nn.CrossEntropyLoss(torch.ones(2)), "make": functools.partial(Net), "net": ready}
print(digest(Serialized.of((lambda config: Net(), creator, config)).open()))
"""


@pytest.mark.slow
def test_a_programs_hash_depends_on_its_modules_and_not_on_its_process_or_path(tmp_path):
    def run(name, factor, heading=""):
        (folder := tmp_path / name).mkdir()
        (folder / "helpers.py").write_text(f"FACTOR = {factor}\ndef scaled(x): return x * FACTOR")
        (folder / "job.py").write_text(heading + PROGRAM)
        environment = os.environ | {"PYTHONHASHSEED": str(len(name))}
        return subprocess.check_output([sys.executable, folder / "job.py"], env=environment)

    assert run("here", 2) == run("elsewhere", 2, "# A new first line.\n") != run("here too", 3)


def scaling(factor):
    return lambda x: x * factor


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x: x + 1, lambda x: x + 2),
        (lambda x: np.sin(x), lambda x: np.cos(x)),
        (lambda x, by=1: x, lambda x, by=2: x),
        (scaling(1), scaling(2)),
        (scaling(np.zeros(2000)), scaling(np.eye(1, 2000, 1000)[0])),
        (scaling(torch.zeros(2, dtype=torch.bfloat16)), scaling(torch.ones(2).bfloat16())),
        (partial(scaling, 1), partial(scaling, 2)),
        (torch.nn.MSELoss, torch.nn.L1Loss),
        (torch.nn.MSELoss(), torch.nn.MSELoss(reduction="sum")),
        (torch.relu, torch.tanh),
        (type("Net", (), {"width": 1}), type("Net", (), {"width": 2})),
        ([threading.Lock(), 1], [threading.Lock(), 2]),
        (scaling(pd.Series([0], index=["a"])), scaling(pd.Series([0], index=["b"]))),
        (scaling(re.compile("a")), scaling(re.compile("b+"))),
        (
            partial(lambda a: a.path, Namespace(path=1)),
            partial(lambda a: a.path, Namespace(path=2)),
        ),
        (Namespace(path=1), Namespace(path=2)),
        (1, "1"),
    ],
)
def test_other_code_or_values_have_another_hash(first, second):
    assert digest(first) == digest(first) != digest(second)


def test_the_order_of_a_dict_does_not_count():
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1})


def test_the_sign_of_a_zero_does_not_count():
    assert digest(0 * torch.tensor([-1.0])) == digest(torch.zeros(1))


def test_an_edit_of_orcas_own_source_changes_no_hash(tmp_path, monkeypatch):
    before = digest([metrics.Accuracy(), lambda: metrics.MAE])
    (edited := tmp_path / "metrics.py").write_text("# Another release.")
    monkeypatch.setattr(metrics, "__file__", str(edited))
    assert digest([metrics.Accuracy(), lambda: metrics.MAE]) == before
    assert digest(metrics.MAE) != digest(metrics.MSE)


def test_an_edit_of_an_orca_function_changes_no_hash_of_its_caller(tmp_path, monkeypatch):
    before = digest(lambda: train.report({}))
    (edited := tmp_path / "edited.py").write_text("# Another release.")
    monkeypatch.setattr(sys.modules[train.report.__module__], "__file__", str(edited))
    assert digest(lambda: train.report({})) == before


def test_a_hash_is_the_same_in_every_release():
    assert digest({"lr": 0.1, "shapes": [(2, 3)], "weights": np.arange(3.0)}) == "02c5d80d17ae7894"
