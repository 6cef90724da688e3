"""Masks the secrets in a `config` before it is shown or sent to an experiment tracker.

A secret is recognized by the name that it is stored under, or by its place in a URL or a header.
"""

from __future__ import annotations

import inspect
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from types import ModuleType
from typing import Any

MASK = "***"

_MAX_DEPTH = 12  # This also ends the descent into a structure that contains itself.

# These three are matched against a name's words, in lower case and joined by underscores.
_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|conn(ection)?_?str"
    r"|(api|access|account|private|encryption|signing)_?key"
    r"|pwd$|(^|_)(auth(_?headers?)?|creds|cookies?|sig|signature|sas)$"
)
# A number under one of these names is a setting, such as max_tokens=512.
_SECRET_TEXT_NAME = re.compile(
    r"tokens?(_|\d|$)|pw$|(?<!by)(?<!com)(?<!low)(?<!high)(?<!band)pass$"
)
# Short text under one of these names is a setting, such as label_key="y".
_KEY_NAME = re.compile(r"(^|_)keys?$")
_MIN_KEY_LENGTH = 16

# A password may hold a slash or an at sign. A user name alone may be a token.
_URL_CREDENTIALS = re.compile(r"(?<=://)([^\s/:]*:(?!\d+/)\S*|[^\s/]*)(?=@)|(?<=:thin:)\S+(?=@)")
# Go's MySQL driver takes an address without a scheme, such as user:password@tcp(host)/name.
_DSN_CREDENTIALS = re.compile(r"(?<![\w.-])[\w.-]+:(?!//)\S*(?=@((tcp[46]?|unix)\(|/))")
_BEARER_TOKEN = re.compile(r"(?<=\bBearer )[\w.~+/=-]+")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY.*", re.DOTALL)
# Matches `name=`, `"name": ` and `--name `.
_ASSIGNMENT = re.compile(r"""(?<![\w.-])(?:([\w.-]+)\\?["']? *[=:] *|--([\w.-]+) +)""")
_ASSIGNED_VALUE = re.compile(
    r"""b?"(\\.|[^"\\])*"|b?'(\\.|[^'\\])*'|\{[^}]*\}|\[[^\]]*\]|\([^)]*\)"""
    r"|(Basic |Bearer |Token )?(?P<unquoted>[^\s;&]*[^\s;&,)}])"
)
# A value without quotes may hold spaces. It ends at a semicolon, or else before the next name.
_FURTHER_WORDS = re.compile(r"[^;\n]*(?=;)|( +(?!-|[\w.-]+ *[=:])[^\s;&]*[^\s;&,)}])*")


class _ObjectText(str):
    """The text of an object. It is shown without quotes, as the object itself would be."""

    def __repr__(self) -> str:
        return str(self)


def redacted(config: Mapping[Any, Any]) -> dict[Any, Any]:
    """Returns a copy with every secret masked, and with text in place of each object."""
    return _redacted(config, (), 0)


def _redacted(value: Any, names: tuple[str, ...], depth: int) -> Any:
    """Masks one value. `names` are the keys that it is stored under, the outermost first."""
    if depth > _MAX_DEPTH:
        return "..."
    if isinstance(value, Mapping):
        return {
            _redacted(key, (), depth + 1): _redacted(member, (*names, name), depth + 1)
            for key, (name, member) in zip(value, _members(value), strict=True)
        }
    if type(value) in (list, tuple, set, frozenset):
        members = _members(value)
        return type(value)(_redacted(each, (*names, name), depth + 1) for name, each in members)
    if _is_secret(names, value):
        return MASK
    if value is None or isinstance(value, numbers.Number):
        return value
    if isinstance(value, str):
        return _redacted_text(value)
    return _ObjectText(_redacted_text(_text_of(value)))


def _text_of(value: Any) -> str:
    """Returns an object's own text, without the secrets that its attributes hold."""
    if callable(value) and hasattr(value, "__qualname__"):
        return value.__qualname__  # A function's own text holds its address, which varies.
    try:
        text = str(value)
    except Exception:
        return type(value).__qualname__
    for secret in sorted(_secrets_in(value, (), 0, set()), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def _secrets_in(value: Any, names: tuple[str, ...], depth: int, seen: set[int]) -> Iterator[str]:
    """Yields each secret that the value holds at any depth, as `str` and as `repr` write it."""
    if isinstance(value, str | bytes | numbers.Number):
        if value and _is_secret(names, value):
            yield str(value)
            if isinstance(value, str | bytes):
                yield repr(value).removeprefix("b")[1:-1]
    elif depth <= _MAX_DEPTH and id(value) not in seen and not isinstance(value, type | ModuleType):
        seen.add(id(value))
        for name, member in _members(value):
            yield from _secrets_in(member, (*names, name), depth + 1, seen)


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    """Yields what a container or an object holds, each with its name, or "" if it has none."""
    if isinstance(value, Mapping):
        for key, member in value.items():
            # Kubernetes and others write a variable as {"name": ..., "value": ...}.
            yield str(value.get("name", key) if key == "value" else key), member
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        yield from zip(value._fields, value, strict=True)
    elif isinstance(value, Sequence | Set) and not isinstance(value, range):
        name = ""
        for member in value:
            yield name, member
            # The first of a pair names the second, and a command's option names the next word.
            is_name = isinstance(member, str) and (len(value) == 2 or member.startswith("-"))
            name = member if is_name and re.fullmatch(r"[\w.-]+", member) else ""
    else:
        yield from getattr(value, "__dict__", {}).items()
        for name, _ in inspect.getmembers(type(value), inspect.ismemberdescriptor):
            if not name.startswith("__"):
                yield name, getattr(value, name, None)


def _is_secret(names: tuple[str, ...], value: Any) -> bool:
    if value is None or isinstance(value, bool):
        return False
    for name in filter(None, names):
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()
        if _SECRET_NAME.search(words):
            return True
        if _SECRET_TEXT_NAME.search(words) and not isinstance(value, numbers.Number):
            return True
        is_long_text = isinstance(value, str | bytes) and len(value) >= _MIN_KEY_LENGTH
        if is_long_text and _KEY_NAME.search(words):
            return True
    return False


def _redacted_text(text: str) -> str:
    for pattern in (_PRIVATE_KEY, _URL_CREDENTIALS, _DSN_CREDENTIALS, _BEARER_TOKEN):
        text = pattern.sub(MASK, text)
    pieces, end = [], 0
    for assignment in _ASSIGNMENT.finditer(text):
        found = assignment.start() >= end and _ASSIGNED_VALUE.match(text, assignment.end())
        if not found:
            continue
        value = float(found[0]) if found[0].isdecimal() else found[0]
        if _is_secret((assignment[1] or assignment[2],), value):
            pieces += [text[end : found.start()], MASK]
            end = found.end()
            if assignment[1] and found["unquoted"] and (more := _FURTHER_WORDS.match(text, end)):
                end = more.end()
    return "".join([*pieces, text[end:]])
