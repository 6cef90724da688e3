import time
from types import SimpleNamespace

import pytest

from ray_context.workers import stale_modules


@pytest.mark.parametrize(
    ("name", "counts"), [("users_model", True), ("__autograph_generated_file0n5f", False)]
)
def test_code_that_tensorflow_generates_is_not_an_edit(tmp_path, monkeypatch, name, counts):
    path = tmp_path / f"{name}.py"
    path.touch()
    modules = {name: SimpleNamespace(__file__=str(path))}
    monkeypatch.setattr(stale_modules, "sys", SimpleNamespace(modules=modules))
    assert stale_modules.any_modified(time.time() - 60) is counts
