"""Runs the examples with the real libraries, and resumes each from its first checkpoint."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from orca import train
from tests.orca.train import fetch

EXAMPLES = Path(__file__).parents[3] / "examples"


def flat(weights):
    return np.concatenate([array.ravel() for array in weights])


@pytest.mark.filterwarnings("ignore:.*keeps its settings")
@pytest.mark.parametrize(
    "library",
    [
        pytest.param("lightning", marks=pytest.mark.slow),
        pytest.param("keras", marks=pytest.mark.slow),
        pytest.param("horovod", marks=pytest.mark.horovod),
        pytest.param("huggingface", marks=pytest.mark.pretrained),
    ],
)
def test_it_learns_and_ends_with_equal_weights_on_all_workers(library, spark, monkeypatch):
    run, calls, reports = train.run, [], []

    def watched(*arguments, **options):
        calls.append((arguments, options))
        return run(*arguments, **options, callbacks=[reports.append])

    monkeypatch.setattr(train, "run", watched)
    example = runpy.run_path(str(EXAMPLES / f"own_loop_{library}.py"), run_name="__main__")
    assert example.get("MODEL", fetch.MODEL) == fetch.MODEL
    whole, ((arguments, options),) = example["result"], calls
    first = next(report.checkpoint for report in reports if report.checkpoint)
    resumed = run(*arguments, **options, resume_from_checkpoint=first)

    for result in (whole, resumed):
        np.testing.assert_array_equal(*map(flat, result.returns))
        assert result.history[-1]["loss"] < 0.7 * whole.history[0]["loss"]
    assert [row["epoch"] for row in resumed.history] == [row["epoch"] for row in whole.history[1:]]
    if library != "huggingface":  # Its dropout draws other numbers on rank 1 after resuming.
        np.testing.assert_allclose(flat(resumed.returns[0]), flat(whole.returns[0]), atol=1e-6)
