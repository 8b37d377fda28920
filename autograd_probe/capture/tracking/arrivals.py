"""Tells the sinks which parameters a backward has added gradient to."""

from __future__ import annotations

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.internals.tensors import grad_of, local_shard
from autograd_probe.capture.state.deposits import Deposits
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.plan import Arrivals
from autograd_probe.capture.state.provenance import Leaf
from autograd_probe.capture.state.running import RunningBackward
from autograd_probe.capture.tracking.ddp import DdpReducers
from autograd_probe.capture.tracking.flat_shards import FlatShards
from autograd_probe.capture.tracking.gradients import Gradients
from autograd_probe.capture.tracking.passed_gradients import PassedGradients


class GradientArrivals(Part):
    gradients: Gradients
    ddp: DdpReducers
    passed: PassedGradients
    flat_shards: FlatShards

    def before_backward(self, backward: RunningBackward) -> None:
        variables = backward.graph.variables
        grads = list(map(grad_of, variables))
        if self.gradients.holding or self.context.recovered_parameters is not None:
            pairs = zip(backward.leaves, grads, strict=True)
            own = [(leaf.record, grad) for leaf, grad in pairs if leaf.record and not leaf.is_unsharded]
            self.gradients.reconcile([record for record, _ in own], [grad for _, grad in own])
        self.passed.before_backward(backward, grads)
        backward.deposits = Deposits(backward.plan, variables, backward.leaves, grads)

    def collect(self, tensors: list[Tensor]) -> None:
        """These parameters' gradients are about to be used, perhaps by a hook in the middle of a backward."""
        for backward in self.context.backwards:
            self.gradients.was_touched = True
            if backward.deposits is not None:
                self._announce(backward, backward.deposits.so_far(tensors))
                shards = [tensor for tensor in tensors if local_shard(tensor) is not None and tensor.grad is not None]
                if shards:  # FSDP has handed them the gradients of the graph's leaves
                    records = {leaf.record for leaf in self.tensors.leaves_of(shards)}
                    self._announce(backward, backward.deposits.handed_on(records))

    def hand_to_hook(self, leaf: Leaf) -> bool:
        """If a hook on that leaf is running, announce the gradient that it was given, and return True."""
        backward = self.context.backwards[-1]
        number = backward.running_node()
        if backward.deposits is None or leaf.record is None or number not in backward.graph.accumulators:
            return False
        position = backward.graph.accumulators.index(number)
        if backward.leaves[position] is not leaf:
            return False
        arrived = backward.deposits.early(position)
        if arrived:
            self.gradients.clear([leaf.record], None)  # what `.grad` still holds has no part in the hook's argument
            self._announce(backward, arrived)
        return True

    def after_backward(self, backward: RunningBackward) -> None:
        if backward.deposits is not None:
            backward.grads = list(map(grad_of, backward.graph.variables))
            self._announce(backward, backward.deposits.remaining(backward.grads, not backward.has_failed))
        elif not backward.has_failed:
            self.passed.after_grad(backward)

    def _announce(self, backward: RunningBackward, arrived: Arrivals) -> None:
        for share, parameters in arrived.items():
            if self.tensors.flat_of:
                parameters = self.flat_shards.with_flat_parameters(parameters)
            self.gradients.note_deposit(parameters)
            for is_synced, some in self.ddp.by_synchrony(parameters):
                self.context.emit(events.Deposited(backward.event, share, some, is_synced))
