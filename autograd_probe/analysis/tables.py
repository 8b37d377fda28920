"""Builds the report's tables from what is known about the program. Here records give way to their names."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping

from autograd_probe import events, report_data
from autograd_probe.analysis.history import Column
from autograd_probe.analysis.history_table import Rows, history_table
from autograd_probe.analysis.loss_names import loss_names
from autograd_probe.analysis.losses import LossRecord, Outcome, Outcomes, Terms
from autograd_probe.analysis.program import Program
from autograd_probe.analysis.sites import cut_site, site
from autograd_probe.analysis.wording import listed, names_of
from autograd_probe.report_data import REACHING_STATES, STATE_RANKS
from autograd_probe.words import counted

_BY_HAND = "by hand"


def build_report(
    program: Program,
    findings: list[report_data.Finding],
    samples: list[Column],
    rows_of: Callable[[report_data.Report], Rows],
) -> report_data.Report:
    tables = _Tables(program)
    losses = tables.losses()
    report = report_data.Report(
        findings=findings,
        losses=losses,
        updates=tables.updates(),
        modules=tables.modules(),
        parameters=tables.parameters(),
        edges=tables.edges(losses),
        overlaps=tables.overlaps(losses),
        timeline=tables.timeline(),
        iterations=program.clock.iterations,
        limits=tables.limits(),
        gaps=program.table_limits(),
        memory=program.memory.entries(),
        checked=_checked(program),
        digests=program.digests.entries(),
    )
    if samples:
        report.history = history_table(samples, tables.loss_names, rows_of(report))
    return report


def closing_report(
    program: Program,
    earlier: report_data.Report,
    findings: list[report_data.Finding],
    names: Mapping[LossRecord, str],
    rows: Rows,
) -> report_data.Report:
    return dataclasses.replace(
        earlier,
        findings=findings,
        iterations=program.clock.iterations,
        checked=_checked(program),
        history=history_table(program.history.columns, names, rows, rows_only=True),
    )


def current_loss_names(program: Program) -> dict[LossRecord, str]:
    outcomes = _without_inputs(program.losses.current_outcomes())
    program.losses.join_links()  # it may add records
    return loss_names(program.losses.records.values(), _by_record(outcomes))


def _by_record(outcomes: Outcomes) -> dict[LossRecord, Outcomes]:
    by_record: dict[LossRecord, Outcomes] = collections.defaultdict(list)
    for outcome, parameters in outcomes:
        for record in (*outcome.terms.finest, *outcome.terms.sums):
            by_record[record].append((outcome, parameters))
    return by_record


def _checked(program: Program) -> list[str]:
    iterations, sampled = program.clock.iterations, program.history.checked
    checked = []
    if iterations:
        subjects = "the path of each loss, clearing, clipping, casts, frozen weights, and NaN"
        checked.append(f"{subjects} in {counted(iterations, 'iteration')}")
    if sampled:
        checked.append(f"zero gradients, gradient norms and the change of the weights in {sampled:,} of them")
    return checked


class _Tables:
    """Works out once what all the tables need: which things are shown, in which order, and under which names."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._optimizer_names = program.qualified_names()
        self._outcomes = _without_inputs(program.losses.current_outcomes())
        program.losses.join_links()
        self._outcomes_of = _by_record(self._outcomes)
        self.loss_names = loss_names(program.losses.records.values(), self._outcomes_of)

        used = [parameter for _, parameters in self._outcomes for parameter in parameters]
        used += [parameter for optimizer in program.optimizers for parameter in optimizer.parameters]
        used = list(dict.fromkeys([*used, *program.gaps.not_followed]))
        self._modules = _module_trees(used, program.modules)
        in_modules = [parameter for module in self._modules for parameter in module.parameters]
        self._positions = {parameter: index for index, parameter in enumerate(dict.fromkeys(in_modules + used))}

    def modules(self) -> list[report_data.Module]:
        memory = {module.name: totals for module, totals in self._program.memory.by_module.items()}
        rows = []
        for module in self._modules:
            saved_tensors, saved_bytes = memory.get(module.name, (0, 0))
            rows.append(report_data.Module(module.name, module.type, _name(module.parent), saved_tensors, saved_bytes))
        return rows

    def parameters(self) -> list[report_data.Parameter]:
        states: dict[events.Parameter, set[str]] = collections.defaultdict(set)
        for outcome, parameters in self._outcomes:
            for parameter in parameters:
                states[parameter].add(outcome.state)
        rows = {}
        for parameter in self._positions:
            owners = [self._name_of(owner) for owner in parameter.owners if not owner.is_inner]
            module = _name(parameter.module)
            row = report_data.Parameter(parameter.name, module, list(parameter.shape), owners)
            row.trainable = _is_trainable(parameter, states[parameter])
            rows[parameter.name] = row
        return list(rows.values())

    def losses(self) -> list[report_data.Loss]:
        by_name = collections.defaultdict(list)
        for record, name in self.loss_names.items():
            by_name[name].append(record)
        return [self._loss(name, records) for name, records in by_name.items()]

    def _loss(self, name: str, records: list[LossRecord]) -> report_data.Loss:
        parts = [part for record in records for part in record.parts]
        subtracted = [part for record in records for part, is_subtracted in record.parts.items() if is_subtracted]
        norms = {parameter: norm for record in records for parameter, norm in record.norms.items()}
        outcomes = self._merged_outcomes(records, norms)
        reached = {p for outcome, some in outcomes.items() if outcome.state in REACHING_STATES for p in some}
        loss = report_data.Loss(
            name,
            terms=[term for term in self._names_of_losses(parts) if term != name],
            reaches=self._sorted_names(reached),
            norms=self._by_name(norms),
            root=any(record.root for record in records),
            site=site(records[0].stack),
            fates=self._fates(self._with_gaps(outcomes)),
            subtracted=self._names_of_losses(subtracted),
            nan_norms=self._names_where(norms, math.isnan),
            infinite_norms=self._names_where(norms, math.isinf),
        )
        if not norms:
            loss.not_measured = next((record.not_measured for record in records if record.not_measured), "")
        return loss

    def _merged_outcomes(
        self, records: list[LossRecord], norms: dict[events.Parameter, float]
    ) -> dict[Outcome, set[events.Parameter]]:
        """Join the outcomes that differ only in what the report does not show."""
        merged: dict[Outcome, set[events.Parameter]] = collections.defaultdict(set)
        for record in records:
            zeros = self._program.zeros.always_zero((record.name, record.stack))
            for outcome, parameters in self._outcomes_of[record]:
                if outcome.may_be_zero:
                    parameters = [parameter for parameter in parameters if norms.get(parameter)]
                shown = outcome._replace(terms=Terms((), ()), may_be_zero=False, through_copy=False)
                if outcome.state == "applied" and not zeros.isdisjoint(parameters):
                    merged[Outcome(shown.terms, "zero")].update(zeros.intersection(parameters))
                    parameters = [parameter for parameter in parameters if parameter not in zeros]
                merged[shown].update(parameters)
        return merged

    def _with_gaps(self, outcomes: dict[Outcome, set[events.Parameter]]) -> dict[Outcome, set[events.Parameter]]:
        """Of a parameter that was not followed, only a step that was seen can be told. All else rests on absence."""
        not_followed = self._program.gaps.not_followed
        elsewhere = self._program.gaps.stepped_elsewhere
        known: dict[Outcome, set[events.Parameter]] = collections.defaultdict(set)
        for outcome, parameters in outcomes.items():
            if outcome.state not in ("applied", "zero", "skipped"):
                parameters = parameters.difference(not_followed)
            if outcome.state in ("cleared", "waiting", "reached"):
                for parameter in parameters & elsewhere.keys():
                    known[Outcome(Terms((), ()), "unknown", reason=elsewhere[parameter])].add(parameter)
                parameters = parameters.difference(elsewhere)
            known[outcome] |= parameters
        for parameter, reason in not_followed.items():
            known[Outcome(Terms((), ()), "unknown", reason=reason)].add(parameter)
        return known

    def _fates(self, outcomes: dict[Outcome, set[events.Parameter]]) -> list[report_data.Fate]:
        """Where iterations differ, a parameter gets the best of its fates. Each optimizer that applied it is shown."""
        fates = []
        settled: set[events.Parameter] = set()
        for outcome in sorted(outcomes, key=lambda outcome: STATE_RANKS[outcome.state]):
            parameters = outcomes[outcome]
            if outcome.state != "applied":
                parameters = parameters - settled
            if parameters:
                settled |= parameters
                fates.append(self._fate(outcome, parameters))
        return fates

    def _fate(self, outcome: Outcome, parameters: set[events.Parameter]) -> report_data.Fate:
        fate = report_data.Fate(outcome.state, self._sorted_names(parameters), reason=outcome.reason)
        if outcome.by:
            fate.by = self._name_of(outcome.by)
        elif outcome.state == "applied":
            fate.by = _BY_HAND
        if outcome.cut:
            fate.site = cut_site(self._program.losses.cuts[outcome.cut])
        else:
            fate.site = site(outcome.stack, outcome.state)
        return fate

    def updates(self) -> list[report_data.Update]:
        """Optimizers of one name, such as one that is built anew in each epoch, share a row."""
        clock = self._program.clock
        rows: dict[str, report_data.Update] = {}
        for optimizer in self._program.optimizers:
            if optimizer.is_inner and optimizer not in clock.steps:
                continue
            name = self._name_of(optimizer)
            row = rows.setdefault(name, report_data.Update(name, type=optimizer.type))
            row.steps += clock.steps[optimizer]
            row.skipped += clock.skips[optimizer]
            self._add_applied(row, optimizer)
        by_hand = report_data.Update(_BY_HAND, steps=clock.rounds)
        self._add_applied(by_hand, None)
        if by_hand.applied:
            rows[_BY_HAND] = by_hand
        return list(rows.values())

    def _add_applied(self, row: report_data.Update, optimizer: events.Optimizer | None) -> None:
        """Add to the row the terms that the optimizer applied to each parameter. None stands for updates by hand."""
        terms: dict[events.Parameter, list[str]] = collections.defaultdict(list)
        for outcome, parameters in self._outcomes:
            if outcome.state == "applied" and outcome.by is optimizer and not outcome.through_copy:
                names = self._names_of_losses(outcome.terms.finest)
                for parameter in parameters:
                    terms[parameter] += names
        by_name = {parameter.name: terms[parameter] for parameter in sorted(terms, key=self._positions.__getitem__)}
        for name, names in by_name.items():
            row.applied[name] = list(dict.fromkeys([*row.applied.get(name, ()), *names]))
        row.unknown += names_of(self._program.losses.unknown.get(optimizer, ()))

    def edges(self, entries: list[report_data.Loss]) -> list[report_data.Edge]:
        layer_of = {parameter.name: _name(parameter.module) or parameter.name for parameter in self._positions}
        not_followed = {
            (loss.name, layer_of[name])
            for loss in entries
            for fate in loss.fates
            if fate.state == "unknown"
            for name in set(fate.parameters).difference(loss.reaches)
        }
        losses = self._program.losses
        shown = {module.name for module in self._modules} | {parameter.name for parameter in self._positions}
        edges = []
        for link, records in losses.links.values():
            source, target = _name(link.source), link.target.name
            if target in shown and (not source or source in shown):
                cut = cut_site(link.cut) if link.cut else None
                is_freed = link.target in losses.freed
                names = self._names_of_losses(records)
                unknown = [name for name in names if (name, target) in not_followed]
                followed = [name for name in names if name not in unknown]
                edges.append(report_data.Edge(source, target, followed, cut, is_freed, unknown))
        return edges

    def overlaps(self, losses: list[report_data.Loss]) -> list[report_data.Overlap]:
        names = self.loss_names
        latest_norms = {loss.name: loss.norms for loss in losses}
        overlaps = {}
        for records, (dots, norms) in self._program.losses.products.items():
            pair = [names[record] for record in records]
            overlap = report_data.Overlap(pair, self._by_name(dots))
            for name, then in zip(pair, norms, strict=True):
                # A term that comes only now and then, as a lazy penalty does, met an earlier gradient of the other.
                if any(latest_norms[name].get(p.name) != then[p] for p in dots if p.name in overlap.dots):
                    overlap.norms[name] = self._by_name(then)
            if pair[0] != pair[1]:
                overlaps[tuple(pair)] = overlap
        return list(overlaps.values())

    def timeline(self) -> list[report_data.Iteration]:
        iterations = self._program.timeline.iterations(self._name_of)
        for iteration in iterations:  # the timeline counts only the iterations that steps= let it see
            iteration.first = self._program.clock.number_of(iteration.first)
        return iterations

    def limits(self) -> list[str]:
        program = self._program
        limits = [*program.table_limits(), *program.timeline.limits, *program.memory.limits]
        subjects: list[events.Module | events.Optimizer | events.Parameter]
        outer_optimizers = [optimizer for optimizer in program.optimizers if not optimizer.is_inner]
        subjects = [*self._modules, *outer_optimizers, *self._positions]
        unnamed = [subject.name for subject in subjects if subject.is_beyond_search]
        if unnamed:
            limits.append(f"the search for names was cut short, and found none for {listed(unnamed)}")
        return limits

    def _name_of(self, optimizer: events.Optimizer) -> str:
        return self._optimizer_names.get(optimizer, optimizer.name)

    def _names_of_losses(self, records: Iterable[LossRecord]) -> list[str]:
        return list(dict.fromkeys(self.loss_names[record] for record in records))

    def _sorted_names(self, parameters: Iterable[events.Parameter]) -> list[str]:
        return names_of(sorted(parameters, key=self._positions.__getitem__))

    def _by_name(self, values: dict[events.Parameter, float]) -> dict[str, float]:
        """JSON has no NaN or infinity, so those values are left out."""
        return {p.name: value for p, value in values.items() if p in self._positions and math.isfinite(value)}

    def _names_where(self, values: dict[events.Parameter, float], holds: Callable[[float], bool]) -> list[str]:
        return self._sorted_names(p for p, value in values.items() if holds(value) and p in self._positions)


