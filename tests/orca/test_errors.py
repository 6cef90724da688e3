"""The errors have their public names in tracebacks, in pickles and in Spark's messages."""

import pickle
import traceback
from types import SimpleNamespace

import pytest
from py4j.protocol import Py4JJavaError

from orca import errors
from orca.data._shards.task_errors import reraise_task_errors
from ray_context.tracebacks import is_deliberate


@pytest.mark.parametrize("name", errors.__all__)
def test_an_error_prints_and_pickles_under_its_public_name(name):
    error = getattr(errors, name)("why")
    assert traceback.format_exception_only(error) == [f"orca.errors.{name}: why\n"]
    assert type(pickle.loads(pickle.dumps(error))) is type(error)
    assert is_deliberate(error)


class TaskError(Py4JJavaError):
    def __str__(self):
        return self.errmsg


@pytest.mark.parametrize(
    ("raised", "expected"), [(errors.DataError, errors.DataError), (errors.ContextError, TaskError)]
)
def test_only_an_input_error_of_a_spark_task_is_raised_as_itself(raised, expected):
    [line] = traceback.format_exception_only(raised("why"))
    with pytest.raises(expected, match="why"), reraise_task_errors():
        raise TaskError(line, SimpleNamespace(_target_id="o1"))
