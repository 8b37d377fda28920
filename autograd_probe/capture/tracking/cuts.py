"""Follows values that have no history, and notes the lines at which they lost it."""

from __future__ import annotations

import ast
import copy
import weakref

import torch
from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.internals import functions
from autograd_probe.capture.internals.functions import Role
from autograd_probe.capture.internals.nodes import grad_fn_of
from autograd_probe.capture.internals.tensors import base_of
from autograd_probe.capture.state.arguments import is_differentiable, tensors_in
from autograd_probe.capture.state.masks import union, without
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
from autograd_probe.source.dataflow import Expressions, way_between
from autograd_probe.source.ingredients import Way
from autograd_probe.source.lines import Origin, Stack, TorchPart
from autograd_probe.source.syntax import expression_at

MOST_ESCAPES = 64
_MANY_ESCAPES = events.Limit(
    f"numbers are traced back only to the latest {MOST_ESCAPES} lines that took one from a tensor"
)
_SOME_FUNCTION = CutPoint("call", None, "", 0)
_KIND_OF_CUT = {"detach": "detach", "detach_": "detach", "data": "data"}  # any other function has no derivative


class Cuts(Part):
    gradients: Gradients

    def setup(self) -> None:
        # A value escapes when it becomes a Python number or an array. From there, only the source shows its way.
        self._escapes: dict[Stack, Detached] = {}  # the latest value to escape at each line
        self._escapes_into: dict[tuple[Stack, ast.expr | None], list[tuple[Stack, Way]]] = {}
        self._discrete: Expressions = frozenset()  # the calls that made tensors of integers from escaped values

    @property
    def has_escapes(self) -> bool:
        return bool(self._escapes)

    def note(self, call: RunningOp, results: list[Tensor], written: list[Tensor]) -> None:
        """Follow an operation that made or changed tensors without history, or gave a Python value."""
        if call.kind.role is Role.ESCAPE:
            self._escape(call)
            return
        if call.kind.is_collective:
            self._note_collective(call)
            return
        outputs = [tensor for tensor in (*results, *written) if not tensor.requires_grad]
        made = None
        if call.kind.is_factory:
            made = self._from_factory(call, results)
            if results and results[0].requires_grad and not _is_among(results[0], call.inputs):
                leaf = self.tensors.new_leaf(results[0])
                leaf.created = call.stack
                leaf.cuts = made.cuts if made else leaf.cuts
        elif any(tensor.requires_grad for tensor in results):
            if not call.inputs:  # as in `torch.randn(3, requires_grad=True)`
                self.tensors.leaf(results[0]).created = call.stack
            # Of several results, a floating one without history doesn't depend on that input at all. Indices do.
            outputs = [tensor for tensor in outputs if not tensor.is_floating_point()]
            if outputs:
                made = self._derived(call, outputs)
        else:
            self._add_numbers(call)
            if call.sources or call.kind.torch_name == "data":
                made = self._derived(call, outputs)
        if outputs and torch.is_inference_mode_enabled():
            made = made or Detached()
            made.stack = call.stack
            made.inference_mode = self.thread.inference_mode
        for tensor in outputs:
            if written and _is_among(tensor, written):
                self._overwrite(tensor, made, call)
            elif made is not None and (made.cuts or not _is_among(tensor, call.inputs)):
                self.tensors.remember(tensor, made)

    def _note_collective(self, call: RunningOp) -> None:
        """A collective fills plain tensors. Their versions don't show that, since it may not have run yet."""
        if not call.sources:
            return
        filled = [tensor for tensor in _filled_by(call) if not tensor.requires_grad]
        made = self._derived(call, filled, "collective")
        if made.gradients:
            self.gradients.note_sent(made.gradients)
        for tensor in filled:
            self._overwrite(tensor, copy.copy(made), call)

    def _derived(self, call: RunningOp, outputs: list[Tensor], kind_of_cut: str = "") -> Detached:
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
            cuts = cut_again(cuts, _later_cut(call, kind or _KIND_OF_CUT[call.kind.torch_name]))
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
        name = call.kind.name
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

    def _overwrite(self, tensor: Tensor, value: Detached | None, call: RunningOp) -> None:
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
        others = [source for source in call.sources if source is not old]
        if len(others) == len(call.sources):
            return value
        call.sources = others
        if not others:
            return None
        return self._derived(call, [])

    def _from_factory(self, call: RunningOp, outputs: list[Tensor]) -> Detached | None:
        """A factory takes values from its arguments only if it copies them, as `torch.tensor(x)` does."""
        name = call.kind.torch_name
        if name in functions.COPYING_FACTORIES and not call.stack.passes(TorchPart.PRINTING):
            if name in functions.METHODS_THAT_COPY_ONLY_THEIR_ARGUMENT:
                call.inputs = call.inputs[1:]
                call.sources = self.tensors.provenances(call.inputs)
            if call.sources:
                copied = self._derived(call, outputs, "rewrap")
                return copied.demoted(Standing.MOOT) if _are_discrete(outputs) else copied
        if name in functions.FACTORIES_FROM_NUMBERS:
            number = self.through_python(call.stack)
            if number is not None:
                number.stack = call.stack
                number.cuts = cut_again(number.cuts, _later_cut(call, "rewrap"))
                if _are_discrete(outputs):  # such as the indices that a matcher has found in NumPy
                    self._note_discrete(call.stack)
                    return number.demoted(Standing.MOOT)
                return number
        if not outputs:
            return None
        is_scalar = outputs[0].numel() == 1
        if not is_scalar and name not in functions.ZEROS:
            return None
        literal = Detached()
        literal.stack = call.stack
        literal.is_zero = name in functions.ZEROS
        if is_scalar:
            literal.constant = call.stack
        return literal

    def rewrapped(self, source: Tensor, result: Tensor, stack: Stack, name: str, kind: str = "rewrap") -> None:
        """Follow `nn.Parameter(source)` or a deep copy, whose result is a new leaf or a plain tensor."""
        origin = self.tensors.provenance(source)
        if origin is None or not origin.leaf_mask:
            return
        cut = CutPoint(kind, stack, name, without(origin.leaf_mask, origin.severed_mask), origin.nearest_parameter)
        cuts = origin.cuts
        if kind == "copy":
            cuts = (cut,)
        elif origin.has_history:
            cuts = merged_cuts((cut,), demoted(cuts, Standing.BEHIND))
        else:
            cuts = cut_again(cuts, CutPoint(kind, stack, name, 0))
        if result.requires_grad:
            self.tensors.leaf(result).cuts = cuts
            return
        made = Detached()
        made.stack = stack
        made.leaf_mask = origin.leaf_mask
        made.cuts = cuts
        self.tensors.remember(result, made)

    # Numbers and arrays

    def _escape(self, call: RunningOp) -> None:
        if not call.sources or call.stack.line.origin is Origin.TORCH:  # what torch does with a number is not read
            return
        is_array = call.kind.stem in ("numpy", "array")
        value = self._derived(call, [], "numpy" if is_array else "number")
        if not value.cuts:
            return
        nearest = value.cuts[0]
        is_on_this_line = nearest.stack is not None and nearest.stack.line.place == call.stack.line.place
        if is_array and nearest.kind in ("detach", "data") and is_on_this_line:  # `x.detach().numpy()` is one cut
            value.cuts = (nearest._replace(kind="numpy"), *value.cuts[1:])
        if nearest.after_backward:  # as for a log or a meter; that graph has done its work
            value.cuts = demoted(value.cuts, Standing.MOOT)
        if call.stack not in self._escapes:
            self._escapes_into.clear()
            if len(self._escapes) >= MOST_ESCAPES:
                del self._escapes[next(iter(self._escapes))]
                self.context.emit(_MANY_ESCAPES)
        elif call.kind.torch_name == "__float__":  # torch.Tensor([...]) reads one after another
            value.combine([value, self._escapes[call.stack]])
        self._escapes[call.stack] = value

    def _note_discrete(self, factory: Stack) -> None:
        """From now on, an escaped value whose way leads through this call only chooses."""
        expression = expression_at(factory.innermost)
        if expression is not None and expression not in self._discrete:
            self._discrete |= {expression}
            self._escapes_into.clear()

    def through_python(self, use: Stack, operand: ast.expr | None = None) -> Detached | None:
        """Return the provenance of the escaped values that, by the source, flow into a call or one of its operands."""
        if not self._escapes:
            return None
        ways = self._escapes_into.get((use, operand))
        if ways is None:
            ways = self._escapes_into[use, operand] = self._ways_into(use, operand)
        if not ways:
            return None
        value = Detached()
        value.stack = ways[0][0]
        value.combine([_arrived(self._escapes[line], way) for line, way in ways])
        return value

    def _ways_into(self, use: Stack, operand: ast.expr | None) -> list[tuple[Stack, Way]]:
        """Return the lines whose escaped values get to the expression, and how. The plainest way comes first."""
        ways = [(line, way_between(line, use, operand, self._discrete)) for line in self._escapes]
        found = [(line, way) for line, way in ways if way is not None]
        return sorted(found, key=lambda each: each[1])

    def _add_numbers(self, call: RunningOp) -> None:
        """Count the numbers among the sources of a call without history, as in `total += float(error)`."""
        if self._escapes and any(isinstance(argument, float) for argument in call.args):
            number = self.through_python(call.stack)
            if number is not None:
                call.sources.append(number)


