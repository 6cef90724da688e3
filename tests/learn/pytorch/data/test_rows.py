"""A collate function or a sampler in the config, with rows from blocks."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import WeightedRandomSampler

from learn.data import plan
from learn.data.batches import TableSource
from learn.data.columns import Batch, InputSignature
from learn.distributed.channel import LocalChannel
from learn.distributed.worker_info import WorkerInfo
from learn.errors import DataError
from learn.pytorch.data.rows import features_to_predict
from tests.learn.pytorch.adapters.test_operator import DATA, X, Y, alone, assert_weights, spec
from tests.learn.pytorch.workers import feed


def batches_of(*numbers):
    return [(torch.tensor(X[list(rows)]), torch.tensor(Y[list(rows)])) for rows in numbers]


def test_a_collate_function_pads_ragged_rows(processes):
    def collate(rows):
        rows = sorted(rows, key=lambda row: len(row[0]))
        padded = pad_sequence([torch.from_numpy(x) for x, _ in rows], batch_first=True)
        labels = torch.from_numpy(np.stack([y for _, y in rows]))
        return nn.functional.pad(padded, (0, 3 - padded.shape[1])), labels

    lengths = np.arange(11) % 3 + 1
    ragged = [list(row[:length].astype(float)) for row, length in zip(X, lengths, strict=True)]
    results = processes.fit(spec(None, config={"collate_fn": collate}), (ragged, Y), 5)
    padded = torch.tensor(X * (np.arange(3) < lengths[:, None]))
    assert_weights(
        results, alone(list(zip(padded.split(5), torch.tensor(Y).split(5), strict=True)))
    )


def test_predict_stops_when_the_collate_function_fails():
    def collate(rows):
        return torch.tensor(np.stack([x / 10 for x, _ in rows])), [y[0] for _, y in rows]

    with pytest.raises(DataError, match=r"collate_fn'\] fails on rows to predict: IndexError"):
        features_to_predict(Batch([X[:1]], [], None), collate, torch.float32)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"sampler": [10, 3, 3, 0, 7, 1]}, [(10, 3, 3, 0, 7), (1,)]),
        ({"batch_sampler": [[9, 2], [4, 5, 6, 4], [8]]}, [(9, 2), (4, 5, 6, 4), (8,)]),
    ],
)
def test_a_sampler_picks_the_training_rows_and_validation_takes_all(processes, config, expected):
    results = processes.fit(spec(None, config=config), DATA, 5, shuffle=True, validation=DATA)
    assert_weights(results, alone(batches_of(*expected)))
    assert results[0].stats[0].overall["val_num_samples"] == 11


def test_a_random_sampler_draws_alike_on_any_number_of_workers(processes):
    sampled = spec(None, config={"sampler": WeightedRandomSampler(np.arange(11.0), 14)})
    [one], many = (processes.fit(sampled, DATA, 5, epochs=2, workers=n) for n in (1, 3))
    torch.testing.assert_close(many[0].weights, one.weights, rtol=1e-5, atol=1e-6)
    assert one.stats[0].overall["num_samples"] == 14


def test_a_sampler_that_leaves_the_data_is_refused(processes):
    with pytest.raises(DataError, match="asks for row 11, but the data has 11"):
        processes.fit(spec(None, config={"sampler": [0, 11]}), DATA, 5, workers=1)


def test_any_rows_can_be_taken_from_data_of_many_windows(monkeypatch):
    monkeypatch.setattr(plan, "CHUNK_BYTES", 2)
    monkeypatch.setattr(plan, "WINDOW_BYTES", 4)
    source = TableSource(feed(DATA, 2), InputSignature(), LocalChannel(), WorkerInfo(), 0)
    assert not plan.BatchPlan(rows=len(X), batch_size=2, row_bytes=1).is_one_window
    np.testing.assert_array_equal(source.take(np.array([9, 0, 9, 6])).features[0], X[[9, 0, 9, 6]])
