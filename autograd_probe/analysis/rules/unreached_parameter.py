"""Warns of a parameter that an optimizer owns and that requires grad, but that never gets a gradient."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

from autograd_probe import events
from autograd_probe.analysis import cut_repairs, cut_wording
from autograd_probe.analysis.ledger import ARRIVING
from autograd_probe.analysis.losses import MOST_LOSSES
from autograd_probe.analysis.repairs import Repair, offer
from autograd_probe.analysis.rule import NewFlow, Rule
from autograd_probe.analysis.rules.dead_loss import DeadLoss
from autograd_probe.analysis.rules.unused_loss import UnusedLoss, name_of
from autograd_probe.analysis.sites import operation_site, present, site, stack_of
from autograd_probe.analysis.wording import listed, names_of, spelled, summary
from autograd_probe.report_data import Finding
from autograd_probe.source import cut_rewrites, setup_rewrites
from autograd_probe.source.dataflow import flows
from autograd_probe.source.lines import Stack, TorchPart
from autograd_probe.words import counted

_ONLY_ZEROS = "a compiled backward gives it zeros in place of None, so weight decay and momentum still change it"


class UnreachedParameter(Rule):
    code = "unreached-parameter"
    rank = 8
    rests_on_absence = True

    def setup(self) -> None:
        self._missed: dict[events.Parameter, events.Step] = {}  # the latest step that found no gradient for it
        self._missed_since: dict[events.Parameter, int] = {}  # the iteration of the first such step
        self._reached: set[events.Parameter] = set()  # it had one at some time
        self._followers: set[events.Parameter] = set()  # it is computed from trained ones, and so needs none
        self._cuts: dict[events.Parameter, dict[Stack | None, events.Cut]] = collections.defaultdict(dict)
        self._backwards: dict[Stack, events.Flow] = {}  # the latest flow of each line that calls backward()
        self._excluded: dict[events.Parameter, Stack] = {}  # by that backward's inputs=
        self._given_zeros: set[events.Parameter] = set()  # by a compiled backward, so a `.grad` shows no path

    def on_new_flow(self, event: NewFlow) -> None:
        backward = event.backward
        self._given_zeros.update(backward.flow.given_zeros)
        if backward.accumulates and not backward.outer and len(self._backwards) < MOST_LOSSES:
            self._backwards[backward.stack] = backward.flow
        for share in backward.flow.shares:
            if share.cut:
                self._note_cut(share.cut, share.parameters)
            elif share.state == "excluded":
                self._excluded.update(dict.fromkeys(share.parameters, backward.stack))
        for cut in backward.flow.moot_cuts:
            self._note_cut(cut, cut.sources)

    def _note_cut(self, cut: events.Cut, parameters: Iterable[events.Parameter]) -> None:
        for parameter in parameters:
            known = self._cuts[parameter].get(cut.stack)
            if known is None or cut.standing < known.standing:
                self._cuts[parameter][cut.stack] = cut

    def on_deposited(self, event: events.Deposited) -> None:
        self._reached.update(event.parameters)

    def on_step(self, event: events.Step) -> None:
        found, waiting = event.parameters, event.waiting
        if self._given_zeros:
            waiting = [*waiting, *(parameter for parameter in found if parameter in self._given_zeros)]
            found = [parameter for parameter in found if parameter not in self._given_zeros]
        self._reached.update(found)
        if not self.program.gaps.is_cut_short:  # a step after a caught error finds less than it would have
            for parameter in set(waiting).difference(self._missed):
                self._missed_since[parameter] = self.program.clock.iterations - 1
            self._missed.update(dict.fromkeys(waiting, event))

    def on_interrupted(self, event: events.Interrupted) -> None:
        """What a backward would have reached, had it not raised, lacks no path."""
        if event.backward is not None:
            for share in event.backward.flow.shares:
                if share.state in ARRIVING:
                    self._reached.update(share.parameters)

    def on_assigned(self, event: events.Assigned) -> None:
        self._reached.add(event.parameter)

    def on_overwritten(self, event: events.Overwritten) -> None:
        """A target network that follows another is not meant to get gradient."""
        if any(source.owners for source in event.sources):
            self._followers.add(event.parameter)

    def unreached(self) -> list[events.Parameter]:
        """Return the parameters that this rule would report. Other rules ask, so as not to report the effects."""
        if self.program.has_failed:
            return []
        waiting = (*self._missed, *self._never_hooked())
        owned = [parameter for parameter in waiting if parameter.owners and parameter not in self._followers]
        copied = [each for each in self.program.ledger.masters.copied_parameters() if _was_never_frozen(each)]
        if copied or self.program.gaps.stepped_elsewhere:  # a tensor that no module holds may be their master copy
            owned = [parameter for parameter in owned if parameter.module]
        never_reached = [parameter for parameter in (*owned, *copied) if parameter not in self._reached]
        # For one that was replaced and has no name, `unowned-parameter` on its successor makes the better message.
        return self.unignored(p for p in never_reached if not (p.anonymous and p.successor))

    def _never_hooked(self) -> list[events.Parameter]:
        """Where each parameter has an optimizer that its gradient's hook steps, one without a gradient has no step."""
        steps = self.program.clock.steps
        singles = [each for each in self.program.optimizers if len(each.parameters) == 1 and each.built]
        lines = {stack_of(each.built) for each in singles if each in steps}
        idle = [each.parameters[0] for each in singles if each not in steps and stack_of(each.built) in lines]
        return [parameter for parameter in idle if _was_never_frozen(parameter) and parameter not in self._missed]

    def verdicts(self, is_final: bool) -> Iterator[Finding]:
        blamed_cuts = self.other_rule(DeadLoss).blamed_cuts
        # Where members of a container get gradient only now and then, as experts do, another may just be waiting.
        routed = {_container_of(parameter) for parameter in self._missed if parameter in self._reached} - {None}
        unused_losses = [(loss, set(loss.sources)) for loss in self.other_rule(UnusedLoss).unused()]
        groups = collections.defaultdict(list)  # parameters with one cause share a finding
        for parameter in self.unreached():
            cuts = self._cuts_of(parameter)
            if any(cut.stack in blamed_cuts for cut in cuts):
                continue
            losses = (loss for loss, sources in unused_losses if parameter in sources)
            forgotten = next((loss for loss in losses if not _ends_at_any(loss, cuts)), None)
            cause: object
            if forgotten:
                cause, may_be_idle = forgotten, False
            elif cuts:
                cause, may_be_idle = ("cut", _place_of(cuts[0])), False
            else:
                cause, may_be_idle = ("uncut", self._excluded.get(parameter)), _container_of(parameter) in routed
            is_replaced = parameter.successor is not None
            groups[cause, is_replaced, may_be_idle, forgotten].append(parameter)
        for (_, _, may_be_idle, forgotten), parameters in groups.items():
            yield self._finding(parameters, may_be_idle, forgotten)

    def _cuts_of(self, parameter: events.Parameter) -> list[events.Cut]:
        return sorted(self._cuts.get(parameter, {}).values(), key=lambda cut: cut.standing)

    def _finding(
        self, parameters: list[events.Parameter], may_be_idle: bool, forgotten: events.Criterion | None
    ) -> Finding:
        first = parameters[0]
        part = summary(parameters)
        step = self._missed.get(first) or self.program.ledger.masters.copied_parameters().get(first)
        stepper = step.optimizer if step else first.owners[0]
        optimizer = spelled(stepper)
        owning = [owner for parameter in parameters for owner in parameter.owners or [stepper]]
        owning = [owner for owner in owning if not owner.is_inner] or owning
        owners = listed(map(self.program.name_of, owning))
        verb = "own" if len(set(map(self.program.name_of, owning))) > 1 else "owns"
        owned = part if first.owners else f"a copy of {part}"
        found = "only zeros" if first in self._given_zeros else "no gradient"
        iterations = self.program.clock.iterations
        if first.anonymous:  # it may have been trained under a name that has since passed to a new model
            iterations -= self._missed_since.get(first, 0)
        finding = self.finding(
            "note" if may_be_idle else "warning",
            f"{owners} {verb} {owned}, which got no gradient in {counted(iterations, 'iteration')}",
            sites=present(site(step.stack if step else None, "step", f"found {found} for {part}")),
            parameters=names_of(parameters),
            help=[f"no loss is computed from {part}: use it in the forward, or else freeze or remove it"],
        )

        successors = [parameter.successor for parameter in parameters if parameter.successor]
        unowned = [parameter for parameter in self._reached if not parameter.owners and not parameter.is_input]
        reaches_owned = any(parameter.owners for parameter in self._reached)
        cuts = self._cuts_of(first)
        if forgotten and first not in self._excluded and not successors:
            self._blame_forgotten(finding, forgotten, cuts, stepper)
        elif cuts:
            suspects = cut_repairs.suspects(cuts)
            _blame_cuts(finding, suspects, part, self.other_rule(DeadLoss).is_shared(suspects))
        elif first in self._excluded:
            backward = site(self._excluded[first], "backward", f"leaves {part} out of inputs=")
            finding.sites = present(backward, *finding.sites)
            finding.help = [f"add {part} to inputs=; or, if it is meant to stay fixed, leave it out of {owners}"]
        elif successors:
            finding.notes = [f"{summary(successors)} has taken its place, and {owners} does not own that"]
            finding.help = [f"build {optimizer} after the replacement"]
            _blame_replacement(finding, stepper, successors)
        elif not self._reached and not self.program.losses.any_backward:
            finding.help = [f"no backward() ran: call it on the loss before {optimizer}.step()"]
        elif unowned and (first.anonymous or not reaches_owned):
            finding.notes = [f"the losses reach {summary(unowned)} instead, which no optimizer owns"]
            finding.help = [f"build {optimizer} from the model that runs, after any replacement of layers"]
            _blame_replacement(finding, stepper, unowned)
        elif may_be_idle:
            finding.notes = ["others in its container get a gradient only in some iterations, so it may just be idle"]
        if first in self._given_zeros:
            finding.notes = [*finding.notes, _ONLY_ZEROS]
        return finding

    def _blame_forgotten(
        self, finding: Finding, loss: events.Criterion, cuts: list[events.Cut], optimizer: events.Optimizer
    ) -> None:
        """A loss that was never used comes before any cut: the `detach()` of a baseline beside it is right."""
        name = name_of(loss)
        created = operation_site(loss.operation, "created", f"computes {name}, which no backward reaches")
        finding.sites = present(created, *finding.sites)
        finding.losses = [name]
        finding.help = []
        offer(finding, [self._use_of(loss, optimizer)])
        if loss.by_hand:
            finding.grade = "probable"
            finding.message += f", probably because {name} is never used"
        else:
            finding.message += f", and {name} is never used"
        real_cuts = [cut for cut in cuts if cut.standing < events.Standing.TARGET]
        if real_cuts:  # it may be a metric after all
            cut = real_cuts[0]
            (other,) = cut_repairs.repairs([cut], must_go=False, is_shared=self.other_rule(DeadLoss).is_shared([cut]))
            finding.sites[1:1] = present(cut_wording.described_site(cut))
            if cut.standing is events.Standing.PLAIN:
                offer(finding, [Repair(f"if {name} is only a metric, {other.title}", *other.rewrites)])

    def _use_of(self, loss: events.Criterion, optimizer: events.Optimizer) -> Repair:
        """The loss joins a backward only if the same optimizer applies that. Otherwise it needs one of its own."""
        name = name_of(loss)
        applied = [stack for stack, flow in self._backwards.items() if self._is_applied(flow, optimizer)]
        if not applied:
            return Repair(f"call backward() on {name} before {spelled(optimizer)}.step()")
        rewrite = None
        if len(applied) == 1 and loss.is_scalar:
            rewrite = cut_rewrites.with_term_added(loss.operation.stack.innermost, applied[0].innermost)
        return Repair(f"add {name} to the loss, with the weight that it is meant to have", rewrite)

    def _is_applied(self, flow: events.Flow, optimizer: events.Optimizer) -> bool:
        """Whether the flow reaches what the optimizer trains. One that only hooks step follows any backward."""
        if optimizer not in self.program.clock.steps:
            return True
        copied = self.program.ledger.masters.copied_parameters().items()
        trained = {*optimizer.parameters, *(parameter for parameter, step in copied if step.optimizer is optimizer)}
        return any(share.state in ARRIVING and not trained.isdisjoint(share.parameters) for share in flow.shares)