def _arrived(escaped: Detached, way: Way) -> Detached:
    """Return the provenance of an escaped value after it has come that way through Python."""
    if way is Way.PLAIN:
        return escaped
    arrived = copy.copy(escaped)
    arrived.cuts = cut_again(escaped.cuts, _SOME_FUNCTION)
    if way is Way.CHOICE:
        arrived.cuts = demoted(arrived.cuts, Standing.MOOT)
    return arrived


def _filled_by(collective: RunningOp) -> list[Tensor]:
    name = collective.kind.torch_name
    if name not in functions.FILLING_COLLECTIVES:
        return []
    if name == "gather":
        return collective.inputs[1:]
    return tensors_in(collective.args[:1])


def _are_discrete(outputs: list[Tensor]) -> bool:
    return bool(outputs) and not any(map(is_differentiable, outputs))


def _turns_discrete(call: RunningOp, outputs: list[Tensor]) -> bool:
    return _are_discrete(outputs) and any(map(is_differentiable, call.inputs))


def with_discrete_end(cuts: tuple[CutPoint, ...], stack: Stack, operation: str) -> tuple[CutPoint, ...]:
    """No gradient passes the `argmax` of `scores.detach().argmax()`, so the `detach()` makes no difference."""
    kept = tuple(cut for cut in cuts if cut.kind in ("discrete", "copy"))
    needless = [cut for cut in cuts if cut not in kept]
    if not needless:
        return cuts
    behind = union(cut.leaf_mask for cut in needless)
    end = CutPoint("discrete", stack, operation, behind, needless[0].nearest_parameter)
    return merged_cuts(kept, (end._replace(standing=Standing.MOOT),))


def _later_cut(call: RunningOp, kind: str) -> CutPoint:
    return CutPoint(kind, call.stack, call.kind.name, 0, from_many=_takes_list(call))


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


def _is_among(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(tensor is other for other in others)


def _is_checkpoints_detach(call: RunningOp) -> bool:
    """A checkpoint detaches its inputs, and hands their gradients on itself."""
    return call.kind.torch_name == "detach" and TorchPart.CHECKPOINT in call.stack.line.code.torch_parts


def lines_before_weights(unweighted: Provenance) -> tuple[Stack, ...]:
    if unweighted.stack is None:
        return ()
    if isinstance(unweighted, Detached):
        return unweighted.stack, *unweighted.before_weights[:2]
    return (unweighted.stack,)
