"""Proposes repairs for two losses that share a forward, where the first one's backward or step breaks the second's.

The losses may be meant to train the shared part together, or each to train parameters of its own, as a GAN's are.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence

from autograd_probe import events
from autograd_probe.analysis import reuse
from autograd_probe.analysis.program import Program
from autograd_probe.analysis.repairs import Advice, Repair, placed
from autograd_probe.analysis.sites import stack_of, where
from autograd_probe.analysis.wording import inputs_code, listed, loss_of, spelled, summary
from autograd_probe.source import detach_rewrites, rewrites, step_rewrites
from autograd_probe.source.edits import Rewrite
from autograd_probe.source.lines import Stack
from autograd_probe.source.scopes import can_run_at
from autograd_probe.source.syntax import Tree, call_at

COMPILED_GRAPH = "CompiledFunction"  # the name of its node, and of its operation as a whole
STEPS_LAST = "if each loss is meant for the optimizer that steps after it, say so with inputs=, and step after the last"


def repairs_without_step(failure: events.Freed, shared: events.Reuse) -> list[Advice]:
    """No step came between the backwards, so only the optimizers tell what each loss is for."""
    earlier, later = shared.earlier, failure.backward
    if _share_only_a_compiled_graph(failure, shared):
        summed, *_ = _trained_together(failure, shared, condition="")
        return [summed, f"or {_compile_apart(failure, shared)}"]
    first_reach, second_reach = _owners(reached(earlier)), _owners(reached(later))
    first_own, second_own = _owners(shared.earlier_parameters), _owners(shared.own_parameters)
    optimizers = first_reach | second_reach
    if len(optimizers) < 2:
        return _trained_together(failure, shared, condition="")

    # A loss that alone has a way of its own to some optimizers is taken to be theirs, and the other to be the rest's.
    first_target = second_target = None
    if first_own and not second_own:
        first_target, second_target = first_own, second_reach - first_own
    elif second_own and not first_own:
        first_target, second_target = first_reach - second_own, second_own
    together = _trained_together(failure, shared, f"if both losses are meant to train {summary(shared.below)}, ")
    if not first_target or not second_target:
        apart = "if each loss is meant for its own optimizer, give each backward() that one's parameters as inputs="
        if first_reach == second_reach:
            return [f"{apart}, and the first also retain_graph=True"]
        return [*together, apart]
    separately = _trained_separately(earlier, later, _owned_by(first_target), _owned_by(second_target))
    if first_reach == second_reach:  # a sum would put each loss into the other's step
        return [separately]
    return [separately, *together]


def repairs_after_step(program: Program, failure: events.Freed, shared: events.Reuse) -> list[Advice]:
    """A step came between the backwards. Which parameters it changed tells what the first loss is for."""
    earlier, later = shared.earlier, failure.backward
    if _share_only_a_compiled_graph(failure, shared):
        return [_compile_apart(failure, shared)]
    owners = _owners(shared.below)
    if not any(program.clock.stepped_since(earlier.serial, owner) for owner in owners):
        return [_first_loss_kept_out(program, failure, shared)]

    again = reuse.forward_again(failure, max(program.clock.latest.values()))
    compute_again = f"compute {reuse.shared_name(shared)} again after the step"
    if shared.own_parameters and not shared.dependent_terms:
        terms = listed(term.name for term in failure.terms)
        place = where(stack_of(shared.link), later.stack)
        title = f"if {terms} is not meant to train {summary(shared.below)}, detach it on {place}"
        return [Repair(title, *reuse.detached_at_uses(shared)), placed(f"otherwise {compute_again}", again)]
    repairs: list[Advice] = [placed(f"{compute_again}, for {loss_of(later)}", again)]
    reordered = steps_put_off(program, earlier.stack, later, reached(earlier))
    if None not in reordered:
        repairs.append(placed(f"or, {STEPS_LAST}", *reordered))
    return repairs


def _share_only_a_compiled_graph(failure: events.Freed, shared: events.Reuse) -> bool:
    """Uncompiled, two losses that reach different parameters would each have had a graph of their own."""
    if shared.maker is None or shared.maker.name != COMPILED_GRAPH:
        return False
    first, second = reached(shared.earlier), reached(failure.backward)
    return bool(first and second) and first.isdisjoint(second)


def _compile_apart(failure: events.Freed, shared: events.Reuse) -> str:
    first, second = (sorted(reached(each), key=lambda p: p.name) for each in (shared.earlier, failure.backward))
    return (
        f"compile {summary(first)} and {summary(second)} separately: they share nothing but the compiled graph on "
        f"{where(stack_of(shared.maker), failure.stack)}, and a backward frees all of that"
    )


def steps_put_off(
    program: Program, first: Stack, later: events.Backward, trainable: Iterable[events.Parameter] = ()
) -> list[Rewrite | None]:
    """Send each loss to the optimizer that steps after it, and put off the steps. `first` is a backward or a step."""
    optimizers = {spelled(optimizer): optimizer for optimizer in program.optimizers}
    found = step_rewrites.rounds_between(first, later.stack, optimizers)
    if found is None:
        return [None]
    tree, rounds = found
    known_trainable = {*trainable, *reached(later)}
    inputs = []
    for each in rounds:
        parameters = _owned_by(optimizers[name] for name in each.optimizers)
        inputs.append(_inputs_at(tree, each.backward, parameters, known_trainable))
    if None in inputs:
        return [None]
    return step_rewrites.with_steps_last(tree, rounds, list(filter(None, inputs)))


def with_inputs(backward: events.Backward, parameters: Sequence[events.Parameter]) -> Rewrite | None:
    """Let the backward put gradient on these parameters alone."""
    found = call_at(backward.stack.innermost)
    if found is None:
        return None
    tree, call = found
    code = _inputs_at(tree, call, parameters, reached(backward))
    if code is None:
        return None
    return rewrites.with_keywords(tree, call, {"inputs": code})


def reached(backward: events.Backward) -> set[events.Parameter]:
    return {parameter for share in backward.flow.shares if share.state == "reached" for parameter in share.parameters}


def _trained_together(failure: events.Freed, shared: events.Reuse, condition: str) -> list[Advice]:
    earlier, later = shared.earlier, failure.backward
    summed: list[Rewrite | None] = [None]
    retained = [rewrites.with_keyword(earlier.stack.innermost, "retain_graph", "True")]
    found = step_rewrites.backwards_before_step(earlier.stack, later.stack)
    if found:
        tree, calls = found
        summed = step_rewrites.summed(tree, calls)
        retained = [rewrites.with_keywords(tree, call, {"retain_graph": "True"}) for call in calls[:-1]]
    keep = f"keep the graph on {where(earlier.stack, later.stack)}"
    if None in summed:
        return [Repair(f"{condition}{keep}", *retained, safe=not condition)]
    return [
        placed(f"{condition}call backward() once, on the sum of all that share it", *summed, safe=not condition),
        Repair(f"or, to keep the calls apart, {keep}", *retained),
    ]


def _trained_separately(
    earlier: events.Backward, later: events.Backward, first: list[events.Parameter], second: list[events.Parameter]
) -> Repair:
    title = (
        f"if {loss_of(earlier)} is meant for {summary(first)} alone, and {loss_of(later)} for {summary(second)}, "
        "say so with inputs="
    )
    found = step_rewrites.backwards_before_step(earlier.stack, later.stack)
    if found is None or len(found[1]) > 2:
        return Repair(f"{title}, and give the first backward() retain_graph=True")
    tree, calls = found
    trainable = reached(earlier) | reached(later)
    inputs = [_inputs_at(tree, calls[0], parameters, trainable) for parameters in (first, second)]
    if None in inputs:
        return Repair(title)
    return placed(title, *step_rewrites.with_inputs(tree, calls, list(filter(None, inputs))))


def _first_loss_kept_out(program: Program, failure: events.Freed, shared: events.Reuse) -> Repair:
    """The step left the shared part alone, so the first loss seems not to be meant for it."""
    earlier, first_use = shared.earlier, shared.first_use
    name = reuse.shared_name(shared)
    condition = f"if {loss_of(earlier)} is not meant to train {summary(shared.below)}"
    if first_use and detach_rewrites.is_read_once_before(first_use, earlier.stack, shared.holdings):
        detach = detach_rewrites.detached_at_uses([first_use], shared.holdings)
        return Repair(f"{condition}, detach {name} on {where(first_use, failure.stack)}", *detach)
    stepped = [each for each in program.optimizers if program.clock.stepped_since(earlier.serial, each)]
    return Repair(f"{condition}, give it {name}.detach(), or inputs=", with_inputs(earlier, _owned_by(stepped)))


def _inputs_at(
    tree: Tree, place: ast.AST, parameters: Sequence[events.Parameter], trainable: set[events.Parameter]
) -> str | None:
    """Return code for the parameters that is valid at that place. `inputs=` would refuse one that is frozen."""
    code = inputs_code(parameters, some_frozen=not trainable.issuperset(parameters))
    if not parameters or not can_run_at(tree, place, code):
        return None
    return code


def _owners(parameters: Iterable[events.Parameter]) -> set[events.Optimizer]:
    return {owner for parameter in parameters for owner in parameter.owners}


def _owned_by(optimizers: Iterable[events.Optimizer]) -> list[events.Parameter]:
    return list(dict.fromkeys(parameter for optimizer in optimizers for parameter in optimizer.parameters))
