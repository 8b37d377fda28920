"""Rewrites a collective that drops the gradient into its differentiable form."""

from __future__ import annotations

import ast

from autograd_probe.source import edits
from autograd_probe.source.edits import Rewrite
from autograd_probe.source.lines import Line
from autograd_probe.source.scopes import imported_name, imports_torch, unused_name
from autograd_probe.source.statements import statement_at
from autograd_probe.source.syntax import Tree

# The names of each one's parameters, in order
_INTO_ONE_TENSOR = ("output_tensor", "input_tensor", "group", "async_op")
_PARAMETERS = {
    "all_gather": ("tensor_list", "tensor", "group", "async_op"),
    "all_gather_into_tensor": _INTO_ONE_TENSOR,
    "all_gather_single": _INTO_ONE_TENSOR,
    "all_to_all_single": ("output", "input", "output_split_sizes", "input_split_sizes", "group", "async_op"),
}


def differentiable(line: Line | None, *, undoes_detach: bool = False) -> Rewrite | None:
    """Rewrite a statement such as `dist.all_gather(pieces, x)`. One with `async_op=True` has no such form.

    With `undoes_detach`, what it sends has to be written as `x.detach()` or `x.data`, and becomes `x`.
    """
    match statement_at(line):
        case (tree, ast.Expr(ast.Call() as call) as statement):
            name = (imported_name(tree, call.func) or "").removeprefix("torch.distributed.")
        case _:
            return None
    arguments = _arguments(call, _PARAMETERS.get(name, ()))
    if arguments is None:
        return None
    output, sent, options = arguments
    sent_code = _without_detach(tree, sent) if undoes_detach else tree.text(sent)
    if sent_code is None:
        return None
    rest = ", ".join([sent_code, *(f"{key}={tree.text(value)}" for key, value in options.items())])
    # A plain `import torch.distributed.nn` would make `torch` a local variable of the function.
    module = unused_name(tree, statement, "dist_nn")
    if name == "all_gather" and isinstance(output, (ast.Name, ast.Attribute)):
        code = f"{tree.text(output)}[:] = {module}.all_gather({rest})"
    elif not isinstance(output, ast.Name) or _is_parameter(output, tree.scope(statement)):
        return None  # someone else expects that tensor to be filled
    elif name == "all_to_all_single":
        code = f"{output.id} = {module}.all_to_all_single({output.id}, {rest})"
    elif imports_torch(tree):
        code = f"{output.id} = torch.stack({module}.all_gather({rest})).view_as({output.id})"
    else:
        return None
    return edits.replace_statement(tree, statement, f"import torch.distributed.nn.functional as {module}", code)


def _arguments(call: ast.Call, parameters: tuple[str, ...]) -> tuple[ast.expr, ast.expr, dict[str, ast.expr]] | None:
    """Return what a blocking call fills, what it sends, and its other arguments by name."""
    if not parameters or any(isinstance(argument, ast.Starred) for argument in call.args):
        return None
    given = dict(zip(parameters, call.args, strict=False))
    given.update({keyword.arg or "**": keyword.value for keyword in call.keywords})
    match given.pop("async_op", None):
        case None | ast.Constant(value=False) if "**" not in given and given.keys() >= set(parameters[:2]):
            return given.pop(parameters[0]), given.pop(parameters[1]), given
    return None


def _without_detach(tree: Tree, sent: ast.expr) -> str | None:
    match sent:
        case ast.Call(func=ast.Attribute(value=tensor, attr="detach")) | ast.Attribute(value=tensor, attr="data"):
            return tree.text(tensor)
        case ast.Call(func=ast.Attribute(value=tensor, attr="contiguous" | "clone" as method), args=[], keywords=[]):
            inner = _without_detach(tree, tensor)
            if inner is not None:
                return f"{inner}.{method}()" if inner.isidentifier() else f"({inner}).{method}()"
    return None


def _is_parameter(variable: ast.Name, scope: ast.AST) -> bool:
    arguments = getattr(scope, "args", None)
    return arguments is not None and any(getattr(node, "arg", "") == variable.id for node in ast.walk(arguments))
