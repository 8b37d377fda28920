"""Finds the node of the syntax tree that a recorded line evaluates, and gives the text of nodes."""

from __future__ import annotations

import ast
import collections
import functools
from collections.abc import Iterator

from autograd_probe.source.lines import Line, Origin
from autograd_probe.source.texts import UNNAMED_FILE, without_syntax_warnings

Located = ast.expr | ast.stmt  # the nodes that have a position

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)
_UNPARSABLE = (SyntaxError, ValueError, RecursionError)
_GRAD_MODES = ("no_grad", "inference_mode", "set_grad_enabled")


class Tree:
    """A parsed file, in which a node's parent and text can be looked up."""

    def __init__(self, text: str, file: str, is_installed: bool) -> None:
        self.source = text
        self.file = file
        self.is_installed = is_installed  # it belongs to a library, and not to the user's project
        self.parents: dict[ast.AST, ast.AST] = {}
        self.ending_at: dict[tuple[int | None, int | None], list[Located]] = collections.defaultdict(list)
        self._rows = [row.encode(errors="replace") for row in text.split("\n")]  # ast counts columns in bytes
        self._members: dict[ast.AST, list[ast.AST]] = {}
        for node in ast.walk(_parse_quietly(text)):
            for child in ast.iter_child_nodes(node):
                self.parents[child] = node
            if isinstance(node, Located):
                self.ending_at[node.end_lineno, node.end_col_offset].append(node)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the nodes around this one, the nearest first."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scope(self, node: ast.AST) -> ast.AST:
        """Return the function, lambda or module in which the node lies."""
        return next(parent for parent in self.ancestors(node) if isinstance(parent, _SCOPES))

    def statement(self, node: ast.AST) -> ast.stmt:
        """Return the smallest statement that is the node or contains it."""
        return next(found for found in (node, *self.ancestors(node)) if isinstance(found, ast.stmt))

    def block(self, statement: ast.stmt) -> list[ast.stmt]:
        """Return the statements of the block that has this one in it."""
        fields = (value for _, value in ast.iter_fields(self.parents[statement]))
        return next(value for value in fields if isinstance(value, list) and statement in value)

    def members(self, scope: ast.AST) -> list[ast.AST]:
        """Return the nodes of a function or module, without those of the functions and classes inside it."""
        if scope not in self._members:
            found = list(ast.iter_child_nodes(scope))
            for node in found:
                if not isinstance(node, (*_SCOPES, ast.ClassDef)):
                    found.extend(ast.iter_child_nodes(node))
            self._members[scope] = found
        return self._members[scope]

    def later_uses(self, name: str | None, after: Located) -> list[ast.Name]:
        """Return the places in the same function where the variable is read or assigned below that node."""
        variables = [node for node in self.members(self.scope(after)) if isinstance(node, ast.Name)]
        return [node for node in variables if node.id == name and start(node) >= end(after)]

    def text(self, node: Located, replacing: tuple[Located, str] | None = None) -> str:
        """Return the node as the user wrote it. `replacing` is an inner node and the text to put in its place."""
        if replacing is None:
            return self.between(start(node), end(node))
        old, new = replacing
        return self.between(start(node), start(old)) + new + self.between(end(old), end(node))

    def end_of_line(self, number: int) -> tuple[int, int]:
        return number, len(self._rows[number - 1])

    def between(self, first: tuple[int, int], last: tuple[int, int]) -> str:
        """Return the text from one line and column to another."""
        first_row, first_column = first
        last_row, last_column = last
        rows = self._rows[first_row - 1 : last_row]
        rows[-1] = rows[-1][:last_column]
        rows[0] = rows[0][first_column:]
        return b"\n".join(rows).decode(errors="replace")


@functools.lru_cache(maxsize=8192)
def expression_at(line: Line | None) -> tuple[Tree, Located] | None:
    """Return the file's tree and the node that the line evaluates, or None if the source is missing or differs."""
    if line is None or line.span is None or not line.code.text:
        return None
    tree = _parse("".join(line.code.text), line.file, line.origin is not Origin.USER)
    if tree is None:
        return None
    first, last = line.span[:2], line.span[2:]
    candidates = [node for node in tree.ending_at.get(last, ()) if start(node) <= first]
    matches = [node for node in candidates if start(node) == first]
    if not matches:
        # Python starts a method call that is spread over lines at the method's name.
        matches = [node for node in candidates if isinstance(node, (ast.Call, ast.Attribute))]
    if not matches:
        return None
    return tree, matches[-1]  # the innermost


def call_at(line: Line | None) -> tuple[Tree, ast.Call] | None:
    """Return what `expression_at` does, but only if the node is a call."""
    match expression_at(line):
        case (tree, ast.Call() as call):
            return tree, call
    return None


def text_at(line: Line | None, width: int = 60) -> str:
    """Return the line's expression, shortened to `width`. It is empty if there is no source."""
    found = expression_at(line)
    if found is None:
        return ""
    tree, node = found
    return brief(tree.text(node), width)


def decorator_line(line: Line) -> Line | None:
    """Return the decorator that sets the grad mode of the function in which `line` lies."""
    found = expression_at(line)
    if found is None:
        return None
    tree, node = found
    for decorator in getattr(tree.scope(node), "decorator_list", ()):
        if is_grad_mode(decorator):
            return line.moved_to((*start(decorator), *end(decorator)))
    return None


def is_grad_mode(manager: ast.expr) -> bool:
    """Tell whether a decorator or a context manager is one that can switch gradients off."""
    function = manager.func if isinstance(manager, ast.Call) else manager
    return last_name(function) in _GRAD_MODES


def brief(text: str, width: int = 60) -> str:
    """Put code on one line of at most `width` characters."""
    text = " ".join(text.split())
    text = text.replace("( ", "(").replace(", )", ")").replace(" )", ")")
    if len(text) <= width:
        return text
    return text[: width - 3] + "..."


def bracketed(code: str) -> str:
    """Put brackets around the code, unless a method call or a sign would apply to all of it anyway."""
    try:
        node = ast.parse(f"({code})", mode="eval").body
    except SyntaxError:
        return f"({code})"
    if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.Constant)):
        return code
    return f"({code})"


def dotted(node: ast.AST) -> str | None:
    """Return `a` for a variable, `a.b.c` for a chain of attributes, and None for any other node."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        owner = dotted(node.value)
        if owner:
            return f"{owner}.{node.attr}"
    return None


def last_name(node: ast.AST) -> str:
    """Return `c` for `a.b.c`. It is empty for a node that `dotted` has no name for."""
    return (dotted(node) or "").rpartition(".")[2]


def start(node: Located) -> tuple[int, int]:
    return node.lineno, node.col_offset


def end(node: Located) -> tuple[int, int]:
    return node.end_lineno or node.lineno, node.end_col_offset or 0


def contains(outer: Located, inner: Located) -> bool:
    return start(outer) <= start(inner) and end(inner) <= end(outer)


def is_valid(text: str) -> bool:
    """Tell whether Python can parse the text."""
    try:
        _parse_quietly(text)
    except _UNPARSABLE:
        return False
    return True


@functools.lru_cache(maxsize=64)
def _parse(text: str, file: str, is_installed: bool) -> Tree | None:
    try:
        return Tree(text, file, is_installed)
    except _UNPARSABLE:
        return None


def _parse_quietly(text: str) -> ast.Module:
    with without_syntax_warnings():
        return ast.parse(text, UNNAMED_FILE)
