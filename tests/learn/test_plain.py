import collections
import os
import pickle

import numpy as np
import pytest

from learn.plain import Codec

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
