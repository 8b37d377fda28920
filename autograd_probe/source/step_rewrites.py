"""Rewrites the order of the backwards, clears and steps in a training loop."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Container
from dataclasses import dataclass, field

from autograd_probe.source import edits
from autograd_probe.source.edits import Rewrite
from autograd_probe.source.lines import Stack, TorchPart
from autograd_probe.source.rewrites import with_keywords
from autograd_probe.source.scopes import can_run_at, imported_name, names_in
from autograd_probe.source.statements import (
    beside,
    following,
    meeting,
    method_call,
    receiver_of,
    statement_at,
    uses_attribute,
    with_wrappers,
)
from autograd_probe.source.syntax import Tree, call_at, dotted, start

Rewrites = list[Rewrite | None]  # [None] if there is no sure way


@dataclass
class Round:
    """A round is one backward, with the steps that follow it before the next."""

    backward: ast.Call
    optimizers: list[str] = field(default_factory=list)  # as the code writes them
    updates: list[ast.stmt] = field(default_factory=list)  # the steps, and the clears after them


def optimizer_at(step: Stack) -> str | None:
    """Return the optimizer as the user's call of `step` writes it."""
    match call_at(step.innermost):
        case (tree, ast.Call(func=ast.Attribute(value=receiver, attr="step"), args=arguments)) if not step.library:
            optimizer = receiver
            if step.passes(TorchPart.GRAD_SCALER):
                optimizer = next(iter(arguments), receiver)
            if not isinstance(optimizer, ast.Call):
                return tree.text(optimizer)
    return None


def cleared_after(stack: Stack, *clears: str) -> Rewrite | None:
    """Put the statements after an update, and after anything in its block that still reads the gradients."""
    found = statement_at(stack.user)
    if found is None:
        return None
    tree, update = found
    if isinstance(update, ast.Return) or hasattr(update, "body"):
        return None
    if stack.user and stack.user.function == "<lambda>":  # the statement only defines it, as for a hook
        return None
    if uses_attribute(update, "grad"):  # it is an update by hand, and a loop around it goes over the parameters
        loop = tree.parents[update]
        if isinstance(loop, ast.For) and not uses_attribute(loop, "backward"):
            update = loop
    before_backward = itertools.takewhile(lambda each: not uses_attribute(each, "backward"), following(tree, update))
    readers = [statement for statement in before_backward if uses_attribute(statement, "grad")]
    if not all(can_run_at(tree, update, clear) for clear in clears):
        return None
    return edits.insert_after(tree, [update, *readers][-1], *clears)


def closure_cleared(backward: Stack, step: Stack) -> Rewrite | None:
    """Clear the optimizer at the start of the closure that its step calls."""
    optimizer = optimizer_at(step)
    depth = len(step.levels)
    if optimizer is None or len(backward.levels) <= depth:
        return None
    found = statement_at(backward.levels[depth])
    if found is None:
        return None
    tree, statement = found
    closure = tree.scope(statement)
    clear = f"{optimizer}.zero_grad()"
    if not isinstance(closure, ast.FunctionDef) or not can_run_at(tree, statement, clear):
        return None
    first = closure.body[1] if ast.get_docstring(closure) else closure.body[0]
    return edits.insert_before(tree, first, clear)


def cleared_before(backward: Stack, step: Stack) -> Rewrite | None:
    """Clear the optimizer before all the backwards that one step is meant to apply, such as a loop of micro-batches."""
    found = meeting(backward, step)
    optimizer = optimizer_at(step)
    if found is None or optimizer is None:
        return None
    tree, backward_statement, step_statement = found
    first = beside(tree, backward_statement, step_statement)
    if first is None or start(first) >= start(step_statement) or statement_at(step.user) != (tree, step_statement):
        return None
    return edits.insert_before(tree, first, f"{optimizer}.zero_grad()")