def _name(subject: events.Module | events.Parameter | None) -> str:
    return subject.name if subject else ""


def _is_trainable(parameter: events.Parameter, states: set[str]) -> bool | None:
    """What a backward found counts first, since the parameter may have been frozen or thawed out of sight."""
    if states & {*REACHING_STATES, "excluded"}:
        return True
    if states & {"through", "frozen"}:
        return False
    if parameter.unfrozen:
        return True
    if parameter.frozen:
        return False
    return parameter.required_grad


def _module_trees(parameters: list[events.Parameter], seen_roots: Iterable[events.Module]) -> list[events.Module]:
    """Return all modules of the models that hold these parameters, depth first, as `Module.modules()` does."""
    roots = dict.fromkeys(parameter.module.root for parameter in parameters if parameter.module)
    in_order_seen = [root for root in seen_roots if root in roots]
    pending = list(reversed([*in_order_seen, *roots]))
    modules: dict[events.Module, None] = {}
    while pending:
        module = pending.pop()
        if module not in modules:
            modules[module] = None
            pending += reversed(module.children)
    return list(modules)


def _without_inputs(outcomes: Outcomes) -> Outcomes:
    """Leave out the inputs that require grad. They are shown only for terms that reach no real parameter."""
    reaching_parameters: set[LossRecord] = set()
    for outcome, leaves in outcomes:
        if outcome.state in REACHING_STATES and not all(leaf.is_input for leaf in leaves):
            reaching_parameters.update(outcome.terms.finest, outcome.terms.sums)
    kept: Outcomes = []
    for outcome, leaves in outcomes:
        terms = outcome.terms.finest or outcome.terms.sums
        if outcome.state == "cut" or not reaching_parameters.isdisjoint(terms):
            leaves = [leaf for leaf in leaves if not leaf.is_input]
        if leaves:
            kept.append((outcome, leaves))
    return kept
