"""A cluster mode consists of one module and one line in the table."""

import sys
from types import SimpleNamespace

import pytest

from orca import init_orca_context
from orca.errors import ContextError
from ray_context import modes


@pytest.mark.parametrize("mode", [mode for mode in modes.MODES if mode != "local"])
def test_every_mode_in_the_table_can_start_spark(mode):
    assert callable(modes.load(mode).start_spark)


def test_a_new_mode_is_accepted_and_is_asked_to_start_spark(monkeypatch):
    def start_spark(settings):
        raise ContextError(f"{settings.mode} was asked for {settings.executors} executors")

    module = SimpleNamespace(start_spark=start_spark)
    monkeypatch.setitem(sys.modules, "ray_context.modes.slurm", module)
    monkeypatch.setitem(modes.MODES, "slurm", "slurm")
    with pytest.raises(ContextError, match="slurm was asked for 3 executors"):
        init_orca_context(cluster_mode="slurm", num_nodes=3)
