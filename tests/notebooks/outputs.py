"""Reads a notebook's outputs, and says what should not be in one that is committed."""

import re
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "notebooks"

_PATH = re.compile(
    r"(?<![\w.:/<])/(home|root|tmp|usr|var|opt|mnt|work|Users)/|site-packages|\.py:\d"
)
_NOISE = re.compile(r"\r|\x1b|\b(INFO|WARN|WARNING|ERROR)\b|Warning: |\(\w+ pid=\d+")
# What the notebook that kills a worker is meant to show.
_RESTART = re.compile(r"^(WARNING:orca:)?Restart 1 of at most 3\. .*\n", re.MULTILINE)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def texts(output):
    forms = output.get("data", {"text/plain": output.get("text", "")})
    return [text for kind, text in forms.items() if kind.startswith("text/")]


def bars(given):
    """The plain text of each bar among these outputs."""
    drawn = (output["data"] for output in given if "data" in output)
    return [forms["text/plain"] for forms in drawn if "<progress" in forms.get("text/html", "")]


def plots(given):
    return sum("image/png" in output.get("data", {}) for output in given)


def printed(given, stream="stdout"):
    return "".join(output["text"] for output in given if output.get("name") == stream).splitlines()


def blemishes(notebook):
    given = outputs(notebook)
    found = [f"{o.ename}: {o.evalue}" for o in given if o.output_type == "error"]
    for output in given:
        for text in filter(None, (_RESTART.sub("", text) for text in texts(output))):
            if output.get("name") == "stderr" or _PATH.search(text) or _NOISE.search(text):
                found.append(text)
    # A static viewer cannot show a widget.
    return found + [kind for o in given for kind in o.get("data", {}) if "widget" in kind]
