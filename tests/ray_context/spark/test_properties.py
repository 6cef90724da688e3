"""The private properties file in which settings reach spark-submit."""

import shlex
import stat
from pathlib import Path

from ray_context.spark import properties


def test_the_file_is_private_and_has_the_defaults_before_the_jobs_own(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_CONF_DIR", str(tmp_path))
    (tmp_path / "spark-defaults.conf").write_text("spark.a  theirs")
    path = properties.write(tmp_path, {"spark.a": "c:\\ó #\n"}, "unused")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert path.read_text("utf-8").splitlines() == [
        *("spark.a  theirs", ""),
        r"spark.a=c\u003a\u005có\u0020\u0023\u000a",
    ]


def test_the_users_own_submit_arguments_and_properties_file_are_kept(tmp_path, monkeypatch):
    (tmp_path / "my file").write_text("spark.a theirs")
    others = ["--conf", "spark.b=two words", "--jars", "a.jar", "pyspark-shell"]
    words = [*others[:2], "--properties-file", str(tmp_path / "my file"), *others[2:]]
    monkeypatch.setenv("PYSPARK_SUBMIT_ARGS", shlex.join(words))
    env = properties.environment(tmp_path, {"spark.c": "secret"}, "unused")
    option, path, *rest = shlex.split(env["PYSPARK_SUBMIT_ARGS"])
    assert (option, rest) == ("--properties-file", others)
    assert Path(path).read_text().splitlines() == ["spark.a theirs", "", "spark.c=secret"]
