"""GPUs that Spark has assigned, in name only."""

import sys

import pytest
import torch

from tests.programs.conftest import ROOT, run


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has real ones")
def test_each_worker_is_shown_the_gpu_of_its_executor(tmp_path):
    printed = run(sys.executable, "-m", "tests.programs.gpus_of_spark", tmp_path, cwd=ROOT)
    assert "GPUs: 2" in printed
    assert sorted(path.name for path in tmp_path.glob("saw *")) == ["saw 5", "saw 7"]
    assert "was given a GPU, but its torch" in printed
