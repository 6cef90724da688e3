"""The Python blocks. docs/snippets.md has the rules, and the names that a page may assume."""

import contextlib
import re

import pytest

from orca import OrcaContext, stop_orca_context
from orca.errors import ContextError
from tests.manual.binding import bound_calls
from tests.manual.pages import PAGES, ROOT, all_blocks, blocks, name

pytestmark = pytest.mark.manual

[PRELUDE] = blocks(ROOT / "docs/snippets.md")
SHARED_START = 'init_orca_context(cluster_mode="local", cores=2)'


def runnable(page):
    return [block for block in blocks(page) if block.language == "python" and not block.reason]


def starts(page):
    return {call for b in runnable(page) for call in re.findall(r"init_orca_context\(.*\)", b.code)}


def needs_its_own_context(page):
    return bool(starts(page) - {SHARED_START})


def turn(page):
    """Orders the pages: the README starts the shared context, and pages that stop it run last."""
    stops = any("stop_orca_context()" in block.code for block in runnable(page))
    return not needs_its_own_context(page), stops


RUNNABLE = sorted(filter(runnable, PAGES), key=turn)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Makes one folder for all pages, since Spark's JVM keeps its first working directory."""
    with contextlib.chdir(tmp_path_factory.mktemp("manual")):
        yield
        stop_orca_context()


@pytest.mark.parametrize("page", RUNNABLE, ids=name)
def test_the_page_runs(page, folder, monkeypatch):
    monkeypatch.setattr(OrcaContext, "trust_saved_code", False)  # a page may set it
    names = {"__name__": "__main__"}  # so that what it defines is pickled by value
    with contextlib.ExitStack() as stack:
        if needs_its_own_context(page):
            stop_orca_context()
            stack.callback(stop_orca_context)
        for block in runnable(page) if starts(page) else [PRELUDE, *runnable(page)]:
            exec(compile(block.placed, block.page, "exec"), names)


def assumed():
    names = {}
    bound_calls(PRELUDE.code, names)
    return names


@pytest.mark.parametrize("block", [b for b in all_blocks("python") if b.reason], ids=str)
def test_a_block_that_cannot_run_here_calls_orca_rightly(block):
    compile(block.placed, block.page, "exec")
    names = assumed()
    for earlier in blocks(block.page):
        if earlier.language == "python" and earlier.line < block.line:
            bound_calls(earlier.placed, names)
    assert bound_calls(block.placed, names) > 0


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("Estimator.from_torch(modle=1)", TypeError),
        ("mine = Estimator.from_torch()\nmine.fit(df, epoch=1)", TypeError),
        ("est.save()", TypeError),
        ("est.store('a')", AttributeError),
        ("init_orca_context('yarn', hadoop_config='a')", TypeError),
        ("init_orca_context(cluster_mode='nonsense')", ContextError),
        ("from orca import init_context", ImportError),
    ],
)
def test_a_wrong_call_is_found(code, error):
    with pytest.raises(error):
        bound_calls(code, assumed())
