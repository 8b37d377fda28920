"""Names the pieces of a loss as the code does, and keeps those that it names as terms."""

from __future__ import annotations

import ast
import collections
from dataclasses import dataclass, field

from autograd_probe import events
from autograd_probe.capture.plans.summands import summand
from autograd_probe.capture.plans.terms import Piece, Splitter
from autograd_probe.capture.records import Op, Trace
from autograd_probe.source.holders import Holder, HolderKind, holders_of
from autograd_probe.source.lines import Stack, shared_depth
from autograd_probe.source.syntax import brief, dotted, expression_at, text_at

LONGEST_NAME = 48


@dataclass(eq=False)
class Finest:
    """A term that has no parts, and the pieces that it stands for."""

    term: events.Term
    pieces: list[Piece] = field(default_factory=list)


class Namer:
    def __init__(self, splitter: Splitter, call: Stack) -> None:
        self.splitter, self.call = splitter, call
        self.finest: list[Finest] = []
        self.pieces_of: dict[events.Term, list[Piece]] = {}

    def name(self, root: Piece, pieces: list[Piece], position: int | None) -> events.Term:
        """`position` is the root's place among several that one call runs."""
        self._drop_weights(pieces)
        holders = {piece: self._holders(piece) for piece in _family(root)}
        own, shared = _sort_out(root, holders)
        top = self._term(root, own[root] or self._argument(position))
        self._fill(top, root, own, shared)
        return top

    def _drop_weights(self, pieces: list[Piece]) -> None:
        """In `exp(-s) * loss + s`, the last `s` belongs to the weight."""
        graph = self.splitter.graph
        weights = {n for piece in pieces for weight in piece.weights for n in graph.below(weight)}
        for piece in pieces if weights else ():
            for part in list(piece.parts):
                if part.top is not None and len(piece.parts) > 1 and self.splitter.is_weight(part.top):
                    if weights.issuperset(n for n in graph.below(part.top) if not graph.children[n]):
                        piece.parts.remove(part)
                        piece.weights.append(part.top)
            for part in piece.parts:
                part.weighted_above = piece if piece.weights else piece.weighted_above

    def _holders(self, piece: Piece) -> list[Holder]:
        """Best first. A name for the term's single number beats one for the tensor that it sums up."""
        if piece.dead is not None:
            return sorted(_dead_holders(piece.dead), key=lambda holder: holder.rank)
        ranked = []
        for position, op in enumerate(piece.chain):
            if op.stack is None or op.is_scaling:
                continue
            found = list(holders_of(op.stack, op.slot))
            if op.label:
                depth = len(op.stack.levels) - 1 if not op.label[1] else self._depth_of_sum(piece, op)
                found.append(Holder(op.label[0], HolderKind.KEY if op.label[1] else HolderKind.SLOT, depth, False))
            if op.chosen:
                found.append(Holder(op.chosen, HolderKind.VARIABLE, -1, False))
            whole = op.scalar or op.slot is not None
            ranked += [((0 if whole else position + 1, *h.rank[:3], position, h.kind), h) for h in found]
        if (
            not ranked
            and piece.leaf
            and piece.leaf.record
            and piece.leaf.record.is_input
            and not piece.leaf.record.anonymous
        ):
            return [Holder(piece.leaf.record.name, HolderKind.VARIABLE, 0, False)]
        return [holder for _, holder in sorted(ranked, key=lambda entry: entry[0])]

    def _depth_of_sum(self, piece: Piece, op: Op) -> int:
        above = piece.parent.chain[-1].stack if piece.parent and piece.parent.chain else self.call
        return shared_depth(op.stack, above) if op.stack and above else 0

    def _argument(self, position: int | None) -> list[Holder]:
        """What the call of backward calls it."""
        at = expression_at(self.call.innermost)
        if at is None or not isinstance(call := at[1], ast.Call):
            return []
        method = call.func if isinstance(call.func, ast.Attribute) else None
        is_method = method and method.attr == "backward" and not (dotted(method.value) or "").endswith("autograd")
        subject = method.value if method and is_method else next(iter(call.args), None)
        if position is not None:
            elements = subject.elts if isinstance(subject, (ast.List, ast.Tuple)) else []
            subject = elements[position] if position < len(elements) else None
        while isinstance(subject, ast.Call) and (dotted(subject.func) or "").endswith(".scale") and subject.args:
            subject = subject.args[0]
        if subject is None:
            return []
        text = at[0].text(subject)
        name = (dotted(subject) or "").rpartition(".")[2] or brief(text, LONGEST_NAME)
        spelled = text if dotted(subject) or isinstance(subject, (ast.Call, ast.Subscript)) else f"({text})"
        return [Holder(name, HolderKind.ARGUMENT, len(self.call.levels) - 1, False, spelled)]

    def _term(self, piece: Piece, holders: list[Holder]) -> events.Term:
        best = holders[0] if holders else None
        bearers = [op for op in piece.chain if best and op.stack and best.name in self._names_at(op)]
        stack = bearers[-1].stack if bearers else _stack_of(piece)
        name = best.name if best else _source_text(piece, self.call)
        term = events.Term(name, stack, aliases=list(dict.fromkeys(h.name for h in holders[1:])), zero=piece.zero)
        # A name is good at the call of backward only if it is given in that same frame.
        here = len(self.call.levels) - 1
        in_frame = stack is not None and shared_depth(stack, self.call) >= here
        spelled = [h for h in holders if h.spelled and h.depth == here and (in_frame or h.kind is HolderKind.ARGUMENT)]
        term.spelled = spelled[0].spelled if spelled else ""
        term.summand = summand(piece, term.spelled, bearers[0] if bearers else None, self.call)
        # What lies above the name is the sum's doing, and what lies below it the term's own.
        above = piece.chain.index(bearers[0]) if bearers else 0
        term.subtracted = piece.parent is not None and piece.negative != _negates(piece.chain[:above])
        piece.flips_parts = _negates(piece.chain[above:])
        term.by_function = best is not None and best.kind is HolderKind.FUNCTION
        term.scaled = any(op.is_scaling for op in piece.chain)
        self.pieces_of[term] = [piece]
        return term

    def _names_at(self, op: Op) -> set[str]:
        assert op.stack
        return {op.chosen, op.label[0] if op.label else "", *(holder.name for holder in holders_of(op.stack, op.slot))}

    def _fill(
        self, top: events.Term, root: Piece, own: dict[Piece, list[Holder]], shared: dict[Piece, list[Holder]]
    ) -> None:
        names = {top.name}
        pending = [(top, [root])]
        for term, pieces in pending:
            groups = _parts(pieces[0], own) if len(pieces) == 1 else []
            named = [bool(own[g[0]] or shared[g[0]] or g[0].dead) for g in groups]
            if len(groups) < 2 or not any(named):
                self.finest.append(Finest(term, pieces))
                continue
            for group in groups:
                part = self._term(group[0], own[group[0]] or self._from_shared(group, shared))
                part.name = _unique(part, names)
                part.parent, part.zero, self.pieces_of[part] = term, all(piece.zero for piece in group), group
                term.parts.append(part)
                pending.append((part, group))

    def _from_shared(self, group: list[Piece], shared: dict[Piece, list[Holder]]) -> list[Holder]:
        """A name that passes over several pieces is good once they are one term."""
        mine = set(group)
        others = {h.name for piece, found in shared.items() if piece not in mine and not piece.parts for h in found}
        return [holder for holder in shared[group[0]] if holder.name not in others] if len(group) > 1 else []


