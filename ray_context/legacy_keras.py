"""Tells a program that was written for Keras 2 how to run, when it fails under Keras 3.

TensorFlow programs for BigDL Orca use Keras 2, but `tf.keras` is now Keras 3 unless the variable
`TF_USE_LEGACY_KERAS` is set. This module recognises the resulting errors by their text, and never
imports Keras.
"""

import atexit
import os
import re
import sys
import traceback
from contextlib import suppress

_VARIABLE = "TF_USE_LEGACY_KERAS"
_HINT = (
    "If this program was written for Keras 2, as those for BigDL Orca were, set "
    f"{_VARIABLE}=1 in its environment before TensorFlow is imported, and take Keras from "
    "`tensorflow.keras` in place of `keras`."
)
_RATE_HINT = " Also write `learning_rate=` in place of `lr=`, which Keras 2 now ignores."

# Each pattern is searched in "<type>: <message> (in <the function that raised it>)".
_ERRORS = (
    # Modules, classes and attributes that Keras 3 no longer has.
    r"^(Attribute|Import|ModuleNotFound)Error: .*'(tensorflow\.)?keras[.']",
    r"'\w*(Ada|SGD|RMSprop|Ftrl|Nadam|Optimizer)\w*' .* attribute '(lr|minimize|get_updates)'",
    r"no attribute '(get_shape|as_list|base_dtype|reset_states|(in|out)put_shape)'",
    r"no attribute '(fit|evaluate|predict)_generator'",
    r"^NotImplementedError: .*add_(loss|metric)\b",
    r"^AttributeError: .*\(in [gs]et_value\)$",
    # Arguments that it no longer takes.
    r"Argument\(s\) not recognized|Unrecognized keyword arguments passed to",
    r"unexpected keyword argument '(period|sample_weight_mode|experimental_run_tf_function)'",
    r"Could not interpret optimizer identifier: <|Expected `metrics` argument to be a list",
    r"Cannot convert '\d+' to a shape|Received: (reduction=auto|add_weight)|contain character `/`",
    r"A KerasTensor cannot be used as input to a TensorFlow function",
    # File formats that it no longer reads or writes.
    r"Invalid filepath extension|must end in `\.(keras|weights\.h5)`",
    r"Keras 3 only supports|deprecated in Keras 3|SavedModel folder of a tf_keras model",
)


def chosen_variables() -> dict[str, str]:
    """Returns the variables that give another process the same Keras as this one."""
    return {_VARIABLE: os.environ[_VARIABLE]} if _VARIABLE in os.environ else {}


def add_hint(error: BaseException) -> None:
    """Adds the advice as a note, if Keras 3 raises such an error for a program of Keras 2."""
    with suppress(Exception):  # The user's exception may refuse a note, or its __str__ may raise.
        if hint := _hint_for(error):
            error.add_note(hint)


def _hint_for(error: BaseException) -> str | None:
    if "keras" not in sys.modules and "tensorflow" not in sys.modules:
        return None
    if _VARIABLE in "".join(traceback.format_exception_only(error)):
        return None
    functions = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    text = f"{type(error).__name__}: {error} (in {''.join(functions[-1:])})"
    if not any(re.search(pattern, text, re.DOTALL) for pattern in _ERRORS):
        return None
    return _HINT + (_RATE_HINT if "'lr':" in text else "")


def _print_hint(error: BaseException | None) -> None:
    """Prints the advice below an error that was raised outside any call of orca."""
    with suppress(Exception):
        if error is not None and (hint := _hint_for(error)):
            print(hint, file=sys.stderr)


# Python keeps an uncaught exception in sys.last_value. Reading it at exit leaves sys.excepthook to
# Ray and to the user.
atexit.register(lambda: _print_hint(getattr(sys, "last_value", None)))
if shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
    shell.events.register("post_run_cell", lambda cell: _print_hint(cell and cell.error_in_exec))
