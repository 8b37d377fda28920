"""Explains torch's error "Trying to backward through the graph a second time"."""

from __future__ import annotations

from autograd_probe import events
from autograd_probe.analysis import error_paths, reuse, shared_forward
from autograd_probe.analysis.repairs import Advice, Repair, placed
from autograd_probe.analysis.rule import Rule
from autograd_probe.analysis.sites import called_from, operation_site, present, site, stack_of, where
from autograd_probe.analysis.timeline import Mark
from autograd_probe.analysis.wording import call_of, listed, loss_of, saved_name, summary
from autograd_probe.report_data import Finding, Site
from autograd_probe.source import rewrites, step_rewrites


class GraphFreed(Rule):
    code = "graph-freed"

    def explain_freed(self, failure: events.Freed) -> Finding:
        shared = failure.reuse
        call = call_of(failure.backward)
        if shared is None:
            return self.finding(
                "error",
                f"{call} runs through a graph that an unrecorded backward had freed",
                sites=present(site(failure.stack, "raised", "needs that graph again")),
                help=["widen the block to include the forward and the earlier backward, to see both lines"],
                grade="unknown",
            )

        earlier = shared.earlier
        graph = "the graph"
        if failure.parameters:
            graph += f" of {summary(failure.parameters)}"
        label = f"freed {graph}"
        if earlier.stack.levels == failure.stack.levels:
            label += ", the time before"
        freed = site(earlier.stack, "freed", label + called_from(earlier.stack, failure.stack))
        caller = called_from(failure.stack, earlier.stack)
        raised = site(failure.stack, "raised", f"runs back into the freed part{caller}")
        cause = error_paths.Cause("backward", call_of(earlier), "freed it", freed)
        detail = "its saved tensors are gone"

        self.program.losses.freed.update(parameter.module or parameter for parameter in failure.parameters)
        terms = error_paths.guilty_terms(failure.backward, failure.terms)
        names = [term.name for term in terms]
        needs, failed_in = f"{call} needs", ""
        if names:
            needs = f"in {call}, {listed(names)} {'needs' if len(names) == 1 else 'need'}"
            failed_in = f"fails in {listed(names)}"
        marks = [Mark("freed", earlier.serial), Mark("raised", failure.backward.serial, detail=failed_in)]
        self.program.timeline.mark(marks)
        return self.finding(
            "error",
            f"{needs} {graph}, which {_earlier_call(failure, earlier)} had freed",
            sites=present(*_causes_in_order(failure, shared, freed), raised),
            losses=[term.name for term in failure.terms],
            help=self._repairs(failure, shared),
            notes=self._notes(failure),
            path=error_paths.path(failure.backward, failure.route, "freed", detail, cause, shared.link, terms),
        )

    def _notes(self, failure: events.Freed) -> list[str]:
        """Torch's own message proposes retain_graph=True, so say where that would not help."""
        if failure.next_error is None:
            return []
        saved, write = failure.next_error
        writer = self.program.step_of(write.optimizer) if write.optimizer else where(write.stack)
        outcome = "give wrong gradients in silence"
        if write.tracked:
            outcome = "only trade this error for the in-place one"
        return [f"retain_graph=True would {outcome}: {writer} has changed {saved_name(saved)}"]

    def _repairs(self, failure: events.Freed, shared: events.Reuse) -> list[Advice]:
        earlier, later = shared.earlier, failure.backward
        line = earlier.stack.innermost
        if earlier.outer and earlier.accumulates:
            return [f"pass {reuse.shared_name(shared)} to checkpoint() as an argument, or use use_reentrant=False"]
        if earlier.outer:
            retained = rewrites.with_keyword(line, "retain_graph", "True")
            return [Repair("keep the inner graph for a second backward", retained, safe=True)]
        if earlier.stack.levels == later.stack.levels:
            return self._repairs_in_loop(failure, shared)
        if not earlier.accumulates:
            return _repairs_for_grad(earlier, later)
        if shared.link is None and loss_of(earlier) == loss_of(later):
            return self._repairs_for_same_loss(failure, earlier)
        if self.program.clock.stepped_since(earlier.serial):
            return shared_forward.repairs_after_step(self.program, failure, shared)
        if failure.next_error:
            return [self._forward_again(failure, earlier, f"compute {reuse.shared_name(shared)} again after the write")]
        return shared_forward.repairs_without_step(failure, shared)

    def _repairs_in_loop(self, failure: events.Freed, shared: events.Reuse) -> list[Advice]:
        """One line has called backward() twice, and the shared tensor has outlived an iteration."""
        if shared.recurs and shared.link:
            return reuse.repairs_for_carried(shared)
        earlier = shared.earlier
        made = where(stack_of(shared.maker), failure.stack)
        name = reuse.shared_name(shared)
        title = f"{made} ran once, and its graph serves one backward; compute {name} again before each"
        repairs: list[Advice] = [self._forward_again(failure, earlier, title)]
        if not self.program.clock.stepped_since(earlier.serial) and failure.next_error is None:
            retained = rewrites.with_keyword(earlier.stack.innermost, "retain_graph", "True")
            repairs.append(Repair("or, if no step comes between them, keep the graph", retained))

        # A detach must neither freeze what an optimizer owns, nor leave a term with nothing to train.
        is_freezing = any(parameter.owners for parameter in reuse.behind_link_only(shared))
        if shared.link and not shared.dependent_terms and not is_freezing:
            title = f"if {name} is meant to be a constant, detach it on {where(shared.link.stack, failure.stack)}"
            is_unowned = not any(parameter.owners for parameter in shared.below)
            repairs.insert(0 if is_unowned else len(repairs), Repair(title, *reuse.detached_at_uses(shared)))
        return repairs

    def _repairs_for_same_loss(self, failure: events.Freed, earlier: events.Backward) -> list[Advice]:
        """The second call is one too many only if the first one's gradient is still there, for the same weights."""
        deposits = [each for contents in self.program.ledger.all_groups() for each in contents.deposits]
        is_waiting = any(each.call.serial == earlier.serial and each.step is None for each in deposits)
        if not is_waiting or failure.next_error:
            title = f"a second backward needs a second forward, so compute {loss_of(earlier)} again before it"
            return [self._forward_again(failure, earlier, title)]
        title = f"{where(earlier.stack, failure.stack)} has already put the gradient in .grad, so one call is enough"
        return [Repair(title, step_rewrites.removed_call(failure.stack, "backward"))]

    def _forward_again(self, failure: events.Freed, earlier: events.Backward, title: str) -> Repair:
        changes = [earlier.serial, *self.program.clock.latest.values()]
        if failure.next_error:
            _, write = failure.next_error
            changes.append(write.serial)
        return placed(title, reuse.forward_again(failure, max(changes)))


