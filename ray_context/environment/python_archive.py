"""Packs the driver's conda environment or venv, so that its `bin/python` runs from any folder."""

from __future__ import annotations

import os
import re
import site
import subprocess
import sys
import sysconfig
from collections.abc import Collection
from pathlib import Path

from ray_context.environment import archives, editables
from ray_context.environment.archives import Bundle, Link, Member
from ray_context.errors import ContextError

REMEDY = (
    "Pass penv_archive= with a packed environment, or python_location= with a Python that every "
    "node has."
)
_BASE = "base"  # where a venv's interpreter goes in its archive
_LAUNCHER = """\
#!/bin/sh
root=$(CDPATH= cd -- "$(dirname -- "$0")/.." && pwd)
export PATH="$root/bin:$PATH"
{libraries}
exec "$root/bin/{python}" "$@"
"""
_LIBRARIES = 'export LD_LIBRARY_PATH="$root/{}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"'
# conda's OpenSSL would look for certificates at the path where the environment was created.
_CERTIFICATES = (
    'if [ -f "$root/ssl/cacert.pem" ]; then\n'
    '  export SSL_CERT_FILE="${SSL_CERT_FILE:-$root/ssl/cacert.pem}"\n'
    "fi"
)
_UNUSED_IN_STDLIB = re.compile(r"site-packages|dist-packages|test|idlelib|config-\d.*")
# conda's base environment also contains the package cache and all the other environments.
_UNUSED_IN_CONDA = ("pkgs", "envs", "conda-bld", "share/doc", "share/man")
_LDD_SECONDS = 60


def bundle() -> Bundle:
    """Returns the environment, less Spark's jars and editable installs, which are packed apart."""
    prefix = Path(sys.prefix)
    excluded = {Path(sysconfig.get_path("purelib"), "pyspark", "jars"), *editables.pth_files()}
    if sys.prefix != sys.base_prefix:
        title, members, libraries = f"the venv {prefix}", *_venv(prefix, excluded)
    elif (prefix / "conda-meta").is_dir():
        # conda's programs find their libraries by relative paths, and so run from any folder.
        excluded |= {prefix / name for name in _UNUSED_IN_CONDA}
        title, libraries = f"the conda environment {prefix}", _CERTIFICATES
        members = archives.tree(prefix, skip=excluded.__contains__)
    else:
        raise ContextError(
            f"{sys.executable} is in neither a venv nor a conda environment, so there is none to "
            "ship to the cluster. Run the program in such an environment, or name another one "
            f"for the cluster. {REMEDY}"
        )
    for name, member in members.items():
        if name.startswith("bin/") and isinstance(member, Path):
            members[name] = _relocated_script(member, prefix)
    members["bin/python"] = _LAUNCHER.format(libraries=libraries, python=_python_name()).encode()
    members["bin/python3"] = Link("python")
    return Bundle("environment", title, members)


def _venv(prefix: Path, excluded: Collection[Path]) -> tuple[dict[str, Member], str]:
    """Returns the venv's files, and the line of the launcher that finds libpython.

    The files include the interpreter that the venv was made from, because Ray needs that version
    and the nodes may lack it.
    """
    base = Path(sys.base_prefix).resolve()
    executable = Path(sys.executable).resolve()
    if not executable.is_relative_to(base) or executable.is_relative_to(prefix.resolve()):
        executable = (base / "bin" / _python_name()).resolve()  # the venv was made with --copies
    stdlib = Path(os.__file__).parent.resolve()
    if not all(path.exists() and path.is_relative_to(base) for path in (executable, stdlib)):
        raise ContextError(f"The interpreter of the venv {prefix} is not in {base}. {REMEDY}")

    def in_base(path: Path) -> str:
        return f"{_BASE}/{path.relative_to(base)}"

    def is_skipped(path: Path) -> bool:
        if path.parent == prefix / "bin":
            return bool(re.match(r"python[\d.]*$|[aA]ctivate", path.name))
        return path in excluded or (
            path.parent == stdlib and bool(_UNUSED_IN_STDLIB.fullmatch(path.name))
        )

    members: dict[str, Member] = {}
    # Only these folders, since a venv may have been made in a folder that holds other things.
    for name in ("bin", "etc", "lib", "lib64", "share"):
        if name == "lib64" and (prefix / name).is_symlink():
            members[name] = Link("lib")
        else:
            members |= archives.tree(prefix / name, name, is_skipped)

    members |= archives.tree(stdlib, in_base(stdlib), is_skipped)
    inherited = [Path(p) for p in site.getsitepackages([sys.base_prefix]) if p in sys.path]
    for folder in inherited:
        name = f"{_BASE}/{folder.relative_to(sys.base_prefix)}"
        members |= archives.tree(folder, name, is_skipped)

    members[in_base(executable)] = executable
    libraries = ""
    for library in _linked_libraries([executable, *stdlib.glob("lib-dynload/*.so")]):
        is_python = library.name.startswith("libpython")
        # The libraries under /usr belong to the system, and each node must use its own.
        if is_python or (library.is_relative_to(base) and base != Path("/usr")):
            name = in_base(library) if library.is_relative_to(base) else f"{_BASE}/{library.name}"
            members[name] = library
            if is_python:
                libraries = _LIBRARIES.format(os.path.dirname(name))
    members[f"bin/{_python_name()}"] = Link(f"../{in_base(executable)}")
    # With no `home` in it, Python finds its standard library through the link in bin.
    members["pyvenv.cfg"] = f"include-system-site-packages = {bool(inherited)}\n".lower().encode()
    return members, libraries


def _python_name() -> str:
    return f"python{sysconfig.get_python_version()}"


def _relocated_script(path: Path, prefix: Path) -> Member:
    """Rewrites the shebang of a console script, which names a path that the nodes lack."""
    python = re.escape(bytes(prefix / "bin" / "python"))
    # The second form is pip's for a path that is long or has spaces.
    shebang = re.compile(rb"#!%b.*\n|#!/bin/sh\n'''exec' [\"']?%b.*\n' '''\n" % (python, python))
    with path.open("rb") as file:
        if not (match := shebang.match(file.read(4096))):
            return path
        file.seek(match.end())
        return b"#!/usr/bin/env python\n" + file.read()


def _linked_libraries(binaries: list[Path]) -> list[Path]:
    """Returns the shared libraries that the binaries load."""
    run = subprocess.run(["ldd", *binaries], capture_output=True, timeout=_LDD_SECONDS)
    paths = re.findall(r"^\t(?:\S+ => )?(/.+) \(0x", os.fsdecode(run.stdout), re.MULTILINE)
    return sorted({path.parent.resolve() / path.name for path in map(Path, paths)})
