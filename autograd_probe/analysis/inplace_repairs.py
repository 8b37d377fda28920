"""Proposes repairs for a tensor that was changed in place after it had been saved for backward."""

from __future__ import annotations

import itertools

from autograd_probe import events
from autograd_probe.analysis import reuse, shared_forward
from autograd_probe.analysis.program import Program
from autograd_probe.analysis.repairs import Advice, Repair, placed
from autograd_probe.analysis.sites import where, where_beside
from autograd_probe.analysis.wording import as_attribute, call_of, loss_of, summary
from autograd_probe.source import rewrites, step_rewrites, write_rewrites, write_targets
from autograd_probe.source.lines import Line, Origin, TorchPart


def repairs_for_step(program: Program, failure: events.Spoiled, write: events.Write) -> list[Advice]:
    """Return the help for weights that an optimizer changed."""
    assert write.optimizer is not None
    backward, shared = failure.backward, failure.reuse
    loss, step = loss_of(backward), program.step_of(write.optimizer)
    again = reuse.forward_again(failure, write.serial)
    is_last = step_rewrites.is_last_backward(backward.stack)
    if shared and shared.earlier.stack.levels == backward.stack.levels:  # the graph is an earlier iteration's
        unretained = rewrites.without_keyword(backward.stack.innermost, "retain_graph")
        also = [unretained] if unretained and is_last else []
        if shared.link and shared.recurs:
            return [*reuse.repairs_for_carried(shared, *also), "retain_graph=True only hid this, and can then go"]
        return [placed(f"compute {loss} again after each {step}, and remove retain_graph=True", again, *also)]

    repairs = []
    trainable = shared_forward.reached(shared.earlier) if shared else set()
    reordered = shared_forward.steps_put_off(program, write.stack, backward, trainable)
    safe = [p for p in failure.safe if write.optimizer not in p.owners and not p.is_input]
    if safe and backward.accumulates and is_last:  # a later backward would run into the same weights
        target = _in_whole_models(safe) or safe
        narrowed = shared_forward.with_inputs(backward, target)
        repairs.append(Repair(f"if {loss} is meant for {summary(target)} alone, say so with inputs=", narrowed))
    if not any(repair.rewrites for repair in repairs):
        repairs.append(placed(shared_forward.STEPS_LAST, *reordered))
    if not is_last:
        again = None
    return [*repairs, placed(f"if {loss} is meant to see the new weights, run the forward again after {step}", again)]


def _in_whole_models(parameters: list[events.Parameter]) -> list[events.Parameter]:
    """Leave out the parameters of any model that is only partly among them, since a loss is seldom meant for a part."""
    given = set(parameters)
    return [p for p in parameters if p.module is None or given.issuperset(p.module.root.all_parameters())]


def repair_for_layer(program: Program, write: events.Write) -> Repair:
    """Return the repair for a layer such as nn.ReLU(inplace=True)."""
    modules = list(program.modules)
    for module in modules:  # the list grows as we go
        modules += module.children
    layer_type = next((module.type for module in modules if module.name == write.module), "")
    lines = [line for line in reversed(write.stack.levels) if line.origin is Origin.USER]
    changes = write_rewrites.layers_out_of_place(lines, layer_type, write.module.rpartition(".")[2])
    if write.stack.library or write_targets.is_result_unused(write.stack.innermost):
        changes = [None]
    return placed(f"build {write.module} with inplace=False", *changes, safe=True)


def repairs_for_write(saved: events.Saved, write: events.Write, backward: events.Backward, name: str) -> list[Advice]:
    """Return the help for a write by the program itself, the likeliest repair first.

    There are three: make a new tensor in place of the write, save a copy, or move the write after the backward.
    A new tensor is wrong where other code is meant to see the change.
    """
    write_line = where_beside(write.stack, backward.stack)
    move = f"move {write_line} after {call_of(backward)}"
    moved = [None] if write.thread else step_rewrites.moved_after_backward(write.stack, backward.stack, write.is_clip)
    if saved.parameter is not None:
        return [Repair(f"change {name} only between a backward() and the next forward, so {move}", *moved)]
    is_on_backwards_line = write_line == where_beside(backward.stack, write.stack)
    if write.module or is_on_backwards_line or saved.is_result:  # then it is a part of the forward
        return repairs_in_forward(saved, write, name)
    return repairs_in_forward(saved, write, name, Repair(f"or, if no loss is meant to see the change, {move}", *moved))


