"""Rewrites the code that sets up a run: what an optimizer is given, and which grad mode a block has."""

from __future__ import annotations

import ast

from autograd_probe.source import edits
from autograd_probe.source.edits import Rewrite
from autograd_probe.source.lines import Line, Stack, TorchPart
from autograd_probe.source.rewrites import with_keywords
from autograd_probe.source.scopes import can_run_at, imported_name, imports_torch, names_in
from autograd_probe.source.statements import beside, following, meeting, statement_at, uses_attribute, with_wrappers
from autograd_probe.source.syntax import dotted, expression_at, start

_AUTOCASTS = ("torch.autocast", ".amp.autocast")


def with_parameter_group(built: Stack, parameters: str, attached: Stack | None) -> Rewrite | None:
    """Hand more parameters to the optimizer that `built` makes, as soon as both exist.

    The place must run just once, since a second add_param_group() raises. It must also precede any scheduler, which
    has a rate only for the groups that it found.
    """
    match statement_at(built.user):
        case (tree, ast.Assign(targets=[target], value=ast.Call()) as construction) if not built.library and dotted(
            target
        ):
            optimizer = tree.text(target)
        case _:
            return None
    rest = following(tree, construction)
    earlier = [each for each in tree.block(construction) if each not in rest]
    needed = names_in([ast.parse(parameters)], ast.Load) - names_in(earlier, ast.Store)
    assignments = [each for each in rest if isinstance(each, ast.Assign)]
    makers: list[ast.stmt] = [each for each in assignments if needed & names_in([each], ast.Store)]
    if attached:
        found = meeting(attached, built)
        if found is None:
            return None
        _, attachment, _ = found
        makers.append(with_wrappers(tree, attachment, construction))
        if makers[-1] not in rest:
            return None
    place = max([construction, *makers], key=start)
    passed = [each for each in rest if start(each) <= start(place)]
    calls = [node for each in passed for node in ast.walk(each) if isinstance(node, ast.Call)]
    if any(optimizer in map(dotted, (*call.args, *(each.value for each in call.keywords))) for call in calls):
        return None
    if not can_run_at(tree, place, parameters):
        return None
    return edits.insert_after(tree, place, f'{optimizer}.add_param_group({{"params": {parameters}}})')


def built_after(built: Stack, replacements: list[Stack]) -> list[Rewrite | None]:
    """Move an optimizer's construction below the statements that replace its parameters, if nothing uses it before."""
    meetings = [meeting(built, replacement) for replacement in replacements]
    if not meetings or meetings[0] is None:
        return [None]
    tree, construction, _ = meetings[0]
    rest = following(tree, construction)
    places = [
        beside(tree, found[2], construction) if found and found[1] is construction else None for found in meetings
    ]
    if not isinstance(construction, ast.Assign) or not all(place in rest for place in places):
        return [None]
    passed = rest[: max(rest.index(place) for place in places if place) + 1]
    if names_in([construction], ast.Store) & names_in(passed, ast.Load):
        return [None]
    # A list of parameters that was made earlier would still hold the old ones.
    if not uses_attribute(construction, "parameters", "named_parameters"):
        return [None]
    return edits.move(tree, construction, passed[-1], after=True)


def no_grad_for_inference_mode(line: Line | None) -> Rewrite | None:
    """Write `torch.no_grad` in place of the `torch.inference_mode` of a `with` statement or a decorator."""
    found = expression_at(line)
    if found is None:
        return None
    tree, node = found
    modes: list[ast.AST] = [node]
    if isinstance(node, ast.With):  # before 3.13, Python marks the whole block
        modes = [item.context_expr for item in node.items]
    for mode in modes:
        if isinstance(mode, ast.Call) and imported_name(tree, mode.func) == "torch.inference_mode":
            if imports_torch(tree) and not mode.args and not mode.keywords:
                return edits.replace(tree, mode.func, "torch.no_grad")
    return None


def with_gradients_dropped(frozen: Stack | None) -> Rewrite | None:
    """After `p.requires_grad = False` or `module.requires_grad_(False)`, set those gradients to None."""
    if frozen is None or frozen.library:
        return None
    match statement_at(frozen.user):
        case (tree, ast.Assign(targets=[ast.Attribute(value=tensor, attr="requires_grad")], value=flag) as statement):
            code = f"{tree.text(tensor)}.grad = None"
        case (tree, ast.Expr(ast.Call(ast.Attribute(value=subject, attr="requires_grad_"), args=[flag])) as statement):
            is_module = frozen.passes(TorchPart.NN)
            code = f"{tree.text(subject)}.zero_grad()" if is_module else f"{tree.text(subject)}.grad = None"
        case _:
            return None
    if not isinstance(flag, ast.Constant):  # the same line may unfreeze others, whose gradients are accumulating
        return None
    return edits.insert_after(tree, statement, code)


def without_cast_cache(line: Line | None) -> Rewrite | None:
    """Pass `cache_enabled=False` to the autocast of a `with` statement."""
    found = expression_at(line)
    if found is None:
        return None
    tree, node = found
    modes = [item.context_expr for item in node.items] if isinstance(node, ast.With) else [node]
    for mode in modes:
        if isinstance(mode, ast.Call) and (imported_name(tree, mode.func) or "").endswith(_AUTOCASTS):
            return with_keywords(tree, mode, {"cache_enabled": "False"})
    return None
