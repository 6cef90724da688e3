"""Checks the notebooks as they are committed, without running them."""

import nbformat
import pytest
from nbformat import v4

from tests.notebooks import outputs, test_runs

PATHS = sorted(outputs.FOLDER.glob("*.ipynb"))


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_it_has_the_clean_outputs_of_one_run_from_top_to_bottom(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert outputs.blemishes(notebook) == []
    assert outputs.plots(outputs.outputs(notebook)) >= 2
    bars = outputs.bars(outputs.outputs(notebook))
    assert bars
    assert all(", took " in bar for bar in bars)
    assert "# On a cluster: init_orca_context(" in code[0].source


def test_each_has_a_test_that_runs_it_and_a_line_in_the_manual():
    manual = (outputs.FOLDER.parent / "docs" / "index.md").read_text()
    assert PATHS
    for path in PATHS:
        assert hasattr(test_runs, f"test_{path.stem.replace('-', '_')}")
        assert f"../notebooks/{path.name}" in manual


@pytest.mark.parametrize(
    "output",
    [
        v4.new_output("stream", name="stdout", text="saved to /home/someone/model.pt"),
        v4.new_output("stream", name="stdout", text="10%\r20%"),
        v4.new_output("stream", name="stderr", text="Setting default log level"),
        v4.new_output("execute_result", {"text/html": "<td>'/tmp/ray'</td>"}),
        v4.new_output("display_data", {"application/vnd.jupyter.widget-view+json": {}}),
        v4.new_output("error", ename="ValueError", evalue="", traceback=[]),
    ],
)
def test_a_blemish_is_found(output):
    assert outputs.blemishes(v4.new_notebook(cells=[v4.new_code_cell(outputs=[output])]))
