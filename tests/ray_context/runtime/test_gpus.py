"""No two Ray nodes on one host get the same GPU."""

import pytest

from ray_context.runtime.gpus import GpuClaims

FOUR = {str(index): f"GPU-{index}" for index in range(4)}
OTHER_FOUR = {str(index): f"GPU-other-{index}" for index in range(4)}


def host(gpus=None, ip="10.0.0.1", visible=None):
    return {"ip": ip, "gpus": gpus or {}, "visible_gpus": visible}


@pytest.mark.parametrize(
    ("hosts", "assigned", "expected"),
    [
        ([host(FOUR)] * 2, {}, [("0", "2"), ("1", "3")]),
        ([host(FOUR), host(OTHER_FOUR, "10.0.0.2")], {}, [tuple(FOUR)] * 2),
        ([host(), host(ip="10.0.0.2")], {"a": "0", "b": "0"}, [("0",)] * 2),
        ([host(FOUR), host(FOUR, "10.0.0.2")], {}, [("0", "2"), ("1", "3")]),
        ([host(visible="GPU-1"), host(ip="10.0.0.2", visible="GPU-1")], {}, [("GPU-1",), ()]),
        ([host({"0": "GPU-0"})] * 2, {}, [("0",), ()]),
        ([host({"0": "GPU-a"}), host({"0": "GPU-b"})], {"a": "0", "b": "0"}, [("0",)] * 2),
        ([host(FOUR)] * 2, {"a": "3", "b": "01"}, [("3",), ("0", "1")]),
        ([host()] * 2, {"a": "57", "b": "57"}, [("5",), ("7",)]),
        ([host()] * 2, {"a": "57", "b": "5"}, [("7",), ("5",)]),
        ([host(FOUR, visible="2,3")] * 2, {}, [("2",), ("3",)]),
        ([host(FOUR, visible="1"), host(FOUR, visible="GPU-1")], {}, [("1",), ()]),
        ([host(FOUR, visible=""), host(FOUR, visible="-1")], {}, [(), ()]),
        ([host()] * 2, {}, [None, ()]),
    ],
    ids=[
        *("shared evenly", "two hosts", "two hosts without UUIDs", "pods on one host"),
        *("pods given one UUID", "too few", "isolated containers", "assigned apart"),
        *("assigned twice", "least choice first", "visible", "by index and UUID", "hidden"),
        "none listed, so Ray looks on one node only",
    ],
)
def test_each_gpu_goes_to_one_executor(hosts, assigned, expected):
    claimed = GpuClaims().claim(dict(zip("ab", hosts, strict=True)), assigned)
    assert [claimed.get(name) for name in "ab"] == expected


def test_num_gpus_is_the_limit_for_each_node():
    assert GpuClaims(1).claim(dict.fromkeys("ab", host(FOUR)), {}) == {"a": ("0",), "b": ("1",)}
    assert GpuClaims(0).claim({"a": host(FOUR)}, {}) == {"a": ()}
    assert GpuClaims(2).claim({"a": host()}, {}) == {"a": ("0", "1")}


def test_a_replacement_gets_the_gpus_of_the_lost_executor():
    claims = GpuClaims()
    claims.claim(dict.fromkeys("ab", host(FOUR)), {})
    claims.keep_only({"a"})
    assert claims.claim({"c": host(FOUR)}, {}) == {"c": ("1", "3")}
