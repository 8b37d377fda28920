"""Whether, by the source, one line's value goes into another's. This is the evidence where tensors can't carry it."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable

from autograd_probe.source.lines import Line, Stack, shared_depth
from autograd_probe.source.syntax import LOOPS, Located, Tree, contains, dotted, end, expression_at, start

_FILLING_METHODS = frozenset({"append", "extend", "insert", "add", "update", "appendleft"})


@functools.lru_cache(maxsize=16384)
def flows(source: Stack, use: Stack, operand: ast.expr | None = None) -> bool:
    """Whether the value made at `source` is an ingredient of the expression at `use`, or of that operand of it."""
    if not source.levels or not use.levels:
        return False
    meeting = min(shared_depth(source, use), len(source.levels) - 1, len(use.levels) - 1)
    made = [expression_at(line) for line in source.levels[meeting:]]
    used = [expression_at(line) for line in use.levels[meeting:]]
    makers, users = [at for at in made if at], [at for at in used if at]
    if len(makers) < len(made) or len(users) < len(used):
        return False
    if not all(_is_returned(tree, node) for tree, node in makers[1:]):
        return False
    wanted: list[Located] = [operand or users[-1][1]]
    for (tree, node), (_, call) in zip(users[:0:-1], users[-2::-1], strict=True):
        wanted = _arguments_for(_slice(tree, wanted)[1], tree.scope(node), call)
    tree, maker = makers[0]
    return tree is users[0][0] and any(contains(part, maker) for part in _slice(tree, wanted)[0])


def stores_of(tree: Tree, scope: ast.AST, name: str) -> list[tuple[ast.stmt, ast.expr, bool]]:
    """Each statement that puts a value in `name`: the statement, the value, and whether it replaces the old one."""
    return _stores(tree, scope).get(name, [])


def fillings(line: Line, name: str) -> list[Line]:
    """The statements in the line's file that add to a container of that name, unless they plainly add a number."""
    at = expression_at(line)
    found = []
    for node in at[0].parents if at else ():
        match node:
            case ast.Call(func=ast.Attribute(value=target, attr=method), args=[*_, value]) if (
                method in _FILLING_METHODS
            ):
                pass
            case ast.Assign(targets=[ast.Subscript(value=target)], value=value) | ast.AugAssign(target, _, value):
                pass
            case _:
                continue
        while isinstance(target, (ast.Subscript, ast.Call)):
            target = target.value if isinstance(target, ast.Subscript) else getattr(target.func, "value", target.func)
        plain = isinstance(value, ast.Call) and ast.unparse(value.func).endswith((".item", ".detach", "float"))
        if (dotted(target) or "").rpartition(".")[2] == name and not plain:
            found.append(line.moved_to((*start(node), *end(node))))
    return found


def _is_returned(tree: Tree, node: Located) -> bool:
    scope = tree.scope(node)
    if isinstance(scope, ast.Lambda):
        return True
    results = [n.value for n in tree.members(scope) if isinstance(n, ast.Return) and n.value]
    return any(contains(part, node) for part in _slice(tree, results)[0])


def _arguments_for(names: set[str], function: ast.AST, call: Located) -> list[Located]:
    if isinstance(function, ast.Module) or not isinstance(call, ast.Call):
        return []
    assert isinstance(function, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda))
    order = [a.arg for a in (*function.args.posonlyargs, *function.args.args) if a.arg not in ("self", "cls")]
    passed = [*zip(order, call.args, strict=False), *((keyword.arg, keyword.value) for keyword in call.keywords)]
    return [value for name, value in passed if name in names]


def _slice(tree: Tree, expressions: Iterable[Located]) -> tuple[list[Located], set[str]]:
    """The expressions of one function that go into these, and the names that come from outside it."""
    parts, outside = list(expressions), set()
    seen = set(parts)
    for part in parts:
        for node in ast.walk(part):
            if isinstance(node, (ast.Name, ast.Attribute)) and (name := dotted(node)):
                values, complete = _values_reaching(tree, node, name)
                if not complete:
                    outside.add(name)
                parts += [value for value in values if value not in seen]
                seen.update(values)
    return parts, outside


def _values_reaching(tree: Tree, use: ast.expr, name: str) -> tuple[list[ast.expr], bool]:
    stores = stores_of(tree, tree.scope(use), name)
    if not stores:
        return [], False
    enclosing = list(tree.ancestors(use))
    earlier = [(s, value, replaces) for s, value, replaces in stores if end(value) <= start(use)]
    certain = [s for s, _, replaces in earlier if replaces and (tree.parents[s] in enclosing or s in enclosing)]
    last = max(certain, key=start, default=None)
    values = [value for statement, value, _ in earlier if last is None or start(statement) >= start(last)]
    for loop in enclosing:
        if isinstance(loop, LOOPS) and (last is None or not contains(loop, last)):
            values += [value for statement, value, _ in stores if contains(loop, statement)]
    return values, last is not None


@functools.lru_cache(maxsize=512)
def _stores(tree: Tree, scope: ast.AST) -> dict[str, list[tuple[ast.stmt, ast.expr, bool]]]:
    found: dict[str, list[tuple[ast.stmt, ast.expr, bool]]] = {}

    def store(target: ast.expr, value: ast.expr, replaces: bool) -> None:
        if isinstance(target, (ast.Tuple, ast.List)):
            paired = isinstance(value, (ast.Tuple, ast.List)) and len(value.elts) == len(target.elts)
            for index, element in enumerate(target.elts):
                store(element, value.elts[index] if paired else value, replaces)  # type: ignore[attr-defined]
        elif isinstance(target, (ast.Subscript, ast.Starred)):
            store(target.value, value, False)
        elif name := dotted(target):
            found.setdefault(name, []).append((tree.statement(target), value, replaces))

    for node in tree.members(scope):
        match node:
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    store(target, value, True)
            case ast.AnnAssign(target=target, value=ast.expr() as value) | ast.For(target=target, iter=value):
                store(target, value, True)
            case ast.AugAssign(target=target, value=value) | ast.NamedExpr(target=target, value=value):
                store(target, value, False)
            case ast.Call(func=ast.Attribute(value=target, attr=method), args=[*_, value]):
                if method in _FILLING_METHODS:
                    store(target, value, False)
    return found