def cleared_before_round(backward: Stack, step: Stack) -> Rewrite | None:
    """Do as `cleared_before`, unless the clear could drop a gradient that is meant to be accumulated for the step."""
    found = meeting(backward, step)
    cleared = cleared_before(backward, step)
    if found is None or cleared is None:
        return None
    tree, _, step_statement = found
    block = tree.block(step_statement)
    above = [each for each in block if each.lineno < cleared.line]
    since_step = itertools.takewhile(lambda each: not uses_attribute(each, "step"), reversed(above))
    if any(uses_attribute(each, "backward") for each in since_step):
        return None
    on_the_way = block[len(above) : block.index(step_statement)]
    may_skip_step = any(isinstance(node, (ast.Continue, ast.Return)) for each in on_the_way for node in ast.walk(each))
    if may_skip_step or not can_run_at(tree, on_the_way[0], cleared.text.strip()):
        return None
    return cleared


def removed_call(stack: Stack, method: str) -> Rewrite | None:
    """Remove the user's statement, if it is nothing but a call of that method."""
    found = statement_at(stack.user)
    if found is None or stack.library:
        return None
    tree, statement = found
    if method_call(statement, method) is None:
        return None
    return edits.remove(tree, statement)


def moved_clear(clear: Stack, anchor: Stack, *, after: bool) -> Rewrites:
    """Move a statement that clears gradients to just before a backward, or just after a step."""
    found = meeting(clear, anchor)
    if found is None:
        return [None]
    tree, statement, target = found
    if statement is target or not _is_only_for_effect(statement):
        return [None]
    statement = with_wrappers(tree, statement, target)
    if not after and (beside(tree, statement, target) is not statement or start(statement) < start(target)):
        return [None]
    if after and (statement in following(tree, target) or isinstance(target, ast.Return)):
        return [None]
    loop = tree.parents[target]
    if isinstance(loop, ast.For) and loop.body == [target]:  # it steps several optimizers
        target = loop
    return edits.move(tree, statement, target, after=after)


def moved_after_backward(write: Stack, backward: Stack, is_clip: bool = False) -> Rewrites:
    """Move a write to after the backward and its steps. Nothing on the way may compute with what was written.

    A clip stays before the steps, which it is there to bound.
    """
    found = meeting(write, backward)
    if found is None:
        return [None]
    tree, statement, last = found
    if statement is last or not _is_only_for_effect(statement):
        return [None]
    statement = with_wrappers(tree, statement, last)
    rest = following(tree, statement)
    if last not in rest or uses_attribute(statement, "grad", "step", "backward"):
        return [None]  # an update would apply other gradients down there
    on_the_way = rest[: rest.index(last) + 1]
    if not all(method_call(each, "zero_grad") or method_call(each, "backward") for each in on_the_way):
        return [None]
    computed = [receiver_of(call) for call in (method_call(each, "backward") for each in on_the_way) if call]
    if names_in(computed, ast.Load) & names_in([statement], ast.Load) - {"self"}:
        return [None]
    steps = [each for each in following(tree, last) if method_call(each, "step") and not is_clip]
    return edits.move(tree, statement, [last, *steps][-1], after=True)


def backwards_before_step(earlier: Stack, later: Stack) -> tuple[Tree, list[ast.Call]] | None:
    """Return both calls of backward() and those that follow them before a step, if all are statements of one block."""
    found = _in_one_block(earlier, later)
    if found is None:
        return None
    tree, first, second = found
    statements = [first, *following(tree, first)]
    before_step = list(itertools.takewhile(lambda each: not uses_attribute(each, "step"), statements))
    calls = [method_call(each, "backward") for each in before_step if uses_attribute(each, "backward")]
    if second not in before_step or method_call(first, "backward") is None or None in calls:
        return None
    return tree, [call for call in calls if call]


def summed(tree: Tree, calls: list[ast.Call]) -> Rewrites:
    """Make one backward of several that follow each other directly."""
    statements = [tree.statement(call) for call in calls]
    is_unbroken = following(tree, statements[0])[: len(calls) - 1] == statements[1:]
    if not is_unbroken or any(call.args or call.keywords or _is_function(tree, call) for call in calls):
        return [None]
    total = " + ".join(_as_summand(tree, receiver_of(call)) for call in calls)
    removals = [edits.remove(tree, statement) for statement in statements[:-1]]
    return [*removals, edits.replace(tree, calls[-1], f"({total}).backward()")]


