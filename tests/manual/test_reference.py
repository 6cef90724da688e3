"""Every public name appears once in the reference, and has a docstring for it to show."""

import re
from collections import Counter
from functools import cache

import griffe
import pytest

from tests.manual.pages import PAGES, ROOT, prose

# One sentence describes all of these, because they mirror the classes of orca.learn.metrics.
ACCUMULATORS = "orca.learn.pytorch.pytorch_metrics"


@cache
def orca():
    """Reads the source as mkdocstrings does, without importing it."""
    loader = griffe.GriffeLoader(search_paths=[ROOT], allow_inspection=False)
    return [loader.load(package) for package in ("learn", "ray_context", "orca")][-1]


def exported(module):
    return [module[str(name)] for name in module.exports or ()]


def public_objects(module):
    """Yields what `__all__` lists in the module and in its public submodules."""
    for member in exported(module):
        if not (module.path == ACCUMULATORS and member.is_attribute):
            yield member
    for name, member in module.members.items():
        if not member.is_alias and member.is_module and not name.startswith("_"):
            yield from public_objects(member)


def shown_objects():
    for page in PAGES:
        for path in re.findall(r"^::: orca\.(\S+)", prose(page), re.MULTILINE):
            target = orca()[path]
            yield from exported(target) if target.is_module else [target]


def test_each_public_name_is_shown_once():
    public = {member.canonical_path for member in public_objects(orca())}
    assert "orca.learn.pytorch.estimator.Estimator" in public
    shown = Counter(member.canonical_path for member in shown_objects())
    assert {path: shown[path] for path in public if shown[path] != 1} == {}


def test_each_public_class_and_function_has_a_docstring():
    bare = [each.path for each in shown_objects() if not (each.docstring or each.is_attribute)]
    assert bare == []


@pytest.mark.parametrize(("page", "package"), [("pytorch.md", "pytorch"), ("keras.md", "tf2")])
def test_an_estimators_page_lists_all_its_members(page, package):
    """These pages list the members by hand, to put the most used first."""
    listed = re.search(r" members: \[(.+?)\]", prose(ROOT / "docs/reference" / page), re.DOTALL)
    members = orca()[f"learn.{package}.Estimator"].all_members
    documented = {name for name, each in members.items() if name[0] != "_" and each.docstring}
    assert set(re.findall(r"\w+", listed[1])) == documented
