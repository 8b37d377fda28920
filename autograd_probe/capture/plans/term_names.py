"""Finds what the user's code calls each summand of a loss.

A holder is a name under which a value was kept: a variable, a key, a slot, or the function that returned it. Lists of
holders have the best one first. Throughout, `call` is the stack of the call of backward.
"""

from __future__ import annotations

import ast
import collections
from dataclasses import replace

from autograd_probe.capture.plans.splitting import Summand
from autograd_probe.capture.state.op import Op
from autograd_probe.capture.state.provenance import (
    Detached,
)
from autograd_probe.source.holders import Holder, HolderKind, callee_name, holders_of
from autograd_probe.source.lines import Origin, Stack, TorchPart, shared_depth
from autograd_probe.source.syntax import brief, dotted, expression_at, text_at

LONGEST_NAME = 48


class SummandNames:
    """The holders of all summands of one loss, sorted by whether they tell a summand from the others.

    A name is a summand's `own` if every other summand that had it lies inside that one. So after `total = total + fit`
    in a loop, only the last sum owns the name `total`. A name that passed over summands side by side, as `fit` does
    there, is `shared`.
    """

    def __init__(self, root: Summand, call: Stack) -> None:
        family = _depth_first(root)
        holders = _without_renamed({summand: _holders(summand, call) for summand in family})
        self.own: dict[Summand, list[Holder]] = {summand: [] for summand in family}
        self.shared: dict[Summand, list[Holder]] = {summand: [] for summand in family}

        # A summand and its descendants fill the places from `place` to `end` in `family`.
        place = {summand: position for position, summand in enumerate(family)}
        end = dict(place)
        for summand in reversed(family):
            if summand.parent is not None:
                end[summand.parent] = max(end[summand.parent], end[summand])

        bearers = collections.defaultdict(list)
        for summand in family:
            for holder in holders[summand]:
                bearers[holder.name].append(summand)
        for summand in family:
            for holder in holders[summand]:
                first, last = bearers[holder.name][0], bearers[holder.name][-1]
                if place[last] > end[first]:
                    self.shared[summand].append(holder)
                elif summand is first:
                    self.own[summand].append(holder)

        self._call = call
        self._has_output_below: set[Summand] = set()
        for summand in reversed(family):
            is_output = any(map(_is_output_key, holders[summand]))
            if summand.parent is not None and (is_output or summand in self._has_output_below):
                self._has_output_below.add(summand.parent)

        self._makers: dict[str, set[Stack | None]] = collections.defaultdict(set)  # the lines behind a shared name
        for summand in family:
            if not summand.parts:
                for holder in self.shared[summand]:
                    self._makers[holder.name].add(stack_of(summand))

    def of_term(self, summand: Summand) -> list[Holder]:
        """Return the holders for the term of a summand. A shared name will do if just one line made all that had it."""
        from_one_line = [holder for holder in self.shared[summand] if len(self._makers[holder.name]) == 1]
        functions = self._inner_functions(summand)
        return self.own[summand] or self.as_output(summand) or self.shared_keys(summand) or functions or from_one_line

    def as_output(self, summand: Summand) -> list[Holder]:
        """Return the shared names of a value that a library's output names, unless it names the value's parts too.

        Such a value is a term however often it occurs, as when the user adds `outputs.aux_loss` to `outputs.loss`,
        which holds it already. Each occurrence then goes by its name in the function that adds it.
        """
        # After `loss += aux_loss`, the key `loss` names the sum, and no longer its first part.
        of_parent = {holder.name for holder in self.shared[summand.parent]} if summand.parent else set()
        names = [holder for holder in self.shared[summand] if not holder.is_internal and holder.name not in of_parent]
        if not any(map(_is_output_key, names)) or summand in self._has_output_below:
            return []
        names = [holder for holder in names if holder.kind is not HolderKind.FUNCTION]
        adder = _stack_of_sum(summand, self._call) or self._call
        depth = len(adder.levels) - 1
        return sorted(names, key=lambda holder: (holder.depth != depth, holder.kind is HolderKind.KEY))

    def _inner_functions(self, summand: Summand) -> list[Holder]:
        """Return the functions that gave a library a part of its own sum. They name it in each call of the library."""
        adder = (_stack_of_sum(summand, self._call) or self._call).innermost
        if adder is None or adder.origin is not Origin.LIBRARY:
            return []
        return [holder for holder in self.shared[summand] if holder.is_inner and holder.kind is HolderKind.FUNCTION]

    def shared_keys(self, summand: Summand) -> list[Holder]:
        """Return the keys that the summand shares with others, as when each layer has its own dict of losses."""
        return [holder for holder in self.shared[summand] if holder.kind is HolderKind.KEY and not holder.in_library]


