"""Gives the JVM of a Spark task's Python worker the driver's Hadoop settings, jars and tokens."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from orca.data._storage import jvm


@dataclass(frozen=True)
class TaskJvmSettings:
    configuration: bytes = field(repr=False)  # serialized as Spark does for its own tasks
    tokens: tuple[str, ...] = field(repr=False)
    class_path: tuple[str, ...]  # what executors have beyond Spark's jars and those it sends

    @staticmethod
    def of(driver: jvm.Jvm, files: Any) -> TaskJvmSettings:
        """Collects the settings on the driver. `files` is the Hadoop FileSystem to be read."""
        java = driver.gateway.jvm
        serialized = java.java.io.ByteArrayOutputStream()
        driver.configuration.write(java.java.io.DataOutputStream(serialized))
        users = java.org.apache.hadoop.security.UserGroupInformation
        user = users.getCurrentUser()
        credentials = user.getCredentials()  # a copy, with the tokens that Spark keeps renewed
        if users.isSecurityEnabled():
            files.addDelegationTokens(user.getUserName(), credentials)  # only those it lacks
        tokens = [token.encodeToUrlString() for token in credentials.getAllTokens().toArray()]
        return TaskJvmSettings(bytes(serialized.toByteArray()), tuple(tokens), _class_path(java))

    def start(self) -> jvm.Jvm:
        """Returns this worker's JVM, which is started on first use."""
        from pyspark import SparkFiles

        # Spark and YARN put the application's jars there.
        sent = sorted(Path(SparkFiles.getRootDirectory()).absolute().glob("*.jar"))
        return jvm.own((*self.class_path, *map(str, sent)))

    def applied_to(self, started: jvm.Jvm) -> jvm.Jvm:
        return _configured(started.gateway, self)


def _class_path(java: Any) -> tuple[str, ...]:
    from pyspark import SparkContext

    sc = SparkContext.getOrCreate()
    conf = sc.getConf()
    if sc._jsc.isLocal():  # the driver's JVM is also the executor
        entries = java.System.getProperty("java.class.path").split(os.pathsep)
    else:
        entries = conf.get("spark.executor.extraClassPath", "").split(os.pathsep)
    jars = f"{conf.get('spark.jars', '')},{conf.get('spark.yarn.dist.jars', '')}".split(",")
    entries += [jar.removeprefix("local:") for jar in jars if jar.startswith("local:")]
    return tuple(filter(None, entries))


@lru_cache(maxsize=1)
def _configured(gateway: Any, settings: TaskJvmSettings) -> jvm.Jvm:
    java_io, hadoop = gateway.jvm.java.io, gateway.jvm.org.apache.hadoop
    configuration = hadoop.conf.Configuration(False)
    serialized = java_io.ByteArrayInputStream(settings.configuration)
    configuration.readFields(java_io.DataInputStream(serialized))
    hadoop.security.UserGroupInformation.setConfiguration(configuration)
    user = hadoop.security.UserGroupInformation.getCurrentUser()
    for encoded in settings.tokens:
        token = hadoop.security.token.Token()
        token.decodeFromUrlString(encoded)
        user.addToken(token)
    return jvm.Jvm(gateway, configuration)
