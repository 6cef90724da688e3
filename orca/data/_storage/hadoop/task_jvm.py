"""Starts a JVM in a Spark task's Python worker with the driver's settings, jars and tokens."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from orca.data._storage.hadoop import jvm


@dataclass(frozen=True)
class TaskJvmSettings:
    """Holds, in picklable form, what a task needs to use Hadoop's client as the driver does."""

    configuration: bytes = field(repr=False)  # serialized as Spark does it for its own tasks
    tokens: tuple[str, ...] = field(repr=False)  # delegation tokens
    class_path: tuple[str, ...]  # what the executors have besides Spark's jars and those it sends

    @staticmethod
    def of(driver: jvm.Jvm, file_system: Any) -> TaskJvmSettings:
        """Collects the settings on the driver, for tasks that will read this Java FileSystem."""
        java = driver.gateway.jvm
        buffer = java.java.io.ByteArrayOutputStream()
        driver.configuration.write(java.java.io.DataOutputStream(buffer))
        users = java.org.apache.hadoop.security.UserGroupInformation
        user = users.getCurrentUser()
        credentials = user.getCredentials()  # This is a copy, with the tokens that Spark renews.
        if users.isSecurityEnabled():  # Hadoop fetches only the tokens that are missing.
            file_system.addDelegationTokens(user.getUserName(), credentials)
        tokens = [token.encodeToUrlString() for token in credentials.getAllTokens().toArray()]
        class_path = _executor_class_path(java)
        return TaskJvmSettings(bytes(buffer.toByteArray()), tuple(tokens), class_path)

    def start_jvm(self) -> jvm.Jvm:
        """Returns this Python worker's JVM with the settings applied, and starts it if need be."""
        from pyspark import SparkFiles

        # Spark and YARN put the application's jars in this folder.
        jars = sorted(Path(SparkFiles.getRootDirectory()).absolute().glob("*.jar"))
        gateway = jvm.standalone((*self.class_path, *map(str, jars))).gateway
        return jvm.call(partial(_apply_settings, gateway, self))


def _executor_class_path(java: Any) -> tuple[str, ...]:
    from pyspark import SparkContext

    sc = SparkContext.getOrCreate()
    conf = sc.getConf()
    if sc._jsc.isLocal():  # The driver's JVM is also the executor.
        entries = java.System.getProperty("java.class.path").split(os.pathsep)
    else:
        entries = conf.get("spark.executor.extraClassPath", "").split(os.pathsep)
    jars = f"{conf.get('spark.jars', '')},{conf.get('spark.yarn.dist.jars', '')}".split(",")
    entries += [jar.removeprefix("local:") for jar in jars if jar.startswith("local:")]
    return tuple(filter(None, entries))


@lru_cache(maxsize=1)
def _apply_settings(gateway: Any, settings: TaskJvmSettings) -> jvm.Jvm:
    java_io, hadoop = gateway.jvm.java.io, gateway.jvm.org.apache.hadoop
    configuration = hadoop.conf.Configuration(False)
    buffer = java_io.ByteArrayInputStream(settings.configuration)
    configuration.readFields(java_io.DataInputStream(buffer))
    hadoop.security.UserGroupInformation.setConfiguration(configuration)
    user = hadoop.security.UserGroupInformation.getCurrentUser()
    for text in settings.tokens:
        token = hadoop.security.token.Token()
        token.decodeFromUrlString(text)
        user.addToken(token)
    return jvm.Jvm(gateway, configuration)
