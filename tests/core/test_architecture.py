"""Imports run one way, only capture touches torch, and only `internals` knows torch's private names."""

import ast
import dataclasses
import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import networkx
import pytest

import autograd_probe
from autograd_probe.analysis.rules import all_codes, all_rules
from autograd_probe.capture import recorder
from autograd_probe.capture.checks.registry import CHECKS
from autograd_probe.capture.state.context import Context
from autograd_probe.capture.state.op import Op
from autograd_probe.capture.state.part import Part

PACKAGE = Path(autograd_probe.__file__).parent
FILES = sorted(PACKAGE.rglob("*.py"))
MAY_IMPORT = {
    "source": {"source"},
    "events": {"events", "source"},
    "capture": {"capture", "events", "interrupts", "source"},
    "analysis": {"analysis", "events", "source", "report_data", "words"},
    "render": {"render", "report_data", "words"},
    "report_data": set(),
    "interrupts": set(),
    "words": set(),
}
# From the bottom. The files that lie directly in capture/ are above them all.
CAPTURE_LAYERS = ["internals", "state", "naming", "tracking", "plans", "checks", "hooks", "wrappers"]


def relative(path):
    return path.relative_to(PACKAGE).as_posix()


def layer(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def height_in_capture(path):
    folder = path.relative_to(PACKAGE / "capture").parts[0]
    return len(CAPTURE_LAYERS) if folder.endswith(".py") else CAPTURE_LAYERS.index(folder)


def imports(path):
    """All of them, also those in functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import, which these tests can't follow"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_files(path):
    """For each import from the package, the file that defines the name."""
    for name in imports(path):
        package, *parts = name.split(".")
        if package == "autograd_probe":
            stems = [PACKAGE.joinpath(*parts[:length]) for length in range(len(parts), -1, -1)]
            candidates = [file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py"))]
            yield next(file for file in candidates if file in FILES)


def private_names(path):
    """Private attributes of anything but `self`, unless the file defines them."""
    tree = ast.parse(path.read_text())
    nodes = list(ast.walk(tree))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {n.attr for n in nodes if isinstance(n, ast.Attribute) and ast.unparse(n.value) in ("self", "cls")}
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {part for name in imports(path) if name.startswith("torch") for part in name.split(".")}
    return {name for name in used - own - {"_replace", "_getframe"} if name[0] == "_" and not name.endswith("__")}


@pytest.mark.parametrize("path", FILES, ids=relative)
def test_imports_and_fences(path):
    names = [name.split(".") for name in imports(path)]
    inside = {parts[1] for parts in names if parts[0] == "autograd_probe" and len(parts) > 1}
    assert inside <= MAY_IMPORT.get(layer(path), inside)
    assert layer(path) == "capture" or all(parts[0] != "torch" for parts in names)
    if layer(path) == "capture" and path.parent.name != "internals":
        assert private_names(path) == set()


def test_the_search_for_private_names_finds_those_in_internals():
    assert {"_version", "_backward_hooks"} <= private_names(PACKAGE / "capture" / "internals" / "tensors.py")


def test_there_is_no_cycle_of_imports():
    graph = networkx.DiGraph((relative(path), relative(other)) for path in FILES for other in imported_files(path))
    assert next(networkx.simple_cycles(graph), None) is None


def test_no_layer_of_capture_imports_a_higher_one():
    pairs = [(path, other) for path in FILES for other in imported_files(path)]
    inside = [(path, other) for path, other in pairs if layer(path) == layer(other) == "capture"]
    upward = [(path, other) for path, other in inside if height_in_capture(other) > height_in_capture(path)]
    assert [f"{relative(path)} imports {relative(other)}" for path, other in upward] == []


def test_only_internals_spells_out_a_place_in_torchs_code():
    def places(path):
        nodes = ast.walk(ast.parse(path.read_text()))
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        words = [text for text in texts if text.split() == [text] and len(text) > len(".py")]
        return [word for word in words if word.endswith(".py") or "/torch" in word]

    files = [path for path in FILES if layer(path) in ("capture", "analysis", "source")]
    assert {relative(path): places(path) for path in files if places(path) and path.parent.name != "internals"} == {}


def test_only_internals_asks_which_module_defined_something():
    files = [path for path in FILES if layer(path) == "capture" and path.parent.name != "internals"]
    assert [relative(path) for path in files if "__module__.startswith" in path.read_text()] == []


def test_a_part_is_given_a_few_other_parts_and_never_the_recorder():
    for part in (*Part.__subclasses__(), *CHECKS):
        context, *used = typing.get_type_hints(part).values()
        assert dataclasses.is_dataclass(part) and context is Context
        assert len(used) <= 5 and all(issubclass(other, Part) for other in used), part
    assert not issubclass(recorder.Recorder, Part)


def test_each_check_is_registered():
    files = [path for path in FILES if path.parent.name == "checks"]
    classes = [node for path in files for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)]
    bases = {"Check", "SampledCheck"}
    written = {node.name for node in classes if bases.intersection(map(ast.unparse, node.bases))} - bases
    assert sorted(written) == sorted(check.__name__ for check in CHECKS)


def test_each_attribute_of_an_operations_record_has_one_writer():
    writers = {}
    for path in FILES:
        for node in ast.walk(ast.parse(path.read_text())):
            is_store = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_store and ast.unparse(node.value) == "op" and path.name != "op.py":
                assert hasattr(Op, node.attr), f"{relative(path)} sets op.{node.attr}, which Op doesn't declare"
                writers.setdefault(node.attr, set()).add(relative(path))
    assert writers["arithmetic"] == {"capture/tracking/arithmetic.py"}
    assert {name: files for name, files in writers.items() if len(files) > 1} == {}


def test_each_code_has_its_own_file_and_an_entry_in_the_docs():
    manual = (Path(__file__).parents[2] / "docs" / "findings.md").read_text()
    for code in all_codes():
        assert (PACKAGE / "analysis" / "rules" / f"{code.replace('-', '_')}.py").exists()
        assert f"### `{code}`" in manual


def test_the_guides_check_on_values_works_as_written(tmp_path):
    guide = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    check, rule = re.findall(r"```python\n# autograd_probe/.*?\n(.*?)```", guide, re.S)
    program = """
import torch
from autograd_probe import probe
from autograd_probe.capture.checks.registry import CHECKS
CHECKS.append(LargeGradients)
weight = torch.ones(2, requires_grad=True)
with probe():
    (1e5 * weight).sum().backward()
    torch.optim.SGD([weight]).step()
"""
    done = subprocess.run([sys.executable, "-c", check + rule + program], capture_output=True, text=True, check=True)
    assert "warning[large-gradient]: the gradient of weight is above 10,000" in done.stderr


def test_a_rule_that_is_skipped_in_the_look_for_warnings_gives_only_notes():
    for rule in filter(lambda rule: rule.gives_only_notes, all_rules()):
        calls = [node for node in ast.walk(ast.parse(inspect.getsource(rule))) if isinstance(node, ast.Call)]
        severities = {ast.unparse(call.args[0]) for call in calls if ast.unparse(call.func) == "self.finding"}
        assert severities == {"'note'"}, rule.code