def _is_output_key(holder: Holder) -> bool:
    return holder.is_public and holder.kind is HolderKind.KEY


def _without_renamed(holders: dict[Summand, list[Holder]]) -> dict[Summand, list[Holder]]:
    """Leave a name to the summands that were seen under it, and take it from those that were seen under another.

    One line of source may give the key `fit` to the loss of each layer, and a caller make that `fit_0` and `fit_1`.
    """
    seen_as = {summand: {op.label.name for op in summand.chain if op.label and op.label.is_key} for summand in holders}
    taken = {name for names in seen_as.values() for name in names}
    for summand, names in seen_as.items():
        if names:
            holders[summand] = [each for each in holders[summand] if each.name in names or each.name not in taken]
    return holders


def _depth_first(root: Summand) -> list[Summand]:
    """List the tree so that each summand's descendants directly follow it."""
    found, pending = [], [root]
    while pending:
        summand = pending.pop()
        found.append(summand)
        pending += reversed(summand.parts)
    return found


def _holders(summand: Summand, call: Stack) -> list[Holder]:
    """Return the holders of every value on the summand's chain."""
    if summand.dead is not None:
        return sorted(_holders_without_history(summand.dead), key=lambda holder: holder.rank)
    ranked = []
    for position, op in enumerate(summand.chain):
        # A name for the term's single number beats one for the tensor that it sums up.
        is_number = op.is_scalar or op.arithmetic.slot is not None
        distance = 0 if is_number else position + 1
        for holder in _holders_of_result(op, summand, call):
            for each in _with_users_call(holder, op, summand, call):
                rank = (distance, each.is_inner, *each.rank[:3], position, each.kind)
                ranked.append((rank, each))
    if not ranked and summand.leaf:
        record = summand.leaf.record
        if record and record.is_input and not record.anonymous:
            return [Holder(record.name, HolderKind.VARIABLE, 0, False)]
    ranked.sort(key=lambda entry: entry[0])
    return [holder for _, holder in ranked]


def _with_users_call(holder: Holder, op: Op, summand: Summand, call: Stack) -> list[Holder]:
    """Mark a library's inner name, and offer the user's call for the value in its place.

    A library that runs the whole step has no inner names: its variables are the author's.
    """
    if op.stack is None or not holder.is_internal:
        return [holder]
    levels = op.stack.levels
    if not any(line.origin is Origin.USER for line in levels[shared_depth(op.stack, call) : holder.depth]):
        return [holder]
    found = [replace(holder, is_inner=True)]
    adder = _stack_of_sum(summand, call) or call
    for depth in range(shared_depth(op.stack, adder) + 1, holder.depth + 1):
        if levels[depth - 1].origin is Origin.USER and levels[depth].origin is Origin.LIBRARY:
            name = callee_name(levels[depth - 1])
            if name:
                found.append(Holder(name, HolderKind.FUNCTION, depth, True, is_public=True))
            break
    return found


def _holders_of_result(op: Op, summand: Summand, call: Stack) -> list[Holder]:
    """Return the holders that the source shows for an operation's result, and those seen at run time."""
    if op.stack is None or op.is_loss_scaling:
        return []
    found = list(holders_of(op.stack, op.arithmetic.slot))
    if op.label:
        label, is_key, _ = op.label
        if is_key:
            adder = _stack_of_sum(summand, call)
            depth = shared_depth(op.stack, adder) if adder else 0
            found.append(Holder(label, HolderKind.KEY, depth, False))
        else:
            found.append(Holder(label, HolderKind.SLOT, len(op.stack.levels) - 1, False))
    if op.chosen_name:
        found.append(Holder(op.chosen_name, HolderKind.VARIABLE, -1, False))  # this depth outranks every frame
    return found


