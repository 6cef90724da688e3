"""The JVM that runs Hadoop's client: Spark's, or a small one in a process that has no Spark."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from orca.data._storage.waiting import within

_START_SECONDS = 120
_OPTIONS = ("-Xmx256m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData")
# It listens on loopback, asks for a secret, and exits when this process does.
_MAIN = ("py4j.GatewayServer", "--die-on-broken-pipe", "--enable-auth", "0")

_LOCK = threading.Lock()
# By process, since a fork shares none, and by the additions to the class path.
_OWN: dict[tuple[int, tuple[str, ...]], tuple[subprocess.Popen[bytes], Jvm]] = {}


@dataclass(frozen=True)
class Jvm:
    gateway: Any
    configuration: Any  # Hadoop's


def of_spark() -> Jvm | None:
    """With the running session's Hadoop settings and its Kerberos login."""
    pyspark = sys.modules.get("pyspark")
    sc = pyspark and pyspark.SparkContext._active_spark_context
    if sc is None or sc._jsc is None:
        return None
    session = sys.modules["pyspark.sql"].SparkSession._instantiatedSession
    if session is None or session.sparkContext is not sc:
        return Jvm(sc._gateway, sc._jsc.hadoopConfiguration())
    # This is what DataFrames are read with. It adds whatever spark.conf.set has set.
    return Jvm(sc._gateway, session._jsparkSession.sessionState().newHadoopConf())


def own(more_class_path: tuple[str, ...] = ()) -> Jvm:
    key = os.getpid(), more_class_path
    with _LOCK:
        if key not in _OWN or _OWN[key][0].poll() is not None:
            _OWN[key] = _start(os.pathsep.join([_class_path(), *more_class_path]))
        return _OWN[key][1]


def _start(class_path: str) -> tuple[subprocess.Popen[bytes], Jvm]:
    from py4j.java_gateway import GatewayParameters, JavaGateway  # a worker seldom needs it

    home, env = os.environ.get("JAVA_HOME"), dict(os.environ, CLASSPATH=class_path)
    if "SPARK_USER" in env:  # in an executor, whose account may be the cluster's own
        env.setdefault("HADOOP_USER_NAME", env["SPARK_USER"])
    with tempfile.TemporaryFile() as errors:
        process = None
        try:
            process = subprocess.Popen(
                [f"{home}/bin/java" if home else "java", *_OPTIONS, *_MAIN],
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,  # out of reach of Ctrl-C
            )
            output = process.stdout
            assert output is not None
            port, secret = within(_START_SECONDS, lambda: (output.readline(), output.readline()))
            output.close()
            parameters = GatewayParameters(port=int(port), auth_token=secret.decode().strip())
            gateway = JavaGateway(gateway_parameters=parameters)
            return process, Jvm(gateway, gateway.jvm.org.apache.hadoop.conf.Configuration())
        except BaseException as error:
            if process is not None:
                process.kill()
                process.wait()
            if not isinstance(error, Exception):
                raise
            errors.seek(0)
            cause = errors.read().decode(errors="replace").strip()[-500:] or error
            raise OSError(
                f"this process has no Spark, and Hadoop's client did not start without it: {cause}"
                ". Set JAVA_HOME and SPARK_HOME here, or do this on the driver while Spark runs"
            ) from None


def _class_path() -> str:
    """In a YARN container, CLASSPATH has the application's jars and Hadoop configuration."""
    names = ("CLASSPATH", "HADOOP_CONF_DIR", "YARN_CONF_DIR", "SPARK_DIST_CLASSPATH")
    pyspark = find_spec("pyspark")
    homes = [os.environ.get("SPARK_HOME"), pyspark and Path(pyspark.origin or "").parent]
    jars = [f"{home}/jars/*" for home in homes if home and Path(home, "jars").is_dir()]
    return os.pathsep.join(filter(None, [*map(os.environ.get, names), *jars[:1]]))
