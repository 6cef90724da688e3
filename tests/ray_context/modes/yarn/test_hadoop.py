import threading

import pytest
from py4j.protocol import Py4JError

from ray_context.errors import ContextError
from ray_context.modes.yarn import hadoop

KEY = "spark.driver.extraJavaOptions"


def test_the_client_jvm_gets_the_drivers_system_properties_and_none_of_its_ports(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("SPARK_CONF_DIR", str(tmp_path))
    options = '-Xms2g -Dkrb="a b" \\\n  -Dcom.sun.management.jmxremote.port=9 -javaagent:x -Dz=1'
    (tmp_path / "spark-defaults.conf").write_text(f"# {KEY} -Dno\n{KEY} {options}\n")
    assert hadoop.system_properties(KEY, {}, "") == '-Dorca.client=1 -Dkrb="a b" -Dz=1'
    assert hadoop.system_properties(KEY, {KEY: "-Xmx9g -Da"}, "") == "-Dorca.client=1 -Da"


def test_a_request_returns_its_result_or_explains_its_failure():
    def refuse():
        raise Py4JError("Permission denied\n\tat org.apache.hadoop.Client")

    client = hadoop.Hadoop(jvm=None, configuration=None, spark_conf={})
    assert client.request(lambda: 7, "It failed", "Try this.") == 7
    with pytest.raises(ContextError, match=r"^It failed: Permission denied\nTry this\.$"):
        client.request(refuse, "It failed", "Try this.")


def test_a_request_that_gets_no_answer_times_out():
    client, answer = hadoop.Hadoop(jvm=None, configuration=None, spark_conf={}), threading.Event()
    with pytest.raises(ContextError, match="It failed: no answer in 0 s"):
        client.request(answer.wait, "It failed", "Try this.", extra_seconds=-59.9)
    answer.set()
