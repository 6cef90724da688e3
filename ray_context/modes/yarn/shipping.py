"""Lists what YARN puts into each container: Python, Spark's jars, and the user's archives."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import quote

from ray_context.environment import archives, editables, python_archive
from ray_context.environment.archives import Bundle
from ray_context.errors import ContextError
from ray_context.modes.yarn.hadoop import Hadoop
from ray_context.modes.yarn.staging import StagingFolder
from ray_context.settings import Settings

PYTHON = "spark.pyspark.python"
ARCHIVES = "spark.yarn.dist.archives"
_ENVIRONMENT, _EDITABLES = "orca-environment", "orca-editable"  # folders in a container
_ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".zip", ".jar")


class ApplicationFiles:
    """The archives of one application. Creating it checks the arguments, and needs no cluster."""

    def __init__(self, settings: Settings) -> None:
        cluster = settings.cluster
        self._python = settings.spark.python or settings.spark.conf.get(PYTHON)
        self._archives = _archive_uris("additional_archive", cluster.additional_archive)
        self._spark_archives = _archive_uris(
            "spark_yarn_archive", cluster.spark_yarn_archive, max_count=1
        )
        self._bundles: dict[str, Bundle] = {}
        for jar in filter(None, map(str.strip, (cluster.jars or "").split(","))):
            if not re.search(r"[*?[{]", jar):  # Spark expands a pattern
                _uri("jars", jar)
        if environments := _archive_uris("penv_archive", cluster.penv_archive, max_count=1):
            uri, _, folder = environments[0].partition("#")
            self._archives.append(f"{uri}#{folder or _ENVIRONMENT}")
            self._python = self._python or f"./{folder or _ENVIRONMENT}/bin/python"
        elif not self._python:
            self._python = f"./{_ENVIRONMENT}/bin/python"
            try:
                self._bundles[_ENVIRONMENT] = python_archive.bundle()
                if editable_installs := editables.bundle():
                    self._bundles[_EDITABLES] = editable_installs
            except OSError as error:
                remedy = python_archive.REMEDY
                raise ContextError(f"The environment cannot be read: {error}. {remedy}") from error

    def conf(self, hadoop: Hadoop, staging: StagingFolder, spark_home: str) -> dict[str, str]:
        """Uploads what the cluster does not have yet, and returns the settings that name it all."""
        for uri in (*self._archives, *self._spark_archives):
            _check_exists(hadoop, uri.partition("#")[0])
        uploads = [
            f"{staging.upload_once(bundle)}#{folder}" for folder, bundle in self._bundles.items()
        ]
        conf = {
            PYTHON: str(self._python),
            **hadoop.append_to_setting(ARCHIVES, *self._archives, *uploads),
        }
        if _EDITABLES in self._bundles:
            for key in ("spark.executorEnv.PYTHONPATH", "spark.yarn.appMasterEnv.PYTHONPATH"):
                folders = [hadoop.spark_conf.get(key), "{{PWD}}/" + _EDITABLES]
                conf[key] = os.pathsep.join(filter(None, folders))
        if self._spark_archives:
            conf["spark.yarn.archive"] = self._spark_archives[0]
        elif not hadoop.spark_conf.keys() & {"spark.yarn.archive", "spark.yarn.jars"}:
            # Spark would zip and upload them for every application.
            jars = Bundle("spark", "Spark's jars", archives.tree(Path(spark_home, "jars")))
            conf["spark.yarn.archive"] = staging.upload_once(jars)
        return conf


def _archive_uris(argument: str, value: str | None, max_count: int | None = None) -> list[str]:
    """Checks a list such as "a.zip#folder,hdfs:///b.tar", and returns its URIs."""
    names = [name.strip() for name in (value or "").split(",") if name.strip()]
    if max_count is not None and len(names) > max_count:
        raise ContextError(f"{argument} takes one archive, and {value!r} is a list of several.")
    uris = []
    for name in names:
        has_folder = "#" in name and not os.path.isfile(os.path.expanduser(name))
        location, _, folder = name.rpartition("#") if has_folder else (name, "", "")
        uris.append(_uri(argument, location) + (f"#{folder}" if folder else ""))
        if not location.lower().endswith(_ARCHIVE_SUFFIXES):
            raise ContextError(
                f"{argument} names {location}, and YARN unpacks only "
                f"{', '.join(_ARCHIVE_SUFFIXES)} files. Pack it again in one of those formats."
            )
        # YARN writes the name into a shell script, so it must have no special characters.
        if not re.fullmatch(r"[\w.+-]+", folder or os.path.basename(location)) and (
            folder or argument == "additional_archive"
        ):
            raise ContextError(
                f"{argument}: end {location!r} with #name, a plain name for its folder in a "
                "container."
            )
    return uris


def _uri(argument: str, location: str) -> str:
    if re.match(r"[a-zA-Z][\w+.-]*:/", location):
        return quote(location, safe=":/@%")
    path = Path(os.path.abspath(os.path.expanduser(location)))
    if not os.path.isfile(path):
        raise ContextError(f"{argument} names {path}, and there is no such file. Correct its path.")
    return path.as_uri()


def _check_exists(hadoop: Hadoop, uri: str) -> None:
    def get_status() -> None:
        path = hadoop.path(hadoop.jvm.java.net.URI(uri))
        path.getFileSystem(hadoop.configuration).getFileStatus(path)

    if not uri.startswith("local:"):  # Spark's scheme for a file that every node has
        hadoop.request(
            get_status, f"The archive {uri} cannot be read", "Correct its path, or upload it."
        )
