"""Plain functions as metrics, against one call on all rows."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch import nn

from learn import metric_memory
from learn.errors import ArgumentError, DataError
from learn.metric_memory import MetricMemory
from learn.pytorch.metrics.collection import MetricSet
from tests.learn.pytorch.cases import parametrize_mostly_slow

GUESS, TRUTH = np.random.default_rng(0).normal(size=(2, 41)).astype("f4")


def rmse(predictions, labels):
    return ((predictions - labels) ** 2).mean().sqrt()


def score(function, outputs, labels, batch_size=4, workers=3, share=lambda rows: rows):
    """Deals each batch's rows to the workers in turn, as a BatchPlan does."""
    boards = [MetricSet({"m": function}, None, None, interleaved=True) for _ in range(workers)]
    for step, start in enumerate(range(0, len(labels), batch_size)):
        for rank, board in enumerate(boards):
            own = slice(start + rank, start + batch_size, workers)
            if rows := len(labels[own]):
                board.update(share(outputs[own]), share(labels[own]), rows, step=step)
    return boards[0].compute([board.state() for board in boards])["m"].tolist()


@parametrize_mostly_slow("workers", [1, 2, 3], quick=[2])
@pytest.mark.parametrize("form", ["rows", "a list of batches"])
def test_a_function_gets_all_rows_in_order(processes, workers, form):
    def creator():
        return list(zip(*(torch.tensor(a).split(4) for a in (GUESS[:, None], TRUTH)), strict=True))

    metrics = {"rmse": rmse, "r2": sk.r2_score, "order": lambda p, t: torch.stack([p[:, 0], t])}
    data = (GUESS[:, None], TRUTH) if form == "rows" else creator
    results = processes.evaluate(
        {"model": nn.Identity, "metrics": metrics}, data, 4, workers=workers
    )
    assert float(results["rmse"]) == pytest.approx(sk.root_mean_squared_error(TRUTH, GUESS))
    assert float(results["r2"]) == pytest.approx(sk.r2_score(TRUTH, GUESS))
    np.testing.assert_array_equal(results["order"], [GUESS, TRUTH])


def test_a_function_is_called_once():
    calls = []
    score(lambda p, t: calls.append(len(p)) or 0, torch.tensor(GUESS)[:, None], torch.tensor(TRUTH))
    assert calls == [41]


