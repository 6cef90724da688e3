"""Shortens tracebacks to the frames of the user's own code.

`short_tracebacks` does so for an error that leaves one of orca's public functions, and `describe`
for an error that has to travel to the driver as text. Both choose frames with `_frames_to_show`.

Nothing is lost. The error's attribute `full_traceback` has the whole text, and with
`ORCA_FULL_TRACEBACK=1` in the driver's environment no frame is hidden.
"""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import re
import sys
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import TracebackType
from typing import Any, NamedTuple, TypeVar, cast

from ray_context import legacy_keras

_T = TypeVar("_T")

_HINT = "Frames of orca and other libraries are hidden. Set ORCA_FULL_TRACEBACK=1 to see them."

_PACKAGES = ("orca", "learn", "ray_context")
_OWN_FOLDERS = tuple(
    os.path.join(os.path.dirname(os.path.dirname(__file__)), name, "") for name in _PACKAGES
)
_LIBRARY_FILE = re.compile(
    r"/lib(64)?/python3[^/]*/|/(site|dist)-packages/|/(pyspark|py4j)/|^<frozen |\.(pyx|pxi)$"
)
# An installed package other than the frameworks. It may be the user's own, or hold their model.
_OTHER_PACKAGE_FILE = re.compile(
    r"-packages/(?!(torch|torchmetrics|tensorflow|keras|tf_keras|horovod|ray|pyspark|py4j"
    r"|numpy|pandas|pyarrow)/)"
)
# Python raises this TypeError in the caller's frame, though the function that was called is wrong.
_WRONG_SIGNATURE = re.compile(r"\S+\(\) (takes|missing|got) ")

# TensorFlow, Keras, torch's DataLoader and Spark quote frames in the messages of their errors.
_QUOTED_FRAME = re.compile(
    r'^( +)File "(.+)", line (\d+), in (\S+).*\n?(?:\1 +(?!File ")\S.*\n?)*', re.MULTILINE
)
_KERAS_LAYER = re.compile(r"Exception encountered when calling (.+)\.$", re.MULTILINE)
_GRAPH_NODE = re.compile(r"^\s*\[\[\{\{node (\S+)\}\}\]\].*", re.MULTILINE)
_TEXT_AROUND_FRAMES = re.compile(
    r"^.*(\(most recent call last\)|in user code|Graph execution error):$"
    r"|^ *(Call a|A)rguments received by .*(\n.*\S.*)*|\x1b\[\d+m",
    re.MULTILINE,
)
_FRAME_LINE = re.compile(r'^  File "(.+)", line (\d+), in (.*)$(\n    .*)?', re.MULTILINE)


class _Frame(NamedTuple):
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class ErrorText:
    """An exception as text, in a short and in a full form."""

    summary: str  # its type, message and notes
    frames: str  # the frames to show, and any earlier exceptions in the user's code
    full: str  # what Python would print

    def details(self) -> str:
        """Returns what to show below the summary. Call it on the driver."""
        return _with_source(self.full if _wants_full_traceback() else self.frames)

    def attach_to(self, error: BaseException) -> None:
        """Stores this text on an error that has lost its frames, for users and for `describe`."""
        vars(error).update(full_traceback=_with_source(self.full), _orca_text=self)


def short_tracebacks(target: _T) -> _T:
    """Decorates a function, or a class's public methods, to hide our frames in their errors."""
    if isinstance(target, type):
        for name, member in list(vars(target).items()):
            is_public = not name.startswith("_") or name in ("__init__", "__getitem__")
            if is_public and isinstance(member, staticmethod | classmethod):
                setattr(target, name, type(member)(short_tracebacks(member.__func__)))
            elif is_public and inspect.isfunction(member):
                setattr(target, name, short_tracebacks(member))
        return target
    function: Any = target

    # A bare `raise` adds no frame, so these wrappers do not appear in the traceback either.
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            _shorten(error)
            raise

    def generate(*args: Any, **kwargs: Any) -> Iterator[Any]:
        try:
            yield from function(*args, **kwargs)
        except Exception as error:
            _shorten(error)
            raise

    wrapper = generate if inspect.isgeneratorfunction(function) else call
    return cast(_T, functools.wraps(function)(wrapper))


