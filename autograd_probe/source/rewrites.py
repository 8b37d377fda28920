"""The user's statements, rewritten as repairs. Each function returns None where it can't be sure of the result."""

from __future__ import annotations

import ast
import re
import textwrap

from autograd_probe.source.lines import Line
from autograd_probe.source.syntax import Located, Tree, bracketed, dotted, end, expression_at, start

_RANDOM_FILLS = frozenset({"normal_", "uniform_", "random_", "bernoulli_", "exponential_", "log_normal_", "cauchy_"})
_CONVERSIONS = frozenset({"detach", "detach_", "item", "data", "long", "int", "tolist", "numpy", "bool", "byte"})
_WRAPPERS = (".tensor", ".as_tensor", "Variable", ".from_numpy")
_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return)


def written_name(line: Line) -> str | None:
    """The tensor that an in-place operation writes to, as the line spells it."""
    at = expression_at(line)
    target = _target(at[1]) if at else None
    return at[0].text(target) if at and target else None


def writes_to_argument(line: Line) -> bool:
    code = line.code.code
    return written_name(line) in code.co_varnames[: code.co_argcount]


def out_of_place(line: Line, operation: str, has_plain_form: bool, through_view: bool) -> str | None:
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
                return _replaced(tree, keyword.value, "False")
            if keyword.arg == "out" and (name := dotted(keyword.value)):
                call = ast.unparse(ast.Call(node.func, node.args, [k for k in node.keywords if k is not keyword]))
                return _rebound(tree, node, name, call)
        if isinstance(node.func, ast.Attribute) and node.func.attr == operation and operation.endswith("_"):
            return _method_out_of_place(tree, node, node.func, has_plain_form)
    target = _target(node)
    if target and (name := dotted(target)) and isinstance(statement, _SIMPLE):
        if isinstance(statement, (ast.Assign, ast.AugAssign)) and name in map(dotted, ast.walk(statement.value)):
            return _computed_first(tree, statement, name)
        return f"{name} = {name}.clone()\n{_statement_text(tree, statement)}"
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
        return f"{name} = {name}.clone()\n{_statement_text(tree, tree.statement(call))}"
    return _rebound(tree, call, name, tree.text(call, (method, callee)))


def _rebound(tree: Tree, call: ast.Call, name: str | None, replacement: str) -> str | None:
    """A call whose result was dropped must now be assigned."""
    statement = _replaced(tree, call, replacement)
    if statement and isinstance(tree.statement(call), ast.Expr):
        outer: ast.AST = call
        while isinstance(tree.parents[outer], ast.Attribute):
            outer = tree.parents[tree.parents[outer]]
        if isinstance(outer, ast.Expr) or isinstance(tree.parents[outer], ast.Expr):
            return name and f"{name} = {statement}"
    return statement


def without_cut(line: Line) -> str | None:
    """The statement at `line`, without the conversion that drops the history."""
    at = expression_at(line)
    if at is None:
        return None
    tree, node = at
    method = node.func if isinstance(node, ast.Call) else node
    if isinstance(method, ast.Attribute) and method.attr in _CONVERSIONS:
        if isinstance(tree.parents[node], ast.Attribute) and tree.parents[node].attr == "item":  # type: ignore[attr-defined]
            node = tree.parents[tree.parents[node]]  # type: ignore[assignment]
        outer = tree.parents[node]
        if isinstance(outer, ast.Call) and outer.args[:1] == [node] and (dotted(outer.func) or "").endswith(_WRAPPERS):
            node = outer
        kept = tree.text(method.value)
        code = _replaced(tree, node, f"({kept})" if _needs_brackets(tree, node, method.value) else kept)
        return code and re.sub(r"^([\w.]+)\.data(?=\[)", r"\1", code)  # nor may its target be written through .data
    callee = dotted(method) or ""
    if callee.startswith("math."):
        return _replaced(tree, method, callee.replace("math", "torch", 1))
    return with_call_replaced(line, "{}") if callee in ("float", "int") else None


def with_call_replaced(line: Line, template: str) -> str | None:
    """The statement at `line`, with its call replaced by `template` around the call's first argument."""
    at = expression_at(line)
    if at is None or not isinstance(at[1], ast.Call) or not at[1].args:
        return None
    tree, call, argument = at[0], at[1], at[1].args[0]
    kept = tree.text(argument)
    dtype = next((f".to({tree.text(k.value)})" for k in call.keywords if k.arg == "dtype"), "")
    if template == "{}" and (_needs_brackets(tree, call, argument) or (dtype and isinstance(argument, ast.BinOp))):
        kept = f"({kept})"
    return _replaced(tree, call, template.format(kept) + dtype)


def with_keyword(line: Line, keyword: str, value: str | None) -> str | None:
    """The statement at `line`, with that keyword argument of its call set, or removed if `value` is None."""
    at = expression_at(line)
    if at is None or not isinstance(at[1], ast.Call):
        return None
    tree, call = at[0], at[1]
    arguments = [tree.text(argument) for argument in call.args]
    arguments += [ast.unparse(other) for other in call.keywords if other.arg != keyword]
    arguments += [] if value is None else [f"{keyword}={value}"]
    return _replaced(tree, call, f"{tree.text(call.func)}({', '.join(arguments)})")


