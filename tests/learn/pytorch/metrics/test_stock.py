"""Three workers' metrics against scikit-learn and NumPy over all rows."""

import numpy as np
import pytest
import torch
import torchmetrics
from scipy import stats
from scipy.special import expit, softmax
from sklearn import metrics as sk
from torch import nn

from learn.errors import ArgumentError, DataError
from learn.pytorch.metrics.collection import by_name
from orca.learn import metrics as m
from tests.learn.pytorch.cases import parametrize_mostly_slow

RANDOM = np.random.default_rng(0)
ROWS = 61


def evaluate(processes, outputs, labels, metrics, loss=None, batch_size=7):
    spec = {"model": nn.Identity, "metrics": metrics, "loss": loss}
    results = processes.evaluate(spec, (outputs, labels), batch_size)
    assert results.pop("num_samples") == len(labels)
    return results


def assert_equal(results, expected):
    assert all(value.ndim == 0 for name, value in results.items() if name != "val_loss")
    assert {k: float(v) for k, v in results.items()} == pytest.approx(expected, rel=1e-5)


def binary():
    # The first rows' logits lie in [0, 1], where a guess from the batch would take them wrongly.
    logits = np.r_[RANDOM.uniform(0, 0.5, 14), RANDOM.normal(size=ROWS - 14).round(1) * 3]
    return logits.astype("f4"), (logits + RANDOM.normal(size=ROWS) * 2 > 0).astype(int)


