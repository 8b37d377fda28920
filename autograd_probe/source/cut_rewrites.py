"""A statement that drops a tensor's history, rewritten to keep it."""

from __future__ import annotations

import ast
import re

from autograd_probe.source.lines import Line
from autograd_probe.source.rewrites import replaced
from autograd_probe.source.syntax import Located, Tree, dotted, expression_at

_CONVERSIONS = frozenset({"detach", "detach_", "item", "data", "long", "int", "tolist", "numpy", "bool", "byte"})
_WRAPPERS = (".tensor", ".as_tensor", "Variable", ".from_numpy")


def without_cut(line: Line | None) -> str | None:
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
        code = replaced(tree, node, f"({kept})" if _needs_brackets(tree, node, method.value) else kept)
        return code and re.sub(r"^([\w.]+)\.data(?=\[)", r"\1", code)  # nor may its target be written through .data
    callee = dotted(method) or ""
    if callee.startswith("math."):
        return replaced(tree, method, callee.replace("math", "torch", 1))
    return with_call_replaced(line, "{}") if callee in ("float", "int") else None


def with_call_replaced(line: Line | None, template: str) -> str | None:
    """The statement at `line`, with its call replaced by `template` around the call's first argument."""
    at = expression_at(line)
    if at is None or not isinstance(at[1], ast.Call) or not at[1].args:
        return None
    tree, call, argument = at[0], at[1], at[1].args[0]
    kept = tree.text(argument)
    dtype = next((f".to({tree.text(k.value)})" for k in call.keywords if k.arg == "dtype"), "")
    if template == "{}" and (_needs_brackets(tree, call, argument) or (dtype and isinstance(argument, ast.BinOp))):
        kept = f"({kept})"
    return replaced(tree, call, template.format(kept) + dtype)


def gathers(line: Line | None) -> bool:
    """Whether the line's call is one such as `torch.Tensor(parts)`, and not `float(x)`."""
    at = expression_at(line)
    return at is not None and isinstance(at[1], ast.Call) and (dotted(at[1].func) or "").endswith("Tensor")


def stacked(line: Line | None) -> str | None:
    """The statement at `line`, with `torch.stack` for a constructor that copies a list of tensors."""
    at = expression_at(line)
    if at is None or not isinstance(at[1], ast.Call) or not at[1].args:
        return None
    tree, rows = at[0], at[1].args[0]
    if any(isinstance(node, ast.Constant) for row in ast.walk(rows) for node in getattr(row, "elts", ())):
        return None  # stack takes no plain numbers
    if isinstance(rows, ast.List) and all(isinstance(row, ast.List) for row in rows.elts):
        return replaced(
            tree, at[1], f"torch.stack([{', '.join(f'torch.stack({tree.text(row)})' for row in rows.elts)}])"
        )
    return with_call_replaced(line, "torch.stack({})")


def _needs_brackets(tree: Tree, old: Located, new: ast.expr) -> bool:
    loose = isinstance(new, (ast.BinOp, ast.UnaryOp, ast.IfExp, ast.Compare))
    return loose and isinstance(tree.parents[old], (ast.BinOp, ast.UnaryOp, ast.Attribute, ast.Subscript, ast.Compare))
