"""Spark's settings as a properties file, which unlike a command line other users cannot read."""

from __future__ import annotations

import argparse
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path


def environment(folder: Path, conf: Mapping[str, str], spark_home: str) -> dict[str, str]:
    """Writes `conf` to a file in `folder`, and returns the variable that has pyspark read it.

    pyspark would otherwise put each setting on the command lines of spark-submit and the JVM.
    """
    words = ["--properties-file", str(write(folder, conf, spark_home)), *_users_arguments()[1]]
    return {"PYSPARK_SUBMIT_ARGS": shlex.join(words)}


def defaults(spark_home: str) -> str:
    """The text of spark-defaults.conf, or of the file that the user has named in its place."""
    folder = os.environ.get("SPARK_CONF_DIR") or Path(spark_home, "conf")
    path = Path(_users_arguments()[0] or Path(folder, "spark-defaults.conf"))
    return path.read_text("utf-8", errors="replace") if path.is_file() else ""


def default_of(key: str, spark_home: str) -> str:
    lines = re.sub(r"\\\n[ \t]*", "", defaults(spark_home))
    return ["", *re.findall(rf"(?m)^[ \t]*{re.escape(key)}[ \t=:]+(.*)", lines)][-1]


def write(folder: Path, conf: Mapping[str, str], spark_home: str) -> Path:
    """With the defaults before `conf`, since spark-submit reads this file in place of theirs."""
    lines = [defaults(spark_home), "", *(f"{_escaped(k)}={_escaped(v)}" for k, v in conf.items())]
    path = folder / "job.properties"
    path.touch(0o600)
    path.write_text("\n".join(lines), "utf-8")
    return path


def _users_arguments() -> tuple[str | None, list[str]]:
    """The properties file that PYSPARK_SUBMIT_ARGS names, and its other words."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--properties-file", nargs="?")
    words = shlex.split(os.environ.get("PYSPARK_SUBMIT_ARGS", "pyspark-shell"))
    known, others = parser.parse_known_args(words)
    return known.properties_file, others


def _escaped(text: str) -> str:
    return re.sub(r"[\x00-\x20\\=:#!]", lambda found: f"\\u{ord(found[0]):04x}", text)
