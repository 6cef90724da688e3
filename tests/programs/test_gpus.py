"""Two executors on one host, with GPUs that exist in name only."""

import sys

import pytest
import torch

from tests.programs.conftest import ROOT, run


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has real ones")
@pytest.mark.parametrize("source", ["assigned", "assigned to both", "not assigned"])
def test_each_worker_is_shown_a_gpu_of_its_own(tmp_path, source):
    printed = run(sys.executable, "-m", "tests.programs.gpus_of_spark", tmp_path, source, cwd=ROOT)
    assert "GPUs: 2.0" in printed
    assert sorted(path.name for path in tmp_path.glob("saw *")) == ["saw 5", "saw 7"]
    assert "was given a GPU, but its torch" in printed
