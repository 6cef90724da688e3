"""The table that a notebook shows for a context."""

from orca import OrcaContext
from ray_context.context import RayContext
from ray_context.summary_table import SummaryTable
from tests import summary_tables
from tests.summary_tables import MARKUP, Table, shown

context = summary_tables.context


def test_the_context_shows_its_size_before_anything_has_started(context):
    for thing in (context, OrcaContext):
        table, text = shown(thing)
        assert table.rows == {
            "runtime": "spark",
            "Spark": "not started",
            "Ray": "not started",
            "nodes": "1",
            "cores": "4",
            "running": "0 workers",
        }
        assert text == repr(context)
        assert "cores: 4" in text
    context.cluster.close()
    assert shown(context)[0].rows == {"state": "stopped"}
    assert shown(OrcaContext)[0].rows == {"state": "none is active"}


def test_showing_a_context_does_not_connect_to_its_address(context):
    assert "cores" not in shown(RayContext("ray", address="127.0.0.1:1"))[0].rows


def test_only_web_addresses_become_links():
    links = {"a": 'http://host/"><b>', "b": "javascript:alert(1)"}
    table = Table(SummaryTable(MARKUP, {}, links).html())
    assert (table.links, table.rows, table.texts[0]) == ([links["a"]], links, MARKUP)
