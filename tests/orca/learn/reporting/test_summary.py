"""The table that a notebook shows for an estimator."""

from argparse import Namespace

import pytest
from torch import nn

from orca.learn.pytorch import Estimator
from tests.summary_tables import MARKUP, shown


def test_an_estimator_is_shown_without_its_creators_and_with_text_as_text(context, tmp_path):
    estimator = Estimator.from_torch(
        model=lambda config: pytest.fail("a creator ran"),
        config={MARKUP: "<b>", "long": list(range(1000))},
        model_dir=tmp_path / "<i>",
        workers_per_node=2,
        seed=5,
    )
    context.cluster.close()  # the estimator needs none
    table, text = shown(estimator)
    assert table.tags == {"table", "thead", "tbody", "tr", "th", "td"}
    assert table.rows == {
        "backend": "torch.distributed",
        "workers": "2, with 2 cores each, on 1 node",
        "trained": "0 epochs, 0 steps",
        "parameters": "not built yet",
        "config": f"{MARKUP}='<b>', long=[0, 1, 2, 3, 4, 5, ...]",
        "seed": "5",
        "model_dir": str(tmp_path / "<i>"),
    }
    assert text.startswith("<torch Estimator (backend: torch.distributed; workers: 2, with")


def test_tied_parameters_count_once(context):
    layer = nn.Linear(30, 40)
    estimator = Estimator.from_torch(model=nn.Sequential(layer, nn.Linear(40, 30), layer))
    estimator.get_model()
    assert shown(estimator)[0].rows["parameters"] == f"{31 * 40 + 41 * 30:,}"


def test_the_config_is_shown_without_its_secrets(context):
    config = {"lr": 0.1, "db": {"token": "hunter2"}, "c": Namespace(password="hunter2")}
    estimator = Estimator.from_torch(model=nn.Linear(1, 1), config=config)
    expected = "lr=0.1, db={'token': '***'}, c=Namespace(password=***)"
    assert shown(estimator)[0].rows["config"] == expected
