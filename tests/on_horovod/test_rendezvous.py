import subprocess
import sys

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orca.errors import ContextError
from ray_context.horovod.rendezvous import check_host_name, rank_variables, running_server

NAMES = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")


def numbers(hosts):
    variables = [rank_variables(hosts, rank, "127.0.0.1", 1) for rank in range(len(hosts))]
    return [tuple(int(own[f"HOROVOD_{name}"]) for name in NAMES) for own in variables]


def test_ranks_on_hosts_of_different_sizes():
    assert numbers(["a", "b", "b", "b", "c", "c"]) == [
        (0, 6, 0, 1, 0, 3),
        (1, 6, 0, 3, 1, 3),
        (2, 6, 1, 3, 0, 2),
        (3, 6, 2, 3, 0, 1),
        (4, 6, 0, 2, 2, 3),
        (5, 6, 1, 2, 1, 2),
    ]


def test_a_host_name_for_loopback_is_refused_only_where_peers_are_remote(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "127.0.1.1")  # needs no name server
    check_host_name("127.0.0.1", has_remote_peers=False)
    with pytest.raises(
        ContextError, match=r"other nodes cannot reach.*map the name only to 10\.0\.0\.2"
    ):
        check_host_name("10.0.0.2", has_remote_peers=True)


def test_a_host_name_beyond_loopback_is_refused_only_in_local_mode(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "10.0.0.2")  # needs no name server
    check_host_name("10.0.0.2", has_remote_peers=False)
    with pytest.raises(ContextError, match=r"beyond loopback.*map the name only to 127\.0\.0\.1"):
        check_host_name("127.0.0.1", has_remote_peers=False)


@pytest.mark.horovod
@given(st.lists(st.integers(1, 5), min_size=1, max_size=5))
def test_ranks_are_those_of_horovodrun(sizes):
    from horovod.runner.common.util.hosts import HostInfo, get_host_assignments

    slots = get_host_assignments([HostInfo(f"h{i}", size) for i, size in enumerate(sizes)], 1)
    expected = [tuple(getattr(slot, name.lower()) for name in NAMES) for slot in slots]
    assert numbers([slot.hostname for slot in slots]) == expected


@pytest.mark.horovod
def test_the_server_listens_on_one_address_until_the_block_ends():
    def addresses(port):
        sockets = psutil.Process().net_connections()
        return [s.laddr.ip for s in sockets if s.status == "LISTEN" and s.laddr.port == port]

    with running_server("127.0.0.1") as port:
        assert addresses(port) == ["127.0.0.1"]
    assert addresses(port) == []


@pytest.mark.horovod  # without Horovod, it could not fail
def test_nothing_imports_horovod_unless_it_is_asked_for():
    program = (
        "import sys, orca.learn.horovod, orca.learn.pytorch, orca.learn.tf2\n"
        "sys.exit('horovod' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
