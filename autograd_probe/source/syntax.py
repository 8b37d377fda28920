"""The syntax tree at a recorded line."""

from __future__ import annotations

import ast
import collections
import functools
import warnings
from collections.abc import Iterator

from autograd_probe.source.lines import Line

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)
LOOPS = (ast.For, ast.While)
Located = ast.expr | ast.stmt


class Tree:
    """A parsed file."""

    def __init__(self, text: str) -> None:
        self.rows = [row.encode(errors="replace") for row in text.split("\n")]
        self.parents: dict[ast.AST, ast.AST] = {}
        self.ending_at: dict[tuple[int | None, int | None], list[Located]] = collections.defaultdict(list)
        self._members: dict[ast.AST, list[ast.AST]] = {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the import already gave the file's SyntaxWarnings
            root = ast.parse(text)
        for node in ast.walk(root):
            for child in ast.iter_child_nodes(node):
                self.parents[child] = node
            if isinstance(node, Located):
                self.ending_at[node.end_lineno, node.end_col_offset].append(node)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scope(self, node: ast.AST) -> ast.AST:
        return next(parent for parent in self.ancestors(node) if isinstance(parent, SCOPES))

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(found for found in (node, *self.ancestors(node)) if isinstance(found, ast.stmt))

    def members(self, scope: ast.AST) -> list[ast.AST]:
        """The nodes of a function or module, without those of the functions inside it."""
        if scope not in self._members:
            found = list(ast.iter_child_nodes(scope))
            for node in found:
                if not isinstance(node, (*SCOPES, ast.ClassDef)):
                    found.extend(ast.iter_child_nodes(node))
            self._members[scope] = found
        return self._members[scope]

    def text(self, node: Located, replacing: tuple[Located, str] | None = None) -> str:
        """The node as the user wrote it, with one inner node replaced."""
        if replacing is None:
            return self._between(start(node), end(node))
        old, new = replacing
        return self._between(start(node), start(old)) + new + self._between(end(old), end(node))

    def _between(self, first: tuple[int, int], last: tuple[int, int]) -> str:
        rows = self.rows[first[0] - 1 : last[0]]
        rows[-1] = rows[-1][: last[1]]
        rows[0] = rows[0][first[1] :]
        return b"\n".join(rows).decode(errors="replace")


@functools.lru_cache(maxsize=8192)
def expression_at(line: Line | None) -> tuple[Tree, Located] | None:
    """What the line's instruction evaluates, or None if the source is missing or does not match."""
    if line is None or line.span is None or not line.code.text or not (tree := _parse("".join(line.code.text))):
        return None
    candidates = [node for node in tree.ending_at.get(line.span[2:], ()) if start(node) <= line.span[:2]]
    exact = [node for node in candidates if start(node) == line.span[:2]]
    # Python starts a method call that is spread over lines at the method's name.
    found = exact or [node for node in candidates if isinstance(node, (ast.Call, ast.Attribute))]
    return (tree, found[-1]) if found else None


def text_at(line: Line | None, width: int = 60) -> str:
    """The line's expression on one line, shortened to `width`; empty without source."""
    found = expression_at(line)
    return brief(found[0].text(found[1]), width) if found else ""


def brief(text: str, width: int = 60) -> str:
    text = " ".join(text.split()).replace("( ", "(").replace(", )", ")").replace(" )", ")")
    return text if len(text) <= width else text[: width - 3] + "..."


def bracketed(code: str) -> str:
    """So that a method call or a sign applies to all of it."""
    try:
        node = ast.parse(f"({code})", mode="eval").body
    except SyntaxError:
        return f"({code})"
    return code if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.Constant)) else f"({code})"


def dotted(node: ast.AST) -> str | None:
    """`a` or `a.b.c`, for a variable or a chain of attributes."""
    if isinstance(node, ast.Attribute):
        owner = dotted(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def start(node: Located) -> tuple[int, int]:
    return node.lineno, node.col_offset


def end(node: Located) -> tuple[int, int]:
    return node.end_lineno or node.lineno, node.end_col_offset or 0


def contains(outer: Located, inner: Located) -> bool:
    return start(outer) <= start(inner) and end(inner) <= end(outer)


@functools.lru_cache(maxsize=64)
def _parse(text: str) -> Tree | None:
    try:
        return Tree(text)
    except (SyntaxError, ValueError, RecursionError):
        return None


def decorator_line(line: Line) -> Line | None:
    """The decorator that sets the grad mode of the function in which `line` lies."""
    at = expression_at(line)
    for decorator in getattr(at[0].scope(at[1]), "decorator_list", ()) if at else ():
        if any(name in ast.unparse(decorator) for name in ("no_grad", "inference_mode", "set_grad_enabled")):
            return line.moved_to((*start(decorator), *end(decorator)))
    return None
