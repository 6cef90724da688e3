"""Per-token predictions, with the probe that finds their axes, in one process."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn

from learn.data.columns import ColumnGroup, Selection
from learn.distributed.channel import LocalChannel
from learn.distributed.worker_info import WorkerInfo
from learn.errors import DataError
from learn.prediction import outputs
from learn.prediction.output_shapes import find_row_shapes
from learn.prediction.tables import predict_tables
from learn.pytorch.callbacks import CallbackList
from learn.pytorch.options import Options
from learn.pytorch.runner import TorchRunner
from learn.pytorch.spec import TorchSpec
from learn.pytorch.strategy import Strategy
from learn.state.snapshot import Snapshot

SENTENCES = [[6.0], [1.0, 2, 3, 4, 5], [7.0, 8, 9, 1], [2.0, 3], [4.0], [5.0, 6]]


def pad(batch):
    longest = max(map(len, batch["x"]))
    return {"x": np.stack([np.pad(row, (0, longest - len(row))) for row in batch["x"]])}


def word_lengths(batch):
    return pad({"x": [np.array([len(word) for word in text.split()], "f4") for text in batch["x"]]})


def predict(forward, rows, batch_size=2, transform=pad):
    """Returns the probe's shapes and the output."""

    class Model(nn.Module):
        def forward(self, x):
            return forward(x)

    runner = TorchRunner(
        TorchSpec(model=Model), Strategy(WorkerInfo()), LocalChannel(), Snapshot(seed=0)
    )
    table, selection = (
        pa.table({"x": rows}),
        Selection(features=(ColumnGroup(("x",)),), transform=transform),
    )
    arguments = selection, batch_size, Options(callbacks=CallbackList(None))
    shapes = find_row_shapes(runner, table.slice(0, 1), *arguments)
    [output] = predict_tables(runner, [table], *arguments, shapes)
    return shapes, outputs.to_numpy(output)


@pytest.mark.parametrize("batch_size", [1, 2, 32])
@pytest.mark.parametrize(
    ("forward", "shape", "expected"),
    [
        (lambda x: x * 2, (None,), lambda row: row * 2),
        (lambda x: x[..., None], (None,), lambda row: row),
        (lambda x: x[..., None].squeeze(), (None,), lambda row: row),
        (lambda x: torch.stack([x, -x], 2), (None, 2), lambda row: np.c_[row, -row]),
        (lambda x: torch.stack([x, -x], 1), (2, None), lambda row: np.c_[row, -row].T),
        (lambda x: x - x.mean(1, keepdim=True), (None,), lambda row: row - row.mean()),
    ],
    ids=["scores", "a last axis of 1", "squeezed", "classes last", "classes first", "no mask"],
)
def test_each_row_has_its_own_tokens_scores(forward, shape, expected, batch_size):
    shapes, predicted = predict(forward, SENTENCES, batch_size)
    assert shapes == (shape,)
    assert [row.tolist() for row in predicted] == [
        expected(np.array(s)).tolist() for s in SENTENCES
    ]


def test_rows_that_all_have_one_token_keep_its_axis():
    assert predict(lambda x: x, [[1.0], [2.0]])[1].tolist() == [[1], [2]]


@pytest.mark.parametrize("first", ["a", "", "a bb"])
def test_a_text_has_a_score_for_each_word(first):
    texts = [first, "ccc dddd e", "ff"]
    _, predicted = predict(lambda x: x, texts, transform=word_lengths)
    assert [row.tolist() for row in predicted] == [list(map(len, t.split())) for t in texts]


def test_outputs_of_a_fixed_length_keep_their_shape_and_their_batches():
    sizes = []

    def total(x):
        sizes.append(len(x))
        return x.sum(1, keepdim=True)

    shapes, predicted = predict(total, SENTENCES, batch_size=6)
    assert (shapes, sizes[-1]) == (((),), 6)
    assert predicted.tolist() == list(map(sum, SENTENCES))
    for transform in (None, lambda batch: {"x": batch["x"] / 2}):
        assert predict(lambda x: x, [[1.0, 2, 3]] * 2, transform=transform)[0] == ()


def test_a_model_that_takes_no_empty_row_is_explained():
    with pytest.raises(DataError, match="pad every batch to at least one token"):
        predict(lambda x: x - x.amax(1, keepdim=True), [[1.0, 2], []])


def test_a_pair_of_a_tensor_and_a_dict():
    _, (totals, rest) = predict(lambda x: (x.sum(1), {"tokens": x, "top": x.amax(1)}), SENTENCES)
    assert totals.tolist() == list(map(sum, SENTENCES))
    assert rest["top"].tolist() == list(map(max, SENTENCES))
    assert [row.tolist() for row in rest["tokens"]] == SENTENCES
