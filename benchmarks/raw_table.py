"""A seeded table with nulls and text, and its encoding in plain pandas as a reference."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.workloads import FILES, LABEL

NUMBERS = [f"number{n}" for n in range(12)]
# The number of categories in each text column. These are about those of the Adult census data.
CATEGORIES = {f"text{n}": size for n, size in enumerate((2, 5, 7, 8, 14, 16, 41))}
FEATURES = [*NUMBERS, *CATEGORIES]
WIDTH = len(NUMBERS) + sum(size + 1 for size in CATEGORIES.values())
_NULL_SHARE = 0.03


def make_rows(count: int) -> pd.DataFrame:
    """Returns raw rows whose label depends on every column."""
    random = np.random.default_rng(0)
    columns = {name: random.normal(50, 10, count) for name in NUMBERS}
    for name, size in CATEGORIES.items():
        columns[name] = random.choice([f"value {n}" for n in range(size)], count)
    rows = pd.DataFrame(columns).mask(random.random((count, len(FEATURES))) < _NULL_SHARE)
    score = encode(rows) @ random.normal(size=WIDTH) + random.normal(size=count)
    return rows.assign(**{LABEL: (score > np.median(score)).astype(np.float32)})


def encode(rows: pd.DataFrame) -> np.ndarray:
    """Standardises the numbers, and one-hot encodes each text column with its nulls first."""
    numbers = rows[NUMBERS]
    parts = [((numbers - numbers.mean()) / numbers.std(ddof=0)).fillna(0)]
    for name in CATEGORIES:
        parts += [rows[name].isna(), pd.get_dummies(rows[name])]
    return np.column_stack(parts).astype(np.float32)


def write_raw(folder: Path, rows: pd.DataFrame) -> Path:
    return _write(folder / "raw", pa.Table.from_pandas(rows, preserve_index=False))


def write_encoded(folder: Path, rows: pd.DataFrame) -> Path:
    """Writes the encoded rows with one array column, which is the quickest form to train on."""
    features = pa.ListArray.from_arrays(np.arange(len(rows) + 1) * WIDTH, encode(rows).ravel())
    return _write(folder / "encoded", pa.table({"features": features, LABEL: rows[LABEL]}))


def _write(folder: Path, table: pa.Table) -> Path:
    folder.mkdir()
    size = -(-len(table) // FILES)
    for number in range(FILES):
        pq.write_table(table.slice(number * size, size), folder / f"part-{number}.parquet")
    return folder
