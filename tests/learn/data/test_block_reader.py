"""Rows of blocks on other nodes: the right ones, and no more than those, cross the network."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from learn.data import plan as plan_module
from learn.data.block_reader import BlockReader
from learn.data.plan import BatchPlan
from learn.distributed.channel import LocalChannel


class EveryOtherBlockIsFar:
    def __init__(self, blocks):
        self.blocks, self.moved = blocks, []

    def is_remote(self, block):
        return block % 2 == 1

    def take_rows(self, block, names, rows):
        piece = self.blocks[block].select(names).take(rows)
        self.moved += piece["id"].to_pylist()
        return piece

    def store_locally(self, table):
        return table


@given(
    sizes=st.lists(st.integers(1, 30), min_size=2, max_size=24),
    batch_size=st.integers(1, 9),
    workers=st.integers(1, 4),
    keeps=st.booleans(),
)
def test_a_far_row_goes_to_its_own_worker_alone(sizes, batch_size, workers, keeps):
    ids = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    blocks = [pa.table({"id": part, "unused": part}) for part in ids]
    dealer, epochs = EveryOtherBlockIsFar(blocks), 2
    # A far block's own reference is never fetched.
    refs = [None if dealer.is_remote(number) else block for number, block in enumerate(blocks)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan_module, "CHUNK_BYTES", 16)
        patch.setattr(plan_module, "WINDOW_BYTES", 48)
        for rank in range(workers):
            pieces = BlockReader(refs, sizes, ["id"], LocalChannel(), dealer)
            plan = BatchPlan(
                rows=sum(sizes), batch_size=batch_size, shuffle=True, rank=rank, workers=workers
            )
            for window in (w for e in range(epochs) for w in replace(plan, epoch=e).windows()):
                if len(window.rows):
                    table = pieces.read(window.rows, plan if keeps else None)
                    assert table.to_pydict() == {"id": window.rows.tolist()}
    far = np.concatenate(ids[1::2]).tolist()
    assert sorted(dealer.moved) == sorted(far * (1 if keeps else epochs))
