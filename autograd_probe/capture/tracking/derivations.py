"""Works out the provenance of a result without history, or of a plain tensor that an operation has written to."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.internals import functions
from autograd_probe.capture.internals.distributed import collective_called
from autograd_probe.capture.internals.functions import Role
from autograd_probe.capture.internals.nodes import grad_fn_of
from autograd_probe.capture.internals.tensors import base_of
from autograd_probe.capture.state.arguments import is_differentiable
from autograd_probe.capture.state.masks import union
from autograd_probe.capture.state.op import NO_BACKWARDS, OP, Op
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.provenance import (
    CutPoint,
    Detached,
    Provenance,
    cut_again,
    demoted,
    merged_cuts,
    merged_gradients,
    reachable_from,
)
from autograd_probe.capture.state.running import RunningOp
from autograd_probe.capture.tracking.gradients import Gradients
from autograd_probe.events import Standing
from autograd_probe.source.lines import Stack, TorchPart

_KIND_OF_CUT = {"detach": "detach", "detach_": "detach", "data": "data"}  # any other function has no derivative


class Derivations(Part):
    gradients: Gradients

    def derived(self, call: RunningOp, outputs: list[Tensor], kind_of_cut: str = "") -> Detached:
        """Return the provenance of a result without history. The call is a cut if an input had one."""
        name = call.kind.torch_name
        sources = call.sources
        made = Detached()
        made.stack = call.stack
        made.has_own_version = name == "data"
        made.is_weighted = call.kind.role is Role.SCALE
        made.is_zero = call.kind.stem == "mul" and any(type(arg) in (int, float) and not arg for arg in call.args)
        if call.kind.role in (Role.SCALE, Role.KEEP) and len(sources) == 1:
            made.before_weights = lines_before_weights(sources[0])
        if name in ("data", "detach") and sources and isinstance(sources[0], Op):
            made.alias_of = weakref.ref(sources[0])
        made.combine(sources)
        if made.frozen_mask and len(sources) == len(call.inputs):
            made.is_frozen_weight = all(type(source) is Detached and source.is_frozen_weight for source in sources)
        made.cuts = self._cuts_after(call, outputs, made, kind_of_cut)
        for source in sources:
            if source.gradients:
                made.gradients = merged_gradients(made.gradients, source.gradients)
        if not made.leaf_mask and not made.frozen_mask:
            _note_plain_origin(made, call)
        if made.gradients and name in functions.REDUCING_COLLECTIVES:
            self.context.emit(events.ReducedByHand())
        if made.gradients and not self.gradients.is_use(call, outputs):
            made.gradients = None
        return made

    def _cuts_after(self, call: RunningOp, outputs: list[Tensor], made: Detached, kind: str) -> tuple[CutPoint, ...]:
        """Return the cuts of the call's result, the call's own among them. `made` has those of its inputs."""
        cuts = made.cuts
        reachable = reachable_from(call.sources)
        if reachable and not _is_checkpoints_detach(call):
            behind = Provenance()
            behind.combine([source for source in call.sources if source.has_history])
            behind.leaf_mask = reachable
            own = self._cut_point(call, behind, kind)
            cuts = merged_cuts((own,), demoted(cuts, Standing.BEHIND))
        elif not cuts:
            return cuts
        elif kind or call.kind.torch_name in _KIND_OF_CUT:
            cuts = cut_again(cuts, later_cut(call, kind or _KIND_OF_CUT[call.kind.torch_name]))
        elif len(cuts) > 1 and not torch.is_grad_enabled():
            cuts = self._behind_grad_mode(cuts)
        if not kind and _turns_discrete(call, outputs):
            return with_discrete_end(cuts, call.stack, call.kind.name)
        if _shifts_by_data(call):
            return demoted(cuts, Standing.SHIFTED)
        return cuts

    def _behind_grad_mode(self, cuts: tuple[CutPoint, ...]) -> tuple[CutPoint, ...]:
        """While gradients are off, undoing any cut but the line that switched them off would change nothing."""
        switches = [stack for _, stack in self.thread.grad_off]
        others = [cut for cut in cuts if cut.stack not in switches]
        if len(others) == len(cuts) or all(cut.standing >= Standing.BEHIND for cut in others):
            return cuts  # the same tuple, which later operations merge at no cost
        own = tuple(cut for cut in cuts if cut.stack in switches)
        return own + demoted(tuple(others), Standing.BEHIND)

    def _cut_point(self, call: RunningOp, behind: Provenance, kind: str) -> CutPoint:
        name = _called(call)
        if not kind and not torch.is_grad_enabled():  # the line to blame is the one that switched it off
            kind, switched_off_at = self.thread.grad_off[-1] if self.thread.grad_off else ("grad-mode", None)
            return CutPoint(kind, switched_off_at, name, behind.leaf_mask, behind.nearest_parameter, call.stack)
        kind = kind or _KIND_OF_CUT.get(call.kind.torch_name, "discrete")
        from_many = _takes_list(call)
        cut = CutPoint(kind, call.stack, name, behind.leaf_mask, behind.nearest_parameter, from_many=from_many)
        if kind == "collective" and not torch.is_grad_enabled() and self.thread.grad_off:
            switch, switched_off_at = self.thread.grad_off[-1]
            return cut._replace(later=(CutPoint(switch, switched_off_at, name, 0),))
        if kind in ("discrete", "collective"):
            return cut
        tensor = call.inputs[0]
        if not tensor.requires_grad or base_of(tensor) is not None:
            return cut._replace(related=(call.sources[0].stack,))
        node = grad_fn_of(tensor)
        if node is None:
            return cut
        operands = [child for child, _ in node.next_functions if child is not None]
        maker, *others = [each.metadata.get(OP) for each in (node, *operands[:2])]
        related = tuple(op.stack for op in (maker, *others) if op)
        return cut._replace(related=related, after_backward=maker is not None and maker.backwards != NO_BACKWARDS)

    def overwrite(self, tensor: Tensor, value: Detached | None, call: RunningOp) -> None:
        """Follow a write to a tensor without history. `value` is the provenance of all of the call's inputs."""
        storage = self.tensors.storage(tensor) if value else self.tensors.known_storage(tensor)
        if storage is None or storage.leaves:
            return
        if value is not None:
            self._pass_to_original(tensor, value)
            covers_storage = tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()
            if call.kind.torch_name in functions.OVERWRITING and covers_storage:
                value = self._without_old_value(value, storage.provenance, call)
            elif storage.provenance is not None:
                value.combine([value, storage.provenance])
        storage.provenance = value
        if storage.aliases:
            storage.aliases = {address: alias for address, alias in storage.aliases.items() if alias.has_own_version}

    def _pass_to_original(self, tensor: Tensor, value: Detached) -> None:
        """What is written to `x.data` or `x.detach()` goes into x, without its history."""
        alias = self.tensors.detached(tensor)
        original: Op | None = alias.alias_of() if alias and alias.alias_of else None
        if original is not None:
            original.add_cuts(value.cuts)

    def _without_old_value(self, value: Detached, old: Detached | None, call: RunningOp) -> Detached | None:
        """The target is among the call's sources. A further source with its provenance is a real operand, and stays."""
        if old is None or old not in call.sources:
            return value
        others = call.sources = call.sources.copy()
        others.remove(old)
        if not others:
            return None
        return self.derived(call, [])


