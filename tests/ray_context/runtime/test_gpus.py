"""No two Ray nodes on one host get the same GPU."""

import pytest

from ray_context.runtime.gpus import GpuClaims

FOUR = {str(index): f"GPU-{index}" for index in range(4)}
OTHER_FOUR = {str(index): f"GPU-other-{index}" for index in range(4)}


def survey(gpus=None, ip="10.0.0.1", visible=None):
    return {"ip": ip, "gpus": gpus or {}, "visible_gpus": visible}


@pytest.mark.parametrize(
    ("surveys", "assigned", "expected"),
    [
        ([survey(FOUR)] * 2, {}, [("0", "2"), ("1", "3")]),
        ([survey(FOUR), survey(OTHER_FOUR, "10.0.0.2")], {}, [tuple(FOUR)] * 2),
        ([survey(), survey(ip="10.0.0.2")], {"a": "0", "b": "0"}, [("0",)] * 2),
        ([survey(FOUR), survey(FOUR, "10.0.0.2")], {}, [("0", "2"), ("1", "3")]),
        ([survey(visible="GPU-1"), survey(ip="10.0.0.2", visible="GPU-1")], {}, [("GPU-1",), ()]),
        ([survey({"0": "GPU-0"})] * 2, {}, [("0",), ()]),
        ([survey({"0": "GPU-a"}), survey({"0": "GPU-b"})], {"a": "0", "b": "0"}, [("0",)] * 2),
        ([survey(FOUR)] * 2, {"a": "3", "b": "01"}, [("3",), ("0", "1")]),
        ([survey()] * 2, {"a": "57", "b": "57"}, [("5",), ("7",)]),
        ([survey()] * 2, {"a": "57", "b": "5"}, [("7",), ("5",)]),
        ([survey(FOUR, visible="2,3")] * 2, {}, [("2",), ("3",)]),
        ([survey(FOUR, visible="1"), survey(FOUR, visible="GPU-1")], {}, [("1",), ()]),
        ([survey(FOUR, visible=""), survey(FOUR, visible="-1")], {}, [(), ()]),
        ([survey()] * 2, {}, [None, ()]),
    ],
    ids=[
        *("shared evenly", "two hosts", "two hosts without UUIDs", "pods on one host"),
        *("pods given one UUID", "too few", "isolated containers", "assigned apart"),
        *("assigned twice", "least choice first", "visible", "by index and UUID", "hidden"),
        "none listed, so Ray looks on one node only",
    ],
)
def test_each_gpu_goes_to_one_executor(surveys, assigned, expected):
    claimed = GpuClaims().claim(dict(zip("ab", surveys, strict=True)), assigned)
    assert [claimed.get(name) for name in "ab"] == expected


def test_num_gpus_is_the_most_for_each_node():
    assert GpuClaims(1).claim(dict.fromkeys("ab", survey(FOUR)), {}) == {"a": ("0",), "b": ("1",)}
    assert GpuClaims(0).claim({"a": survey(FOUR)}, {}) == {"a": ()}
    assert GpuClaims(2).claim({"a": survey()}, {}) == {"a": ("0", "1")}


def test_a_replacement_gets_the_gpus_of_the_lost_executor():
    claims = GpuClaims()
    claims.claim(dict.fromkeys("ab", survey(FOUR)), {})
    claims.keep_only({"a"})
    assert claims.claim({"c": survey(FOUR)}, {}) == {"c": ("1", "3")}
