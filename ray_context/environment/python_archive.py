"""The driver's conda environment or venv, as an archive whose `bin/python` runs anywhere."""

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
# conda's OpenSSL looks for them under the environment's first path.
_CERTIFICATES = (
    'if [ -f "$root/ssl/cacert.pem" ]; then\n'
    '  export SSL_CERT_FILE="${SSL_CERT_FILE:-$root/ssl/cacert.pem}"\n'
    "fi"
)
_UNUSED_STANDARD = re.compile(r"site-packages|dist-packages|test|idlelib|config-\d.*")
# Of a conda environment: the base one holds its cache and all the others.
_UNUSED_CONDA = ("pkgs", "envs", "conda-bld", "share/doc", "share/man")
_LDD_SECONDS = 60


def bundle() -> Bundle:
    """Without Spark's jars and editable installs, which travel in archives of their own."""
    prefix = Path(sys.prefix)
    left_out = {Path(sysconfig.get_path("purelib"), "pyspark", "jars"), *editables.hooks()}
    if sys.prefix != sys.base_prefix:
        title, members, libraries = f"the venv {prefix}", *_venv(prefix, left_out)
    elif (prefix / "conda-meta").is_dir():
        # conda's programs find their libraries by relative paths, and so run from any folder.
        left_out |= {prefix / name for name in _UNUSED_CONDA}
        title, libraries = f"the conda environment {prefix}", _CERTIFICATES
        members = archives.tree(prefix, skip=left_out.__contains__)
    else:
        raise ContextError(
            f"{sys.executable} is in neither a venv nor a conda environment, so there is none to "
            f"ship to the cluster. Run the program in one. Or: {REMEDY}"
        )
    for name, member in members.items():
        if name.startswith("bin/") and isinstance(member, Path):
            members[name] = _relocated_script(member, prefix)
    members["bin/python"] = _LAUNCHER.format(libraries=libraries, python=_python_name()).encode()
    members["bin/python3"] = Link("python")
    return Bundle("environment", title, members)


def _venv(prefix: Path, left_out: Collection[Path]) -> tuple[dict[str, Member], str]:
    """Its files, and the launcher's line that finds libpython.

    With the interpreter that it was made from: nodes may lack it, and Ray wants that version.
    """
    base = Path(sys.base_prefix).resolve()
    executable = Path(sys.executable).resolve()
    if not executable.is_relative_to(base) or executable.is_relative_to(prefix.resolve()):
        executable = (base / "bin" / _python_name()).resolve()  # a venv of copies
    standard = Path(os.__file__).parent.resolve()
    if not all(path.exists() and path.is_relative_to(base) for path in (executable, standard)):
        raise ContextError(f"The interpreter of the venv {prefix} is not in {base}. {REMEDY}")

    def in_base(path: Path) -> str:
        return f"{_BASE}/{path.relative_to(base)}"

    def is_skipped(path: Path) -> bool:
        if path.parent == prefix / "bin":
            return bool(re.match(r"python[\d.]*$|[aA]ctivate", path.name))
        return path in left_out or (
            path.parent == standard and bool(_UNUSED_STANDARD.fullmatch(path.name))
        )

    members: dict[str, Member] = {}
    # By name, since a venv may have been made in a folder that holds other things.
    for name in ("bin", "etc", "lib", "lib64", "share"):
        if name == "lib64" and (prefix / name).is_symlink():
            members[name] = Link("lib")
        else:
            members |= archives.tree(prefix / name, name, is_skipped)

    members |= archives.tree(standard, in_base(standard), is_skipped)
    inherited = [Path(p) for p in site.getsitepackages([sys.base_prefix]) if p in sys.path]
    for folder in inherited:
        name = f"{_BASE}/{folder.relative_to(sys.base_prefix)}"
        members |= archives.tree(folder, name, is_skipped)

    members[in_base(executable)] = executable
    libraries = ""
    for library in _linked([executable, *standard.glob("lib-dynload/*.so")]):
        is_python = library.name.startswith("libpython")
        # Under /usr are the system's own libraries, which must be each node's.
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
    """A console script names its Python by a path that the nodes do not have."""
    python = re.escape(bytes(prefix / "bin" / "python"))
    # The second form is pip's for a path that is long or has spaces.
    start = re.compile(rb"#!%b.*\n|#!/bin/sh\n'''exec' [\"']?%b.*\n' '''\n" % (python, python))
    with path.open("rb") as file:
        if not (found := start.match(file.read(4096))):
            return path
        file.seek(found.end())
        return b"#!/usr/bin/env python\n" + file.read()


def _linked(binaries: list[Path]) -> list[Path]:
    """The shared libraries that they load."""
    run = subprocess.run(["ldd", *binaries], capture_output=True, timeout=_LDD_SECONDS)
    found = re.findall(r"^\t(?:\S+ => )?(/.+) \(0x", os.fsdecode(run.stdout), re.MULTILINE)
    return sorted({path.parent.resolve() / path.name for path in map(Path, found)})
