"""Lists pods through Spark's own Kubernetes client, which has Spark's credentials and proxy."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote, urlencode

from py4j.protocol import Py4JError, Py4JJavaError
from pyspark import SparkConf

from ray_context.errors import ContextError
from ray_context.spark import session

Pod = dict[str, Any]

_CREDENTIALS = "your kubeconfig's current context, or the spark.kubernetes.authenticate.* settings"


def namespace(conf: Mapping[str, str]) -> str:
    return conf.get("spark.kubernetes.namespace", "default")


def is_in_cluster_mode(conf: Mapping[str, str]) -> bool:
    """Returns whether spark-submit has created a pod for this driver to run in."""
    return conf.get("spark.kubernetes.submitInDriver") == "true"


class Pods:
    """Lists the pods of one namespace. A failed request raises ContextError with a remedy."""

    def __init__(self, client: Any, url: str, namespace: str) -> None:
        self._client, self._url, self._namespace = client, url, namespace

    def named(self, name: str) -> list[Pod]:
        return self._list(fieldSelector=f"metadata.name={name}")

    def executors(self, application: str) -> list[Pod]:
        return self._list(labelSelector=f"spark-app-selector={application},spark-role=executor")

    def _list(self, **query: str) -> list[Pod]:
        path = f"/api/v1/namespaces/{quote(self._namespace, safe='')}/pods?{urlencode(query)}"
        try:
            return list(json.loads(self._client.raw(path))["items"] or ())
        except Py4JJavaError as error:
            raise ContextError(self._explain(error.java_exception)) from None
        except (TypeError, ValueError, KeyError):
            raise ContextError(
                self._no_server_message("another kind of server listens there")
            ) from None

    def _explain(self, error: Any) -> str:
        is_client_error = error.getClass().getSimpleName() == "KubernetesClientException"
        code = error.getCode() if is_client_error else 0
        if code == 401:
            return (
                f"Kubernetes at {self._url} does not accept the credentials. Check {_CREDENTIALS}."
            )
        if code == 403:
            return (
                f"Kubernetes at {self._url} does not let this account list pods in the namespace "
                f"{self._namespace!r}. Set spark.kubernetes.namespace to one where it has the role "
                f"'edit', or change the account: {_CREDENTIALS}."
            )
        causes = [error]
        while (cause := causes[-1].getCause()) is not None:
            causes.append(cause)
        if any(cause.getClass().getName().startswith("javax.net.ssl.") for cause in causes):
            return (
                f"No trusted connection to {self._url} could be made ({causes[-1].getMessage()}). "
                "Name the cluster's certificate in spark.kubernetes.authenticate.caCertFile, or "
                "make its context the current one in your kubeconfig."
            )
        return self._no_server_message(causes[-1].toString())

    def _no_server_message(self, cause: str) -> str:
        return (
            f"No Kubernetes API server answered at {self._url} ({cause}). Pass master='k8s://' "
            "followed by the address that `kubectl cluster-info` prints."
        )


@contextmanager
def pods(conf: Mapping[str, str]) -> Iterator[Pods]:
    """Yields the pods of the namespace that these settings name. Spark's JVM must be running."""
    url, prefix = conf["spark.master"].removeprefix("k8s://"), "spark.kubernetes.authenticate"
    if is_in_cluster_mode(conf):
        url = conf.get("spark.kubernetes.driver.master", "https://kubernetes.default.svc")
        prefix += ".driver.mounted"
    jvm = session.jvm()
    package, option = jvm.org.apache.spark.deploy.k8s, jvm.scala.Option
    # Scala keeps a nested object in a field of a class whose name ends in "$".
    client_types = getattr(getattr(package, "SparkKubernetesClientFactory$ClientType$"), "MODULE$")
    settings = SparkConf().setAll(list(conf.items()))._jconf
    client = package.SparkKubernetesClientFactory.createKubernetesClient(
        url, option.apply(namespace(conf)), prefix, client_types.Driver(), settings, option.empty()
    )
    try:
        yield Pods(client, url, namespace(conf))
    finally:
        with suppress(Py4JError, OSError):
            client.close()
