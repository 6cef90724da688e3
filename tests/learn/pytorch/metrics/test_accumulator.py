"""The stock metrics, called as ported programs call them."""

import pickle

import pytest
import torch
from sklearn.metrics import f1_score, precision_score, recall_score

from learn import metrics
from learn.errors import ArgumentError, DataError
from learn.pytorch.metrics.collection import MetricSet
from orca.learn.pytorch import pytorch_metrics

SCORERS = {"F1Score": f1_score, "Precision": precision_score, "Recall": recall_score}
# The first rows look like two classes.
PREDICTED, LABELS = torch.tensor([[0, 1, 1, 2, 0, 10**9, 2, 2], [0, 1, 0, 1, 2, 10**9, 2, 2]])


@pytest.mark.parametrize("average", [None, "macro", "weighted"])
@pytest.mark.parametrize("name", SCORERS)
@pytest.mark.parametrize("shape", [(-1,), (-1, 1), (-1, 2)])
def test_class_numbers_are_taken_as_predictions(name, average, shape):
    metric = getattr(pytorch_metrics, name)(average=average)
    for rows in (slice(0, 2), slice(2, 8)):
        metric(PREDICTED[rows].reshape(shape), LABELS[rows].reshape(shape))
        metric.compute()
    expected = SCORERS[name](LABELS, PREDICTED, average=average or "micro")
    assert metric.compute().item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("predicted", "labels", "average"),
    [
        ([1, 1, 0, 0, 0], [1, 0, 1, 0, 0], "binary"),
        ([True, True, False, False, False], [1, 0, 1, 0, 0], "binary"),
        ([2, 1, 0, 0], [1, 1, 0, 0], "micro"),
        ([2, 2, 1, 1, 1], [2, 1, 1, 1, 2], "micro"),
        ([[1, 0, 0], [1, 1, 0]], [[1, 0, 1], [0, 1, 0]], "micro"),
    ],
)
def test_all_the_class_numbers_decide_the_default_average(predicted, labels, average):
    metric = pytorch_metrics.F1Score()
    metric(torch.tensor(predicted), torch.tensor(labels))
    assert metric.compute().item() == pytest.approx(f1_score(labels, predicted, average=average))


def test_workers_that_saw_other_classes_are_merged_without_the_ignored_label():
    boards = [MetricSet({"f1": metrics.F1Score(average="macro")}, None, -100) for _ in range(2)]
    boards[0].update(torch.tensor([0, 1, 3]), torch.tensor([0, 1, -100]), 3)
    boards[1].update(PREDICTED[2:], LABELS[2:], 6)
    found = boards[0].compute([pickle.loads(pickle.dumps(board.state())) for board in boards])
    assert found["f1"].item() == pytest.approx(f1_score(LABELS, PREDICTED, average="macro"))


def test_a_negative_class_number_is_refused():
    metric = pytorch_metrics.F1Score()
    metric(torch.tensor([0, 2]), torch.tensor([-1, 2]))
    with pytest.raises(DataError, match="from 0 up, but one is -1"):
        metric.compute()


def test_sparse_accuracy_takes_class_numbers():
    metric = pytorch_metrics.SparseCategoricalAccuracy()
    metric(PREDICTED, LABELS)
    assert metric.compute().item() == pytest.approx(5 / 8)


@pytest.mark.parametrize("from_logits", [None, True])
def test_a_threshold_holds_for_one_call(from_logits):
    scores, labels = torch.tensor([[0.35], [0.6], [0.65], [0.9]]), torch.tensor([0, 0, 0, 1])
    scores = scores.logit() if from_logits else scores
    metric = pytorch_metrics.BinaryAccuracy(from_logits=from_logits)
    metric(scores, labels, threshold=0.7)
    assert metric.compute().item() == 1
    metric(scores, labels)
    assert metric.compute().item() == 6 / 8
    metric(scores, labels, 0.0)
    assert metric.compute().item() == pytest.approx(7 / 12)


def test_a_threshold_that_cannot_be_applied_is_refused():
    scores, labels = torch.tensor([[0.3, 0.7], [0.6, 0.4]]), torch.tensor([1, 0])
    with pytest.raises(DataError, match="one score for each label"):
        pytorch_metrics.BinaryAccuracy()(scores, labels, threshold=0.7)
    with pytest.raises(ArgumentError, match="must be a number"):
        pytorch_metrics.BinaryAccuracy()(scores[:, 1], labels, threshold="0.7")
    with pytest.raises(ArgumentError, match="Only BinaryAccuracy"):
        pytorch_metrics.AUROC()(scores[:, 1], labels, threshold=0.7)
