"""The user's statements, rewritten as repairs. Each function returns None where it can't be sure of the result."""

from __future__ import annotations

import ast
import textwrap

from autograd_probe.source.lines import Line
from autograd_probe.source.syntax import Located, Tree, expression_at

SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return)


def with_keyword(line: Line | None, keyword: str, value: str | None) -> str | None:
    """The statement at `line`, with that keyword argument of its call set, or removed if `value` is None."""
    at = expression_at(line)
    if at is None or not isinstance(at[1], ast.Call):
        return None
    tree, call = at[0], at[1]
    arguments = [tree.text(argument) for argument in call.args]
    arguments += [ast.unparse(other) for other in call.keywords if other.arg != keyword]
    arguments += [] if value is None else [f"{keyword}={value}"]
    return replaced(tree, call, f"{tree.text(call.func)}({', '.join(arguments)})")


def mentions(line: Line | None, name: str) -> bool:
    return _mention(line, name) is not None


def with_method(line: Line | None, name: str, method: str) -> str | None:
    """The statement at `line`, with `.method()` called on `name` where the line's expression uses it."""
    found = _mention(line, name)
    if found is None:
        return None
    tree, node = found
    while isinstance(parent := tree.parents[node], ast.Subscript) and parent.value is node:
        node = parent  # the name may be a list's
    if not isinstance(getattr(node, "ctx", None), ast.Load):
        return None
    return replaced(tree, node, f"{tree.text(node)}.{method}()")


def with_result_cloned(line: Line | None) -> str | None:
    at = expression_at(line)
    if at is None or not isinstance(at[1], ast.Call) or "," in (assigned_name(line) or ""):
        return None
    return replaced(*at, f"{at[0].text(at[1])}.clone()")


def with_stored_detached(line: Line | None) -> str | None:
    """The statement at `line`, storing or adding its value detached."""
    at = expression_at(line)
    value: ast.expr | None = None
    match at and at[1]:
        case ast.Call(args=[*_, last]) | ast.AugAssign(value=last) | ast.Assign(value=last) | ast.BinOp(right=last):
            value = last
    if at is None or value is None or isinstance(value, (ast.Tuple, ast.List, ast.Dict)):
        return None
    text = at[0].text(value)
    return replaced(
        at[0], value, f"({text}).detach()" if isinstance(value, (ast.BinOp, ast.UnaryOp)) else f"{text}.detach()"
    )


def assigned_name(line: Line | None) -> str | None:
    """The target of the statement that assigns the line's expression."""
    at = expression_at(line)
    statement = at[0].parents[at[1]] if at else None
    return at[0].text(statement.targets[0]) if at and isinstance(statement, ast.Assign) else None


def replaced(tree: Tree, node: Located, replacement: str) -> str | None:
    statement = tree.statement(node)
    return statement_text(tree, statement, (node, replacement)) if isinstance(statement, SIMPLE) else None


def statement_text(tree: Tree, statement: ast.stmt, replacing: tuple[Located, str] | None = None) -> str:
    return textwrap.dedent(" " * statement.col_offset + tree.text(statement, replacing))


def _mention(line: Line | None, name: str) -> tuple[Tree, ast.expr] | None:
    at = expression_at(line)
    if at:
        for node in ast.walk(at[1]):
            loaded = isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Load)
            if loaded and isinstance(node, ast.expr) and at[0].text(node) == name:
                return at[0], node
    return None
