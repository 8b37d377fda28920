"""The names that the source gives to the result of an operation, also after its function has returned."""

from __future__ import annotations

import ast
import enum
import functools
from dataclasses import dataclass

from autograd_probe.source.lines import Line, Origin, Stack
from autograd_probe.source.syntax import Located, Tree, dotted, end, expression_at, start

# Where a value sits inside an expression's result: indices and keys, outermost first; None for an unknown one.
Path = tuple[int | str | None, ...]


class HolderKind(enum.IntEnum):
    VARIABLE = 0
    KEY = 1  # or an attribute
    SLOT = 2
    FUNCTION = 3
    ARGUMENT = 4


@dataclass(frozen=True)
class Holder:
    name: str
    kind: HolderKind
    depth: int  # the level of the stack; 0 is outermost
    in_library: bool
    spelled: str = ""  # as it is written there: self.style_loss for style_loss

    @property
    def rank(self) -> tuple[int, bool, int, HolderKind]:
        """Lower is better."""
        return max(self.kind, HolderKind.KEY), self.in_library, self.depth, self.kind


@functools.lru_cache(maxsize=8192)
def holders_of(stack: Stack, slot: int | None = None, unpacked: bool = False) -> tuple[Holder, ...]:
    """`slot` is the index that a subscript had at run time. With `unpacked`, the value is any part of the result."""
    found: list[Holder] = []
    paths: set[Path] = {(None,), ()} if unpacked else {()}
    for depth in reversed(range(len(stack.levels))):
        line = stack.levels[depth]
        at = expression_at(line)
        if at is None:
            break
        follower = _Follower(at[0], line, depth, slot, unpacked)
        for path in paths:
            follower.follow(at[1], path)
        found += follower.holders
        paths = follower.returned
        if () in paths and (function := _function_name(stack, depth)):
            found.append(Holder(function, HolderKind.FUNCTION, depth, line.origin is Origin.LIBRARY))
        if not paths:
            break
    return tuple(found)


def ranked_holders(stack: Stack, *, unpacked: bool = False) -> list[Holder]:
    """The best name first."""
    return sorted(holders_of(stack, None, unpacked), key=lambda holder: holder.rank)


def _function_name(stack: Stack, depth: int) -> str | None:
    name = stack.levels[depth].function
    if name in ("forward", "__call__", "<lambda>"):
        at = expression_at(stack.levels[depth - 1]) if depth else None
        callee = dotted(at[1].func) if at and isinstance(at[1], ast.Call) else None
        return callee.rpartition(".")[2] if callee and callee != "self" else None
    return name if name.isidentifier() else None


class _Follower:
    """Follows a value through one function."""

    def __init__(self, tree: Tree, line: Line, depth: int, slot: int | None, unpacked: bool) -> None:
        self.tree, self.line, self.depth, self.slot, self.unpacked = tree, line, depth, slot, unpacked
        self.holders: list[Holder] = []
        self.returned: set[Path] = set()
        self.visited: set[tuple[ast.AST, Path]] = set()

    def follow(self, node: Located, path: Path) -> None:
        if (node, path) in self.visited or len(path) > 4:
            return
        self.visited.add((node, path))
        if isinstance(node, ast.AugAssign):
            self._bind(node.target, path, node)
            return
        match parent := self.tree.parents.get(node):
            case ast.Assign(targets=targets, value=value) if value is node:
                for target in targets:
                    self._bind(target, path, parent)
            case ast.AnnAssign(target=target, value=value) if value is node:
                self._bind(target, path, parent)
            case ast.NamedExpr(target=target):
                self._bind(target, path, parent)
                self.follow(parent, path)
            case ast.Return() | ast.Lambda():
                self.returned.add(path)
            case ast.IfExp(test=test) if test is not node:
                self.follow(parent, path)
            case ast.Tuple(elts=elements) | ast.List(elts=elements):
                self.follow(parent, (list[ast.AST](elements).index(node), *path))
            case ast.Dict(keys=keys, values=values) if node in values:
                key = keys[list[ast.AST](values).index(node)]
                if isinstance(key, ast.Constant) and isinstance(key.value, str):
                    self._keyed(key.value, parent, path)
            case ast.keyword(arg=str(key)):
                call = self.tree.parents[parent]
                if isinstance(call, ast.Call) and _builds_record(call):
                    self._keyed(key, call, path)
            case ast.Subscript(value=value, slice=ast.Constant(value=key)) if value is node and path[:1] == (key,):
                self.follow(parent, path[1:])
            case ast.Attribute(attr=key) if path[:1] == (key,):
                self.follow(parent, path[1:])

    def _keyed(self, key: str, container: Located, path: Path) -> None:
        if not path:
            self._add(key, HolderKind.KEY, "")
        self.follow(container, (key, *path))

    def _bind(self, target: ast.expr, path: Path, assignment: Located) -> None:
        match target:
            case ast.Tuple(elts=elements) | ast.List(elts=elements) if path:
                if not any(isinstance(element, ast.Starred) for element in elements):
                    for index, element in enumerate(elements):
                        if path[0] in (index, None):
                            self._bind(element, path[1:], assignment)
            case ast.Name(id=name):
                if not path or (self.unpacked and path == (None,)):
                    self._add(name, HolderKind.VARIABLE, name)
                elif len(path) == 1 and isinstance(path[0], int):
                    self._add(f"{name}[{path[0]}]", HolderKind.SLOT, f"{name}[{path[0]}]")
                self._follow_uses(name, path, assignment)
            case ast.Attribute(attr=name) if not path:
                self._add(name, HolderKind.KEY, self.tree.text(target))
            case ast.Subscript(value=container, slice=index) if not path:
                key = index.value if isinstance(index, ast.Constant) else self.slot
                if isinstance(key, str):
                    self._add(key, HolderKind.KEY, self.tree.text(target))
                    if isinstance(container, ast.Name):
                        self._follow_uses(container.id, (key,), assignment)
                elif isinstance(key, int) and (vector := dotted(container)):
                    self._add(f"{vector.rpartition('.')[2]}[{key}]", HolderKind.SLOT, f"{vector}[{key}]")

    def _follow_uses(self, name: str, path: Path, assignment: Located) -> None:
        scope = self.tree.members(self.tree.scope(assignment))
        later = [n for n in scope if isinstance(n, ast.Name) and n.id == name and start(n) >= end(assignment)]
        enclosing = set(self.tree.ancestors(assignment))
        rebinds = (self.tree.statement(n) for n in later if isinstance(n.ctx, ast.Store))
        certain = [end(statement) for statement in rebinds if self.tree.parents[statement] in enclosing]
        for use in later:
            if isinstance(use.ctx, ast.Load) and (not certain or start(use) < min(certain)):
                self.follow(use, path)

    def _add(self, name: str, kind: HolderKind, spelled: str) -> None:
        if name.strip("_"):
            self.holders.append(Holder(name, kind, self.depth, self.line.origin is Origin.LIBRARY, spelled))


def _builds_record(call: ast.Call) -> bool:
    callee = (dotted(call.func) or "").rpartition(".")[2]
    return callee in ("dict", "update") or callee[:1].isupper()
