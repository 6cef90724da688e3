"""An estimator's history, as a table and as plots."""

import pickle
import sys

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from torch import nn

from learn.state.snapshot import Snapshot
from orca.errors import ArgumentError
from orca.learn._estimator import trainer_of
from orca.learn.pytorch import Estimator

HISTORY = (
    {"epoch": 1, "num_samples": 8.0, "train_loss": 3.0, "last_train_loss": 7.0, "seconds": 2.0},
    {"epoch": 2, "num_samples": 8.0, "train_loss": 2.0, "val_loss": 2.5, "val_$_{a$": 0.5},
)


@pytest.fixture
def trained(context):
    matplotlib.use("agg")
    estimator = Estimator.from_torch(model=nn.Linear(1, 1))
    yield trainer_of(estimator).spec.build(Snapshot(seed=0, epoch=2, history=HISTORY))
    pyplot.close("all")


def test_the_history_has_a_row_an_epoch_with_scores_first(trained):
    history = trained.history
    assert (history.index.name, history.index.tolist()) == ("epoch", [1, 2])
    assert list(history)[:3] == ["loss", "val_loss", "val_$_{a$"]
    assert history["num_samples"].dtype == "int64"
    np.testing.assert_equal(history["val_loss"].to_numpy(), [np.nan, 2.5])
    history["loss"] = 0
    assert trained.history["loss"].tolist() == [3, 2]


def test_the_history_finds_a_column_by_its_old_key(trained):
    history = trained.history
    assert "train_loss" in history
    assert "train_loss" not in history.to_csv()
    columns = [history["train_loss"], history.train_loss, history.get("train_loss")]
    columns += [history.loc[:, "train_loss"], history[["train_loss", "val_loss"]]["train_loss"]]
    assert [column.tolist() for column in columns] == [[3, 2]] * 5
    assert history.iloc[-1]["train_loss"] == history.tail(1).train_loss.item() == 2
    history.loc[2, "loss"] = 5
    assert history.dropna(subset="val_loss").loc[2, "train_loss"] == 5
    assert pickle.loads(pickle.dumps(history))["train_loss"].tolist() == [3, 5]
    assert history.plot(y="train_loss").lines[0].get_ydata().tolist() == [3, 5]
    assert [axes.get_title() for axes in trained.plot_history("validation_loss").axes] == ["loss"]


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
        with pytest.raises(ModuleNotFoundError, match=r"orca-estimator\[notebook\]"):
            trained.plot_history()
