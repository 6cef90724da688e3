"""What a worker asks of the machine that it runs on."""

import ctypes
import os
import platform
from contextlib import suppress
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # of glibc's malloc.h
_CGROUP = Path("/sys/fs/cgroup")
_QUOTAS = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # version 2, and 1


def usable_cores() -> float:
    """A container's quota counts too."""
    cores = len(os.sched_getaffinity(0))
    for files in _QUOTAS:
        with suppress(OSError, ValueError):  # "max" and -1 stand for no quota
            quota, period = map(int, " ".join((_CGROUP / f).read_text() for f in files).split())
            return min(cores, quota / period) if quota > 0 else cores
    return cores


def keep_freed_memory() -> None:
    """glibc would give a step's activations back to the kernel, and fault them in at the next."""
    is_tuned = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 128 << 20)
