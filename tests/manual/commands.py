"""Checks a shell command against what it calls, without running it."""

import os
import re
import runpy
import shlex
import subprocess
import zipfile
from functools import cache
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

from orca import _cli
from tests.manual.pages import ROOT

SPARK_HOME = Path(find_spec("pyspark").origin).parent
USERS_SCRIPT = "job.py"
# Never run from a page, and why.
ELSEWHERE = {
    r"make\b": "the tests are themselves run by make",
    r"pip\b": "it would change this environment, and make test-install runs it",
    r"orca install-horovod\b": "it would change this environment, and make horovod runs it",
    r"python (-m benchmarks|benchmarks/)": "it takes minutes, and make bench runs it",
}


def commands(code):
    """Yields the words of each command, without the variables that it sets."""
    code = re.sub(r"\$\(.*\)", "SUBSTITUTED", code.replace("\\\n", " "))
    for line in code.splitlines():
        words = shlex.split(line, comments=True)
        while words and re.fullmatch(r"export|\w+=.*", words[0]):
            words.pop(0)
        if words:
            yield words


def why_not_run(block):
    lines = [" ".join(words) for words in commands(block.code)]
    kinds = (why for start, why in ELSEWHERE.items() for line in lines if re.match(start, line))
    return block.reason or next(kinds, None)


def check(words):
    match words:
        case ["make", *rest]:
            targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
            assert {word for word in rest if "=" not in word} <= set(targets), words
        case ["pip", "install", "-c", constraints, *rest]:
            assert (ROOT / constraints).is_file()
            check(["pip", "install", *rest])
        case ["pip", "install", *requirements] if requirements:
            for requirement in requirements:
                if extras := re.fullmatch(r"(?:\.|orca-estimator)\[(.+)\]", requirement):
                    assert set(extras[1].split(",")) <= _extras()
                else:
                    assert distribution(requirement)
        case ["orca", *rest] | ["python", "-m", "orca", *rest]:
            with mock.patch.multiple(_cli, doctor=lambda: 0, install_horovod=lambda **_: None):
                assert _cli.main(rest) == 0
        case ["python", "-m", module, *rest]:
            files = Path(find_spec(module).origin).parent.glob("*.py")
            _check_options(rest, "".join(file.read_text() for file in files))
        case ["python", script, *rest]:
            if script != USERS_SCRIPT:
                _check_options(rest, (ROOT / script).read_text())
        case ["examples/yarn/submit.sh" as script, *rest]:
            end = rest.index("--")
            _check_options(rest[:end], (ROOT / script).read_text() + _spark_submit_help())
            check(["python", "examples/yarn/pipeline.py", *rest[end + 1 :]])
        case ["spark-submit", *rest]:
            _check_options(rest, _spark_submit_help())
        case ["$SPARK_HOME/bin/spark-class", main, *_]:
            with zipfile.ZipFile(next(SPARK_HOME.glob("jars/spark-core_*.jar"))) as jar:
                assert f"{main.replace('.', '/')}.class" in jar.namelist()
        case ["mlflow", group, command, *rest]:
            from mlflow.cli import cli

            cli.commands[group].commands[command].make_context(command, rest)
        case ["curl", address, *_]:
            assert address.startswith("http://127.0.0.1:")
        case ["ray", command, *rest]:
            from ray.scripts.scripts import cli

            cli.commands[command].make_context(command, rest)
        case _:
            raise AssertionError(f"There is no check for {words}. Add one.")


def _extras():
    """Reads setup.py, since the metadata of an editable install may be older."""
    with mock.patch("setuptools.setup") as setup:
        runpy.run_path(str(ROOT / "setup.py"))
    return set(setup.call_args.kwargs["extras_require"])


def _check_options(words, text):
    used = {word.partition("=")[0] for word in words if word.startswith("--")}
    assert used <= set(re.findall(r"--[\w-]+", text)), used


@cache
def _spark_submit_help():
    command = [SPARK_HOME / "bin/spark-submit", "--help"]
    env = {**os.environ, "SPARK_HOME": str(SPARK_HOME)}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120).stderr
