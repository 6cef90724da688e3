"""What local mode opens to other machines and other users. The programs are in exposure.py."""

import ipaddress
import json
import os
import subprocess
import tempfile

import pytest

from tests.lifecycle import exposure

pytestmark = pytest.mark.slow

LAN_ADDRESS = "198.18.78.1"  # from the range that is set aside for tests of network devices
# A host with a second interface that leads nowhere, and whose name stands for that interface.
BOOT = f"""
set -e
unset SPARK_LOCAL_IP GLOO_SOCKET_IFNAME
echo lan-host > /proc/sys/kernel/hostname
printf '127.0.0.1 localhost\\n{LAN_ADDRESS} lan-host\\n' > hosts
mount --bind hosts /etc/hosts
ip link add lan type veth peer name nowhere
ip addr add {LAN_ADDRESS}/24 dev lan
for link in lo lan nowhere; do ip link set $link up; done
exec "$@"
"""
UNSHARE = ["unshare", "--net", "--uts", "--mount"]


def is_loopback(ip):
    address = ipaddress.ip_address(ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_nothing_listens_beyond_loopback_during_local_fits(run, tmp_path):
    if (
        subprocess.run([*UNSHARE, "true"], capture_output=True).returncode
        and "CI" not in os.environ
    ):
        pytest.skip("making a network namespace needs root")
    boot = ["bash", "-c", f'PATH="$PATH:/usr/sbin:/sbin"{BOOT}', "boot"]
    run(exposure.fits_locally, LAN_ADDRESS, inside=[*UNSHARE, *boot])
    sockets = json.loads((tmp_path / "sockets.json").read_text())
    for name in ("java", "gcs_server", "raylet", "ray::WorkerActor", "ray::BlockOwner"):
        assert any(name in process for _, process in sockets), name
    assert [(ip, process) for ip, process in sockets if not is_loopback(ip)] == []


def test_rays_folders_are_private_and_its_metrics_are_off_unless_the_user_sets_them(run):
    with tempfile.TemporaryDirectory(dir="/tmp") as shared:  # short enough for Ray's sockets
        os.chmod(shared, 0o755)
        run(exposure.starts_with_defaults_and_then_with_the_users_settings, shared)
