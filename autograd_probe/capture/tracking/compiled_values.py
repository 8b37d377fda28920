"""Works out the provenance of each value inside a compiled graph, from that of its arguments.

The rules are those of `inputs.py`, `op_records.py`, `arithmetic.py` and `cuts.py`, applied to steps, not tensors.
A test holds the two together: it compares the reports on programs with and without torch.compile.
"""

from __future__ import annotations

from autograd_probe.capture.internals import functions
from autograd_probe.capture.internals.functions import Role
from autograd_probe.capture.internals.traces import Step
from autograd_probe.capture.state.compiled_graphs import CallInputs, Inside
from autograd_probe.capture.state.op import NO_ARITHMETIC, Arithmetic, Op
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
from autograd_probe.capture.state.traced_stacks import grad_switch, stack_below
from autograd_probe.capture.tracking.derivations import lines_before_weights, with_discrete_end
from autograd_probe.events import Standing
from autograd_probe.source.lines import Line

_KIND_OF_CUT = {"detach": "detach", "detach_": "detach", "data": "data", "item": "number"}


class Evaluation:
    """`values` has an `Op` for each step with a history, and nothing for a value that no leaf has fed."""

    def __init__(self, inside: Inside, inputs: CallInputs, registry: object) -> None:
        self._steps = inside.trace.values
        self._caller, self._grad_off = inputs.caller, inputs.grad_off
        self._numbers = inputs.numbers
        self.values: list[Provenance | None] = list(inputs.sources)
        for step, lines in zip(inside.trace.steps, inside.lines, strict=True):
            sources = [self._source(step, position) for position in range(len(step.operands))]
            known = list(filter(None, sources))
            if step.has_history:
                stack, arithmetic = stack_below(self._caller, lines), self._arithmetic(step, sources)
                self.values.append(Op.traced(step.kind, stack, known, arithmetic, step.is_scalar, registry))
            else:
                self.values.append(self._without_history(step, lines, known))

    def _source(self, step: Step, position: int) -> Provenance | None:
        """The place that a cut value has in a call may show that its cut is meant, or is none at all."""
        operand, kind = step.operands[position], step.kind
        source = self.values[operand]
        if not isinstance(source, Detached) or not source.cuts:
            return source
        is_target = kind.takes_target and position > 0
        is_index = kind.takes_indices and (position > 0 or kind.stem == "where")
        if self._steps[operand].is_discrete and (is_target or is_index):
            return source.demoted(Standing.MOOT)
        if is_target:
            return source.demoted(Standing.TARGET)
        return source

    def _arithmetic(self, step: Step, sources: list[Provenance | None]) -> Arithmetic:
        kind = step.kind
        if not kind.is_arithmetic:
            return NO_ARITHMETIC
        first = self._steps[step.operands[0]]
        if kind.role is Role.SCALE:
            is_product = kind.stem in ("mul", "multiply")
            return Arithmetic(
                slot=step.slot,
                times_zero=is_product and 0 in step.numbers,
                times_negative=any(number < 0 for number in step.numbers),
                is_reciprocal=not is_product and not first.has_history,
            )
        if len(first.shape) > 1:
            return NO_ARITHMETIC
        subtracted = {"sub": 1, "subtract": 1, "rsub": 0}.get(kind.stem)
        summands = [(source, position == subtracted) for position, source in enumerate(sources)]
        if kind.role is Role.ASSIGN or step.slot is not None:
            del summands[0]  # the vector
        dead = [(each, minus) for each, minus in summands if isinstance(each, Detached) and each.cuts]
        number = self._numbers.get(len(self.values))
        if number is not None:
            dead.append((number, subtracted is not None and (subtracted == 0 or first.has_history)))
        detached = tuple((each, minus) for each, minus in dead if not each.is_zero)
        return Arithmetic(detached_summands=detached, slot=step.slot, assigns_to_itself=step.assigns_to_itself)

    def _without_history(self, step: Step, lines: tuple[Line, ...], sources: list[Provenance]) -> Detached | None:
        kind = step.kind
        if not sources or (kind.is_factory and kind.torch_name not in functions.COPYING_FACTORIES):
            return self._literal(step, lines)
        made = Detached()
        made.stack = stack_below(self._caller, lines)
        for source in sources:
            if source.gradients:
                made.gradients = merged_gradients(made.gradients, source.gradients)
        made.is_weighted = kind.role is Role.SCALE
        made.is_zero = kind.stem == "mul" and 0 in step.numbers
        if kind.role in (Role.SCALE, Role.KEEP) and len(sources) == 1:
            made.before_weights = lines_before_weights(sources[0])
        made.combine(sources)
        if made.frozen_mask and len(sources) == len(step.operands):
            made.is_frozen_weight = all(isinstance(each, Detached) and each.is_frozen_weight for each in sources)
        made.cuts = self._cuts_after(step, lines, sources, made.cuts)
        return made

    def _literal(self, step: Step, lines: tuple[Line, ...]) -> Detached | None:
        """A single number that a factory makes may end up as a loss, as `torch.tensor(0.0)` does for an empty batch."""
        if not step.kind.is_factory or not step.is_scalar:
            return None
        literal = Detached()
        literal.stack = literal.constant = stack_below(self._caller, lines)
        literal.is_zero = step.kind.torch_name in functions.ZEROS
        return literal

    def _cuts_after(
        self, step: Step, lines: tuple[Line, ...], sources: list[Provenance], cuts: tuple[CutPoint, ...]
    ) -> tuple[CutPoint, ...]:
        kind, stack = step.kind, stack_below(self._caller, lines)
        operands = [self._steps[operand] for operand in step.operands]
        if reachable_from(sources):
            cuts = merged_cuts((self._cut_point(step, lines, sources),), demoted(cuts, Standing.BEHIND))
        elif cuts and kind.torch_name in _KIND_OF_CUT:
            cuts = cut_again(cuts, CutPoint(_KIND_OF_CUT[kind.torch_name], stack, kind.name, 0))
        if step.is_discrete and not all(operand.is_discrete for operand in operands):
            return with_discrete_end(cuts, stack, kind.name)
        if kind.role is Role.SUM and len(operands) == 2 and operands[0].shape and len(sources) == 1:
            return demoted(cuts, Standing.SHIFTED)
        return cuts

    def _cut_point(self, step: Step, lines: tuple[Line, ...], sources: list[Provenance]) -> CutPoint:
        behind = Provenance()
        behind.combine([source for source in sources if source.has_history])
        stack = stack_below(self._caller, lines)
        cut = CutPoint("discrete", stack, step.kind.name, reachable_from(sources), behind.nearest_parameter)
        if step.is_without_grad:  # the line to blame is the one that switched it off
            return cut._replace(kind="grad-mode", stack=grad_switch(self._caller, lines) or self._grad_off, at=stack)
        if step.kind.is_factory:
            return cut._replace(kind="rewrap")
        if step.kind.torch_name not in _KIND_OF_CUT:
            return cut
        tensor = step.operands[0]
        makers = [self.values[value] for value in (tensor, *self._steps[tensor].operands[:2])]
        related = tuple(maker.stack for maker in makers if isinstance(maker, Op))
        return cut._replace(kind=_KIND_OF_CUT[step.kind.torch_name], related=related)
