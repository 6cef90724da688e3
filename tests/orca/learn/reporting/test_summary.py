"""An estimator's history and curves, and the tables of it and of the context. Nothing starts."""

import sys
from dataclasses import replace
from html.parser import HTMLParser

import matplotlib
import numpy as np
import psutil
import pytest
import ray
from IPython.core.formatters import DisplayFormatter
from matplotlib import pyplot
from torch import nn

from orca import OrcaContext
from orca.errors import ArgumentError
from orca.learn.pytorch import Estimator
from ray_context.context import RayContext
from ray_context.summary_table import SummaryTable

MARKUP = '<script>alert("&")</script>'
HISTORY = (
    {"epoch": 1, "num_samples": 8.0, "train_loss": 3.0, "last_train_loss": 7.0, "seconds": 2.0},
    {"epoch": 2, "num_samples": 8.0, "train_loss": 2.0, "val_loss": 2.5, "val_$_{a$": 0.5},
)


class Table(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(html)
        self.rows = dict(zip(self.texts[1::2], self.texts[2::2], strict=True))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name == "href"]

    def handle_data(self, text):
        self.texts.append(text)


def shown(thing):
    forms, _ = DisplayFormatter().format(thing)
    return Table(forms["text/html"]), forms["text/plain"]


@pytest.fixture
def context(monkeypatch):
    monkeypatch.setattr(RayContext, "_active", None)
    before = psutil.Process().children()
    yield RayContext("spark", cores=4)
    assert set(psutil.Process().children()) <= set(before)
    assert not ray.is_initialized()


@pytest.fixture
def trained(context):
    matplotlib.use("agg")
    estimator = Estimator.from_torch(model=nn.Linear(1, 1))
    estimator._manager.snapshot = replace(estimator._manager.snapshot, epoch=2, history=HISTORY)
    yield estimator
    pyplot.close("all")


def test_the_context_shows_its_size_before_anything_has_started(context):
    for thing in (context, OrcaContext):
        table, text = shown(thing)
        assert table.rows == {
            "runtime": "spark",
            "Spark": "not started",
            "Ray": "not started",
            "nodes": "1",
            "cores": "4",
            "running": "0 workers",
        }
        assert text == repr(context)
        assert "cores: 4" in text
    context.cluster.close()
    assert shown(context)[0].rows == {"state": "stopped"}
    assert shown(OrcaContext)[0].rows == {"state": "none is active"}


def test_showing_a_context_does_not_connect_to_its_address(context):
    assert "cores" not in shown(RayContext("ray", address="127.0.0.1:1"))[0].rows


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


def test_only_web_addresses_become_links():
    links = {"a": 'http://host/"><b>', "b": "javascript:alert(1)"}
    table = Table(SummaryTable(MARKUP, {}, links).html())
    assert (table.links, table.rows, table.texts[0]) == ([links["a"]], links, MARKUP)


def test_the_history_has_a_row_an_epoch_with_scores_first(trained):
    history = trained.history
    assert (history.index.name, history.index.tolist()) == ("epoch", [1, 2])
    assert list(history)[:3] == ["train_loss", "val_loss", "val_$_{a$"]
    assert history["num_samples"].dtype == "int64"
    np.testing.assert_equal(history["val_loss"].to_numpy(), [np.nan, 2.5])
    history["train_loss"] = 0
    assert trained.history["train_loss"].tolist() == [3, 2]


def test_the_curves_pair_training_with_validation(trained):
    figure = trained.plot_history()
    figure.canvas.draw()  # which fails for a name that is read as a formula
    curves = {
        axes.get_title(): {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
        for axes in figure.axes
    }
    assert curves == {
        "loss": {"training": [[1, 3], [2, 2]], "validation": [[2, 2.5]]},
        "$_{a$": {"validation": [[2, 0.5]]},
    }
    assert [axes.get_title() for axes in trained.plot_history("seconds").axes] == ["seconds"]


def test_what_cannot_be_plotted_says_why(trained, monkeypatch):
    for metrics in ("auc", [], [1]):
        with pytest.raises(ArgumentError, match="takes one or more of 'loss', "):
            trained.plot_history(metrics)
    new = Estimator.from_torch(model=nn.Linear(1, 1))
    assert new.history.empty
    with pytest.raises(ArgumentError, match="Call fit first"):
        new.plot_history()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib", None)
        with pytest.raises(ArgumentError, match=r"orca-estimator\[notebook\]"):
            trained.plot_history()
