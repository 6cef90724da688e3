import sys

import pyspark
import pytest
import ray

from orca import init_orca_context
from ray_context.environment import versions
from ray_context.errors import ContextError


@pytest.fixture
def java_home(tmp_path, monkeypatch):
    def java_that_prints(text):
        java = tmp_path / "bin" / "java"
        java.parent.mkdir()
        java.write_text(f"#!/bin/sh\necho '{text}' >&2\n")
        java.chmod(0o755)

    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    return java_that_prints


@pytest.mark.parametrize(
    ("spark", "accepted", "refused"),
    [
        ("3.5.7", ["1.8.0_402", "11.0.2", "17.0.15"], ["21.0.1", "25"]),
        ("4.0.0", ["17", "21.0.1"], ["11.0.2", "25-ea"]),
        ("4.3.0.dev1", ["17.0.15", "25.0.1"], ["1.8.0_402", "26"]),
    ],
)
def test_each_spark_version_accepts_only_its_java_releases(spark, accepted, refused):
    for release in accepted:
        versions.check_java_release(release, spark, "here")
    for release in refused:
        with pytest.raises(ContextError, match=r"which needs Java .*17"):
            versions.check_java_release(release, spark, "here")


@pytest.mark.parametrize(
    ("printed", "message"),
    [
        ('openjdk version "99.0.1" 2063-09-16', "Java 99 .* is not supported"),
        ("libjli.so: cannot open", "-version` failed: libjli.so"),
        (None, "has no bin/java"),
    ],
)
def test_an_unusable_java_is_refused_at_start(java_home, printed, message):
    if printed:
        java_home(printed)
    with pytest.raises(ContextError, match=f"(?s){message}.*set JAVA_HOME"):
        init_orca_context(cluster_mode="local")


def test_no_java_at_all(monkeypatch, tmp_path):
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ContextError, match="no `java` on PATH"):
        init_orca_context(cluster_mode="local")


def test_a_spark_home_of_another_version_is_refused(monkeypatch, tmp_path):
    (tmp_path / "jars").mkdir()
    (tmp_path / "jars" / "spark-core_2.12-3.1.3.jar").touch()
    monkeypatch.setenv("SPARK_HOME", str(tmp_path))
    with pytest.raises(ContextError, match=r"holds Spark 3\.1\.3.*Unset SPARK_HOME"):
        init_orca_context(cluster_mode="local")


@pytest.mark.parametrize(("module", "supported"), [(ray, ">=2.61,<3"), (pyspark, ">=3.5,<5")])
def test_an_unsupported_version_is_refused_at_start(monkeypatch, module, supported):
    monkeypatch.setattr(module, "__version__", "2.4.0")
    with pytest.raises(ContextError, match=f"2.4.0 is not supported.*{supported}"):
        init_orca_context(cluster_mode="local")


def test_missing_raydp_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "raydp", None)
    with pytest.raises(ContextError, match=r"pip install 'orca-estimator\[raydp\]'"):
        versions.require("raydp")
