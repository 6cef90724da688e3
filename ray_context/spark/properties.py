"""Passes Spark's settings in a private properties file, since anyone can read a command line."""

from __future__ import annotations

import argparse
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path


def environment(folder: Path, conf: Mapping[str, str], spark_home: str) -> dict[str, str]:
    """Writes `conf` to a file in `folder`, and returns the variable that makes pyspark read it.

    pyspark would otherwise put each setting on the command lines of spark-submit and the JVM.
    """
    words = ["--properties-file", str(write(folder, conf, spark_home)), *_user_submit_args()[1]]
    return {"PYSPARK_SUBMIT_ARGS": shlex.join(words)}


def _defaults_text(spark_home: str) -> str:
    """Returns the text of spark-defaults.conf, or of the file that the user has named instead."""
    folder = os.environ.get("SPARK_CONF_DIR") or Path(spark_home, "conf")
    path = Path(_user_submit_args()[0] or Path(folder, "spark-defaults.conf"))
    return path.read_text("utf-8", errors="replace") if path.is_file() else ""


def default_of(key: str, spark_home: str) -> str:
    """Returns the value that the defaults file gives `key`, or ""."""
    lines = re.sub(r"\\\n[ \t]*", "", _defaults_text(spark_home))
    return ["", *re.findall(rf"(?m)^[ \t]*{re.escape(key)}[ \t=:]+(.*)", lines)][-1]


def write(folder: Path, conf: Mapping[str, str], spark_home: str) -> Path:
    """Writes the defaults and then `conf`, since spark-submit reads no other file with this one."""
    lines = [
        _defaults_text(spark_home),
        "",
        *(f"{_escape(k)}={_escape(v)}" for k, v in conf.items()),
    ]
    path = folder / "job.properties"
    path.touch(0o600)
    path.write_text("\n".join(lines), "utf-8")
    return path


def _user_submit_args() -> tuple[str | None, list[str]]:
    """Returns the properties file that PYSPARK_SUBMIT_ARGS names, and its other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--properties-file", nargs="?")
    words = shlex.split(os.environ.get("PYSPARK_SUBMIT_ARGS", "pyspark-shell"))
    known, others = parser.parse_known_args(words)
    return known.properties_file, others


def _escape(text: str) -> str:
    return re.sub(r"[\x00-\x20\\=:#!]", lambda match: f"\\u{ord(match[0]):04x}", text)
