import re
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.models import save_text_model

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def pictures(cells):
    return [sum("image/png" in output.get("data", {}) for output in cell.outputs) for cell in cells]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_saved_as_it_ran_from_top_to_bottom(path):
    cells = code_cells(nbformat.read(path, 4))
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any(pictures(cells))
    assert not re.search(r'"stderr"|site-packages|"output_type": "error"', path.read_text(encoding="utf-8"))


@pytest.mark.extended
def test_the_notebooks_run_on_a_tiny_model(tmp_path, monkeypatch):
    """They share a kernel, whose imports take longer than they do, and it forgets its names between them."""
    folder = tmp_path / "notebooks"
    folder.mkdir()
    shutil.copy(ROOT / "run.py", tmp_path)
    (folder / "lines.txt").write_text("one two\nthree\n")
    model = str(save_text_model(tmp_path / "model"))
    small = f"model = draft = {model!r}; source = references = 'lines.txt'; prompts, tokens = 2, 3"
    whole, saved = nbformat.v4.new_notebook(), []
    for path in NOTEBOOKS:
        cells = code_cells(nbformat.read(path, 4))
        (parameters,) = (cell for cell in cells if "parameters" in cell.metadata.get("tags", []))
        parameters.source = f"%reset -f\n{parameters.source}\n{small}"
        for cell in cells:  # IPython only prints that a script failed
            cell.source = cell.source.replace("%%capture log\n", "")
        whole.cells += cells
        saved += pictures(cells)

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    NotebookClient(whole, timeout=600, resources={"metadata": {"path": folder}}).execute()
    assert [output for cell in whole.cells for output in cell.outputs if output.output_type == "error"] == []
    assert pictures(whole.cells) == saved
    named = set(re.findall(r"output_dir=([\w/]+)", "\n".join(cell.source for cell in whole.cells)))
    assert {name for name in named if any((folder / name).rglob("metrics.json"))} == named != set()