@parametrize_mostly_slow("form", ["logits", "probabilities", "told", "two scores"])
def test_two_classes(processes, form):
    logits, y = binary()
    chances = expit(logits.astype(float))
    outputs, loss = {
        "logits": (logits[:, None], nn.BCEWithLogitsLoss()),
        "probabilities": (chances, nn.BCELoss()),
        "told": (logits, lambda o, t: nn.functional.binary_cross_entropy_with_logits(o, t)),
        "two scores": (np.c_[0 * logits, logits], nn.CrossEntropyLoss()),
    }[form]
    told = {"from_logits": True} if form == "told" else {}
    kinds = (m.Accuracy, m.BinaryAccuracy, m.Precision, m.Recall, m.F1Score, m.AUC)
    curves = [m.ROC(**told), m.PrecisionRecallCurve(**told)]
    results = evaluate(processes, outputs, y, [kind(**told) for kind in kinds] + curves, loss)

    for ours, theirs in zip(
        results.pop("ROC")[:2], sk.roc_curve(y, chances, drop_intermediate=False)[:2], strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
    for ours, theirs in zip(
        results.pop("PrecisionRecallCurve"), sk.precision_recall_curve(y, chances), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
    expected = {
        "val_loss": sk.log_loss(y, chances),
        "Accuracy": sk.accuracy_score(y, logits > 0),
        "BinaryAccuracy": sk.accuracy_score(y, logits > 0),
        "Precision": sk.precision_score(y, logits > 0),
        "Recall": sk.recall_score(y, logits > 0),
        "F1Score": sk.f1_score(y, logits > 0),
        "AUC": sk.roc_auc_score(y, logits),
    }
    assert_equal(results, expected)


def test_auc_is_exact_for_huge_logits_and_binned_on_request(processes):
    logits, y = binary()
    results = evaluate(processes, logits * 100, y, m.AUC(), nn.BCEWithLogitsLoss())
    assert float(results["AUC"]) == pytest.approx(sk.roc_auc_score(y, logits))
    results = evaluate(
        processes, logits, y, [m.AUC(5), m.BinaryCrossEntropy()], nn.BCEWithLogitsLoss()
    )
    assert float(results["AUC"]) == pytest.approx(sk.roc_auc_score(y, expit(logits) // 0.25))
    assert float(results["BinaryCrossEntropy"]) == pytest.approx(
        sk.log_loss(y, expit(logits)), 1e-4
    )


def test_many_classes_with_class_weights(processes):
    logits, y = RANDOM.normal(size=(ROWS, 7)).astype("f4"), np.arange(ROWS) % 7
    chances, guess, weights = softmax(logits.astype(float), 1), logits.argmax(1), np.arange(1.0, 8)
    metrics = {
        "accuracy": m.Accuracy(),
        "sparse": m.SparseCategoricalAccuracy(),
        "top": m.Top5Accuracy(),
        "entropy": m.SparseCategoricalCrossEntropy(),
        "micro": m.Precision(),
        "macro": m.F1Score(average="macro"),
        "weighted": m.Precision(average="weighted"),
        "auc": m.AUC(),
    }
    loss = nn.CrossEntropyLoss(torch.tensor(weights).float())
    expected = {
        "val_loss": sk.log_loss(y, chances, sample_weight=weights[y]),
        "accuracy": sk.accuracy_score(y, guess),
        "sparse": sk.accuracy_score(y, guess),
        "top": sk.top_k_accuracy_score(y, logits, k=5),
        "entropy": sk.log_loss(y, chances),
        "micro": sk.precision_score(y, guess, average="micro"),
        "macro": sk.f1_score(y, guess, average="macro"),
        "weighted": sk.precision_score(y, guess, average="weighted"),
        "auc": sk.roc_auc_score(y, chances, multi_class="ovr"),
    }
    assert_equal(evaluate(processes, logits, y, metrics, loss), expected)
    results = evaluate(processes, logits, y + 1, m.Accuracy(zero_based_label=False))
    assert_equal(results, {"Accuracy": expected["accuracy"]})


def test_ignored_labels_count_in_neither_loss_nor_metrics(processes):
    logits, y = RANDOM.normal(size=(ROWS, 3, 3)).astype("f4"), RANDOM.integers(-1, 3, (ROWS, 3))
    results = evaluate(processes, logits, y, m.Accuracy(), nn.CrossEntropyLoss(ignore_index=-1))
    scores = logits.transpose(0, 2, 1)[y >= 0].astype(float)
    expected = {
        "val_loss": sk.log_loss(y[y >= 0], softmax(scores, 1)),
        "Accuracy": sk.accuracy_score(y[y >= 0], scores.argmax(1)),
    }
    assert_equal(results, expected)


def test_metrics_of_probability_distributions(processes):
    chances, labels = RANDOM.dirichlet([2] * 4, (2, ROWS)).astype("f4")
    kinds = (m.CategoricalAccuracy, m.CategoricalCrossEntropy, m.KLDivergence, m.Poisson)
    expected = {
        "CategoricalAccuracy": np.mean(chances.argmax(1) == labels.argmax(1)),
        "CategoricalCrossEntropy": -(labels * np.log(chances)).sum(1).mean(),
        "KLDivergence": stats.entropy(labels, chances, axis=1).mean(),
        "Poisson": (chances - labels * np.log(chances)).mean(),
    }
    assert_equal(evaluate(processes, chances, labels, [kind() for kind in kinds]), expected)


@parametrize_mostly_slow(
    "batch_size", [7, 1], quick=[1]
)  # with 1, two of the workers get no row at all
def test_regression_with_torchmetrics_a_function_and_a_class_of_ones_own(processes, batch_size):
    def bias(predictions, labels):
        return (predictions - labels).mean()

    def relative(predictions, labels):
        return (predictions.squeeze(1) / labels).mean()

    class Medians:
        def __init__(self):
            self.errors = []

        def __call__(self, predictions, labels):
            self.errors += (predictions - labels).abs().flatten().tolist()

        def compute(self):
            return torch.tensor(np.median(self.errors))

    class MedianError(m.Metric):
        def get_pytorch_metric(self):
            return Medians()

    guess, y = RANDOM.uniform(1, 2, (2, ROWS)).astype("f4")
    given = [m.MSE(), m.MAE(), bias, relative, MedianError()]
    given += [
        torchmetrics.R2Score(),
        torchmetrics.PearsonCorrCoef(),
        torchmetrics.SpearmanCorrCoef(),
    ]
    given += [torchmetrics.MeanSquaredError() ** 0.5]
    expected = {
        "val_loss": sk.mean_squared_error(y, guess) * ROWS,
        "MSE": sk.mean_squared_error(y, guess),
        "MAE": sk.mean_absolute_error(y, guess),
        "bias": np.mean(guess - y),
        "relative": np.mean(guess / y),
        "MedianError": sk.median_absolute_error(y, guess),
        "R2Score": sk.r2_score(y, guess),
        "PearsonCorrCoef": stats.pearsonr(y, guess)[0],
        "SpearmanCorrCoef": stats.spearmanr(y, guess)[0],
        "CompositionalMetric": sk.root_mean_squared_error(y, guess),
    }
    results = evaluate(processes, guess[:, None], y, given, nn.MSELoss(reduction="sum"), batch_size)
    assert {k: float(v) for k, v in results.items()} == pytest.approx(expected, rel=1e-4)


def test_torchmetrics_objects_are_not_left_to_guess_logits(processes):
    logits, y = binary()
    given = [torchmetrics.Accuracy("binary"), torchmetrics.AveragePrecision("binary")]
    results = evaluate(processes, logits[:, None], y * 1.0, given, nn.BCEWithLogitsLoss())
    assert float(results["BinaryAccuracy"]) == pytest.approx(sk.accuracy_score(y, logits > 0))
    precision = sk.average_precision_score(y, logits)
    assert float(results["BinaryAveragePrecision"]) == pytest.approx(precision)


@parametrize_mostly_slow("kind", [m.Accuracy, m.F1Score, m.ROC, m.BinaryCrossEntropy])
def test_logits_are_refused_unless_the_loss_or_from_logits_declares_them(processes, kind):
    logits, y = binary()
    with pytest.raises(DataError, match=rf"{kind.__name__}\(from_logits=True\)"):
        evaluate(processes, logits + 9 * np.sign(logits + 0.01), y, kind())


def test_a_regression_on_labels_of_0_and_1_is_cut_at_a_half(processes):
    values, y = binary()
    results = evaluate(processes, values, y, m.Accuracy(), nn.MSELoss())
    assert float(results["Accuracy"]) == pytest.approx(sk.accuracy_score(y, values > 0.5))
    with pytest.raises(DataError, match="from_logits=True"):
        evaluate(processes, values, -np.ones(ROWS), m.Accuracy(), nn.MSELoss())
    with pytest.raises(DataError, match="trains them to equal the labels"):
        evaluate(processes, values + 20, y, torchmetrics.Accuracy("binary"), nn.MSELoss())


@parametrize_mostly_slow("batch_size", [1, 7, ROWS], quick=[1])
def test_torchmetrics_reads_all_rows_alike_when_the_loss_does_not_tell(processes, batch_size):
    _, y = binary()
    chances = RANDOM.uniform(0.01, 0.99, ROWS).astype("f4")
    logits = np.r_[chances[1:], np.float32(-2)]  # only one worker sees that they are logits
    for outputs, cut in ((chances, 0.5), (logits, 0)):
        results = evaluate(processes, outputs, y, torchmetrics.Accuracy("binary"), None, batch_size)
        assert_equal(results, {"BinaryAccuracy": sk.accuracy_score(y, outputs > cut)})

    scores, classes = RANDOM.uniform(size=(ROWS, 3)).astype("f4"), np.arange(ROWS) % 3
    scores[-1] *= -1
    given = torchmetrics.AUROC("multiclass", num_classes=3)
    area = sk.roc_auc_score(classes, softmax(scores.astype(float), 1), multi_class="ovr")
    assert_equal(
        evaluate(processes, scores, classes, given, None, batch_size), {"MulticlassAUROC": area}
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (m.AUC, r"Write AUC\(\)"),
        (["accuracy"], "'accuracy' is not a metric"),
        ([m.AUC(), m.AUC(9)], "Two results would be called 'AUC'"),
    ],
)
def test_wrong_metrics_are_refused(given, message):
    with pytest.raises(ArgumentError, match=message):
        by_name(given)


def test_several_labels_a_row(processes):
    logits = RANDOM.normal([-1, 0, 1], size=(ROWS, 3)).astype("f4")
    y = (logits + RANDOM.normal(size=(ROWS, 3)) > 0).astype(int)
    given = {a: m.F1Score(average=a) for a in ("micro", "macro", "weighted")}
    expected = {average: sk.f1_score(y, logits > 0, average=average) for average in given}
    given |= {"auc": m.AUC(), "accuracy": m.Accuracy()}
    expected |= {"auc": sk.roc_auc_score(y, logits), "accuracy": np.mean(y == (logits > 0))}
    results = evaluate(processes, logits, y, given, nn.BCEWithLogitsLoss())
    del results["val_loss"]
    assert_equal(results, expected)


def test_one_hot_labels_and_a_class_that_never_occurs(processes):
    logits, y = RANDOM.normal(size=(ROWS, 4)).astype("f4"), np.arange(ROWS) % 3
    chances = softmax(logits, 1)
    results = evaluate(
        processes, logits, np.eye(4)[y], [m.Accuracy(), m.AUC()], nn.CrossEntropyLoss()
    )
    assert float(results["Accuracy"]) == pytest.approx(sk.accuracy_score(y, logits.argmax(1)))
    area = np.mean([sk.roc_auc_score(y == c, chances[:, c]) for c in range(3)])
    assert float(results["AUC"]) == pytest.approx(area)


def test_accuracy_of_guessed_classes_and_of_margins(processes):
    assert evaluate(processes, np.arange(9) % 3, np.arange(9) % 3, m.Accuracy())["Accuracy"] == 1
    signs = np.array([-1.0, 1] * 4)
    assert evaluate(processes, signs / 9, signs, m.Accuracy(), nn.SoftMarginLoss())["Accuracy"] == 1
    with pytest.raises(DataError, match="must be 0 or 1"):
        evaluate(processes, np.zeros(3), np.arange(3), m.Accuracy())


def test_a_function_in_numpy_does_not_broadcast_either_way(processes):
    given = {
        "flat": lambda p, t: np.abs(p.numpy().ravel() - t.numpy()).mean(),
        "as it comes": lambda p, t: np.abs(p.numpy() - t.numpy()).mean(),
    }
    guess, y = RANDOM.normal(size=(2, ROWS)).astype("f4")
    results = evaluate(processes, guess[:, None], y, given, nn.L1Loss())
    assert_equal(results, dict.fromkeys([*given, "val_loss"], sk.mean_absolute_error(y, guess)))
