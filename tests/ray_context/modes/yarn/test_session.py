"""What YARN's modes refuse before they start anything."""

import subprocess

import pytest

from ray_context.errors import ContextError
from ray_context.modes.yarn import session
from ray_context.settings import Settings


def settings(cores=None, **arguments):
    return Settings.parse("spark", cores, None, {"cluster_mode": "yarn-client", **arguments})


@pytest.fixture
def configured(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HADOOP_CONF_DIR", str(tmp_path))
    monkeypatch.delenv("YARN_CONF_DIR", raising=False)
    monkeypatch.setattr("pyspark.SparkContext._jvm", None)  # an earlier test may have left one
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("It started a process."))
    for name in ("yarn-site.xml", "env.rar", "two words.zip"):
        (tmp_path / name).touch()


@pytest.mark.usefixtures("configured")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hadoop_conf": "elsewhere"}, r"no yarn-site.xml in .*elsewhere. Set HADOOP_CONF_DIR"),
        ({"extra_executor_memory_for_ray": "200m"}, r"leaves Ray 200 MiB.*Pass extra_executor"),
        ({"conf": {"spark.executor.memoryOverhead": "512m"}}, r"leaves Ray 128 MiB"),
        ({"cluster_mode": "yarn-cluster"}, r"needs a script.*yarn-client"),
        ({"penv_archive": "absent.tar.gz"}, r"penv_archive names .*absent.tar.gz, and there is no"),
        ({"penv_archive": "env.rar"}, r"YARN unpacks only"),
        ({"penv_archive": "a.zip,b.zip"}, r"takes one archive"),
        ({"additional_archive": "two words.zip"}, r"with #name"),
        ({"additional_archive": "two words.zip#$(x)"}, r"with #name"),
        ({"spark_yarn_archive": "absent.zip"}, r"spark_yarn_archive names"),
        ({"jars": "hdfs:///a.jar, absent.jar"}, r"jars names .*absent.jar"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ContextError, match=message), session.start_spark(settings(**arguments)):
        pass


@pytest.mark.usefixtures("configured")
def test_no_configuration(monkeypatch):
    monkeypatch.delenv("HADOOP_CONF_DIR")
    with pytest.raises(ContextError, match="Set HADOOP_CONF_DIR, or pass hadoop_conf="):
        session.start_spark(settings()).__enter__()
