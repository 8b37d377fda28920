"""In a process group, sums up the weights at the start of each sampled iteration, so that `show` can compare ranks."""

from __future__ import annotations

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.checks.check import Check
from autograd_probe.capture.internals.distributed import has_other_ranks
from autograd_probe.capture.internals.modules import own_parameters
from autograd_probe.capture.internals.tensors import is_partial, unnoticed
from autograd_probe.capture.naming.names import Names
from autograd_probe.capture.state.fingerprints import fingerprint
from autograd_probe.capture.state.numbers import numbers_of
from autograd_probe.capture.state.readout import Magnitude, Norms, Readout
from autograd_probe.capture.state.running import RunningBackward
from autograd_probe.capture.state.sampling import Sampling
from autograd_probe.source.lines import TorchPart

_MODULUS = 2**24 - 3  # a prime whose remainders float32 holds exactly


class Digests(Check):
    """The first backward of an iteration is the moment, since any gathering of the weights is over by then."""

    names: Names
    readout: Readout
    sampling: Sampling

    def setup(self) -> None:
        self._latest = -1  # the iteration
        self._is_stage = False  # of a pipeline, whose ranks hold different layers under names that may be alike

    def before_backward(self, backward: RunningBackward) -> None:
        iteration = self.sampling.iteration
        if not self.sampling.is_due or iteration == self._latest:
            return
        self._latest = iteration
        if not has_other_ranks():
            return
        self._is_stage |= _runs_a_stage(backward)
        if self._is_stage:
            return
        weights = self._replicated(backward)
        norms = self.readout.norms(list(weights.values()))
        checksums = list(map(self._checksum, weights.values()))
        self.readout.later(self._emit, iteration, list(weights), norms, checksums)

    def _replicated(self, backward: RunningBackward) -> dict[events.Parameter, Tensor]:
        """Return the trainable weights that are not known to be shards, also those that this backward leaves out."""
        in_modules = [tensor for module, _ in self.names.live_modules() for _, tensor in own_parameters(module)]
        weights = {}
        for tensor in (*in_modules, *backward.graph.variables):
            leaf = self.tensors.known_leaf(tensor)
            if leaf is None or leaf.record is None or leaf.record.is_input or not tensor.requires_grad:
                continue
            if leaf.is_unsharded or is_partial(tensor):
                continue
            with unnoticed():
                numbers = numbers_of(tensor)
            if numbers is not None:
                weights[leaf.record] = numbers
        return weights

    def _checksum(self, numbers: Tensor) -> Magnitude | None:
        """A norm would miss the first small steps apart of a large weight."""
        storage = self.tensors.storage(numbers)
        sums = fingerprint(storage, numbers) if storage else None
        if sums is None:
            return None
        with unnoticed():
            return self.readout.number(sums.sum().remainder(_MODULUS).float())

    def _emit(
        self,
        iteration: int,
        parameters: list[events.Parameter],
        norms: Norms,
        checksums: list[Magnitude | None],
    ) -> None:
        entries = zip(parameters, norms.values(), checksums, strict=True)
        weights = {each: (norm, int(sums.value)) for each, norm, sums in entries if norm is not None and sums}
        if weights:
            self.context.emit(events.Digest(iteration, weights))


def _runs_a_stage(backward: RunningBackward) -> bool:
    """Whether torch's schedule runs it, or it starts from a gradient that no backward on this rank has made."""
    if backward.stack.passes(TorchPart.PIPELINE):
        return True
    given = [gradient for gradient in backward.arguments.grad_outputs if gradient is not None]
    return backward.event.begun_at is None and any(gradient.numel() > 1 for gradient in given)
