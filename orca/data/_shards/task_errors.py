"""Raises the Python exception of a Spark task on the driver, without Java's stack trace."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from learn import errors

_NAMES = "|".join(name for name in vars(errors) if name.endswith("Error"))
_INPUT_ERROR = re.compile(rf"^(?:learn|orca)\.errors\.({_NAMES}): (.*)$", re.MULTILINE)
_PYTHON_TRACEBACK = re.compile(r"(Traceback \(most recent call last\):\n.*?)\n\tat ", re.DOTALL)


@contextmanager
def reraise_task_errors() -> Iterator[None]:
    """Raises a task's InputError as itself, and shortens the Py4JJavaError of any other."""
    from py4j.protocol import Py4JJavaError

    try:
        yield
    except Py4JJavaError as error:
        message = str(error)
        if match := _INPUT_ERROR.search(message):
            raise getattr(errors, match[1])(match[2]) from None
        if not (match := _PYTHON_TRACEBACK.search(message)):
            raise
        # Programs catch Py4JJavaError, whose `__str__` asks the JVM, so only a subclass is shorter.
        members = {"__module__": Py4JJavaError.__module__, "__str__": lambda self: self.errmsg}
        short = type(Py4JJavaError.__name__, (Py4JJavaError,), members)
        raise short(match[1], error.java_exception) from None
