import subprocess
import sys

from orca._doctor import command

AUDITED_PROGRAM = """
import socket, sys

def watch(event, args):
    if event in ("socket.connect", "socket.sendto"):
        print("NETWORK")

socket.gethostname = lambda: "localhost"
sys.addaudithook(watch)
sys.modules.update(psutil=None, filelock=None, numpy=None, pyarrow=None)
from orca._cli import main

status = main(["doctor"])
print("loaded:", sys.modules.keys() & {"ray", "raydp", "pyspark", "torch", "tensorflow", "keras"})
sys.exit(status)
"""


def test_a_good_installation_passes_with_no_heavy_import_and_no_connection():
    run = subprocess.run([sys.executable, "-c", AUDITED_PROGRAM], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    for topic in command.CHECKS:
        assert f" {topic} " in run.stdout
    assert "orca can start here" in run.stdout
    assert "loaded: set()" in run.stdout
    assert "NETWORK" not in run.stdout
    assert "Could not be checked" not in run.stdout


def test_a_check_that_breaks_does_not_stop_the_others(doctor, installed, site):
    installed(torch="2.16.0")
    (site / "torch-2.16.0.dist-info" / "METADATA").write_bytes(b"Version: \xff\xfe")
    status, out = doctor("torch", "Python")
    assert status == 0
    assert "Could not be checked: UnicodeDecodeError" in out
    assert sys.executable in out


def test_a_path_that_is_not_utf8_is_printed(doctor, monkeypatch):
    monkeypatch.setenv("HADOOP_CONF_DIR", "/caf\udce9")
    assert r"/caf\udce9 is not a folder" in doctor("Hadoop")[1]
