"""The backwards and steps that give each loss exactly the target that `expect=` declares, as code to paste."""

from __future__ import annotations

from dataclasses import dataclass, field

from autograd_probe import events
from autograd_probe.analysis.intent import Intent
from autograd_probe.analysis.ledger import ARRIVING
from autograd_probe.analysis.wording import inputs_code, listed, spelled
from autograd_probe.source.syntax import bracketed


@dataclass
class Planned:
    target: list[events.Parameter] | None  # None for losses that are free
    summands: list[str] = field(default_factory=list)
    paths: set[events.Parameter] = field(default_factory=set)  # all that lies below its losses


def schedule(intent: Intent) -> list[str]:
    """A finding's help."""
    calls: dict[object, Planned] = {}
    guessed: list[str] = []
    done: set[object] = set()
    backwards = list(intent.backwards.values())
    for backward in backwards:
        for term in (term for root in backward.flow.roots for term in _units(intent, root)):
            key = intent.keys_of(term)[:1]
            paths = _paths(backward.flow, term)
            if (term.name, term.stack) in done or not paths:
                continue
            done.add((term.name, term.stack))
            target = list(intent.target(key[0])) if key else None
            call = calls.setdefault(frozenset(target) if target else None, Planned(target))
            call.summands.append(term.summand or term.spelled or term.name)
            call.paths |= paths
            guessed += [] if term.summand else [term.name]
    ordered = list(calls.values())
    everything = {parameter for call in ordered for parameter in call.paths}
    lines = [
        _backward(call, any(call.paths & later.paths for later in ordered[index + 1 :]), everything)
        for index, call in enumerate(ordered)
    ]
    trained = {parameter for call in ordered for parameter in call.target or call.paths}
    optimizers = [spelled(o) for o in intent.session.optimizers if not trained.isdisjoint(o.parameters)]
    code = [*(f"{name}.zero_grad()" for name in optimizers), *lines, *(f"{name}.step()" for name in optimizers)]
    helps = ["after all the forwards, in place of the present backwards and steps:\n" + "\n".join(code)]
    if guessed:
        helps.append(f"the probe can't spell {listed(guessed)} at that place: put in the tensor, times its weight")
    helps.append("keep any clipping just before the steps; to accumulate, keep zero_grad() and step() where they are")
    if any(root.scaled for backward in backwards for root in backward.flow.roots):
        helps.append("pass each loss through the scaler's scale(), and step through the scaler, as now")
    return helps


def _units(intent: Intent, root: events.Term) -> list[events.Term]:
    """The largest terms that have one target throughout."""
    units, pending = [], [root]
    for term in pending:
        finest = [part for part in term.family() if not part.parts]
        if all(intent.keys_of(part)[:1] == intent.keys_of(term)[:1] for part in finest):
            units.append(term)
        else:
            pending += term.parts
    return units


def _paths(flow: events.Flow, term: events.Term) -> set[events.Parameter]:
    family = set(term.family())
    shares = [
        share for share in flow.shares if share.state in (*ARRIVING, "excluded") and not family.isdisjoint(share.terms)
    ]
    return {parameter for share in shares for parameter in share.parameters}


def _backward(call: Planned, retains: bool, in_graph: set[events.Parameter]) -> str:
    total = " + ".join(call.summands).replace("+ -", "- ")
    arguments = ["retain_graph=True"] if retains else []
    if call.target is not None and not call.paths <= set(call.target):
        # inputs= refuses a parameter that is frozen, and one that is in no graph may be.
        arguments.insert(0, f"inputs={inputs_code(call.target, not in_graph.issuperset(call.target))}")
    return f"{bracketed(total)}.backward({', '.join(arguments)})"
