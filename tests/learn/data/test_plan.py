from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from learn.data import plan as plan_module
from learn.data.plan import CHUNK_BYTES, ORDER_VERSION, BatchPlan

plans = st.builds(
    BatchPlan,
    rows=st.integers(0, 50),
    batch_size=st.integers(1, 20),
    shuffle=st.booleans(),
    drop_last=st.booleans(),
    seed=st.integers(0, 2**64 - 1),
    epoch=st.integers(0, 1000),
    workers=st.integers(1, 5),
    # From one window for everything to many windows of a few rounds.
    row_bytes=st.sampled_from([1, CHUNK_BYTES // 64, CHUNK_BYTES, CHUNK_BYTES * 16]),
)
# One slow test below checks every property on more examples.
few_examples = settings(max_examples=30)


def shares(plan):
    """Returns the row numbers, indexed by rank and then by step."""
    ranks = (replace(plan, rank=rank) for rank in range(plan.workers))
    return [[w.rows[b].tolist() for w in own.windows() for b in w.batches] for own in ranks]


def batches(plan):
    return [
        sorted(row for share in step for row in share) for step in zip(*shares(plan), strict=True)
    ]


@few_examples
@given(plans)
def test_each_row_comes_once_in_full_batches(plan):
    found = batches(plan)
    full, rest = divmod(plan.rows, plan.batch_size)
    sizes = [plan.batch_size] * full + ([rest] if rest and not plan.drop_last else [])
    assert [len(batch) for batch in found] == sizes
    assert plan.steps == len(sizes)
    rows = [row for batch in found for row in batch]
    assert len(set(rows)) == len(rows)
    assert set(rows) <= set(range(plan.rows))


@few_examples
@given(plans)
def test_batches_do_not_depend_on_the_worker_count(plan):
    assert batches(plan) == batches(replace(plan, workers=1))


@few_examples
@given(plans)
def test_shares_differ_by_at_most_one_row(plan):
    for step in zip(*shares(plan), strict=True):
        assert max(map(len, step)) - min(map(len, step)) <= 1


@few_examples
@given(plans)
def test_no_row_changes_worker_between_epochs(plan):
    plan = replace(plan, drop_last=False)
    for first, second in zip(
        shares(plan), shares(replace(plan, epoch=plan.epoch + 1)), strict=True
    ):
        assert {row for share in first for row in share} == {r for share in second for r in share}


@few_examples
@given(plans)
def test_without_shuffling_the_order_is_the_datas(plan):
    plan = replace(plan, shuffle=False, drop_last=False, workers=1)
    assert [row for share in shares(plan)[0] for row in share] == list(range(plan.rows))


@few_examples
@given(plans, st.integers(0, 40))
def test_resuming_is_an_offset(plan, step):
    assert shares(replace(plan, first_step=step)) == [own[step:] for own in shares(plan)]


@few_examples
@given(plans)
def test_a_window_lists_its_rows_in_order_and_is_bounded(plan):
    for window in plan.windows():
        assert (np.diff(window.rows) > 0).all()
        limit = max(plan_module.WINDOW_BYTES, plan.batch_size * plan.row_bytes)
        assert len(window.rows) * plan.row_bytes <= limit


@pytest.mark.slow
@given(plans, st.integers(0, 300), st.integers(0, 40))
def test_the_same_holds_for_more_rows(plan, rows, step):
    plan = replace(plan, rows=rows)
    test_resuming_is_an_offset.hypothesis.inner_test(plan, step)
    for test in (
        test_each_row_comes_once_in_full_batches,
        test_batches_do_not_depend_on_the_worker_count,
        test_shares_differ_by_at_most_one_row,
        test_no_row_changes_worker_between_epochs,
        test_without_shuffling_the_order_is_the_datas,
        test_a_window_lists_its_rows_in_order_and_is_bounded,
    ):
        test.hypothesis.inner_test(plan)


def test_data_that_fits_has_one_order_whatever_its_width():
    plan = BatchPlan(rows=500, batch_size=8, shuffle=True)
    assert batches(plan) == batches(replace(plan, row_bytes=CHUNK_BYTES // 16))


def test_seeds_and_epochs_give_other_orders():
    plan = BatchPlan(rows=64, batch_size=8, shuffle=True)
    variants = [replace(plan, seed=seed, epoch=epoch) for seed in range(3) for epoch in range(3)]
    assert len({str(batches(variant)) for variant in variants}) == 9


def test_sorted_data_is_mixed_across_windows():
    with mock.patch.object(plan_module, "WINDOW_BYTES", 32 * CHUNK_BYTES):
        plan = BatchPlan(rows=64_000, batch_size=100, shuffle=True, row_bytes=CHUNK_BYTES // 100)
        assert not plan.is_one_window
        second_half = [np.mean(np.array(batch) >= 32_000) for batch in batches(plan)]
    assert min(second_half) > 0.1
    assert max(second_half) < 0.9


def test_a_window_of_a_huge_plan_is_made_without_the_rest():
    plan = BatchPlan(rows=10**10, batch_size=2**16, shuffle=True, workers=1024, row_bytes=256)
    window = next(plan.windows())
    assert len(window.rows) == 2**29 // 256 // 1024
    assert np.ptp(window.rows) > 10**10 / 2


def test_the_order_of_this_version_never_changes():
    assert ORDER_VERSION == 1
    plan = BatchPlan(rows=11, batch_size=3, shuffle=True, seed=1, epoch=2)
    assert shares(plan) == [[[4, 10, 2], [9, 1, 6], [7, 5, 3], [0, 8]]]
    assert shares(replace(plan, row_bytes=CHUNK_BYTES * 5)) == [
        [[4, 1, 2], [0, 5, 3], [9, 10, 6], [7, 8]]
    ]