def describe(error: BaseException) -> ErrorText:
    """Returns the text of an error, which it leaves unchanged."""
    if known := vars(error).get("_orca_text"):
        # It has left a public function of orca's, and then perhaps the user's code that called it.
        seen = vars(error).get("_orca_frames") or ()
        callers = _format(f for f in _python_frames(error) if _is_users(f) and f not in seen)
        texts = ("\n".join([*callers, text]).rstrip() for text in (known.frames, known.full))
        return ErrorText(known.summary, *map(_with_source, texts))
    full = "".join(traceback.format_exception(error)).rstrip()
    if remote := getattr(error.__cause__, "full_traceback", None):
        full = f"{remote}\n\n{full}"
    if (frames := _frames_to_show(error)) is None:
        return ErrorText(_summary(error), full, full)
    lines = _format(frames)
    for earlier in _earlier_errors(error):
        if frames := [frame for frame in _all_frames(earlier) if _is_users(frame)]:
            lines += [f"It followed from {_summary(earlier)}", *_format(frames)]
    hint = [] if is_deliberate(error) else [_HINT]
    return ErrorText(_summary(error), _with_source("\n".join(lines + hint)), full)


def is_deliberate(error: BaseException) -> bool:
    """Returns whether this is one of orca's own errors, whose message says all that is needed."""
    return isinstance(error, RuntimeError) and type(error).__module__.split(".")[0] in _PACKAGES


def shorten_message(error: BaseException) -> None:
    """Removes the frames that a library has quoted in the error's message."""
    if _quotes_frames(message := _message(error)) and not is_deliberate(error):
        short = _without_frames(message, error)
        error.args = tuple(short if _quotes_frames(each) else each for each in error.args)
        # Some errors keep their message in an attribute.
        vars(error).update(
            (name, short)
            for name, value in list(vars(error).items())
            if name != "full_traceback" and _quotes_frames(value) and value in message
        )


def _shorten(error: Exception) -> None:
    """Hides frames in an error that one of the wrappers has caught, and in its causes."""
    with suppress(Exception):  # An error that cannot be changed is raised as it is.
        error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
        is_first_time = "full_traceback" not in vars(error)
        if is_first_time:
            legacy_keras.add_hint(error)
            describe(error).attach_to(error)
            vars(error)["_orca_frames"] = _frames_to_show(error)
        # Public functions call each other. Only the innermost sees all frames, so its choice holds.
        frames = vars(error).get("_orca_frames", [])
        if frames is None or _wants_full_traceback():
            return
        for earlier in _earlier_errors(error):
            if any(map(_is_own, _python_frames(earlier))):
                _keep_users_frames(earlier)
        hides_frames = frames != _all_frames(error)
        quoted = [frame for frame in frames if frame not in _python_frames(error)]
        _keep_users_frames(error, also=frames)
        if is_first_time and hides_frames and not is_deliberate(error):
            shorten_message(error)
            error.add_note(_with_source("\n".join([*_format(quoted), _HINT])))


def _frames_to_show(error: BaseException) -> list[_Frame] | None:
    """Returns the frames that explain an error, or None if none may be hidden."""
    if isinstance(error, BaseExceptionGroup):
        return None
    frames = _all_frames(error)
    shown = list(filter(_is_users, frames))
    last = max((i for i, f in enumerate(frames) if _is_users(f) or _is_own(f)), default=None)
    if last is not None and _is_own(frames[last]) and not is_deliberate(error):
        in_libraries = frames[last + 1 :]
        if not (in_libraries or _WRONG_SIGNATURE.match(_message(error))):
            return None  # Orca's own code has failed, which may be a bug of ours.
        # Orca called a library, as for a model made of stock layers. Show both ends of that call.
        in_packages = [frame for frame in in_libraries if _OTHER_PACKAGE_FILE.search(frame.file)]
        shown += [frames[last], *(in_packages[-2:] or in_libraries[-1:])]
    return list(dict.fromkeys(shown))


def _is_own(frame: _Frame) -> bool:
    return frame.file.startswith(_OWN_FOLDERS)


def _is_users(frame: _Frame) -> bool:
    return not (_is_own(frame) or _LIBRARY_FILE.search(frame.file))