def mentions(line: Line, name: str) -> bool:
    return _mention(line, name) is not None


def with_method(line: Line, name: str, method: str) -> str | None:
    """The statement at `line`, with `.method()` called on `name` where the line's expression uses it."""
    found = _mention(line, name)
    if found is None:
        return None
    tree, node = found
    while isinstance(parent := tree.parents[node], ast.Subscript) and parent.value is node:
        node = parent  # the name may be a list's
    if not isinstance(getattr(node, "ctx", None), ast.Load):
        return None
    return _replaced(tree, node, f"{tree.text(node)}.{method}()")


def assigned_name(line: Line) -> str | None:
    """The target of the statement that assigns the line's expression."""
    at = expression_at(line)
    statement = at[0].parents[at[1]] if at else None
    return at[0].text(statement.targets[0]) if at and isinstance(statement, ast.Assign) else None


def only_for_effect(line: Line) -> bool:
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


def _mention(line: Line, name: str) -> tuple[Tree, ast.expr] | None:
    at = expression_at(line)
    if at:
        for node in ast.walk(at[1]):
            loaded = isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Load)
            if loaded and isinstance(node, ast.expr) and at[0].text(node) == name:
                return at[0], node
    return None


def _target(node: Located) -> ast.expr | None:
    target: ast.expr | None = None
    if isinstance(node, ast.AugAssign):
        target = node.target
    elif isinstance(node, ast.Subscript):
        target = node
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr.endswith("_"):
        in_namespace = _is_namespace(dotted(node.func.value) or "")
        target = next(iter(node.args), None) if in_namespace else node.func.value
    elif isinstance(node, ast.Call):
        target = next((keyword.value for keyword in node.keywords if keyword.arg == "out"), None)
    while isinstance(target, ast.Subscript):
        target = target.value
    return target


def _is_namespace(receiver: str) -> bool:
    return receiver in ("torch", "F", "init") or receiver.endswith((".init", ".functional"))


def _needs_brackets(tree: Tree, old: Located, new: ast.expr) -> bool:
    loose = isinstance(new, (ast.BinOp, ast.UnaryOp, ast.IfExp, ast.Compare))
    return loose and isinstance(tree.parents[old], (ast.BinOp, ast.UnaryOp, ast.Attribute, ast.Subscript, ast.Compare))


def _replaced(tree: Tree, node: Located, replacement: str) -> str | None:
    statement = tree.statement(node)
    return _statement_text(tree, statement, (node, replacement)) if isinstance(statement, _SIMPLE) else None


def _statement_text(tree: Tree, statement: ast.stmt, replacing: tuple[Located, str] | None = None) -> str:
    return textwrap.dedent(" " * statement.col_offset + tree.text(statement, replacing))


def gathers(line: Line) -> bool:
    """Whether the line's call is one such as `torch.Tensor(parts)`, and not `float(x)`."""
    at = expression_at(line)
    return at is not None and isinstance(at[1], ast.Call) and (dotted(at[1].func) or "").endswith("Tensor")


def with_result_cloned(line: Line) -> str | None:
    at = expression_at(line)
    if at is None or not isinstance(at[1], ast.Call) or "," in (assigned_name(line) or ""):
        return None
    return _replaced(*at, f"{at[0].text(at[1])}.clone()")


def with_stored_detached(line: Line) -> str | None:
    """The statement at `line`, storing or adding its value detached."""
    at = expression_at(line)
    value: ast.expr | None = None
    match at and at[1]:
        case ast.Call(args=[*_, last]) | ast.AugAssign(value=last) | ast.Assign(value=last) | ast.BinOp(right=last):
            value = last
    if at is None or value is None or isinstance(value, (ast.Tuple, ast.List, ast.Dict)):
        return None
    text = at[0].text(value)
    return _replaced(
        at[0], value, f"({text}).detach()" if isinstance(value, (ast.BinOp, ast.UnaryOp)) else f"{text}.detach()"
    )


def stacked(line: Line) -> str | None:
    """The statement at `line`, with `torch.stack` for a constructor that copies a list of tensors."""
    at = expression_at(line)
    if at is None or not isinstance(at[1], ast.Call) or not at[1].args:
        return None
    tree, rows = at[0], at[1].args[0]
    if any(isinstance(node, ast.Constant) for row in ast.walk(rows) for node in getattr(row, "elts", ())):
        return None  # stack takes no plain numbers
    if isinstance(rows, ast.List) and all(isinstance(row, ast.List) for row in rows.elts):
        return _replaced(
            tree, at[1], f"torch.stack([{', '.join(f'torch.stack({tree.text(row)})' for row in rows.elts)}])"
        )
    return with_call_replaced(line, "torch.stack({})")


def in_place(line: Line) -> str | None:
    """`w -= x` for `w = w - x`."""
    at = expression_at(line)
    match at and at[0].statement(at[1]):
        case ast.Assign(targets=[target], value=ast.BinOp(left, ast.Add() | ast.Sub() as sign, right)) if at:
            if dotted(target) and dotted(target) == dotted(left):
                return f"{dotted(target)} {'+' if isinstance(sign, ast.Add) else '-'}= {at[0].text(right)}"
    return None
