"""Rewrites a collective that drops the gradient into its differentiable form."""

from __future__ import annotations

import ast

from autograd_probe.source import edits
from autograd_probe.source.edits import Rewrite
from autograd_probe.source.lines import Line
from autograd_probe.source.scopes import imported_name, imports_torch, unused_name
from autograd_probe.source.statements import statement_at

_INTO_ONE_TENSOR = ("torch.distributed.all_gather_into_tensor", "torch.distributed.all_gather_single")


def differentiable_gather(line: Line | None) -> Rewrite | None:
    """Rewrite a statement such as `dist.all_gather(pieces, x)`. One with `async_op` has no such form."""
    match statement_at(line):
        case (tree, ast.Expr(ast.Call(func=function, args=[output, tensor], keywords=keywords)) as statement):
            pass
        case _:
            return None
    if any(keyword.arg != "group" for keyword in keywords):
        return None
    arguments = ", ".join([tree.text(tensor), *(f"group={tree.text(keyword.value)}" for keyword in keywords)])
    # A plain `import torch.distributed.nn` would make `torch` a local variable of the function.
    module = unused_name(tree, statement, "dist_nn")
    gathered = f"{module}.all_gather({arguments})"
    name = imported_name(tree, function)
    if name == "torch.distributed.all_gather" and isinstance(output, (ast.Name, ast.Attribute)):
        code = f"{tree.text(output)}[:] = {gathered}"
    elif name in _INTO_ONE_TENSOR and isinstance(output, ast.Name) and imports_torch(tree):
        if output.id in {node.arg for node in ast.walk(tree.scope(statement)) if isinstance(node, ast.arg)}:
            return None  # the caller expects its tensor to be filled
        code = f"{output.id} = torch.stack({gathered}).view_as({output.id})"
    else:
        return None
    return edits.replace_statement(tree, statement, f"import torch.distributed.nn.functional as {module}", code)
