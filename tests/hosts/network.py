"""Hosts made of namespaces: each has its own address, name, processes, /tmp and shared memory."""

import os
import secrets
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.lifecycle.scenarios import running
from tests.waiting import eventually

ROOT = Path(__file__).parents[2]
UNSET = ("GLOO_SOCKET_IFNAME", "SPARK_LOCAL_IP")
# From the range that is set aside for tests of network devices.
DRIVER_IP = "198.18.77.1"

# As on Debian, the host's name stands for loopback. The checkout stays visible if it is in /tmp.
_BOOT = """
set -e
name=$1; shift
echo "$name" > /proc/sys/kernel/hostname
mount --rbind /tmp /mnt
mount -t tmpfs tmpfs /tmp
for kept; do
  case $kept in /tmp/*) mkdir -p "$kept"; mount --rbind "/mnt/${kept#/tmp/}" "$kept" ;; esac
done
umount --lazy /mnt
mount -t tmpfs tmpfs /dev/shm
mkdir /tmp/home
printf '127.0.0.1 localhost\\n127.0.1.1 %s\\n' "$name" > /tmp/hosts
mount --bind /tmp/hosts /etc/hosts
ip link set lo up
echo up
while :; do sleep 1000 & wait; done
"""


class Host:
    def __init__(self, name, ip, bridge, life):
        self.name, self.ip, self._life = name, ip, life
        kinds = ["--net", "--uts", "--mount", "--ipc", "--pid", "--mount-proc"]
        boot = ["bash", "-c", _BOOT, "boot", name, ROOT, sys.prefix, sys.base_prefix]
        holder = self._own(["unshare", *kinds, "--kill-child", *boot], stdout=subprocess.PIPE)
        assert holder.stdout.readline() == b"up\n"
        (self._init,) = psutil.Process(holder.pid).children()
        self.root = Path(f"/proc/{self._init.pid}/root")

        link = f"{bridge}{name[-1]}"
        _ip("link", "add", link, "type", "veth", "peer", "name", "lan", "netns", self._init.pid)
        _ip("link", "set", link, "master", bridge, "up")
        for command in (["addr", "add", f"{ip}/24", "dev", "lan"], ["link", "set", "lan", "up"]):
            assert self.start("ip", *command).wait(30) == 0

    def start(self, *command, env=None, **options):
        inherited = {k: v for k, v in os.environ.items() if k not in (*UNSET, "TMPDIR")}
        kinds = ["--net", "--uts", "--mount", "--ipc", "--pid"]
        enter = ["nsenter", "--target", str(self._init.pid), *kinds]
        env = {**inherited, "HOME": "/tmp/home", **(env or {})}
        return self._own([*enter, "env", "--chdir=/tmp/home", *command], env=env, **options)

    def processes(self, *words):
        """Returns this host's processes that have any of these words in their command lines."""
        own, found = os.readlink(f"/proc/{self._init.pid}/ns/pid"), []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                here = os.readlink(f"/proc/{process.pid}/ns/pid") == own
                if here and any(word in " ".join(process.cmdline()) for word in words):
                    found.append(process)
        return found

    def executors(self):
        return self.processes("--executor-id")

    def traces_of_ray(self):
        processes = self.processes(
            "ray::", "/ray/", "ray.scripts", "ray_context.runtime.supervisor"
        )
        files = [*self.root.glob("tmp/orca-*"), *self.root.glob("dev/shm/*")]
        return [*(" ".join(p.cmdline()) for p in running(processes)), *files]

    def _own(self, command, **options):
        process = self._life.enter_context(subprocess.Popen(command, **options))
        self._life.callback(process.kill)
        return process


def are_free_of_ray(hosts):
    eventually(lambda: not any(host.traces_of_ray() for host in hosts), 30)
    traces = [trace for host in hosts for trace in host.traces_of_ray()]
    assert not traces, traces
    return True


@contextmanager
def two_hosts():
    """Makes two hosts that share a bridge with this machine and have no other route."""
    bridge = f"orca{secrets.token_hex(3)}"
    with ExitStack() as life:
        _ip("link", "add", bridge, "type", "bridge")
        life.callback(_ip, "link", "delete", bridge)
        _ip("addr", "add", f"{DRIVER_IP}/24", "dev", bridge)
        _ip("link", "set", bridge, "up")
        subnet = DRIVER_IP.rpartition(".")[0]
        yield [Host(f"host-{n}", f"{subnet}.{n}", bridge, life) for n in (2, 3)]


def _ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True, timeout=30)
