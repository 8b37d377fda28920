"""Notes the keys and positions under which containers hold terms, since the source shows only literal ones."""

from __future__ import annotations

import ast
import itertools
import math
from collections.abc import Sequence
from types import FrameType
from typing import Any, cast

from torch import Tensor

from autograd_probe.capture.internals.nodes import grad_fn_of
from autograd_probe.capture.internals.tensors import base_of, safe_version_of
from autograd_probe.capture.naming import variables
from autograd_probe.capture.state.op import OP, Label, Op
from autograd_probe.source.lines import Stack

MOST_SLOTS = 32  # a longer list holds steps in time, not terms
MOST_OTHER_ENTRIES = 64
MOST_NUMBERS = 256  # that are read from one dict


def needs_label(op: Op, stack: Stack) -> bool:
    """Tell whether to seek a label at that line. A caller may rename what a function returns, as `fit` to `fit_0`."""
    return op.label is None or op.label.depth > len(stack.levels)


def label_terms(frame: FrameType | None, stack: Stack) -> bool:
    """Label the terms that the variables around the frame hold. Return whether any got a new label."""
    has_found = False
    for name, value, is_field in variables.nearby(frame):
        for label, item in _entries(name, value, is_field, stack):
            op = _op_of_term(item)
            if op is not None and _is_better(label, op.label):
                op.label = label
                op.extend_form(label.name)
                has_found = True
    return has_found


def key_of_number(summand: object, operand: ast.expr, frame: FrameType | None) -> str:
    """Return the key of the entry that a Python number in a sum stands for, or "" unless just one entry fits.

    A number bears no record, so it is known by its value: that of an entry in a dict which the `operand` of the sum
    reads, perhaps times a weight that the operand also reads.
    """
    if not issubclass(type(summand), float):
        return ""
    nodes = list(ast.walk(operand))
    read = {node.id for node in nodes if isinstance(node, ast.Name)}
    read |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    read.add("")  # what a loop goes through
    values = [value for name, value, _ in variables.nearby(frame) if name in read]
    values += [node.value for node in nodes if isinstance(node, ast.Constant)]
    tables = [_numbers_in(value) for value in values if issubclass(type(value), dict)]
    common_weights = [1, *(value for value in values if type(value) in (int, float))]
    keys = set()
    for table in tables:
        for key, number in table.items():
            weights = common_weights + [other[key] for other in tables if other is not table and key in other]
            if any(math.isclose(number * weight, cast(float, summand), rel_tol=1e-12) for weight in weights):
                keys.add(key)
    return keys.pop() if len(keys) == 1 else ""


def _numbers_in(container: dict[Any, Any]) -> dict[str, float]:
    entries = itertools.islice(dict.items(container), MOST_NUMBERS)
    return {key: value for key, value in entries if type(key) is str and issubclass(type(value), (int, float))}


def _is_better(new: Label, old: Label | None) -> bool:
    """A key beats a position, and among equals the one that a caller uses wins."""
    return old is None or (new.is_key, -new.depth) > (old.is_key, -old.depth)


def _entries(name: str, value: Any, is_field: bool, stack: Stack) -> list[tuple[Label, object]]:
    """Return what a variable holds that may be terms, each with its label."""
    depth = len(stack.levels)
    if issubclass(type(value), dict):
        return _keyed(value, depth, may_nest=True)
    if type(value) in (list, tuple):
        return _listed(name, value, depth)
    if stack.lacks_source or is_field:  # otherwise the source names a plain variable
        return [(Label(name, True, depth), value)]
    return []


def _listed(name: str, items: Sequence[Any], depth: int) -> list[tuple[Label, object]]:
    if len(items) > MOST_SLOTS:
        return []
    entries: list[tuple[Label, object]] = []
    for index, item in enumerate(items):
        if type(item) is dict:  # the losses of one layer
            entries += _keyed(item, depth, may_nest=False)
        elif type(item) in (list, tuple) and len(item) == 2 and type(item[0]) is str:  # a name and its loss
            entries.append((Label(item[0], True, depth), item[1]))
        else:
            entries.append((Label(f"{name}[{index}]", False, depth), item))
    return entries


def _keyed(container: dict[Any, Any], depth: int, may_nest: bool) -> list[tuple[Label, object]]:
    """Return the items back to the first that has its label, so that a growing dict isn't read again and again."""
    entries: list[tuple[Label, object]] = []
    for count, key in enumerate(reversed(dict.keys(container))):
        item = dict.__getitem__(container, key)
        op = _op_of_term(item)
        if op is None and count > MOST_OTHER_ENTRIES:
            break
        if may_nest and type(item) is dict:  # as in `outputs["losses"]`
            entries += _keyed(item, depth, may_nest=False)
        if op is None or not isinstance(key, str):
            continue
        label = Label(key, True, depth)
        if op.label is not None and op.label.name == key and not _is_better(label, op.label):
            break
        entries.append((label, item))
    return entries


def _op_of_term(value: Any) -> Op | None:
    """Return the record of a scalar or a vector that has a history."""
    if not issubclass(type(value), Tensor) or not value.requires_grad or value.dim() > 1:
        return None
    is_written_view = base_of(value) is not None and safe_version_of(value)  # asking would rebuild its grad_fn
    if is_written_view or grad_fn_of(value) is None:
        return None
    op: Op | None = grad_fn_of(value).metadata.get(OP)
    return op and op.of_result(value.output_nr)
