import os
import sys
import time
from types import SimpleNamespace

import pytest

from ray_context.workers import stale_modules


@pytest.mark.parametrize(
    ("name", "is_stale"), [("users_model", True), ("__autograph_generated_file0n5f", False)]
)
def test_a_changed_file_is_stale_unless_tensorflow_generated_it(
    tmp_path, monkeypatch, name, is_stale
):
    path = tmp_path / f"{name}.py"
    path.touch()
    monkeypatch.setitem(sys.modules, name, SimpleNamespace(__file__=str(path)))
    now = time.time()
    os.utime(path, (now, now))
    assert stale_modules.any_modified(now - 0.001) is is_stale
