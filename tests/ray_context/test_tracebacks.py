"""Which frames an error shows. This file plays the user, and `learn.creators` plays orca."""

import dataclasses
import functools
import inspect
import json
import subprocess
import sys
import traceback
from concurrent.futures import Future

import pytest

from learn.creators import create, unwrap_partial
from learn.errors import ArgumentError, DataError
from ray_context.errors import WorkerError
from ray_context.tracebacks import short_tracebacks
from ray_context.workers.messages import ErrorReport

public_create = short_tracebacks(create)


def parse(config):
    return json.loads(config)


def raised(function, *args, **kwargs):
    with pytest.raises(Exception) as caught:
        function(*args, **kwargs)
    return caught.value.with_traceback(caught.value.__traceback__.tb_next)


def functions(error):
    return [frame.name for frame in traceback.extract_tb(error.__traceback__)]


def from_worker(creator, config="{"):
    return ErrorReport.of(raised(create, creator, config=config)).to_error(1)


def test_on_the_driver_only_the_users_frames_are_left():
    error = raised(public_create, parse, config="{")
    assert type(error) is json.JSONDecodeError
    assert functions(error) == ["parse"]
    assert "ORCA_FULL_TRACEBACK=1" in error.__notes__[0]
    assert "in create" in error.full_traceback
    assert "in raw_decode" in error.full_traceback


def test_a_workers_error_has_the_users_frames_in_its_message():
    error = from_worker(parse)
    first, place, source, hint = str(error).splitlines()
    assert first.startswith("The worker of rank 1 raised json.decoder.JSONDecodeError: Expecting")
    assert place == f'  File "{__file__}", line {parse.__code__.co_firstlineno + 1}, in parse'
    assert source == "    return json.loads(config)"
    assert "ORCA_FULL_TRACEBACK=1" in hint
    assert (type(error), error.rank, type(error.__cause__)) == (
        WorkerError,
        1,
        json.JSONDecodeError,
    )
    assert "in raw_decode" in error.full_traceback


def test_the_environment_variable_shows_every_frame(monkeypatch):
    monkeypatch.setenv("ORCA_FULL_TRACEBACK", "1")
    every = ["create", "parse", "loads", "decode", "raw_decode"]
    assert functions(raised(public_create, parse, config="{")) == every
    assert all(f", in {name}\n" in str(from_worker(parse)) for name in every)


def test_an_input_error_has_no_frames_and_no_hint():
    error = raised(public_create, lambda a, b: None, config={})
    assert type(error) is ArgumentError
    assert functions(error) == []
    assert not hasattr(error, "__notes__")
    assert "in count_arguments" in error.full_traceback


def test_a_fault_in_orca_itself_keeps_every_frame(monkeypatch):
    monkeypatch.setattr("learn.creators.functools", None)
    assert functions(raised(public_create, parse, config="{")) == [
        "create",
        "count_arguments",
        "unwrap_partial",
    ]
    message = str(from_worker(lambda config: None))
    assert "in count_arguments" in message
    assert "ORCA_FULL_TRACEBACK" not in message


def test_so_does_a_fault_in_a_function_of_orca_that_the_user_calls(monkeypatch):
    def creator(config):
        monkeypatch.setattr("learn.creators.functools", None)
        unwrap_partial(config)

    assert "in unwrap_partial" in str(from_worker(creator))


def test_without_a_frame_of_the_users_both_ends_of_the_librarys_call_are_shown():
    assert functions(raised(public_create, json.loads, config="{")) == ["create", "raw_decode"]


def test_code_in_an_installed_package_of_the_users_is_shown():
    scope = {"json": json}
    source = "def creator(config):\n    json.loads(config)"
    exec(compile(source, "/env/lib/python3.11/site-packages/models/net.py", "exec"), scope)
    assert 'models/net.py", line 2, in creator' in str(from_worker(scope["creator"]))


def test_an_earlier_exception_in_the_users_code_is_shown():
    def creator(config):
        try:
            parse(config)
        except ValueError as error:
            raise DataError("The rows are bad.") from error

    [note] = from_worker(creator).__cause__.__notes__
    assert "It followed from json.decoder.JSONDecodeError" in note
    assert "return json.loads(config)" in note


def test_frames_that_are_quoted_in_a_message_are_shortened_too():
    def creator(config):
        quoted = "".join(traceback.format_exception(raised(create, parse, config=config)))
        raise RuntimeError(f"Caught an error in process 0.\nOriginal {quoted}")

    error = from_worker(creator)
    assert "return json.loads(config)" in str(error)
    assert "raw_decode" not in str(error)
    assert str(error.__cause__).splitlines()[0] == "Caught an error in process 0."
    assert len(str(error.__cause__).splitlines()) == 2
    assert "raw_decode" in error.full_traceback


def test_a_public_function_that_calls_another_hides_its_frames_too():
    # The user's frame is only in the message, as it is in the errors of Spark's tasks.
    failed = Future()
    failed.set_exception(RuntimeError("".join(traceback.format_exception(raised(parse, "{")))))
    error = raised(public_create, functools.partial(public_create, failed.result))
    assert functions(error) == []
    [note] = error.__notes__
    assert "return json.loads(config)" in note


def test_a_workers_code_that_misuses_a_public_function_is_shown():
    def creator(config):
        public_create(lambda missing: None)

    [note] = from_worker(creator).__cause__.__notes__
    assert note.splitlines()[-1] == "    public_create(lambda missing: None)"


def test_endless_recursion_is_one_frame():
    def creator(config):
        return creator(config)

    assert str(from_worker(creator)).count(", in creator") == 1


def test_an_exception_that_resists_is_raised_all_the_same():
    @dataclasses.dataclass(frozen=True)
    class Stubborn(Exception):
        code: int

        def __str__(self):
            raise ValueError

    def creator(config):
        raise Stubborn(7)

    assert raised(public_create, creator, config={}).code == 7
    assert "raise Stubborn(7)" in str(from_worker(creator))


def test_a_class_keeps_its_signatures_and_its_generators():
    @short_tracebacks
    class Public:
        make = staticmethod(create)

        def rows(self):
            yield 1
            create(parse, config="{")

    assert inspect.signature(Public().make) == inspect.signature(create)
    assert functions(raised(Public.make, parse, config="{")) == ["parse"]
    assert next(rows := Public().rows()) == 1
    assert functions(raised(next, rows)) == ["rows", "parse"]


def test_a_script_prints_only_its_own_call_and_the_message(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import orca\norca.init_orca_context('nowhere')\n")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    lines = [line for line in done.stderr.splitlines() if line.strip(" ~^")]
    assert lines[:3] == [
        "Traceback (most recent call last):",
        f'  File "{script}", line 2, in <module>',
        "    orca.init_orca_context('nowhere')",
    ]
    [message] = lines[3:]
    assert "ContextError" in message
