"""Reads the table that a notebook shows for an object, in a context that starts nothing."""

from html.parser import HTMLParser

import psutil
import pytest
import ray
from IPython.core.formatters import DisplayFormatter

from ray_context.cluster import Cluster
from ray_context.context import RayContext

MARKUP = '<script>alert("&")</script>'


class Table(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(html)
        self.rows = dict(zip(self.texts[1::2], self.texts[2::2], strict=True))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name == "href"]

    def handle_data(self, text):
        self.texts.append(text)


def shown(thing):
    forms, _ = DisplayFormatter().format(thing)
    return Table(forms["text/html"]), forms["text/plain"]


@pytest.fixture
def context(monkeypatch):
    """A context of four cores. It checks afterwards that the test started no Spark or Ray."""
    monkeypatch.setattr(Cluster, "active", None)
    before = psutil.Process().children()
    yield RayContext("spark", cores=4)
    assert set(psutil.Process().children()) <= set(before)
    assert not ray.is_initialized()
