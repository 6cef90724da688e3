"""Finds code that was edited after a long-lived process imported it."""

import contextlib
import os
import sys
import time

# TensorFlow writes and imports these while it runs. They are new, not edited.
_GENERATED = "__autograph_generated_"


def module_files() -> dict[str, str]:
    files = {}
    for name, module in list(sys.modules.items()):
        with contextlib.suppress(KeyError, AttributeError):
            # Not getattr, which makes lazy modules import things.
            files[name] = object.__getattribute__(module, "__dict__")["__file__"]
    return {name: path for name, path in files.items() if isinstance(path, str)}


def any_modified(since: float) -> bool:
    """Whether the file of an imported module has changed since that time."""
    for name, path in module_files().items():
        with contextlib.suppress(OSError):
            if not name.startswith(_GENERATED) and since < os.stat(path).st_mtime <= time.time():
                return True
    return False


def unload_user_modules() -> None:
    """All that are not installed, since one that is unchanged may hold on to an edited one."""
    installed = tuple({sys.prefix + os.sep, sys.base_prefix + os.sep})
    spared = ("__main__", "orca", "learn", "ray_context", "pyspark", "py4j")
    for name, path in module_files().items():
        is_installed = path.startswith(installed) or "-packages" + os.sep in path
        if path.endswith(".py") and not is_installed and name.partition(".")[0] not in spared:
            del sys.modules[name]
