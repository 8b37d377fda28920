"""Notes optimizers that never stepped, although the program called backward()."""

from __future__ import annotations

from collections.abc import Iterator

from autograd_probe import events
from autograd_probe.analysis.rule import Rule
from autograd_probe.analysis.rules.unreached_parameter import UnreachedParameter
from autograd_probe.analysis.sites import present, site, stack_of
from autograd_probe.analysis.wording import listed, names_of, spelled, summary
from autograd_probe.report_data import Finding
from autograd_probe.words import counted


class IdleOptimizer(Rule):
    code = "idle-optimizer"
    rank = 30
    gives_only_notes = True
    rests_on_absence = True

    def verdicts(self, is_final: bool) -> Iterator[Finding]:
        program = self.program
        if program.gaps.may_have_missed_turn() or not program.losses.any_backward:
            return
        idle = [optimizer for optimizer in program.optimizers if self._is_idle(optimizer)]
        unreached = set(self.other_rule(UnreachedParameter).unreached())  # then no hook came to step it
        idle = [optimizer for optimizer in idle if not unreached.issuperset(optimizer.parameters)]
        parameters = [parameter for optimizer in idle for parameter in optimizer.parameters]
        if not parameters:
            return
        during = "inside the block"  # it may have stepped outside it
        if program.clock.steps:
            during = f"in {counted(program.clock.iterations, 'iteration')}, so {summary(parameters)} stayed as it was"
        yield self.finding(
            "note",
            f"{listed(map(program.name_of, idle))} never stepped {during}",
            sites=present(site(stack_of(idle[0].built), "built")),
            parameters=names_of(parameters),
            help=[f"if that is not meant, call {spelled(idle[0])}.step() after backward()"],
        )

    def _is_idle(self, optimizer: events.Optimizer) -> bool:
        """Any owner's step counts: a wrapper steps for the optimizer inside it, and another may have taken over."""
        steps = self.program.clock.steps
        if optimizer.is_inner:
            return False
        return not any(owner in steps for parameter in optimizer.parameters for owner in parameter.owners)
