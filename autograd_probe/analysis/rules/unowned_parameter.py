"""Warns of a parameter that keeps getting gradient, although no optimizer owns it.

That alone is often meant, as for a loss network that was never frozen. So there must also be a sign of an oversight.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import NamedTuple

from autograd_probe import events
from autograd_probe.analysis.repairs import Advice, Repair
from autograd_probe.analysis.rule import Rule
from autograd_probe.analysis.rules.unreached_parameter import UnreachedParameter
from autograd_probe.analysis.sites import present, site, stack_of
from autograd_probe.analysis.wording import inputs_code, names_of, summary
from autograd_probe.report_data import Finding
from autograd_probe.source import setup_rewrites
from autograd_probe.source.lines import Stack
from autograd_probe.words import counted

_NOTES = {
    "unregistered": "its parent keeps it in a plain list or dict, so parameters() leaves it out",
    "derived": "its module has only a tensor that was computed from the nn.Parameter, so parameters() leaves it out",
    "plain": "it is a plain tensor, so parameters() leaves it out; if it is an input, that is fine",
    "rebuilt": "each forward builds it anew; if its weights are meant to be fixed or random, that is fine",
    "attached": "it was attached after {optimizer} was built",
    "unfrozen": "it was unfrozen after {optimizer} was built",
    "copied": "{optimizer} applies its gradient to a copy, whose new values never come back",
    "weight": "it weighs the loss's terms, which suggests that it is meant to be learned",
    "between": "it lies between the loss and trained parts of its model, and still has its initial weights",
    "maybe-between": "it lies between the loss and trained parts of its model; if it was loaded, that is fine",
}
_STRAY_KINDS = ("derived", "plain", "rebuilt")
_MAY_BE_MEANT = ("maybe-between", "plain", "rebuilt")
_WAYS_TO_REGISTER = {
    "unregistered": "keep it in an nn.ModuleList or nn.ModuleDict",
    "derived": "make nn.Parameter(...) the outermost call, and move, cast or scale the tensor inside it",
    "plain": "if it is meant to be learned, wrap it in nn.Parameter",
    "rebuilt": "if it is meant to be learned, build it once, in __init__",
}


class _Sign(NamedTuple):
    """This is the sign that a parameter was left out by mistake. Parameters with the same one share a finding."""

    kind: str  # a key of `_NOTES`
    stack: Stack | None  # where it was attached, unfrozen or created
    optimizer: events.Optimizer  # the one that should own it


class UnownedParameter(Rule):
    code = "unowned-parameter"
    rank = 9
    rests_on_absence = True

    def setup(self) -> None:
        self._first_iteration: dict[events.Parameter, int] = {}  # in which it got gradient without having an owner
        self._repeated: dict[events.Parameter, None] = {}  # that happened in a later iteration too
        self._changed: set[events.Parameter] = set()  # by something other than an optimizer
        self._overwritten: set[events.Parameter] = set()  # which counts as a change, unless their values say otherwise
        self._term_weights: set[events.Parameter] = set()
        self._untrained: dict[events.Parameter, bool] = {}
        self._strays: dict[events.Parameter, events.Stray] = {}

    def on_stray(self, event: events.Stray) -> None:
        self._strays[event.parameter] = event

    def on_untrained(self, event: events.Untrained) -> None:
        self._untrained.update(event.parameters)

    def on_deposited(self, event: events.Deposited) -> None:
        iteration = self.program.clock.iterations
        self._term_weights.update(event.backward.flow.weights)
        for parameter in event.parameters:
            if not parameter.owners and self._first_iteration.setdefault(parameter, iteration) != iteration:
                self._repeated[parameter] = None

    def on_hand_update(self, event: events.HandUpdate) -> None:
        self._changed.add(event.parameter)

    def on_stepped_elsewhere(self, event: events.SteppedElsewhere) -> None:
        self._changed.update(event.parameters)

    def on_overwritten(self, event: events.Overwritten) -> None:
        """A change before the first gradient is only initialisation."""
        first_iteration = self._first_iteration.get(event.parameter)
        if first_iteration is None:
            return
        # An optimizer still owns a parameter that was replaced, but no longer trains it.
        follows_trained = any(source.owners and not source.successor for source in event.sources)
        precedes_check = first_iteration == self.program.clock.iterations  # its value is first read at a step
        if follows_trained or precedes_check:
            self._changed.add(event.parameter)
        else:
            self._overwritten.add(event.parameter)

    def observe(self, event: events.Observation) -> None:
        """These have the value that they had at first, so any writes only put back a saved copy."""
        self._overwritten.difference_update(event.parameters)

    def verdicts(self, is_final: bool) -> Iterator[Finding]:
        steps = self.program.clock.steps
        if not steps:
            return
        optimizers_of = collections.defaultdict(list)  # for each outermost module, those that own some of it
        for optimizer in steps:
            for root in {parameter.module.root for parameter in optimizer.parameters if parameter.module}:
                optimizers_of[root].append(optimizer)
        masters = self.program.ledger.masters
        for root, optimizer in masters.trained_models():
            optimizers_of[root].append(optimizer)
        never_written_back = masters.never_written_back()
        # The finding for a parameter that was replaced already names the one that took its place.
        already_named = {parameter.successor for parameter in self.other_rule(UnreachedParameter).unreached()}

        passed = self._layers_above_owned() if self._untrained else set()
        groups = collections.defaultdict(list)
        for parameter in self.unignored(self._repeated):
            has_changed = parameter in self._changed or parameter in self._overwritten
            is_trained = has_changed or any(owner in steps for owner in parameter.owners)
            if is_trained or parameter in already_named:
                continue
            model_optimizers = optimizers_of[parameter.module.root] if parameter.module else []
            sign = self._sign(parameter, model_optimizers)
            stray = self._strays.get(parameter)
            if stray and optimizers_of[stray.holder.root] and (sign is None or stray.kind == "derived"):
                sign = _Sign(stray.kind, stray.stack, max(optimizers_of[stray.holder.root], key=_built_at))
            if parameter in never_written_back:
                sign = _Sign("copied", None, never_written_back[parameter])
            if sign is None and model_optimizers and parameter.module in passed and parameter in self._untrained:
                kind = "between" if self._untrained[parameter] else "maybe-between"
                sign = _Sign(kind, None, max(model_optimizers, key=_built_at))
            if sign:
                groups[sign].append(parameter)
        for sign, parameters in groups.items():
            yield self._finding(sign, parameters)

    def _layers_above_owned(self) -> set[object]:
        """Return the layers through which gradient passes on its way to an owned parameter of the same model."""
        losses = self.program.losses
        losses.join_links()
        senders = collections.defaultdict(list)
        for link, _ in losses.links.values():
            if link.cut is None and isinstance(link.source, events.Module) and isinstance(link.target, events.Module):
                if link.source.root is link.target.root:
                    senders[link.target].append(link.source)
        copied = self.program.ledger.masters.copied_parameters()
        layers = [layer for layer in senders if any(each.owners or each in copied for each in layer.parameters)]
        above: set[object] = set()
        for layer in layers:  # the list grows as we go
            fresh = [sender for sender in senders.get(layer, ()) if sender not in above]
            above.update(fresh)
            layers += fresh
        return above

    def _sign(self, parameter: events.Parameter, model_optimizers: list[events.Optimizer]) -> _Sign | None:
        """`model_optimizers` are those that train other parts of the parameter's model."""
        optimizer = max(model_optimizers or self.program.clock.steps, key=_built_at)
        if model_optimizers:
            built = _built_at(optimizer)
            lineage = parameter.lineage()
            if not all(module.registered for module in lineage):
                return _Sign("unregistered", None, optimizer)
            attachments = [parameter.attached, *(module.attached for module in lineage)]
            late = [change for change in attachments if change and change.serial > built]
            if late:
                return _Sign("attached", _users_part(late[-1].stack), optimizer)
            was_frozen = parameter.frozen is None or parameter.frozen.serial < built
            if was_frozen and parameter.unfrozen and parameter.unfrozen.serial > built:
                return _Sign("unfrozen", parameter.unfrozen.stack, optimizer)
            if parameter.unfrozen is None and parameter.required_grad is False:  # in an iteration that went unrecorded
                return _Sign("unfrozen", None, optimizer)
        if parameter in self._term_weights:
            return _Sign("weight", None, optimizer)
        return None

    def _finding(self, sign: _Sign, parameters: list[events.Parameter]) -> Finding:
        kind, stack, optimizer = sign
        name = self.program.name_of(optimizer)
        role = "created" if kind in _STRAY_KINDS else kind
        first = min(self._first_iteration[parameter] for parameter in parameters)
        iterations = counted(self.program.clock.iterations - first, "iteration")
        return self.finding(
            "note" if kind in _MAY_BE_MEANT else "warning",
            f"no optimizer owns {summary(parameters)}, which got gradient and never changed in {iterations}",
            sites=present(site(stack_of(optimizer.built), "built", f"built {name} without it"), site(stack, role)),
            parameters=names_of(parameters),
            notes=[_NOTES[kind].format(optimizer=name)],
            help=[self._repair_of_copy(sign, name) or _repair(sign, parameters, name)],
        )

    def _repair_of_copy(self, sign: _Sign, optimizer_name: str) -> str:
        """An optimizer of master weights is handed a copy, and never the parameter itself."""
        if sign.kind == "copied":
            return f"after each step of {optimizer_name}, write the copy back with copy_() under torch.no_grad()"
        steps_copies = any(optimizer is sign.optimizer for _, optimizer in self.program.ledger.masters.trained_models())
        if steps_copies and sign.kind not in _WAYS_TO_REGISTER:
            return f"make the copies that {optimizer_name} steps on from all that is meant to be learned"
        return ""


def _repair(sign: _Sign, parameters: list[events.Parameter], optimizer_name: str) -> Advice:
    if sign.kind in _WAYS_TO_REGISTER:
        return _WAYS_TO_REGISTER[sign.kind]
    # An optimizer may own a parameter that is still frozen, so only an attachment has to be waited for.
    attached = sign.stack if sign.kind == "attached" else None
    built = stack_of(sign.optimizer.built)
    added = None
    if built:
        added = setup_rewrites.with_parameter_group(built, inputs_code(parameters), attached)
    if added is None:
        return f"build {optimizer_name} with it, or hand it over with add_param_group()"
    return Repair(f"if it is meant to be learned, hand it to the optimizer after line {added.end_line}", added)


def _users_part(stack: Stack) -> Stack:
    """Leave out torch's frames, so that all that one call of torch's has replaced shares a finding."""
    while stack.line.code.torch_parts and stack.caller is not None:
        stack = stack.caller
    return stack


def _built_at(optimizer: events.Optimizer) -> int:
    """Return the serial of its construction. One that was built before the block precedes everything."""
    return optimizer.built.serial if optimizer.built else 0