def _python_frames(error: BaseException) -> list[_Frame]:
    return [
        _Frame(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]


def _all_frames(error: BaseException) -> list[_Frame]:
    """Returns the frames of the traceback, and then those that are quoted in the message."""
    message = "" if is_deliberate(error) else _message(error)
    quoted = _QUOTED_FRAME.findall(message)
    # When Keras replaces an error with one that names the layer, it may drop the quoted frames.
    replaced = error.__context__ if _KERAS_LAYER.search(message) else None
    while replaced is not None and not quoted:
        quoted, replaced = _QUOTED_FRAME.findall(_message(replaced)), replaced.__context__
    frames = _python_frames(error) + [_Frame(file, int(n), name) for _, file, n, name in quoted]
    # AutoGraph runs a temporary copy of the user's function, and quotes the lines of the original.
    return [frame for frame in frames if "__autograph_generated_" not in frame.file]


def _keep_users_frames(error: BaseException, also: Collection[_Frame] = ()) -> None:
    """Rebuilds the error's traceback with only the user's frames, and those in `also`."""
    entries, entry = [], error.__traceback__
    for frame in _python_frames(error):
        assert entry is not None
        if _is_users(frame) or frame in also:
            entries.append(entry)
        entry = entry.tb_next
    rebuilt = None
    for kept in reversed(entries):
        rebuilt = TracebackType(rebuilt, kept.tb_frame, kept.tb_lasti, kept.tb_lineno)
    error.with_traceback(rebuilt)


def _earlier_errors(error: BaseException) -> list[BaseException]:
    """Returns the chained exceptions that Python would print above this one, the latest first."""
    chain = [error]
    while True:
        last = chain[-1]
        earlier = last.__cause__ if last.__suppress_context__ else last.__context__
        if earlier is None or any(earlier is seen for seen in chain):
            return chain[1:]
        chain.append(earlier)


def _message(error: BaseException) -> str:
    with suppress(Exception):  # The user's __str__ may raise.
        # A KeyError would show the repr of its argument, in which line breaks are escaped.
        return str(error.args[0] if type(error) is KeyError else error)
    return ""


def _summary(error: BaseException) -> str:
    if is_deliberate(error) or not _quotes_frames(message := _message(error)):
        return "".join(traceback.format_exception_only(error)).strip()
    first_line = f"{type(error).__name__}: {_without_frames(message, error)}"
    return "\n".join([first_line, *getattr(error, "__notes__", ())])


def _quotes_frames(text: object) -> bool:
    return isinstance(text, str) and bool(_QUOTED_FRAME.search(text) or _KERAS_LAYER.search(text))


def _without_frames(message: str, error: BaseException) -> str:
    """Returns a message without its quoted frames, and without the text that introduces them."""
    layers = _KERAS_LAYER.findall(message) or _GRAPH_NODE.findall(message)
    for pattern in (_QUOTED_FRAME, _TEXT_AROUND_FRAMES, _KERAS_LAYER, _GRAPH_NODE):
        message = pattern.sub("", message)
    own_type = f"{type(error).__name__}:"
    lines = (line.strip().removeprefix(own_type).strip() for line in message.splitlines())
    text = "\n".join(dict.fromkeys(filter(None, lines)))
    return f"{text} (in {layers[-1]})" if layers else text


def _format(frames: Iterable[_Frame]) -> list[str]:
    return [f'  File "{frame.file}", line {frame.line}, in {frame.function}' for frame in frames]


def _with_source(text: str) -> str:
    """Adds the missing source lines, and names notebook cells. Only the driver knows the cells."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    name_of_cell = getattr(getattr(shell, "compile", None), "format_code_name", lambda file: None)

    def complete(match: re.Match[str]) -> str:
        file, number, function, source = match.groups()
        if source is None and (line := linecache.getline(file, int(number)).strip()):
            source = f"\n    {line}"
        place = " ".join(name_of_cell(file) or ("File", f'"{file}"'))
        return f"  {place}, line {number}, in {function}{source or ''}"

    return _FRAME_LINE.sub(complete, text)


def _wants_full_traceback() -> bool:
    return os.environ.get("ORCA_FULL_TRACEBACK", "0") not in ("", "0")