@pytest.mark.parametrize("rows", [41, 100_000])  # Broadcasting the larger would take 40 GB.
@pytest.mark.parametrize("label_shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize(
    "function",
    [
        rmse,
        lambda p, t: (p.squeeze(1) - t).square().mean().sqrt().item(),
        lambda p, t: p.sub_(t).square().mean().sqrt(),
        lambda p, t: np.sqrt(np.mean((p.numpy() - t.numpy()) ** 2)),
        lambda p, t: np.sqrt(np.mean((np.asarray(p).ravel() - np.asarray(t)) ** 2)),
        lambda p, t: np.sqrt(np.mean((p.astype(float) - t) ** 2)),
        sk.root_mean_squared_error,
    ],
    ids=["torch", "squeeze", "in place", "numpy()", "ravel", "arrays", "scikit-learn"],
)
def test_no_way_of_writing_it_broadcasts(function, label_shape, rows):
    guess, truth = torch.randn(2, rows, generator=torch.Generator().manual_seed(0))
    found = score(function, guess[:, None], truth.reshape(label_shape), batch_size=rows // 10)
    assert found == pytest.approx(sk.root_mean_squared_error(truth, guess), rel=1e-5)


def test_a_function_that_broadcasts_in_every_form_is_refused():
    def masked(p, t):
        p, t = p.numpy(), t.numpy()
        return np.abs(p[t > 0] - t[t > 0]).mean()

    pair = torch.tensor(GUESS)[:, None], torch.tensor(TRUTH)
    with pytest.raises(ArgumentError, match="NumPy broadcasts"):
        score(masked, *pair)
    with pytest.raises(ArgumentError, match="whatever shape the labels are given"):
        score(lambda p, t: abs(p - t.reshape(-1)).mean(), *pair)


class Pair(NamedTuple):
    values: torch.Tensor
    rest: dict


@pytest.mark.parametrize("batch_size", [1, 2, 4, 6])
def test_tuples_dicts_and_texts_are_joined(batch_size):
    def nested(rows):
        rest = {"squeezed": rows[:, None].squeeze(), "texts": [f"{n}" for n in rows.tolist()]}
        return Pair(rows, rest | {"flat": rows.repeat_interleave(3), "none": None})

    def assert_trains_as_plain_loop(output, target):
        assert output.values.tolist() == output.rest["squeezed"].tolist() == list(range(9))
        assert target.rest["texts"] == list("012345678")
        return output.rest["flat"].reshape(-1)

    found = score(
        assert_trains_as_plain_loop, torch.arange(9), torch.arange(9), batch_size, share=nested
    )
    assert found == np.arange(9).repeat(3).tolist()


def test_an_output_with_no_rows_is_left_out_and_explained():
    def with_total(rows):
        return rows, rows.sum()

    rows = torch.arange(9.0)
    assert score(lambda p, t: p[0].sum(), rows, rows, share=with_total) == 36
    with pytest.raises(DataError, match="gets None in place of"):
        score(lambda p, t: p[1] + 1, rows, rows, share=with_total)


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_tokens_are_never_padded(workers):
    tags = [torch.tensor(row) for row in ([1], [1, 0, 1, 1], [0, 1], [1, 1, 1], [0], [1, 0])]
    guesses = [torch.ones_like(row) for row in tags]

    def found(function):
        def pad(rows):
            return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)

        return score(function, guesses, tags, 3, workers, share=pad)

    def by_sentence(predictions, labels):
        pairs = zip(predictions, labels, strict=True)
        return np.mean([(p == t)[t >= 0].float().mean() for p, t in pairs])

    assert found(by_sentence) == pytest.approx(np.mean([row.float().mean() for row in tags]))
    assert found(lambda p, t: (p == t)[t >= 0].float().mean()) == pytest.approx(9 / 13)
    with pytest.raises(DataError, match="lists with a tensor for each row"):
        found(lambda p, t: (p == t).all(-1).float().mean())


def test_an_object_of_ones_own_sees_the_global_batches():
    class Batches:
        def __init__(self):
            self.seen = []

        def __call__(self, predictions, labels):
            self.seen.append(predictions)

        def compute(self):
            return torch.stack(self.seen)

    assert score(Batches(), torch.arange(8), torch.arange(8)) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_too_many_rows_are_refused_early(monkeypatch):
    monkeypatch.setattr(metric_memory, "MAX_BYTES", 4000)
    rows = torch.zeros(10)  # With its labels, a share takes 80 bytes.

    def steps_until_refused(steps):
        board = MetricSet({"rmse": rmse, "again": rmse}, None, None, memory=MetricMemory(2, steps))
        for step in range(100):
            try:
                board.update(rows, rows, 10, step=step)
            except DataError as error:
                assert "'rmse' needs the predictions and labels of all rows" in str(error)
                return step + 1
        return None

    assert (steps_until_refused(40), steps_until_refused(None)) == (3, 51)
    board = MetricSet({"rmse": rmse}, None, None)
    board.update(torch.zeros(300), torch.zeros(300), 300)
    with pytest.raises(DataError, match="keeps running sums"):
        board.check_memory(lambda own: [own, own])


def test_a_function_that_needs_every_row_does_not_broadcast_them():
    weights = torch.linspace(0, 1, 100_000)

    def weighted(p, t):
        return ((p - t).reshape(-1) * weights).mean()

    found = score(weighted, torch.ones(100_000, 1), torch.zeros(100_000), batch_size=10_000)
    assert found == pytest.approx(0.5)
