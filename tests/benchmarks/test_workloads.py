import numpy as np
import pyarrow.parquet as pq
import pytest

from benchmarks.workloads import EMBEDDING, IMAGES, TABULAR


@pytest.mark.parametrize("workload", [TABULAR, EMBEDDING, IMAGES], ids=lambda w: w.name)
def test_the_shares_are_equal_and_hold_the_files_rows_once(workload, tmp_path):
    folder = workload.write(tmp_path, 101)  # so a share ends inside a file, and a row is left over
    shares = [workload.read_share(folder, rank) for rank in (0, 1)]
    rows = pq.read_table(folder).to_pylist()
    assert [len(array) for share in shares for array in share] == [50] * 2 * len(shares[0])
    found = np.vstack([np.column_stack(share) for share in shares])
    np.testing.assert_array_equal(found, [np.hstack(list(row.values())) for row in rows[:100]])
