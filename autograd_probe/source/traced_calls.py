"""Finds the expression that each operation of a traced graph stands for.

A tracer such as Dynamo keeps only a line's number, and at best the column at which the expression starts. So the
operations of a line are matched with its expressions, by their names and by the order in which Python runs them.
"""

from __future__ import annotations

import ast
import dis
import functools
from collections.abc import Collection
from typing import NamedTuple

from autograd_probe.source.lines import Code, Line
from autograd_probe.source.syntax import end, expression_at, is_grad_mode, start

_EVALUATING = ("CALL", "BINARY_", "UNARY_", "COMPARE_OP", "STORE_SUBSCR", "STORE_SLICE", "LOAD_ATTR")
_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.USub: "neg",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
}
_SYNONYMS = {"rsub": "sub", "truediv": "div", "rtruediv": "div"}


class TracedFrame(NamedTuple):
    file: str
    number: int
    function: str
    column: int | None  # counted from the line's first character that is no space


class _Candidate(NamedTuple):
    line: Line
    word: str  # the name of its function, attribute or operator
    is_call: bool


class LineMatcher:
    """Matches the operations of one line in one call of a function. They must be given from the last to the first."""

    def __init__(self, code: Code, number: int) -> None:
        self._candidates = _candidates_on(code, number)
        self._latest = len(self._candidates)  # the position of the previous match
        self._operations: set[str] = set()
        row = "".join(code.text[number - 1 : number])
        self._indentation = len(row) - len(row.lstrip())

    def has(self, name: str) -> bool:
        return any(candidate.word == name for candidate in self._candidates)

    def operation(self, name: str, column: int | None) -> Line:
        """Return the expression that is an operation of this name, or else the call that ran it, as `sum()` may."""
        name = _SYNONYMS.get(name, name)
        named = [at for at in self._starting_at(column) if self._candidates[at].word == name]
        if not named:
            return self.call((), column)
        self._operations.add(name)
        return self._take(named, self._latest)

    def call(self, names: Collection[str], column: int | None) -> Line:
        """Return the call inside which an operation ran. The function or module may go by any of these names."""
        possible = self._starting_at(column)
        calls = [at for at in possible if self._candidates[at].is_call]
        named = [at for at in possible if self._candidates[at].word in names]
        unclaimed = [at for at in calls if self._candidates[at].word not in self._operations]
        return self._take(named or unclaimed or calls or possible, self._latest + 1)  # one call runs many operations

    def _starting_at(self, column: int | None) -> list[int]:
        everywhere = list(range(len(self._candidates)))
        if column is None:
            return everywhere
        spans = [candidate.line.span for candidate in self._candidates]
        return [at for at, span in enumerate(spans) if span and span[1] == self._indentation + column] or everywhere

    def _take(self, positions: list[int], limit: int) -> Line:
        """Take the last one before the limit. If there is none, a loop has come round."""
        self._latest = max((at for at in positions if at < limit), default=positions[-1])
        return self._candidates[self._latest].line


@functools.lru_cache(maxsize=4096)
def _candidates_on(code: Code, number: int) -> list[_Candidate]:
    """Return the expressions of a line that may run an operation, in the order in which they run."""
    on_line = [each for each in dis.get_instructions(code.code) if each.positions and each.positions.lineno == number]
    evaluating = [each for each in on_line if each.opname.startswith(_EVALUATING)]
    candidates = []
    for line in dict.fromkeys(code.line_at(each.offset) for each in evaluating):
        found = expression_at(line)
        if found is None:
            candidates.append(_Candidate(line, "", is_call=True))
            continue
        tree, node = found
        parent = tree.parents.get(node)
        if not (isinstance(parent, ast.Call) and parent.func is node and isinstance(node, ast.Attribute)):
            candidates.append(_Candidate(line, _word_for(node), isinstance(node, ast.Call)))
    return candidates or [_Candidate(code.line_at(on_line[-1].offset), "", is_call=True)]


def _word_for(node: ast.AST) -> str:
    match node:
        case ast.Call(func=ast.Name(id=word) | ast.Attribute(attr=word)) | ast.Attribute(attr=word):
            return word.rstrip("_")
        case ast.BinOp(op=symbol) | ast.AugAssign(op=symbol) | ast.UnaryOp(op=symbol) | ast.Compare(ops=[symbol]):
            return _OPERATORS.get(type(symbol), "")
        case ast.Subscript(ctx=ast.Store()):
            return "setitem"
        case ast.Subscript():
            return "getitem"
    return ""


def grad_mode_around(line: Line) -> Line | None:
    """Return the `with torch.no_grad():` that covers a line, if its own function has one."""
    found = expression_at(line)
    if found is None:
        return None
    tree, node = found
    for block in tree.ancestors(node):
        if block is tree.scope(node):
            break
        for item in block.items if isinstance(block, ast.With) else ():
            if is_grad_mode(item.context_expr):
                return _place_in(line.code, (*start(item.context_expr), *end(item.context_expr)))
    return None


@functools.lru_cache(maxsize=1024)
def _place_in(code: Code, span: tuple[int, int, int, int]) -> Line:
    """There is one Line for each place, since lines compare by identity."""
    return code.line_at(0).moved_to(span)