def rounds_between(earlier: Stack, later: Stack, optimizers: Container[str]) -> tuple[Tree, list[Round]] | None:
    """Read the rounds of one block, from the one that has the `earlier` backward or step to the last of that forward.

    Return None unless each backward has steps of its own, by the `optimizers` of these names.
    """
    found = _in_one_block(earlier, later)
    if found is None:
        return None
    tree, first, last = found
    block = tree.block(first)
    backwards = [each for each in block[: block.index(first) + 1] if method_call(each, "backward")]
    if not backwards or method_call(last, "backward") is None:
        return None
    rounds: list[Round] = []
    for statement in block[block.index(backwards[-1]) :]:
        if _add_to_rounds(tree, statement, rounds, optimizers):
            continue
        if start(statement) > start(last) and rounds[-1].optimizers:
            break  # any further backward may well have a forward of its own
        if uses_attribute(statement, "backward", "step", "zero_grad"):
            return None
    stepped = [name for each in rounds for name in each.optimizers]
    if len(set(stepped)) < len(stepped) or not all(each.optimizers for each in rounds):
        return None
    return tree, rounds


def with_steps_last(tree: Tree, rounds: list[Round], inputs: list[str]) -> Rewrites:
    """Give each round's backward its `inputs=`, and put off all steps until the last of them."""
    rewrites = with_inputs(tree, [each.backward for each in rounds], inputs)
    last_backward = tree.statement(rounds[-1].backward)
    for each in rounds[:-1]:
        for statement in each.updates:
            rewrites += edits.move(tree, statement, last_backward, after=True)
    return rewrites


def with_inputs(tree: Tree, calls: list[ast.Call], inputs: list[str]) -> Rewrites:
    """Give each backward its `inputs=`, and let all but the last retain the graph."""
    rewrites = []
    for call, code in zip(calls, inputs, strict=True):
        keywords = {"inputs": code}
        if call is not calls[-1]:
            keywords["retain_graph"] = "True"
        rewrites.append(with_keywords(tree, call, keywords))
    return rewrites


def is_last_backward(stack: Stack) -> bool:
    """Tell whether no other backward follows this one in its block."""
    found = statement_at(stack.user)
    return found is not None and not any(uses_attribute(each, "backward") for each in following(*found))


def _add_to_rounds(tree: Tree, statement: ast.stmt, rounds: list[Round], optimizers: Container[str]) -> bool:
    """Return False if the statement is neither a backward, nor a step or clear of one of the optimizers."""
    backward = method_call(statement, "backward")
    if backward:
        rounds.append(Round(backward))
        return True
    step = method_call(statement, "step")
    call = step or method_call(statement, "zero_grad")
    if call is None or tree.text(receiver_of(call)) not in optimizers:
        return False
    name = tree.text(receiver_of(call))
    if step:
        rounds[-1].optimizers.append(name)
    for each in rounds:
        if name in each.optimizers:
            each.updates.append(statement)
    return True


def _in_one_block(earlier: Stack, later: Stack) -> tuple[Tree, ast.stmt, ast.stmt] | None:
    found = meeting(earlier, later)
    if found is None:
        return None
    tree, first, second = found
    if second not in following(tree, first) or statement_at(later.innermost) != (tree, second):
        return None  # a helper that is called backward need not take what torch's does
    return found


def _is_only_for_effect(statement: ast.stmt) -> bool:
    """Tell whether the statement gives no variable a value, so that the code after it runs without it."""
    match statement:
        case ast.Assign(targets=targets):
            return all(isinstance(target, (ast.Attribute, ast.Subscript)) for target in targets)
    return isinstance(statement, (ast.Expr, ast.AugAssign))


def _is_function(tree: Tree, backward: ast.Call) -> bool:
    return imported_name(tree, receiver_of(backward)) is not None


def _as_summand(tree: Tree, loss: ast.expr) -> str:
    if dotted(loss) or isinstance(loss, (ast.Call, ast.Subscript)):
        return tree.text(loss)
    return f"({tree.text(loss)})"
