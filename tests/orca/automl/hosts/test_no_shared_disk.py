"""Tests a search on hosts that share no file system with the driver."""

import os
import signal
from pathlib import Path

import pytest

from orca import init_orca_context
from tests.orca.automl import reference
from tests.orca.automl.torch_models import fit, search, weights_of

pytestmark = pytest.mark.hosts


@pytest.mark.parametrize("workers", [1, 2])
def test_checkpoints_reach_the_driver_and_come_back_after_a_loss(address, hosts, workers, tmp_path):
    record = Path(f"/tmp/steps-{workers}")  # Each host has its own /tmp.

    def third_step_dies():
        assert not (tmp_path / "on the driver").exists()
        with record.open("ab") as steps:
            steps.write(b".")
        if record.stat().st_size == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    (tmp_path / "on the driver").touch()
    init_orca_context(runtime="ray", address=address)
    auto = search(logs_dir=tmp_path, workers_per_trial=workers)
    table = fit(auto, [0.1], epochs=4, space={"at_step": third_step_dies})

    counts = [
        file.stat().st_size for host in hosts for file in host.root.glob(f"tmp/{record.name}")
    ]
    assert sum(counts) == 5  # Only the third step ran twice.
    assert table.restarts[0.1] == 1
    assert weights_of(auto.get_best_model()) == pytest.approx(reference.weights([0.1] * 4)[-1])
