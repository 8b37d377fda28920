import functools
import re
from pathlib import Path

import pytest

nbformat = pytest.importorskip("nbformat")
nbclient = pytest.importorskip("nbclient")

ROOT = Path(__file__).resolve().parents[2]
# For each %%probe cell in turn, the codes of its errors and warnings.
WALK_THROUGHS = {
    "1_shared_encoder": [["graph-freed"], []],
    "2_through_a_classifier": [["unexpected-flow"], []],
    "3_steps_between_backwards": [["inplace-modified"], []],
    "4_relativistic_gan": [["graph-freed"], []],
    "5_two_optimizers": [["inplace-modified"], [], []],
    "6_a_model_that_does_not_learn": [["zero-gradient"], [], []],
}
SPOILED = "x = torch.ones(2, requires_grad=True)\ny = x.exp()\ny += 1\ny.sum().backward()"


def execute(notebook, **options):
    nbclient.NotebookClient(notebook, timeout=120, resources={"metadata": {"path": ROOT}}, **options).execute()
    return notebook.cells


def shown(cell, kind="text/plain"):
    return "".join(output.get("data", {}).get(kind, "") for output in cell.outputs)


def traceback(cell):
    lines = [line for output in cell.outputs for line in output.get("traceback", [])]
    return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(lines))


def test_every_notebook_is_listed():
    assert sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb")) == list(WALK_THROUGHS)


@functools.cache
def probed_cells(name):
    cells = execute(nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4))
    return [cell for cell in cells if cell.source.startswith("%%probe")]


@pytest.mark.parametrize("name", WALK_THROUGHS)
def test_walk_through(name):
    probed = probed_cells(name)
    codes = [re.findall(r"^(?:error|warning)\[(.*?)\]", shown(cell), re.MULTILINE) for cell in probed]
    assert codes == WALK_THROUGHS[name]
    for cell in probed:
        assert shown(cell, "text/html").count("<iframe") == 1
        assert ("error[" in traceback(cell)) == ("raises-exception" in cell.metadata.get("tags", []))


def test_the_model_learns_only_once_both_faults_are_repaired():
    cells = probed_cells("6_a_model_that_does_not_learn")
    first, second, last = (float(cell.outputs[0].text.removeprefix("final loss:")) for cell in cells)
    assert min(first, second) > 0.65 and last < 0.2
    assert ["note[uneven-gradient]" in shown(cell) for cell in cells[1:]] == [True, False]
    assert all("plot heat" in shown(cell, "text/html") for cell in cells)


@pytest.fixture(scope="module")
def session():
    sources = {
        "start": "%load_ext autograd_probe\nimport torch\nfrom autograd_probe import probe\nbefore = set(globals())",
        "magic": f"%%probe\n\n{SPOILED}",
        "namespace": "sorted(name for name in set(globals()) - before if not name.startswith('_'))",
        "block": "with probe():\n    " + SPOILED.replace("\n", "\n    "),
        "positional": "%%probe True\nran = True",
        "unknown": "%%probe mesure=True\nran = True",
        "refused": "'ran' in globals()",
        "braces": "%%probe ignore=list({f'{code}' for code in ['stale-gradient']})  # why\nx.sum().backward()",
    }
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources.values()])
    return dict(zip(sources, execute(notebook, allow_errors=True), strict=True))


@pytest.mark.parametrize(("name", "place"), [("magic", "In[2]:5"), ("block", "In[4]:4")])
def test_the_traceback_explains_with_the_cells_own_source_and_lines(session, name, place):
    explanation = traceback(session[name]).partition("error[inplace-modified]")[2]
    assert re.search(rf"write +{re.escape(place)}\n +\d \| +y \+= 1", explanation)


def test_the_magic_adds_only_the_cells_own_names(session):
    assert shown(session["namespace"]) == "['before', 'x', 'y']"


def test_bad_options_are_refused_before_the_cell_runs(session):
    assert "takes probe()'s options as keywords" in str(session["positional"].outputs)
    assert "mesure" in traceback(session["unknown"])
    assert shown(session["refused"]) == "False"


def test_options_are_plain_python(session):
    assert "<iframe" in shown(session["braces"], "text/html")
