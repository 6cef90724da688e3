"""How the context's arguments combine with those of the spark-submit command."""

import pytest

from orca.errors import ContextError
from ray_context.modes import submitted
from ray_context.settings import Settings
from ray_context.spark import session


@pytest.fixture
def submit(monkeypatch):
    """Returns the settings of the session that these arguments start under this command."""
    monkeypatch.setenv("PYSPARK_GATEWAY_PORT", "0")
    monkeypatch.setattr(session, "start", lambda start, conf, settings: conf)

    def run(command, **arguments):
        monkeypatch.setattr(session, "jvm_conf", lambda: command)
        arguments["cluster_mode"] = "spark-submit"
        return submitted.start_spark(Settings.parse("spark", None, None, arguments))

    return run


def test_conf_fills_in_what_the_command_leaves_out(submit):
    command = {"spark.master": "local[1]", "spark.driver.memory": "1g"}
    conf = submit(command, conf={"spark.driver.memory": "1g", "spark.sql.ansi.enabled": True})
    assert conf == {**command, "spark.sql.ansi.enabled": "true", **session.LOOPBACK_CONF}


@pytest.mark.parametrize("on_command", [None, "1g"])
@pytest.mark.parametrize(
    ("key", "value"),
    [("spark.driver.memory", "8g"), ("spark.driver.extraJavaOptions", "-Xss8m -Dbigdl.a=1")],
)
def test_a_late_size_or_tuning_option_is_warned_of(submit, key, value, on_command):
    with pytest.warns(UserWarning, match=f"--conf {key}="):
        conf = submit({key: on_command} if on_command else {}, conf={key: value})
    assert conf.get(key) == on_command


@pytest.mark.parametrize(
    ("key", "value", "other", "both"),
    [
        ("spark.jars.packages", "c:d:2", "c:d:1", "a:b:1,c:d:2"),
        ("spark.driver.extraClassPath", "/a.jar", "/b.jar", "/a.jar:/b.jar"),
        ("spark.driver.extraLibraryPath", "/a", "/b", "/a"),
        ("spark.driver.extraJavaOptions", "-Duser.timezone=UTC", "-Da", "-Da -Duser.timezone=UTC"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_late_choice_of_code_or_data_is_refused(submit, key, value, other, both):
    for command in ({}, {key: other}):
        with pytest.raises(ContextError, match=f"--conf {key}="):
            submit(command, conf={key: value})
    assert submit({key: both}, conf={key: value})[key] == both


def test_an_environment_that_the_command_does_not_ship_is_refused(submit):
    with pytest.raises(ContextError, match=r"penv_archive is not shipped.*--archives"):
        submit({"spark.master": "k8s://https://api"}, penv_archive="env.tar.gz")
    command = {"spark.master": "yarn", "spark.yarn.dist.archives": "env.tar.gz#environment"}
    assert command.items() <= submit(command, penv_archive="env.tar.gz").items()
