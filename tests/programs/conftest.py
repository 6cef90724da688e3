"""Whole programs, each in an interpreter of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared" / "data"


def run(*command, **arguments):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def figures(output):
    """The numbers that an example prints as "test name: 12.3%"."""
    return {name: float(n) for name, n in re.findall(r"^test (.+): ([\d.]+)", output, re.MULTILINE)}


def data_set(name):
    if not (DATA / name).exists():
        pytest.skip(f"the data set {name} is not in ../shared/data")
    return DATA / name


def example(script, data=None, *arguments):
    given = [] if data is None else [data_set(data)]
    return figures(run(sys.executable, ROOT / "examples" / script, *given, *arguments))