def _holders_without_history(provenance: Detached) -> list[Holder]:
    """Return the holders of a value such as `fit.item()`, or failing that, of what it was before it was weighted."""
    if provenance.variable:
        return [Holder(provenance.variable, HolderKind.VARIABLE, 0, False)]
    if provenance.stack:
        for stack in (provenance.stack, *provenance.before_weights):
            found = holders_of(stack)
            if found:
                return list(found)
    return []


def _stack_of_sum(summand: Summand, call: Stack) -> Stack | None:
    """Return where the summand was used: in the sum that takes it, or else in the call of backward."""
    if summand.parent and summand.parent.chain:
        return summand.parent.chain[-1].stack
    return call


def bears_name(op: Op, name: str) -> bool:
    """Tell whether the operation's result was held under that name."""
    if op.stack is None:
        return False
    label = op.label[0] if op.label else ""
    return name in (op.chosen_name, label) or any(
        holder.name == name for holder in holders_of(op.stack, op.arithmetic.slot)
    )


def holders_in_call(call: Stack, position: int | None) -> list[Holder]:
    """Name a loss after its expression in the call of backward, as in `(fit + size).backward()`.

    If the call runs several losses, `position` is the place of this one among them.
    """
    if call.passes(TorchPart.PIPELINE):  # `schedule.step(x)` is given the data, and gets the loss from the last stage
        return [Holder("loss", HolderKind.FUNCTION, len(call.levels) - 1, False)]
    expression = expression_at(call.innermost)
    if expression is None:
        return []
    tree, node = expression
    loss = _loss_in(node, position) if isinstance(node, ast.Call) else None
    if loss is None:
        return []
    spelled = tree.text(loss)
    path = dotted(loss) or ""
    name = path.rpartition(".")[2] or brief(spelled, LONGEST_NAME)
    if not path and not isinstance(loss, (ast.Call, ast.Subscript)):
        spelled = f"({spelled})"
    return [Holder(name, HolderKind.ARGUMENT, len(call.levels) - 1, False, spelled)]


def _loss_in(call: ast.Call, position: int | None) -> ast.expr | None:
    """Find `loss` in `loss.backward()`, `autograd.backward([loss, other])` or `scaler.scale(loss).backward()`."""
    loss = next(iter(call.args), None)
    function = call.func
    if isinstance(function, ast.Attribute) and function.attr == "backward":
        if _last_name(function.value) != "autograd":
            loss = function.value
    if position is not None:
        if not isinstance(loss, (ast.List, ast.Tuple)) or position >= len(loss.elts):
            return None
        loss = loss.elts[position]
    while (
        isinstance(loss, ast.Call)
        and isinstance(loss.func, ast.Attribute)
        and _last_name(loss.func) == "scale"
        and loss.args
    ):
        loss = loss.args[0]
    return loss


def _last_name(node: ast.expr) -> str:
    return (dotted(node) or "").rpartition(".")[2]


def stack_of(summand: Summand) -> Stack | None:
    """Return where a summand was computed, preferring a line of the user's own."""
    if summand.dead is not None:
        return summand.dead.stack
    stacks = [op.stack for op in summand.chain if op.stack and not op.is_loss_scaling]
    for op in summand.chain:
        if not op.stack or op.stack not in stacks:
            continue
        # Skip a framework's division by the number of micro-batches, and a running sum's first step, `0 + x`.
        is_users = op.stack.user and op.stack.library is None
        only_adds_constant = op.kind.stem == "add" and op is not summand.chain[-1]
        if is_users and not only_adds_constant:
            return op.stack
    if stacks:
        return stacks[0]
    if summand.leaf and summand.leaf.cuts:
        return summand.leaf.cuts[0].stack
    return None


def name_from_source(summand: Summand, call: Stack) -> str:
    """Name a summand that has no holder by its code, as it is written in the frame that adds it up."""
    stack = stack_of(summand)
    if stack is None or not stack.levels:
        return "loss" if summand.parent is None else "unnamed term"
    adder = _stack_of_sum(summand, call) or call
    depth = min(shared_depth(stack, adder), len(stack.levels) - 1)
    code = text_at(stack.levels[depth], LONGEST_NAME)
    if code:
        return code
    if summand.chain and summand.parent:
        return summand.chain[-1].name.strip("_")
    return "loss"
