import threading

import pytest

from orca.data._storage.waiting import within


def test_the_wait_for_a_step_lasts_while_it_makes_progress():
    done, counts = threading.Event(), []

    def progress():
        counts.append(len(counts))
        if len(counts) == 5:
            done.set()
        return counts[-1]

    assert within(0.01, done.wait, progress) is True
    assert len(counts) >= 5


def test_a_step_whose_progress_stops_is_given_up():
    done, counts = threading.Event(), [0, 1, 2, 2]
    with pytest.raises(TimeoutError):
        within(0.01, done.wait, lambda: counts.pop(0))
    done.set()
    assert not counts
