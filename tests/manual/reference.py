"""Draws docs/api.md from the docstrings: `python -m tests.manual.reference`."""

import functools
import importlib
import inspect
import re
import textwrap
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from pyspark.ml.param import Param

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/api.md"
COMMAND = "python -m tests.manual.reference"
PACKAGES = ("orca", "learn", "ray_context")

_HEAD = f"""\
# API reference

<!-- Drawn from the docstrings by `{COMMAND}`. Edit those, not this. -->

Every public name under its shortest import path, but for the
[older spellings](porting.md#older-spellings) and the getters and setters of
[Params](spark-ml.md#params). A subclass lists only the members that it adds."""
# Users get these from a call, so their constructors are no part of the interface.
_HANDED_OUT = (
    "AutoEstimator",
    "Blocks",
    "Checkpoint",
    "Dataset",
    "DatasetShard",
    "Estimator",
    "KerasModel",
    "TorchModel",
    "TrainingOperator",
)
_PROPERTIES = (property, functools.cached_property)


@dataclass(frozen=True)
class Entry:
    module: str
    name: str  # "Class.method" for a member
    usage: str
    doc: str | None

    @property
    def path(self):
        return f"{self.module}.{self.name}"


def is_ours(value):
    return str(getattr(value, "__module__", "")).partition(".")[0] in PACKAGES


def entries():
    exported = list(_exported())
    listed = {value for _, _, value in exported if inspect.isclass(value)}
    found, homes = [], {}
    for module, name, value in exported:
        home, first_name = homes.setdefault(id(value), (module, name))
        if not callable(value):
            found.append(Entry(module, name, f"{name} = {_shown(value)}", None))
        elif first_name != name:
            found.append(Entry(module, name, f"{name} = {first_name}", "Another name for it."))
        elif home == module and inspect.isclass(value):
            found.append(Entry(module, name, _class_usage(name, value, listed), _class_doc(value)))
            found.extend(_members(module, name, value, listed))
        elif home == module:
            found.append(Entry(module, name, _usage(name, value), inspect.getdoc(value)))
    return sorted(found, key=lambda entry: entry.module)


def _exported():
    """All that an `__all__` lists in a module with no underscore in its path, shortest first."""
    modules = []
    for file in (ROOT / "orca").rglob("*.py"):
        parts = file.relative_to(ROOT).with_suffix("").parts
        parts = [part for part in parts if part != "__init__"]
        is_private = any(part.startswith("_") for part in parts)
        if not is_private and re.search(r"^__all__\b", file.read_text(), re.MULTILINE):
            modules.append(".".join(parts))
    for module in sorted(modules, key=lambda name: (name.count("."), name)):
        loaded = importlib.import_module(module)
        values = [(module, name, getattr(loaded, name)) for name in loaded.__all__]
        yield from sorted(values, key=lambda v: getattr(v[2], "__name__", v[1]) != v[1])


def _members(module, name, cls, listed):
    """Its own, and those of its bases that have no entry to themselves."""
    bases = [base for base in cls.__mro__[1:] if base in listed]
    seen = {member for base in bases for member in dir(base)}
    for owner in filter(is_ours, cls.__mro__):
        for member, raw in vars(owner).items():
            is_method = inspect.isfunction(getattr(raw, "__func__", raw))
            if member.startswith("_") or member in seen or _is_of_a_param(cls, member):
                continue
            seen.add(member)
            if isinstance(raw, _PROPERTIES):
                yield Entry(module, f"{name}.{member}", member, inspect.getdoc(raw))
            elif is_method and member != "from_mmcv":  # which only refuses
                method = getattr(cls, member)
                usage = _usage(member, method, is_unbound=inspect.isfunction(raw))
                yield Entry(module, f"{name}.{member}", usage, inspect.getdoc(method))


def _is_of_a_param(cls, member):
    found = re.fullmatch(r"[gs]et([A-Z])(.*)", member)
    return found and isinstance(getattr(cls, found[1].lower() + found[2], None), Param)


def _class_doc(cls):
    """Its own: not its base's, nor the signature that a dataclass has for want of one."""
    doc = vars(cls).get("__doc__")
    if not doc or doc.startswith(f"{cls.__name__}("):
        return None
    of_init = getattr(vars(cls).get("__init__"), "__doc__", None)
    return "\n\n".join(inspect.cleandoc(text) for text in (doc, of_init) if text)


def _class_usage(name, cls, listed):
    base = next((base.__name__ for base in cls.__mro__[1:] if base in listed), None)
    is_called = is_ours(cls.__init__) and name not in _HANDED_OUT
    usage = _usage(name, cls.__init__, is_unbound=True) if is_called else name
    return f"class {usage}" + (f"  # extends {base}" if base else "")


def _usage(name, function, is_unbound=False):
    """Without annotations, which are mostly `Any`, and print differently by Python version."""
    parameters = [*inspect.signature(function).parameters.values()][is_unbound:]
    words = []
    for parameter in parameters:
        if parameter.kind is parameter.KEYWORD_ONLY and not any(w[0] == "*" for w in words):
            words.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = "" if parameter.default is parameter.empty else f"={_shown(parameter.default)}"
        words.append(f"{stars}{parameter.name}{default}")
    return f"{name}({', '.join(words)})"


def _shown(value):
    text = repr(value)
    return "..." if text.startswith("<") else text.replace("'", '"')


def _markdown(doc):
    """Turns a section such as `Args:` into a list."""
    doc = re.sub(r"\bdocs/([\w-]+\.md)", r"[\1](\1)", doc)
    doc = re.sub(r"`[^`]*`|<", lambda found: "&lt;" if found[0] == "<" else found[0], doc)
    paragraphs = []
    for paragraph in doc.split("\n\n"):
        title, _, body = paragraph.partition("\n")
        if title in ("Args:", "Attributes:", "Raises:"):
            items = textwrap.dedent(body)
            paragraph = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", items, flags=re.MULTILINE)
            paragraph = re.sub(r"\n +", " ", paragraph)
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def _section(entry):
    is_member = "." in entry.name
    if is_member and len(entry.usage) < 70 and "\n" not in (entry.doc or ""):
        return f"- `{entry.usage}`" + (f": {_markdown(entry.doc)}" if entry.doc else "")
    usage = textwrap.fill(entry.usage, 96, subsequent_indent="    ", break_on_hyphens=False)
    parts = [f"{'####' if is_member else '###'} `{entry.name}`", f"```text\n{usage}\n```"]
    return "\n\n".join([*parts, _markdown(entry.doc)] if entry.doc else parts)


def _sections(entries):
    """A class's short members come first, as one list, so that they fall under its heading."""
    for _, family in groupby(entries, lambda entry: entry.name.partition(".")[0]):
        head, *members = map(_section, family)
        yield head
        if short := [text for text in members if text.startswith("-")]:
            yield "Members:\n\n" + "\n".join(short)
        yield from (text for text in members if not text.startswith("-"))


def page():
    modules = {name: list(own) for name, own in groupby(entries(), lambda entry: entry.module)}
    links = [f"- [`{name}`](#{name.replace('.', '')})" for name in modules]
    parts = [_HEAD, "\n".join(links)]
    for name, own in modules.items():
        summary = inspect.getdoc(importlib.import_module(name))
        parts += [f"## `{name}`", _markdown(summary), *_sections(own)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