def repairs_in_forward(saved: events.Saved, write: events.Write, name: str, *last_resorts: Repair) -> list[Advice]:
    """Return the help that leaves the write where it is. The last resorts are for one that must stay in place."""
    line = write.stack.innermost
    rewritten = write_rewrites.out_of_place(line, write.operation, write.has_plain_form, write.through_view)
    if line and None not in rewritten and _is_forward_hook(write, line):
        returned = write_rewrites.returning_written(line)
        return [Repair("let the hook return a new tensor", *rewritten, returned, safe=True)]

    if None in rewritten or _must_stay_in_place(saved, write):
        return [_save_copy(saved, name, write), *last_resorts]
    if write.stack.library:
        return [_save_copy(saved, name, write), Repair("or have the library make a new tensor", *rewritten)]

    new_tensor = "make a new tensor, and leave the saved one as it is"
    is_argument = write_targets.writes_to_argument(line)
    save_copy = _save_copy(saved, name, write)
    if write.through_view and save_copy.rewrites and not is_argument:
        condition = "or, if the tensor behind the view is not meant to change, "
        return [save_copy, Repair(condition + new_tensor, *rewritten)]
    if write.through_view or is_argument or write_targets.may_have_alias(line):
        condition = "if other code is meant to see the change, "
        return [Repair(new_tensor, *rewritten), Repair(condition + save_copy.title, *save_copy.rewrites)]
    return [Repair(new_tensor, *rewritten, safe=True)]


def _must_stay_in_place(saved: events.Saved, write: events.Write) -> bool:
    """Tell whether the write is torch's own, or is meant to be seen elsewhere than through its variable."""
    if saved.is_buffer or write.thread or write.stack.passes(TorchPart.NN):
        return True
    return write_targets.must_stay_in_place(write.stack.innermost)


def _save_copy(saved: events.Saved, name: str, write: events.Write) -> Repair:
    """Propose a clone() at the operation that saves the tensor."""
    if saved.operation is None:
        return Repair("give the operation that saves it a clone()")
    stack = saved.operation.stack
    if saved.is_result:
        stacks = [stack, *saved.alike]
        clones = rewrites.with_results_cloned(None if each.library else each.user for each in stacks)
        return Repair(f"pass on a clone() of what {saved.operation.module or where(stack)} saves", *clones)

    writer = write.stack.innermost
    written = write_targets.written_name(writer)
    is_container = not write.through_view and write_targets.written_tensor(writer, write.operation) != written
    tensor = written and written.removesuffix(".data")
    # A variable's name means the same tensor for certain only in the function that writes to it.
    user_lines = [line for line in reversed(stack.levels) if line.origin is Origin.USER]
    user_lines.sort(key=lambda line: writer is None or line.code is not writer.code)
    for line in user_lines:
        cloned = rewrites.with_clone(line, filter(None, [tensor]), needs_subscript=is_container)
        cloned = cloned or rewrites.with_clone(line, {name: None, as_attribute(name): None})
        if cloned:
            return Repair(f"let line {line.number} save a copy", cloned)
    return Repair(f"let {where(stack)} save a clone() of {name}")


def _is_forward_hook(write: events.Write, line: Line) -> bool:
    """Tell whether torch called the line's function as `hook(module, args, output)`, and it writes to the output."""
    caller = next((outer for inner, outer in itertools.pairwise(write.stack) if inner is line), None)
    if caller is None or TorchPart.NN not in caller.code.torch_parts or line.function == "forward":
        return False
    code = line.code.code
    arguments = code.co_varnames[: code.co_argcount]
    is_output = len(arguments) >= 3 and write_targets.written_name(line) == arguments[-1]
    return is_output and write_targets.only_for_effect(line)
