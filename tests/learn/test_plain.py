import collections
import os
import pickle

import numpy as np
import pytest

from learn.plain import Codec
from learn.state.callback_state import CallbackState

CODEC = Codec()


def test_plain_values_come_back_with_their_types():
    value = {
        "sums": collections.defaultdict(list, a=[1, 2.5, None]),
        (1, "key"): collections.deque([np.float32(0.1), b"\0", {True}], 5),
        "array": np.arange(6, dtype="i2").reshape(2, 3),
    }
    assert repr(CODEC.loads(CODEC.dumps(value))) == repr(value)


@pytest.mark.parametrize("other", [len, os, object(), Codec, np.array([None]), lambda: 0])
def test_anything_else_is_left_out(other):
    assert CODEC.dumps([other]) is None
    assert CODEC.loads(CODEC.dumps_entries({"kept": 1, "other": [other]})) == {"kept": 1}


def test_reading_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(pickle.UnpicklingError, match="mkdir is not a plain type"):
        CODEC.loads(pickle.dumps(MakesAFolder()))
    assert not (tmp_path / "made").exists()


class Stopper:
    def __init__(self, patience):
        self.patience, self.waited, self.phase = patience, 0, "idle"


def test_a_setting_is_the_new_programs_and_what_has_changed_is_the_old_ones():
    old, new = Stopper(3), Stopper(5)
    recall = CallbackState({"only": old}, CODEC, list)
    old.phase = new.phase = "begun"
    recall.record_hook("call")
    old.waited, old.phase = 2, "idle"
    CallbackState({"only": new}, CODEC, list).restore(recall.capture())
    assert vars(new) == {"patience": 5, "waited": 2, "phase": "idle"}
