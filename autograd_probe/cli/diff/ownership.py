"""Tells how the parameters changed, and the optimizers that own them."""

from collections import defaultdict
from collections.abc import Container

from autograd_probe.cli.diff.counterparts import owned_by
from autograd_probe.cli.diff.parts import Parts
from autograd_probe.render.elements import elements
from autograd_probe.render.tree import walk
from autograd_probe.report_data import Parameter, Report, Update
from autograd_probe.words import counted

_FREEZING = {(True, False): "trainable -> frozen", (False, True): "frozen -> trainable"}


def parameter_changes(old: Report, new: Report) -> list[str]:
    before = {parameter.name: parameter for parameter in old.parameters}
    after = {parameter.name: parameter for parameter in new.parameters}
    sentences = []
    # A layer that an adapter has wrapped has only new parameters, but is not new itself.
    lasting = {module.name for module in old.modules} & {module.name for module in new.modules}
    for change, report, names in (("new", new, after.keys() - before), ("gone", old, before.keys() - after)):
        if names:
            sentences.append(f"{change}: {_with_size(names, report, lasting)}")
    by_change = defaultdict(set)
    reshaped = []
    for later in (parameter for parameter in new.parameters if parameter.name in before):
        earlier = before[later.name]
        if earlier.trainable is not None and later.trainable is not None and earlier.trainable != later.trainable:
            by_change[_FREEZING[earlier.trainable, later.trainable]].add(later.name)
        if earlier.shape != later.shape:
            reshaped.append((earlier, later))
    sentences += [f"{_with_size(names, new)}: {change}" for change, names in by_change.items()]
    if reshaped:
        sentences.append(_reshaping(reshaped, new))
    return sentences


def _with_size(names: set[str], report: Report, opened: Container[str] = ()) -> str:
    parts = Parts(report)
    size = elements([leaf for leaf in walk(parts.tree) if leaf.parameter and leaf.name in names])
    return f"{parts.named(names, opened)} ({counted(size, 'element')})"


def _reshaping(pairs: list[tuple[Parameter, Parameter]], new: Report) -> str:
    earlier, later = pairs[0]
    example = f"{later.name}: {earlier.shape} -> {later.shape}"
    if len(pairs) == 1:
        return example
    return f"other shapes in {Parts(new).named(later.name for _, later in pairs)}, such as {example}"


def optimizer_changes(old: Report, new: Report) -> list[str]:
    before = {update.optimizer: update for update in old.updates}
    after = {update.optimizer: update for update in new.updates}
    sentences = [f"new: {_described(update, new)}" for name, update in after.items() if name not in before]
    sentences += [f"gone: {_described(update, old)}" for name, update in before.items() if name not in after]
    shared = {parameter.name for parameter in old.parameters} & {parameter.name for parameter in new.parameters}
    parts = Parts(new)
    for name, later in after.items():
        earlier = before.get(name)
        if earlier is None:
            continue
        if earlier.type != later.type:
            sentences.append(f"{name}: {earlier.type or 'by hand'} -> {later.type or 'by hand'}")
        was, now = shared.intersection(owned_by(earlier, old)), shared.intersection(owned_by(later, new))
        if now - was:
            sentences.append(f"{name} now owns {parts.named(now - was)}")
        if was - now:
            sentences.append(f"{name} no longer owns {parts.named(was - now)}")
        if _is_slower(earlier, old, later, new) or _is_slower(later, new, earlier, old):
            sentences.append(f"{name}: {_pace(earlier, old)} -> {_pace(later, new)}")
    return sentences


def _described(update: Update, report: Report) -> str:
    if not update.type:
        return f"updates {update.optimizer}"
    owned = Parts(report).named(owned_by(update, report))
    return f"{update.optimizer} ({update.type}), owning {owned or 'nothing'}"


def _is_slower(one: Update, its_run: Report, other: Update, other_run: Report) -> bool:
    """Tell whether the other takes over 3 steps for each 2 of this one, in as many iterations.

    The point at which a run ends may add a step or take one away, which must not count.
    """
    if not one.steps:  # at the other's pace, it would have had a step
        return other.steps > 0 and other.steps * its_run.iterations >= other_run.iterations
    return 2 * (other.steps - 1) * its_run.iterations > 3 * (one.steps + 1) * other_run.iterations


def _pace(update: Update, report: Report) -> str:
    return f"{counted(update.steps, 'step')} in {counted(report.iterations, 'iteration')}"
