"""Each exit status of examples/batch_job.py."""

import json
import socket
import subprocess
import sys
import zipfile
from contextlib import contextmanager, suppress

import pandas as pd
import psutil
import pytest
import torch
from sklearn.metrics import roc_auc_score

from tests.lifecycle.scenarios import running
from tests.programs.conftest import ROOT, figures, run
from tests.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

EPOCHS = 40


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables") / "my data"
    run(sys.executable, ROOT / "examples/sample_tables.py", folder)
    test = pd.read_parquet(folder / "test.parquet")
    test.assign(malignant=1 - test["malignant"]).to_parquet(folder / "flipped.parquet")
    return folder


@contextmanager
def started(tables, output, *options, test="test.parquet"):
    command = [sys.executable, ROOT / "examples/batch_job.py", "train.parquet", test, output]
    command += ["--label", "malignant", "--epochs", str(EPOCHS), *options]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen(command, cwd=tables, **streams) as job:
        try:
            yield job
        finally:
            with suppress(psutil.NoSuchProcess):
                job.kill()


def ended(job, status):
    printed = job.communicate(timeout=300)[0]
    assert job.returncode == status, printed
    assert "Traceback" not in printed, printed
    return printed


def history(output):
    """Returns the epochs that the newest checkpoint has finished."""
    for file in sorted(output.glob("training/checkpoints/[0-9]*.ckpt"), reverse=True):
        with suppress(FileNotFoundError), zipfile.ZipFile(file) as archive:
            return json.loads(archive.read("orca-checkpoint.json"))["start"]["history"]
    return []


def await_epochs(job, output, epochs):
    assert eventually(lambda: len(history(output)) >= epochs or job.poll() is not None, 240)
    assert job.poll() is None, job.communicate()[0]


def test_wrong_arguments(tables, tmp_path):
    with started(tables, tmp_path, "--min-auc", "90") as job:
        assert "--min-auc must be from 0 to 1" in ended(job, 2)


def test_a_table_that_is_not_there(tables, tmp_path):
    with started(tables, tmp_path, test="absent.parquet") as job:
        assert "absent.parquet cannot be read" in ended(job, 3)


def test_a_cluster_that_does_not_answer(tables, tmp_path):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))  # ours, and not listening
        master = f"spark://127.0.0.1:{held.getsockname()[1]}"
        with started(tables, tmp_path, "--cluster-mode", "standalone", "--master", master) as job:
            assert "No Spark master answered" in ended(job, 75)


def test_a_job_that_is_broken_off_twice_ends_as_an_undisturbed_one(tables, tmp_path):
    output, gated = tmp_path / "my output", tmp_path / "gated"

    with started(tables, output, "--max-failures", "0") as job:
        await_epochs(job, output, 1)
        children = running(job.children(recursive=True))
        next(child for child in children if "ray::WorkerActor" in "".join(child.cmdline())).kill()
        assert "Gave up after 1 failure(s)" in ended(job, 75)

    with started(tables, output, "--resume") as job:
        await_epochs(job, output, len(history(output)) + 1)
        children = job.children(recursive=True)
        job.terminate()
        assert "Stopped by SIGTERM" in ended(job, 143)
    assert eventually(lambda: not running(children))
    kept = history(output)
    assert 2 <= len(kept) < EPOCHS
    assert not (output / "model.pt").exists()

    with started(tables, output, "--resume") as job:
        auc = figures(ended(job, 0))["AUC"]
    assert len(history(output)) == EPOCHS
    assert history(output)[: len(kept)] == kept  # with their timings, so they did not run again
    predicted = pd.read_parquet(output / "predictions")
    assert len(predicted) == len(pd.read_parquet(tables / "test.parquet"))
    assert auc == pytest.approx(
        roc_auc_score(predicted["malignant"], predicted["prediction"]), 1e-5
    )
    assert auc > 0.97

    # The undisturbed run is scored on wrong labels, so it also shows the gate.
    with started(tables, gated, test="flipped.parquet") as job:
        assert figures(ended(job, 4))["AUC"] == pytest.approx(1 - auc, abs=1e-5)
    assert [path.name for path in gated.iterdir()] == ["training"]
    published, undisturbed = map(torch.load, (output / "model.pt", gated / "training/last.ckpt"))
    torch.testing.assert_close(published["models"], undisturbed["models"], rtol=0, atol=0)
