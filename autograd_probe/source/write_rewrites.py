"""What a statement writes to in place, and the statement without that write."""

from __future__ import annotations

import ast

from autograd_probe.source.lines import Line
from autograd_probe.source.rewrites import SIMPLE, replaced, statement_text
from autograd_probe.source.syntax import Located, Tree, bracketed, dotted, end, expression_at, start

_RANDOM_FILLS = frozenset({"normal_", "uniform_", "random_", "bernoulli_", "exponential_", "log_normal_", "cauchy_"})


def written_name(line: Line | None) -> str | None:
    """The variable through which an in-place operation writes, as the line spells it."""
    at = expression_at(line)
    target = _target(at[1]) if at else None
    return at[0].text(target) if at and target else None


def written_tensor(line: Line | None, operation: str) -> str | None:
    """Such as `parts[0]`, for a write that is known not to go through a view."""
    at = expression_at(line)
    place = _place(at[1]) if at else None
    if operation == "__setitem__" and isinstance(place, ast.Subscript):
        place = place.value
    return at[0].text(place) if at and place else None


def writes_to_argument(line: Line | None) -> bool:
    return line is not None and written_name(line) in line.code.code.co_varnames[: line.code.code.co_argcount]


def only_for_effect(line: Line | None) -> bool:
    """Whether the function does nothing more with an argument that it writes to, so that the write is its purpose."""
    at = expression_at(line)
    if at is None or not writes_to_argument(line):
        return False
    tree, statement = at[0], at[0].statement(at[1])
    later = [
        node
        for node in tree.members(tree.scope(statement))
        if isinstance(node, ast.Name) and start(node) >= end(statement)
    ]
    return (
        not isinstance(statement, ast.Return)
        and all(node.id != written_name(line) for node in later)
        and not (isinstance(statement, ast.Assign) and statement.value is at[1])
    )


def out_of_place(line: Line | None, operation: str, has_plain_form: bool, through_view: bool) -> str | None:
    """The statement at `line`, making a new tensor where it now writes to an old one."""
    at = expression_at(line)
    if at is None:
        return None
    tree, node = at
    statement = tree.statement(node)
    receiver = node.func.value if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else None
    if isinstance(receiver, ast.Subscript) and not through_view:  # an element of a list or a dict
        return None
    if isinstance(statement, ast.AugAssign) and node is statement and (name := dotted(statement.target)):
        return f"{name} = {name} {_symbol(statement)} {bracketed(tree.text(statement.value))}"
    if isinstance(node, ast.Call):
        for keyword in node.keywords:
            if keyword.arg == "inplace":
                return replaced(tree, keyword.value, "False")
            if keyword.arg == "out" and (name := dotted(keyword.value)):
                call = ast.unparse(ast.Call(node.func, node.args, [k for k in node.keywords if k is not keyword]))
                return _rebound(tree, node, name, call)
        if isinstance(node.func, ast.Attribute) and node.func.attr == operation and operation.endswith("_"):
            return _method_out_of_place(tree, node, node.func, has_plain_form)
    target = _target(node)
    if target and (name := dotted(target)) and isinstance(statement, SIMPLE):
        if isinstance(statement, (ast.Assign, ast.AugAssign)) and name in map(dotted, ast.walk(statement.value)):
            return _computed_first(tree, statement, name)
        return f"{name} = {name}.clone()\n{statement_text(tree, statement)}"
    return None


def in_place(line: Line | None) -> str | None:
    """`w -= x` for `w = w - x`."""
    at = expression_at(line)
    match at and at[0].statement(at[1]):
        case ast.Assign(targets=[target], value=ast.BinOp(left, ast.Add() | ast.Sub() as sign, right)) if at:
            if dotted(target) and dotted(target) == dotted(left):
                return f"{dotted(target)} {'+' if isinstance(sign, ast.Add) else '-'}= {at[0].text(right)}"
    return None


def _computed_first(tree: Tree, statement: ast.Assign | ast.AugAssign, name: str) -> str:
    """For an indexed write whose value may save the very tensor that it goes into."""
    value = tree.text(statement.value)
    place = tree.text(statement.targets[0] if isinstance(statement, ast.Assign) else statement.target)
    if isinstance(statement, ast.AugAssign):
        value = f"{place} {_symbol(statement)} {bracketed(value)}"
    return f"new_value = {value}\n{name} = {name}.clone()\n{place} = new_value"


def _symbol(statement: ast.AugAssign) -> str:
    return ast.unparse(ast.BinOp(ast.Name("a"), statement.op, ast.Name("b")))[2:-2]


def _method_out_of_place(tree: Tree, call: ast.Call, method: ast.Attribute, has_plain_form: bool) -> str | None:
    receiver = tree.text(method.value)
    if _is_namespace(receiver):
        if not call.args or not has_plain_form or receiver.endswith("init"):
            return None
        return _rebound(tree, call, dotted(call.args[0]), tree.text(call, (method, tree.text(method)[:-1])))
    if method.attr in _RANDOM_FILLS:
        callee = f"torch.empty_like({receiver}).{method.attr}"
    elif has_plain_form:
        callee = f"{receiver}.{method.attr[:-1]}"
    else:
        callee = f"{receiver}.clone().{method.attr}"
    root = method.value
    while isinstance(root, ast.Call) and isinstance(root.func, ast.Attribute) and root.func.attr.endswith("_"):
        root = root.func.value
    name = dotted(root)
    if name is None and isinstance(root, ast.Subscript) and (name := dotted(root.value)):
        return f"{name} = {name}.clone()\n{statement_text(tree, tree.statement(call))}"
    return _rebound(tree, call, name, tree.text(call, (method, callee)))


def _rebound(tree: Tree, call: ast.Call, name: str | None, replacement: str) -> str | None:
    """A call whose result was dropped must now be assigned."""
    statement = replaced(tree, call, replacement)
    if statement and isinstance(tree.statement(call), ast.Expr):
        outer: ast.AST = call
        while isinstance(tree.parents[outer], ast.Attribute):
            outer = tree.parents[tree.parents[outer]]
        if isinstance(outer, ast.Expr) or isinstance(tree.parents[outer], ast.Expr):
            return name and f"{name} = {statement}"
    return statement


def _place(node: Located) -> ast.expr | None:
    if isinstance(node, ast.AugAssign):
        return node.target
    if isinstance(node, ast.Subscript):
        return node
    if not isinstance(node, ast.Call):
        return None
    if isinstance(node.func, ast.Attribute) and node.func.attr.endswith("_"):
        return next(iter(node.args), None) if _is_namespace(dotted(node.func.value) or "") else node.func.value
    return next((keyword.value for keyword in node.keywords if keyword.arg == "out"), None)


def _target(node: Located) -> ast.expr | None:
    target = _place(node)
    while isinstance(target, ast.Subscript):
        target = target.value
    return target


def _is_namespace(receiver: str) -> bool:
    return receiver in ("torch", "F", "init") or receiver.endswith((".init", ".functional"))
