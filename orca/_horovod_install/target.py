"""Works out which build of Horovod this environment needs, without importing a framework."""

import hashlib
import json
import os
import platform
import sysconfig
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path

from orca._horovod_install.errors import InstallError

HOROVOD_VERSION = "0.28.1"
# Raise this with any change to the wrappers or the build's variables that alters the wheel.
RECIPE_VERSION = 2

_DISTRIBUTIONS = {
    "torch": ["torch"],
    "tensorflow": ["tensorflow", "tensorflow-cpu", "tensorflow-aarch64", "tf-nightly"],
}
# Horovod's own name for each framework, in its variables and its metadata.
HOROVOD_NAMES = {"torch": "pytorch", "tensorflow": "tensorflow"}


@dataclass(frozen=True, kw_only=True)
class Target:
    """Everything that a wheel depends on. Two environments with equal targets share one."""

    frameworks: dict[str, str]
    python: str
    platform: str
    cpu_flags: tuple[str, ...]
    horovod: str = HOROVOD_VERSION
    recipe: int = RECIPE_VERSION

    @property
    def key(self) -> str:
        text = json.dumps(asdict(self), sort_keys=True)
        return "orca" + hashlib.sha256(text.encode()).hexdigest()[:12]

    @property
    def version(self) -> str:
        """The wheel's version. It includes the key, so an installed Horovod shows its target."""
        return f"{self.horovod}+{self.key}"

    def __str__(self) -> str:
        frameworks = " and ".join(f"{name} {version}" for name, version in self.frameworks.items())
        return f"Horovod {self.horovod} for {frameworks}"


def current_target() -> Target:
    if platform.system() != "Linux":
        raise InstallError(
            f"Horovod can be built on Linux only, and this is {platform.system()}. "
            "Use the default backend, which needs no build."
        )
    frameworks = installed_frameworks()
    if not frameworks:
        raise InstallError(
            "Neither torch nor TensorFlow is installed, and Horovod is compiled against them. "
            "Run `pip install 'orca-estimator[torch]'` or "
            "`pip install 'orca-estimator[tensorflow]'` first."
        )
    return Target(
        frameworks=frameworks,
        python=sysconfig.get_config_var("SOABI"),
        platform="-".join([sysconfig.get_platform(), *platform.libc_ver()]),
        cpu_flags=cpu_flags(),
    )


def installed_frameworks() -> dict[str, str]:
    return {
        framework: version
        for framework, names in _DISTRIBUTIONS.items()
        if (version := next(filter(None, map(installed_version, names)), None))
    }


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def cpu_flags(cpuinfo: Path = Path("/proc/cpuinfo")) -> tuple[str, ...]:
    """Returns the compiler flags that Horovod would pick, so that the key needs no compiler."""
    if (configured := os.environ.get("HOROVOD_BUILD_ARCH_FLAGS")) is not None:
        return tuple(configured.split())
    features = set(cpuinfo.read_text().split())
    return tuple(f"-m{name}" for name in ("f16c", "avx", "fma") if name in features)