def _repairs_for_grad(earlier: events.Backward, later: events.Backward) -> list[Advice]:
    """A call of grad() freed the graph. Whether its result went into the later loss tells what it was for."""
    line = earlier.stack.innermost
    differentiable = rewrites.with_keyword(line, "create_graph", "True")
    retained = rewrites.with_keyword(line, "retain_graph", "True")
    cuts = [share.cut for share in later.flow.shares]
    cuts += [cut for root in later.flow.roots for term in root.family() for cut in term.cuts]
    if any(cut and cut.kind == "grad" for cut in cuts):
        return [Repair("keep the graph, and let a loss on this gradient train", differentiable)]
    return [
        Repair("if a loss on this gradient is meant to train, make it differentiable", differentiable),
        Repair("if the gradient is only looked at, keep the graph", retained),
    ]


def _earlier_call(failure: events.Freed, earlier: events.Backward) -> str:
    """Name the backward that freed the graph, so that it can't be mistaken for the one that failed."""
    if earlier.outer and earlier.accumulates:
        return "the inner backward of a reentrant checkpoint"
    if earlier.stack.levels == failure.stack.levels:
        return "its previous call"
    if call_of(earlier) == call_of(failure.backward):
        return f"the same call on {where(earlier.stack, failure.stack)}"
    return call_of(earlier)


def _causes_in_order(failure: events.Freed, shared: events.Reuse, freed: Site | None) -> list[Site | None]:
    by_serial = [(shared.earlier.serial, freed)]
    if shared.link:
        label = f"uses {reuse.shared_name(shared)}, which belongs to that graph"
        by_serial.append((shared.link.serial, operation_site(shared.link, "link", label)))
    if failure.next_error:
        saved, write = failure.next_error
        label = f"changed {saved_name(saved)}, which that graph had saved"
        by_serial.append((write.serial, site(write.stack, "write", label)))
    by_serial.sort(key=lambda pair: pair[0])
    return [cause for _, cause in by_serial]
