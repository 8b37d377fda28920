"""Warns of parameters that have a path to the loss and get nothing but zeros, and names the operation behind that."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from autograd_probe import events
from autograd_probe.analysis.rule import Rule
from autograd_probe.analysis.sites import operation_site, present
from autograd_probe.analysis.wording import listed, names_of, summary
from autograd_probe.analysis.zero_wording import label_of, reason_of, repairs_of
from autograd_probe.analysis.zeros import TermKey, Zero
from autograd_probe.events import Killer
from autograd_probe.report_data import Finding
from autograd_probe.words import counted

ENOUGH = 3  # iterations, for a cause that depends on the values
ENOUGH_TO_BE_DEAD = 10  # iterations, for a gradient that was not always zero
_DEATHS = (Killer.DEAD, Killer.CLAMPED, Killer.SATURATED, Killer.UNDERFLOW)
_FOR_ANY_VALUES = (Killer.STEPWISE, Killer.RANDOM, Killer.SINGLE)
_MEANT = (Killer.OPENING, Killer.MASK)
# A bias often meets these without harm: it cancels in a difference, or sits at the bottom of a penalty on the weights.
_HARMLESS_TO_A_BIAS = (Killer.CANCELLED, Killer.FLAT, Killer.HIDDEN, Killer.SATURATED, Killer.UNDERFLOW)


@dataclass
class _Group:
    """The parameters that have one cause."""

    cause: events.ZeroCause
    iterations: dict[events.Parameter, int] = field(default_factory=dict)
    terms: dict[str, None] = field(default_factory=dict)  # empty if no term gives them a gradient
    has_direct_victim: bool = False


class ZeroGradient(Rule):
    code = "zero-gradient"
    rank = 5

    def verdicts(self, is_final: bool) -> Iterator[Finding]:
        yield from self._always_zero()
        yield from self._died()

    def _always_zero(self) -> Iterator[Finding]:
        zeros = self.program.zeros.zero
        if not any(zeros.values()):
            return
        # If no step applies a gradient, another finding says so, and what it holds makes no difference.
        outcomes = self.program.losses.current_outcomes()
        applied = {parameter for outcome, some in outcomes if outcome.state == "applied" for parameter in some}
        groups: dict[object, _Group] = {}
        for term, by_parameter in zeros.items():
            for parameter in self.unignored(filter(applied.__contains__, by_parameter)):
                zero = by_parameter[parameter]
                if zero.cause is not None and self._is_fault(parameter, zero, zero.cause, term):
                    _add(groups, parameter, zero.iterations, zero.cause, term)
        for group in groups.values():
            if group.has_direct_victim:
                yield self._finding(group)

    def _died(self) -> Iterator[Finding]:
        """These are notes, since a model that has learned its task may saturate too. A loss that is met gets none."""
        died = self.program.zeros.died
        groups: dict[object, _Group] = {}
        for parameter in self.unignored(died):
            zero, cause = died[parameter], died[parameter].cause
            if cause and cause.killer in _DEATHS and not cause.is_in_loss and zero.iterations >= ENOUGH_TO_BE_DEAD:
                _add(groups, parameter, zero.iterations, cause, None)
        for group in groups.values():
            if group.has_direct_victim:
                yield self._finding(group, since=max(died[parameter].first for parameter in group.iterations))

    def _is_fault(self, parameter: events.Parameter, zero: Zero, cause: events.ZeroCause, term: TermKey | None) -> bool:
        if cause.killer in _MEANT:
            return False
        if term is not None and parameter in self.program.zeros.zero[None]:  # it is reported for the whole gradient
            return False
        if cause.killer in _FOR_ANY_VALUES:
            return True
        if zero.iterations < ENOUGH or (cause.killer in _HARMLESS_TO_A_BIAS and self._is_spare_bias(parameter, cause)):
            return False
        # A penalty that is met gives zeros to all, and so does a term that a Function weighs by zero.
        return term is None or (bool(self.program.zeros.nonzero[term]) and cause.killer is not Killer.FLAT)

    def _is_spare_bias(self, parameter: events.Parameter, cause: events.ZeroCause) -> bool:
        if len(parameter.shape) > 1:
            return False
        if cause.killer is Killer.CANCELLED:
            siblings = parameter.module.parameters if parameter.module else []
            return not any(len(other.shape) > 1 and other in self.program.zeros.zero[None] for other in siblings)
        if parameter.module is None or parameter.module.children:
            return False
        return not self.program.zeros.nonzero[None].isdisjoint(parameter.module.parameters)

    def _finding(self, group: _Group, since: int | None = None) -> Finding:
        cause = group.cause
        parameters = list(group.iterations)
        gradient = "the gradient of"
        if group.terms:
            gradient = f"the gradient that {listed(group.terms)} gives to"
        checked = counted(min(group.iterations.values()), "checked iteration")
        extent = f"was exactly zero in {checked}"
        repairs = repairs_of(cause)
        if since is not None:
            extent = f"has died, and was exactly zero in all {checked} from iteration {since:,} on"
            repairs = ["if the loss has stopped falling too early, lower the learning rate or warm it up", *repairs]
        return self.finding(
            "note" if since is not None or self._may_be_meant(cause) else "warning",
            f"{gradient} {summary(parameters)} {extent}: {reason_of(cause)}",
            sites=present(operation_site(cause.operation, "origin", label_of(cause))),
            parameters=names_of(parameters),
            losses=list(group.terms),
            help=repairs,
            grade="unknown" if cause.killer is Killer.HIDDEN else "seen",
        )

    def _may_be_meant(self, cause: events.ZeroCause) -> bool:
        """A term that is flat while others train may be a margin or a constraint that the model already meets."""
        if cause.killer is Killer.HIDDEN or cause.operation is None:
            return True
        is_met = cause.is_in_loss and cause.killer in (Killer.DEAD, Killer.CLAMPED, Killer.FLAT)
        return is_met and bool(self.program.zeros.nonzero[None])


def _add(
    groups: dict[object, _Group],
    parameter: events.Parameter,
    iterations: int,
    cause: events.ZeroCause,
    term: TermKey | None,
) -> None:
    """Layers of one class, which run the same line from different callers, share a group."""
    line = cause.operation.stack.shown if cause.operation else None
    group = groups.setdefault((line, cause.killer, term is None), _Group(cause))
    group.iterations[parameter] = iterations
    if not cause.is_indirect and not group.has_direct_victim:
        group.cause = cause
        group.has_direct_victim = True
    if term is not None:
        name, _ = term
        group.terms[name] = None
