"""Finds modules whose source file has changed since a long-lived process imported them."""

import contextlib
import os
import sys
import time

# TensorFlow generates and imports such modules while it runs. Their files are new, but not stale.
_AUTOGRAPH_PREFIX = "__autograph_generated_"


def _module_files() -> dict[str, str]:
    """Returns the file of each imported module, by the module's name."""
    files = {}
    for name, module in list(sys.modules.items()):
        with contextlib.suppress(KeyError, AttributeError):
            # getattr would make a lazy module import its contents.
            files[name] = object.__getattribute__(module, "__dict__")["__file__"]
    return {name: path for name, path in files.items() if isinstance(path, str)}


def any_modified(since: float) -> bool:
    """Returns whether the file of an imported module has changed after the timestamp `since`."""
    for name, path in _module_files().items():
        with contextlib.suppress(OSError):
            if (
                not name.startswith(_AUTOGRAPH_PREFIX)
                and since < os.stat(path).st_mtime <= time.time()
            ):
                return True
    return False


def unload_user_modules() -> None:
    """Removes the user's modules from `sys.modules`, so that they are imported again.

    It removes every module that is not installed, because an unchanged module may hold references
    into a changed one.
    """
    prefixes = tuple({sys.prefix + os.sep, sys.base_prefix + os.sep})
    exempt = ("__main__", "orca", "learn", "ray_context", "pyspark", "py4j")
    for name, path in _module_files().items():
        is_installed = path.startswith(prefixes) or "-packages" + os.sep in path
        if path.endswith(".py") and not is_installed and name.partition(".")[0] not in exempt:
            del sys.modules[name]
