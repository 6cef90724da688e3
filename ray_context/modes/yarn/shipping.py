"""What YARN puts into each container: Python, Spark's jars, and the user's archives."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import quote

from ray_context.environment import archives, python_archive
from ray_context.environment import editables as packing_editables
from ray_context.environment.archives import Bundle
from ray_context.errors import ContextError
from ray_context.modes.yarn.hadoop import Hadoop
from ray_context.modes.yarn.staging import Store
from ray_context.settings import Settings

PYTHON = "spark.pyspark.python"
ARCHIVES = "spark.yarn.dist.archives"
_ENVIRONMENT, _EDITABLES = "orca-environment", "orca-editable"  # folders in a container
_UNPACKED = (".tar", ".tar.gz", ".tgz", ".zip", ".jar")


class Shipment:
    """Making one checks the arguments, and needs no cluster."""

    def __init__(self, settings: Settings) -> None:
        cluster = settings.cluster
        self._python = settings.spark.python or settings.spark.conf.get(PYTHON)
        self._archives = _archives("additional_archive", cluster.additional_archive)
        self._spark = _archives("spark_yarn_archive", cluster.spark_yarn_archive, most=1)
        self._bundles: dict[str, Bundle] = {}
        for jar in filter(None, map(str.strip, (cluster.jars or "").split(","))):
            if not re.search(r"[*?[{]", jar):  # Spark expands a pattern
                _uri("jars", jar)
        if given := _archives("penv_archive", cluster.penv_archive, most=1):
            uri, _, folder = given[0].partition("#")
            self._archives.append(f"{uri}#{folder or _ENVIRONMENT}")
            self._python = self._python or f"./{folder or _ENVIRONMENT}/bin/python"
        elif not self._python:
            self._python = f"./{_ENVIRONMENT}/bin/python"
            try:
                self._bundles[_ENVIRONMENT] = python_archive.bundle()
                if editables := packing_editables.bundle():
                    self._bundles[_EDITABLES] = editables
            except OSError as error:
                remedy = python_archive.REMEDY
                raise ContextError(f"The environment cannot be read: {error}. {remedy}") from error

    def conf(self, hadoop: Hadoop, store: Store, spark_home: str) -> dict[str, str]:
        """Uploads what the cluster does not have yet."""
        for uri in (*self._archives, *self._spark):
            _check_exists(hadoop, uri.partition("#")[0])
        kept = [f"{store.kept(bundle)}#{folder}" for folder, bundle in self._bundles.items()]
        conf = {PYTHON: str(self._python), **hadoop.listed(ARCHIVES, *self._archives, *kept)}
        if _EDITABLES in self._bundles:
            for key in ("spark.executorEnv.PYTHONPATH", "spark.yarn.appMasterEnv.PYTHONPATH"):
                folders = [hadoop.spark_conf.get(key), "{{PWD}}/" + _EDITABLES]
                conf[key] = os.pathsep.join(filter(None, folders))
        if self._spark:
            conf["spark.yarn.archive"] = self._spark[0]
        elif not hadoop.spark_conf.keys() & {"spark.yarn.archive", "spark.yarn.jars"}:
            # Spark would zip and upload them for every application.
            jars = Bundle("spark", "Spark's jars", archives.tree(Path(spark_home, "jars")))
            conf["spark.yarn.archive"] = store.kept(jars)
        return conf


def _archives(argument: str, value: str | None, most: int | None = None) -> list[str]:
    """URIs from "a.zip#folder,hdfs:///b.tar"."""
    names = [name.strip() for name in (value or "").split(",") if name.strip()]
    if most is not None and len(names) > most:
        raise ContextError(f"{argument} takes one archive, and {value!r} is a list of several.")
    uris = []
    for name in names:
        has_folder = "#" in name and not os.path.isfile(os.path.expanduser(name))
        place, _, folder = name.rpartition("#") if has_folder else (name, "", "")
        uris.append(_uri(argument, place) + (f"#{folder}" if folder else ""))
        if not place.lower().endswith(_UNPACKED):
            raise ContextError(
                f"{argument} names {place}, and YARN unpacks only {', '.join(_UNPACKED)} files."
            )
        # YARN writes the name into a shell script.
        if not re.fullmatch(r"[\w.+-]+", folder or os.path.basename(place)) and (
            folder or argument == "additional_archive"
        ):
            raise ContextError(
                f"{argument}: end {place!r} with #name, a plain name for its folder in a container."
            )
    return uris


def _uri(argument: str, place: str) -> str:
    if re.match(r"[a-zA-Z][\w+.-]*:/", place):
        return quote(place, safe=":/@%")
    path = Path(os.path.abspath(os.path.expanduser(place)))
    if not os.path.isfile(path):
        raise ContextError(f"{argument} names {path}, and there is no such file.")
    return path.as_uri()


def _check_exists(hadoop: Hadoop, uri: str) -> None:
    def look() -> None:
        path = hadoop.path(hadoop.jvm.java.net.URI(uri))
        path.getFileSystem(hadoop.configuration).getFileStatus(path)

    if not uri.startswith("local:"):  # Spark's name for a file that every node has
        hadoop.ask(look, f"The archive {uri} cannot be read", "Correct its path, or upload it.")
