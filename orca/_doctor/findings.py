"""The result of a check, and how it is printed."""

import os
import re
from dataclasses import dataclass
from enum import Enum

from ray_context.environment import extras

# Java echoes these variables on stderr, and they often hold passwords.
_JAVA_OPTIONS = ("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS")
_URL_CREDENTIALS = re.compile(r"(?<=://)\S*@")


class Status(Enum):
    OK = "ok"
    ABSENT = "absent"  # an optional part is not installed
    WARNING = "warning"  # some uses fail, or are slow
    ERROR = "error"  # init_orca_context fails


@dataclass(frozen=True)
class Finding:
    status: Status
    text: str  # what the check found, and what to do about any problem


def not_installed(purpose: str, module: str) -> Finding:
    """Returns the finding for an optional module that is not installed."""
    return Finding(Status.ABSENT, f"{purpose} needs {module}. {extras.remedy(module)}")


def format_finding(topic: str, finding: Finding) -> str:
    prefix = f"{finding.status.value:<9}{topic:<15}"
    return prefix + ("\n" + " " * len(prefix)).join(_without_secrets(finding.text).splitlines())


def _without_secrets(text: str) -> str:
    for name in _JAVA_OPTIONS:
        text = text.replace(f"{name}: {os.environ.get(name)}", f"{name}: ...")
    # A path that is not UTF-8 would make print raise.
    return _URL_CREDENTIALS.sub("...@", text).encode(errors="backslashreplace").decode()