def are_discrete(outputs: list[Tensor]) -> bool:
    return bool(outputs) and not any(map(is_differentiable, outputs))


def _turns_discrete(call: RunningOp, outputs: list[Tensor]) -> bool:
    return are_discrete(outputs) and any(map(is_differentiable, call.inputs))


def with_discrete_end(cuts: tuple[CutPoint, ...], stack: Stack, operation: str) -> tuple[CutPoint, ...]:
    """No gradient passes the `argmax` of `scores.detach().argmax()`, so the `detach()` makes no difference."""
    kept = tuple(cut for cut in cuts if cut.kind in ("discrete", "copy"))
    needless = [cut for cut in cuts if cut not in kept]
    if not needless:
        return cuts
    behind = union(cut.leaf_mask for cut in needless)
    end = CutPoint("discrete", stack, operation, behind, needless[0].nearest_parameter)
    return merged_cuts(kept, (end._replace(standing=Standing.MOOT),))


def later_cut(call: RunningOp, kind: str) -> CutPoint:
    return CutPoint(kind, call.stack, _called(call), 0, from_many=_takes_list(call))


def _called(call: RunningOp) -> str:
    """A collective may have been called by an older name, which is the one that its caller knows."""
    if call.kind.is_collective:
        return collective_called(call.stack) or call.kind.name
    return call.kind.name


def _takes_list(call: RunningOp) -> bool:
    return any(isinstance(argument, (list, tuple)) for argument in call.args)


def _shifts_by_data(call: RunningOp) -> bool:
    """Whether it is a sum such as `rewards + future` or `returns - baseline`, one side of which no leaf has fed."""
    if call.kind.role is not Role.SUM or len(call.inputs) != 2 or call.inputs[0].dim() == 0:
        return False
    return len(call.sources) == 1


def _note_plain_origin(made: Detached, call: RunningOp) -> None:
    """For a value that no leaf is known to have fed, note the literal or the sum that it comes from."""
    plain = [source for source in call.sources if isinstance(source, Detached)]
    constants = [source.constant for source in plain if source.constant]
    made.plain_sum = next((source.plain_sum for source in plain if source.plain_sum), None)
    if call.kind.role in (Role.SUM, Role.ASSIGN):
        has_number = any(isinstance(argument, float) for argument in call.args)
        if has_number or len(constants) < len(call.inputs):  # then the literal is only where the sum starts
            made.plain_sum = call.stack
            return
    if constants and not made.plain_sum:
        made.constant = constants[0]


def _is_checkpoints_detach(call: RunningOp) -> bool:
    """A checkpoint detaches its inputs, and hands their gradients on itself."""
    return call.kind.torch_name == "detach" and TorchPart.CHECKPOINT in call.stack.line.code.torch_parts


def lines_before_weights(unweighted: Provenance) -> tuple[Stack, ...]:
    if unweighted.stack is None:
        return ()
    if isinstance(unweighted, Detached):
        return unweighted.stack, *unweighted.before_weights[:2]
    return (unweighted.stack,)
