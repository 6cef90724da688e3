"""What a local Ray makes of the `ray start` flags in extra_params."""

import pytest

from ray_context.errors import ContextError
from ray_context.runtime.connection import _as_options


def test_a_misspelt_flag_is_refused_with_the_nearest_one():
    with pytest.raises(ContextError, match="The nearest is 'num-gpus'"):
        _as_options({"num-gpu": 1})


def test_a_flag_for_a_clusters_ports_is_accepted():
    with pytest.warns(UserWarning, match="no effect on a local Ray"):
        assert _as_options({"--min-worker-port": 30000, "num-gpus": "1"}) == {"num_gpus": 1}
