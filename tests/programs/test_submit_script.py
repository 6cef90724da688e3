"""What examples/yarn/submit.sh hands to spark-submit. tests/yarn runs it on a real YARN."""

import base64
import os
import re
import subprocess

import pytest

from tests.programs.conftest import ROOT

SCRIPT = ROOT / "examples/yarn/submit.sh"
AWKWARD = ["two words", "", "$HOME `id` 'a' \"b\" \\", "{{PWD}}", "--", "*", "żółć\n", "x" * 200]


@pytest.fixture
def submit(tmp_path):
    """Runs the script with a fake spark-submit that prints its arguments and fails."""
    stand_in = tmp_path / "the spark/bin/spark-submit"
    stand_in.parent.mkdir(parents=True)
    stand_in.write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\nexit 1\n")
    stand_in.chmod(0o755)

    def run(*words, conf="/etc/hadoop/conf"):
        env = {"PATH": os.defpath, "SPARK_HOME": stand_in.parents[1], "HADOOP_CONF_DIR": conf}
        return subprocess.run([SCRIPT, *words], env=env, capture_output=True, timeout=30)

    return run


def test_every_word_arrives_whole_and_the_status_is_spark_submit_s(submit):
    done = submit("--python", "/my env/bin/python", "--queue", "a b", "--", *AWKWARD)
    assert done.returncode == 1
    *options, script, flag, packed = done.stdout.decode().split("\0")[:-1]
    assert options[-4:] == ["--conf", "spark.pyspark.python=/my env/bin/python", "--queue", "a b"]
    assert (script, flag) == (str(SCRIPT.resolve().with_name("pipeline.py")), "--packed")
    assert re.fullmatch(r"[A-Za-z0-9+/=]+", packed)
    assert base64.b64decode(packed).decode().split("\0")[:-1] == AWKWARD


@pytest.mark.parametrize(
    "words", [[], ["--python"], ["--", "a"], ["--python", "p", "a"], ["--python", "p", "--"]]
)
def test_wrong_arguments_submit_nothing(submit, words):
    done = submit(*words)
    assert (done.returncode, done.stdout) == (2, b"")
    assert done.stderr.startswith(b"usage:")


def test_it_asks_for_hadoop_s_configuration(submit):
    done = submit("--python", "p", "--", "a", conf="")
    assert (done.returncode, done.stdout) == (2, b"")
    assert b"HADOOP_CONF_DIR" in done.stderr
