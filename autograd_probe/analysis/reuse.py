"""Repairs for a loss that hangs on a graph through which an earlier backward ran."""

from __future__ import annotations

from autograd_probe import events
from autograd_probe.analysis.wording import where, with_code
from autograd_probe.source import rewrites
from autograd_probe.source.holders import HolderKind, ranked_holders
from autograd_probe.source.lines import Stack


def shared_names(reuse: events.Reuse) -> list[str]:
    """What the tensor that both graphs share is called, now or where it was made."""
    holders = ranked_holders(reuse.maker.stack, unpacked=True) if reuse.maker else []
    levels = reuse.maker.stack.levels[-1:] if reuse.maker else ()
    assigned = [name for line in levels if (name := rewrites.assigned_name(line)) and "," not in name]
    return [
        *reuse.names,
        *(holder.spelled or holder.name for holder in holders if holder.kind <= HolderKind.SLOT),
        *assigned,
    ]


def shared_name(reuse: events.Reuse) -> str:
    names = shared_names(reuse)
    used = reuse.link.stack.levels if reuse.link else ()
    mentioned = [name for line in used for name in names if rewrites.mentions(line, name)]
    return next(iter(mentioned or names), f"the result of {where(reuse.maker.stack if reuse.maker else None)}")


def detached_at(stack: Stack | None, reuse: events.Reuse) -> tuple[int, str] | None:
    """The outermost statement on the stack that mentions the shared tensor, with that tensor detached."""
    for line in stack.levels if stack else ():
        for name in shared_names(reuse):
            if code := rewrites.with_method(line, name, "detach"):
                return line.number, code
    return None


def detach_carried(reuse: events.Reuse) -> str:
    """For state that one iteration hands to the next."""
    name = shared_name(reuse)
    prose = f"{name} carries its history from one backward into the next; detach it"
    if reuse.several and name.isidentifier():
        code = f"{name} = tuple(part.detach() for part in {name})"
        return with_code(f"{prose} after {where(reuse.earlier.stack)}", code)
    if (container := name.partition("[")[0]) != name and name.endswith("]") and name[-2].isdigit():
        return f"{container} keeps tensors from before the last backward: empty it after each, or store them detached"
    if reuse.maker and reuse.link and reuse.maker.stack is reuse.link.stack and reuse.maker.name.strip("_") == "add":
        return f"{name} still includes the losses from before the last backward: start it again from 0 after each"
    if found := detached_at(reuse.link.stack if reuse.link else None, reuse):
        return with_code(f"{prose} on line {found[0]}", found[1])
    return f"{prose} where it is stored, or compute it again for each backward"
