import psutil
import pytest

from orca._horovod_install.errors import InstallError
from orca._horovod_install.installed import require_horovod
from orca._horovod_install.self_test import run_self_test

pytestmark = pytest.mark.horovod


@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_two_processes_get_the_right_sum(tmp_path, framework):
    require_horovod(framework)
    run_self_test(framework, tmp_path / "log")
    for rank in range(2):
        assert f"{framework} rank {rank} of 2: [11.0, 22.0]" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("fault", "timeout", "message"),
    [
        ("os._exit(3)", 120, "rank 1 exited with status 3"),
        ("time.sleep(60)", 1, "did not finish in 1 s"),
    ],
)
def test_a_faulty_rank_fails_the_test_and_no_rank_is_left(
    tmp_path, monkeypatch, fault, timeout, message
):
    require_horovod("torch")
    (tmp_path / "sitecustomize.py").write_text(
        f"import os, time\nif os.environ['HOROVOD_RANK'] == '1': {fault}\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    before = set(psutil.Process().children())
    with pytest.raises(InstallError, match=message):
        run_self_test("torch", tmp_path / "log", timeout)
    assert set(psutil.Process().children()) <= before
