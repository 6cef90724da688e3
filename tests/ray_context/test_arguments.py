import numpy as np
import pytest

from ray_context.arguments import positive_int, size_in_bytes
from ray_context.errors import ContextError


def test_a_count_is_a_positive_whole_number():
    assert [positive_int("cores", value) for value in (2, "2", np.int64(2))] == [2, 2, 2]
    for value in (0, -1, 1.5, True, "two", None):
        with pytest.raises(ContextError, match="cores must be a whole number"):
            positive_int("cores", value)


def test_a_size_is_bytes_or_has_a_unit():
    sizes = {"50b": 50, "100k": 102_400, "250m": 250 << 20, "1.5GB": 3 << 29, 4096: 4096}
    assert {text: size_in_bytes("memory", text) for text in sizes} == sizes
    for value in ("lots", "0g", "-1g", "2x"):
        with pytest.raises(ContextError, match="memory must be a size"):
            size_in_bytes("memory", value)
