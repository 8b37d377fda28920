"""Explains the exceptions that torch raises outside backward. Nothing here runs until there is one."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.checks.attempts import Attempt, frames_of, is_computed
from autograd_probe.capture.checks.empty_optimizers import EmptyOptimizers
from autograd_probe.capture.checks.exhaustion import Exhaustion
from autograd_probe.capture.checks.failed_compiles import failure_to_compile
from autograd_probe.capture.checks.postmortem import Postmortem
from autograd_probe.capture.checks.refused_histories import RefusedHistories
from autograd_probe.capture.checks.refused_writes import RefusedWrites
from autograd_probe.capture.internals.failed_compiles import is_from_backend
from autograd_probe.capture.internals.refusals import Guard, guard_of, is_about_autograd, is_about_none
from autograd_probe.capture.state.context import is_explained
from autograd_probe.capture.state.part import Part, guarded
from autograd_probe.capture.state.running import RunningOp
from autograd_probe.events import HistoryReason

_OBSERVERS = ("register_hook", "register_post_accumulate_grad_hook", "retain_grad")
_REASONS = {
    Guard.PARAMETER_GROUP: HistoryReason.OPTIMIZER,
    Guard.ASSIGNMENT: HistoryReason.ASSIGNMENT,
    Guard.SENDING: HistoryReason.SENDING,
}


class Refusals(Part):
    writes: RefusedWrites
    histories: RefusedHistories
    optimizers: EmptyOptimizers
    postmortem: Postmortem
    exhaustion: Exhaustion

    @guarded
    def after_call(self, call: RunningOp | None, kwargs: dict[str, Any], error: BaseException) -> None:
        """A call has raised. Any can run out of memory, also one that is not recorded."""
        self.exhaustion.explain(error, call)
        if call is not None and _is_open(error) and is_about_autograd(error):
            self._explain(error, self._of_operation(Attempt.of_call(error, call, kwargs, self.thread.module_record)))

    @guarded
    def after_new_parameter(self, data: Tensor, error: BaseException) -> None:
        """`nn.Parameter(data)` or `Variable(data)` has raised."""
        if _is_open(error) and is_about_autograd(error):
            attempt = Attempt.of_traceback(error, self.thread.module_call)
            self._explain(error, self.writes.of_new_parameter(attempt, data))

    @guarded
    def after_unseen(self, error: BaseException) -> None:
        """An exception is leaving an optimizer's constructor or the block, and only its traceback says from where."""
        self.exhaustion.explain(error, None)
        if not _is_open(error) or error.__traceback__ is None:
            return
        if is_from_backend(error):
            self._explain(error, failure_to_compile(error, self.thread.module_call))
        elif is_about_none(error):
            self._explain(error, self.histories.of_empty_grad(Attempt.of_traceback(error, self.thread.module_call)))
        elif is_about_autograd(error):
            self._explain(error, self._of_traceback(Attempt.of_traceback(error, self.thread.module_call)))

    def _explain(self, error: BaseException, failure: events.Failure | None) -> None:
        if failure is not None:
            self.context.explain(error, failure)

    def _of_traceback(self, attempt: Attempt) -> events.Failure | None:
        guard, variable = guard_of(frames_of(attempt.error)[-1].f_code)
        if guard is None:
            return self._of_operation(attempt)
        if guard is Guard.OPTIMIZER:
            return self.optimizers.find(attempt.stack) if isinstance(attempt.error, ValueError) else None
        tensor = attempt.variable(variable)
        if not isinstance(tensor, Tensor):
            return None
        if is_computed(tensor):
            return self.histories.described(attempt, tensor, _REASONS[guard])
        if guard is Guard.ASSIGNMENT:
            return self.writes.of_assignment(attempt)
        return None

    def _of_operation(self, attempt: Attempt) -> events.Failure | None:
        if not isinstance(attempt.error, (RuntimeError, BufferError)):
            return None
        if attempt.kind.stem in _OBSERVERS:
            failure = self.postmortem.no_history(tuple(attempt.tensors[:1]), attempt.stack, is_input=False)
            if failure is not None:
                failure.observer = attempt.kind.stem
                return failure
        return self.histories.find(attempt) or self.writes.find(attempt)


def _is_open(error: BaseException) -> bool:
    """Whether it is an error that has no explanation yet. One that is no Exception, such as an interrupt, is none."""
    return isinstance(error, Exception) and not is_explained(error)
