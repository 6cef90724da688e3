import pytest

from learn.distributed.global_batch import RowOrder, split_for_accumulation


@pytest.mark.parametrize("rows", range(1, 13))
@pytest.mark.parametrize("workers", [1, 2, 3, 5])
@pytest.mark.parametrize("interleaved", [True, False])
def test_parts_are_consecutive_rows_on_any_number_of_workers(rows, workers, interleaved):
    batch = list(range(rows))
    shares = [batch[rank::workers] for rank in range(workers)]
    if not interleaved:
        shares = [[batch.pop(0) for _ in share] for share in shares]
    counts = list(map(len, shares))
    parts = [
        split_for_accumulation(counts, RowOrder(interleaved), rank, 4, 3) for rank in range(workers)
    ]
    for start, own in zip(range(0, rows, 4), zip(*parts, strict=True), strict=True):
        pieces = [share[cut] for share, (cut, _) in zip(shares, own, strict=True)]
        places = own[0][1].positions(list(map(len, pieces)))
        assert [[start + n for n in place] for place in places] == pieces
        assert sum(map(len, pieces)) == min(4, rows - start)
