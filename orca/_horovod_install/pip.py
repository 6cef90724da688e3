"""Runs pip for this interpreter, even if its environment is not activated or has no pip."""

import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from orca._horovod_install.errors import InstallError
from orca._horovod_install.processes import run_logged


def pip_command() -> list[str]:
    options = ["--disable-pip-version-check", "--no-input"]
    # -P keeps a pip.py in the working directory from shadowing pip.
    if find_spec("pip"):
        return [sys.executable, "-P", "-m", "pip", *options]
    # Python ships pip as a wheel, which runs without being installed. Debian moves that wheel.
    folders = [Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")]
    if debian_folder := sysconfig.get_config_var("WHEEL_PKG_DIR"):
        folders.append(Path(debian_folder))
    for folder in folders:
        for wheel in folder.glob("pip-*.whl"):
            return [sys.executable, str(wheel / "pip"), *options]
    raise InstallError(
        "Neither this environment nor its Python has a pip. "
        "Run `uv pip install 'orca-estimator[horovod]'`, which brings one."
    )


def install_wheel(wheel: Path, log: Path) -> None:
    run_logged(
        "Installing the wheel",
        [*pip_command(), "install", "--no-index", "--no-deps", "--force-reinstall", str(wheel)],
        log,
        remedy=f"Check that you can write to {sys.prefix}. If the wheel is damaged, add --force.",
    )