def _family(root: Piece) -> list[Piece]:
    """Depth first, so that each piece's descendants follow it."""
    found, pending = [], [root]
    while pending:
        found.append(piece := pending.pop())
        pending += reversed(piece.parts)
    return found


def _sort_out(
    root: Piece, holders: dict[Piece, list[Holder]]
) -> tuple[dict[Piece, list[Holder]], dict[Piece, list[Holder]]]:
    """A name is a piece's own if every other piece that had it is a part of that piece, as in a running sum."""
    place = {piece: position for position, piece in enumerate(holders)}
    end = dict(place)
    for piece in reversed(holders):
        if piece.parent is not None:
            end[piece.parent] = max(end[piece.parent], end[piece])
    bearers = collections.defaultdict(list)
    for piece, found in holders.items():
        for holder in found:
            bearers[holder.name].append(piece)
    own: dict[Piece, list[Holder]] = {piece: [] for piece in holders}
    shared: dict[Piece, list[Holder]] = {piece: [] for piece in holders}
    for piece, found in holders.items():
        for holder in found:
            first, last = bearers[holder.name][0], bearers[holder.name][-1]
            if place[last] > end[first]:
                shared[piece].append(holder)
            elif piece is first:
                own[piece].append(holder)
    return own, shared


def _parts(piece: Piece, own: dict[Piece, list[Holder]]) -> list[list[Piece]]:
    """Through sums that have no name. Unnamed pieces that one line made are one part."""
    groups: dict[object, list[Piece]] = {}
    pending = piece.parts[::-1]
    while pending:
        part = pending.pop()
        parent = part.parent or piece
        is_flipped = piece.flips_parts if parent is piece else parent.negative != _negates(parent.chain)
        part.negative = part.subtracted != is_flipped
        if part.parts and not own[part]:
            pending += reversed(part.parts)
        else:
            key = part if own[part] else (_stack_of(part), part.dead is None)
            groups.setdefault(key, []).append(part)
    return list(groups.values())


def _negates(ops: list[Op]) -> bool:
    return sum(op.negates for op in ops) % 2 == 1


def _stack_of(piece: Piece) -> Stack | None:
    if piece.dead is not None:
        return piece.dead.stack
    made = [op.stack for op in piece.chain if op.stack and not op.is_scaling]
    # Skip a running sum's first step, `0 + x`, and a framework's division by the number of micro-batches.
    proper = [
        op.stack
        for op in piece.chain
        if op.stack in made and op.stack and op.stack.user and op.stack.library is None
        if op is piece.chain[-1] or op.kind.stem != "add"
    ]
    return next(iter(proper or made), piece.leaf.cuts[0].stack if piece.leaf and piece.leaf.cuts else None)


def _dead_holders(trace: Trace) -> list[Holder]:
    if trace.variable:
        return [Holder(trace.variable, HolderKind.VARIABLE, 0, False)]
    stacks = [trace.stack, *trace.before_weights] if trace.stack else []
    return next((list(found) for stack in stacks if (found := holders_of(stack))), [])


def _source_text(piece: Piece, call: Stack) -> str:
    """As the frame that adds it up spells it."""
    stack = _stack_of(piece)
    if stack is None or not stack.levels:
        return "loss" if piece.parent is None else "unnamed term"
    above = piece.parent.chain[-1].stack if piece.parent and piece.parent.chain else call
    line = stack.levels[min(shared_depth(stack, above or call), len(stack.levels) - 1)]
    fallback = piece.chain[-1].name.strip("_") if piece.chain and piece.parent else "loss"
    return text_at(line, LONGEST_NAME) or fallback


def _unique(term: events.Term, names: set[str]) -> str:
    name = term.name
    if name in names and term.stack and term.stack.user:
        name = f"{term.name}@{term.stack.user.number}"
    number = 1
    while name in names:
        number += 1
        name = f"{term.name}#{number}"
    names.add(name)
    return name
