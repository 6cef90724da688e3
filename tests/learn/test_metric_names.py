"""Each loss and metric is listed under one name, and is found by its other spellings."""

import copy
import json
import pickle
from pprint import pformat

import pytest
from IPython.lib.pretty import pretty

from learn import metric_names
from learn.errors import ArgumentError
from learn.plain import Codec

TORCH = {"epoch": 1, "train_loss": 0.5, "last_train_loss": 0.4, "val_loss": 0.6, "val_f1score": 0.9}
KERAS = {"loss": 0.5, "AUC": 0.8, "mae": 2, "val_loss": 0.6, "val_AUC": 0.7, "val_mae": 3}


def test_both_frameworks_evaluate_to_the_same_names():
    torch = metric_names.of_torch_evaluation({"val_loss": 0.6, "AUC": 0.7})
    keras = metric_names.of_keras_evaluation({"loss": 0.6, "AUC": 0.7})
    assert {repr(torch), repr(keras)} == {"{'loss': 0.6, 'auc': 0.7}"}
    assert json.dumps(torch) == '{"loss": 0.6, "auc": 0.7, "val_loss": 0.6, "AUC": 0.7}'
    assert pretty([torch]) == pformat([torch]) == "[{'loss': 0.6, 'auc': 0.7}]"
    assert (torch["AUC"], torch.get("val_loss"), keras["validation_AUC"]) == (0.7, 0.6, 0.7)
    assert "results" not in keras
    assert metric_names.of_keras_evaluation({"loss": 0.6})["results"] == 0.6


def test_results_equal_a_dict_of_either_spelling():
    results = copy.copy(metric_names.of_fit(TORCH))
    assert list(results.by_name()) == ["epoch", "loss", "last_loss", "val_loss", "val_f1score"]
    for same in (TORCH, pytest.approx(TORCH), results.by_name(), dict(results)):
        assert results == same
    assert results != TORCH | {"train_loss": 9}


def test_what_a_callback_assigns_is_reported_under_the_key_that_it_used():
    results = metric_names.of_fit(TORCH)
    assert list(results.as_reported().items()) == list(TORCH.items())
    results.update(last_train_loss=2.0, loss=3.0)
    assert results.as_reported() == TORCH | {"last_train_loss": 2.0, "loss": 3.0}


def test_a_result_is_not_hidden_by_another_that_has_its_name():
    reported = {"train_loss": 1, "loss": 2, "IoU": 3, "IOU": 4}
    results = metric_names.of_fit(reported)
    assert len(results.by_name()) == 4
    assert {key: results[key] for key in reported} == reported


def test_stored_results_have_both_spellings_and_load_without_orca():
    results = metric_names.of_fit(TORCH)
    assert b"learn" not in pickle.dumps(results)
    [restored] = Codec().loads(Codec().dumps([results]))
    assert restored["loss"] == restored["train_loss"] == 0.5


@pytest.mark.parametrize(
    ("keys", "key", "spellings"),
    [
        (TORCH, "train_loss", ["loss", "train_loss"]),
        (TORCH, "last_train_loss", ["last_loss"]),
        (TORCH, "val_loss", ["validation_loss", "results"]),
        (TORCH, "val_f1score", ["F1Score", "f1score", "val_f1_score"]),
        (TORCH, None, ["train_f1score", "val_f1", "val_"]),
        (KERAS, "AUC", ["auc", "train_auc"]),
        (KERAS, "val_AUC", ["val_auc", "validation_AUC"]),
        (KERAS, "val_mae", ["validation_mean_absolute_error", "val_MAE"]),
        (["loss"], None, ["val_loss"]),
        (["val_acc", "val_accuracy"], "val_accuracy", ["validation_accuracy"]),
    ],
)
def test_a_key_is_found_by_its_spellings(keys, key, spellings):
    assert [metric_names.find(name, keys) for name in spellings] == [key] * len(spellings)


def test_a_name_that_matches_nothing_is_refused_with_the_list():
    with pytest.raises(ArgumentError, match=r"'uac', but .*: 'loss', 'val_loss', 'val_f1score'\.$"):
        metric_names.require("uac", TORCH, "monitor=")
    with pytest.raises(ArgumentError, match=r"needs validation data.*: 'loss', 'auc'\.$"):
        metric_names.require("val_auc", ["loss", "AUC"], "monitor=")