def _was_never_frozen(parameter: events.Parameter) -> bool:
    return bool(parameter.required_grad) and parameter.frozen is None


def _place_of(cut: events.Cut) -> object:
    """A helper that gathers is called for several models, and one repair of its line mends them all."""
    if cut.kind == "collective" and cut.stack:
        return cut.stack.innermost
    return cut.stack


def _blame_replacement(finding: Finding, optimizer: events.Optimizer, newcomers: list[events.Parameter]) -> None:
    """Name the line that gave the model other parameters after the optimizer had taken the old ones."""
    built = optimizer.built
    late = [each.attached for each in newcomers if each.attached and (not built or each.attached.serial > built.serial)]
    if not late or not any(change.stack.passes(TorchPart.SHARDING) for change in late):
        return
    latest = max(late, key=lambda change: change.serial)
    finding.sites = present(
        site(stack_of(built), "built", "took the old parameters"),
        site(latest.stack, "replaced", "put shards in their place"),
        *finding.sites,
    )
    moved = setup_rewrites.built_after(built.stack, list({change.stack for change in late})) if built else []
    finding.help = []
    offer(finding, [Repair(f"build {spelled(optimizer)} after the model has been sharded", *moved, safe=True)])


def _blame_cuts(finding: Finding, cuts: list[events.Cut], part: str, is_shared: bool) -> None:
    finding.sites = present(*map(cut_wording.described_site, cuts), *finding.sites)
    finding.help = []
    if len(cuts) > 1:
        finding.grade = "probable"
    freezing = f"if {part} is meant to stay fixed, freeze it with requires_grad_(False)"
    offer(finding, [*cut_repairs.repairs(cuts, must_go=False, is_shared=is_shared), freezing])


def _ends_at_any(loss: events.Criterion, cuts: list[events.Cut]) -> bool:
    """Tell whether the loss was used after all, and one of these cuts is why no backward got to it."""
    lines = [cut.at or cut.stack for cut in cuts]
    return any(flows(loss.operation.stack, line) for line in lines if line)


def _container_of(parameter: events.Parameter) -> events.Module | None:
    """Return the nearest ModuleList or ModuleDict above the parameter."""
    return next((module for module in parameter.lineage() if module.is_container), None)
