"""Times orca's `read_csv` beside `pandas.read_csv`, on one large file and on a folder of files.

The session is warm: each contender has read the files once before the clock starts.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil

from benchmarks import sessions
from benchmarks.apart import apart
from benchmarks.figures import Figures, Measure
from benchmarks.options import Options
from benchmarks.turns import alternate
from orca import OrcaContext
from orca.data import SparkXShards
from orca.data.pandas import read_csv

PEER = "pandas"
_FOLDER_FILES = 4


def run(options: Options, folder: Path) -> Figures:
    size = options.size(1_000_000, rounds=5)
    table = _table(size.rows // _FOLDER_FILES).to_csv(index=False)
    header, rows = table.split("\n", 1)
    layouts = {"one file": [rows * _FOLDER_FILES], "four files": [rows] * _FOLDER_FILES}
    for layout, contents in layouts.items():
        (folder / layout).mkdir()
        for number, content in enumerate(contents):
            (folder / layout / f"{number}.csv").write_text(f"{header}\n{content}")
    return apart(_compare, [folder / layout for layout in layouts], size.rounds)


def _table(rows: int) -> pd.DataFrame:
    """Returns 4 columns of integers, 8 of floats and 2 of text, one of which needs quotes."""
    random = np.random.default_rng(0)
    columns = {f"count {n}": random.integers(0, 10 ** (2 * n + 1), rows) for n in range(4)}
    columns |= {f"measure {n}": random.normal(size=rows).round(6) for n in range(8)}
    columns["city"] = random.choice(["Oslo", "Lima", "Paris, Texas", "São Paulo"], rows)
    columns["user"] = [f"user-{n}" for n in random.integers(0, rows, rows)]
    return pd.DataFrame(columns)


def _compare(folders: list[Path], rounds: int) -> Figures:
    figures = Figures()
    with sessions.with_orca():
        for folder in folders:
            readers = {"orca": read_csv, PEER: _read_with_pandas, "pandas in Spark": _read_in_tasks}
            turns = {name: partial(_turn, name, read, folder) for name, read in readers.items()}
            alternate(turns, 1)  # This starts the Python workers and warms the JVM.
            figures.update(alternate(turns, rounds))
    return figures


def _read_with_pandas(folder: Path) -> list[pd.DataFrame]:
    return [pd.read_csv(file) for file in sorted(folder.iterdir())]


def _read_in_tasks(folder: Path) -> SparkXShards:
    """Does the least that gives XShards: pandas reads each file in a task, and Spark caches it."""
    files = sorted(folder.iterdir())
    paths = OrcaContext.get_spark_context().parallelize(files, len(files))
    return SparkXShards(paths.map(pd.read_csv))


def _turn(name: str, read: Callable[[Path], Any], folder: Path) -> Figures:
    clock_before, cpu_before = time.perf_counter(), _cpu_seconds()
    result = read(folder)
    clock, cpu = time.perf_counter() - clock_before, _cpu_seconds() - cpu_before
    if isinstance(result, SparkXShards):
        result.uncache()  # Otherwise the next contender would pay for freeing it.
    figures = Figures()
    figures.add(Measure(f"Reading {folder.name}: wall-clock time", "s", PEER), name, clock)
    return figures.add(Measure(f"Reading {folder.name}: CPU time", "s", PEER), name, cpu)


def _cpu_seconds() -> float:
    """Returns the CPU time of this process, Spark's JVM and its Python workers, ended ones too."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:4]) for process in processes)
