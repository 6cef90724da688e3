"""The real contenders, at a size that says nothing of their speed."""

import json
import sys

import pytest

from benchmarks import targets
from benchmarks.command import GROUPS
from tests.programs.conftest import ROOT, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(660)]


def test_every_target_is_measured(tmp_path):
    path, tiny = tmp_path / "results.json", ["--scale=0.02", "--rounds=1"]
    output = run(sys.executable, "-m", "benchmarks", "targets", *tiny, "--json", path, cwd=ROOT)

    record = json.loads(path.read_text())
    assert list(record["sections"]) == GROUPS["targets"]
    assert [t["outcome"] in ("met", "missed") for t in record["targets"]] == [True] * 14
    assert all(target["target"] in output for target in record["targets"])
    samples = {
        (figure["measure"], figure["contender"]): len(figure["samples"])
        for section in record["sections"].values()
        for figure in section["figures"]
    }
    assert samples[targets.throughput("tabular").name, targets.NO_EXCHANGE] == 3
    assert samples[targets.CONVERSION.name, targets.RAYDP] == 1
