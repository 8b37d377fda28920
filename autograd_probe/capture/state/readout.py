"""Brings facts about values to the host, with few operations on a device and few waits for it.

On the CPU an answer is there at once. On a device it is a `Magnitude` that is filled in later, in three stages:

1. The tensor is held for a moment, so that many share one operation.
2. That operation is launched. The tensor is let go, and a single number stays on the device.
3. All such numbers are fetched in one wait, usually at the step.

Whoever needs an answer passes a callback to `later`. Callbacks run in the order in which they were given, so code that
is written this way decides on a device just what it does on the CPU, only later.
"""

from __future__ import annotations

import collections
import functools
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autograd_probe.capture.internals.devices import (
    current_stream,
    euclidean_norms,
    is_capturing,
    largest_magnitudes,
    on_stream,
)
from autograd_probe.capture.internals.tensors import safe_version_of, unnoticed, without_history
from autograd_probe.capture.state import cpu_values
from autograd_probe.capture.state.numbers import all_numbers_of, batched, batches_of, numbers_of, numbers_of_each
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.provenance import StorageRecord

MOST_HELD_BYTES = 64 * 2**20
MOST_HELD = 1024  # tensors
MOST_UNFETCHED = 2**16  # numbers and callbacks, in a program that never steps
UNREAD = float("nan")  # told from a NaN that was read by its identity


class Magnitude:
    """A number about a tensor, such as its largest magnitude. `value` keeps its default until it has been fetched."""

    __slots__ = ("value",)

    def __init__(self, value: float = 0.0) -> None:
        self.value = value


class Norms:
    """The norms of many tensors. On the CPU they are plain numbers, since an object for each would cost the most."""

    def __init__(self, count: int) -> None:
        self._known: list[float | None] = [None] * count
        self._asked: list[tuple[int, Magnitude]] = []

    def put(self, positions: list[int], norms: list[float]) -> None:
        for position, norm in zip(positions, norms, strict=True):
            self._known[position] = norm

    def put_later(self, positions: list[int], norms: list[Magnitude]) -> None:
        self._asked += zip(positions, norms, strict=True)

    def only(self, position: int) -> Norms:
        one = Norms(0)
        one._known = [self._known[position]]
        one._asked = [(0, norm) for asked, norm in self._asked if asked == position]
        return one

    def values(self) -> list[float | None]:
        """Return a new list, with None for each tensor that was not read. Call this only inside a callback."""
        values = self._known.copy()
        for position, norm in self._asked:
            values[position] = norm.value
        return values


Finite = bool | tuple[Magnitude, ...]  # whether some tensors are finite; inside a callback, `is_finite` reads either


def is_finite(answer: Finite) -> bool:
    if isinstance(answer, bool):
        return answer
    return all(math.isfinite(magnitude.value) for magnitude in answer)


class _Held(NamedTuple):
    numbers: Tensor
    version: int
    magnitude: Magnitude


class Readout(Part):
    def setup(self) -> None:
        self.held_storages: set[StorageRecord | None] = set()
        self._held: dict[tuple[Any, ...], list[_Held]] = collections.defaultdict(list)  # by stream, device and dtype
        self._held_bytes = self._held_count = 0
        self._launched: list[tuple[Tensor, Magnitude]] = []
        self._callbacks: collections.deque[Callable[[], object]] = collections.deque()
        self._has_waited = False  # in this iteration
        self._is_calling_back = False
        self._lock = threading.RLock()  # each device has a thread of its own in backward

    # Questions

    def finite(self, tensors: Iterable[Tensor | None], *, if_unread: float = 0.0) -> Finite:
        """Ask whether all are finite. On a device they are held, and `if_unread` stands for one that changes then."""
        magnitudes = []
        with unnoticed():
            for numbers in map(numbers_of, tensors):
                if numbers is None:
                    continue
                if not numbers.is_cpu:
                    magnitudes.append(self._hold(numbers, if_unread))
                elif not cpu_values.is_finite(numbers):
                    return False
            self._launch_if_full()
        return tuple(magnitudes) or True

    def finite_each(self, tensors: Sequence[Tensor | None]) -> list[Finite] | None:
        """Ask that of each of a model's gradients or weights. Return None if all are already known to be finite."""
        with unnoticed():
            found = numbers_of_each(tensors)
            if cpu_values.are_all_finite([numbers for numbers in found if numbers is not None]):
                return None
            answers: list[Finite] = []
            for numbers in found:
                if numbers is None or numbers.is_cpu:
                    answers.append(numbers is None or cpu_values.is_finite(numbers))
                else:
                    answers.append((self._hold(numbers),))
        self._launch_if_full()
        return answers

    def magnitudes(self, tensors: Sequence[Tensor | None]) -> list[Magnitude]:
        """Ask for the largest magnitude in each. It is NaN for a tensor that can't be read."""
        answers = [Magnitude(math.nan) for _ in tensors]
        with unnoticed():
            for positions, numbers in batched(numbers_of_each(tensors)).values():
                if numbers[0].is_cpu:
                    for position, largest in zip(positions, cpu_values.largest_magnitudes(numbers), strict=True):
                        answers[position].value = largest
                else:
                    for position, each in zip(positions, numbers, strict=True):
                        self._hold_for(answers[position], each, keeps_sign=False)
        self.launch()
        return answers

    def magnitude_in_passing(self, tensor: Tensor) -> Magnitude:
        """As `magnitudes`, for one of many tensors that come one by one. On a device it is held, to share a kernel."""
        with unnoticed():
            numbers = numbers_of(tensor)
            if numbers is None:
                return Magnitude(math.nan)
            if numbers.is_cpu:
                return Magnitude(cpu_values.largest_magnitude(numbers))
            answer = self._hold(numbers, math.nan)
        self._launch_if_full()
        return answer

    def norms(self, tensors: Sequence[Tensor | None]) -> Norms:
        """Ask for the Euclidean norm of each. It is None for a tensor that can't be read whole, such as a shard.

        A norm is zero only if all numbers are, and is not finite only if one of them isn't.
        """
        answer = Norms(len(tensors))
        with unnoticed(), without_history():
            for positions, numbers in batches_of(tensors).values():
                if numbers[0].is_cpu:
                    answer.put(positions, cpu_values.norms(numbers))
                else:
                    answer.put_later(positions, self.norms_on_device(numbers))
        return answer

    def norms_on_device(self, tensors: list[Tensor]) -> list[Magnitude]:
        """As `norms`, for tensors of one device and dtype that have passed the gate. Call it under `unnoticed`."""
        answers = [Magnitude(math.nan) for _ in tensors]
        results = euclidean_norms(tensors)
        with self._lock:
            self._launched += zip(results, answers, strict=True)
        return answers

    def number(self, tensor: Tensor | None, into: Magnitude | None = None) -> Magnitude | None:
        """Ask for a single real number, with its sign. On a device it is held, and stays `UNREAD` if it changes."""
        with unnoticed():
            numbers = all_numbers_of(tensor)
            if numbers is None or numbers.numel() != 1:
                return None
            answer = into or Magnitude(UNREAD)
            if numbers.is_cpu:
                answer.value = numbers.item()
            else:
                self._hold_for(answer, numbers, keeps_sign=True)
                self._launch_if_full()
        return answer

    def magnitudes_now(self, tensors: Sequence[Tensor | None]) -> list[float]:
        """As `magnitudes`, for a decision that can't be put off. On a device, this takes the iteration's wait."""
        answers = self.magnitudes(tensors)
        if any(tensor is not None and not tensor.is_cpu for tensor in tensors):
            self.fetch()
        return [answer.value for answer in answers]

    def later(self, callback: Callable[..., object], *arguments: object) -> None:
        """Call back once all questions so far have their answers. The arguments should hold no tensor."""
        if self._callbacks or self._launched or self._held:
            self._callbacks.append(functools.partial(callback, *arguments))
            if len(self._callbacks) + len(self._launched) > MOST_UNFETCHED:
                self.fetch()
        else:
            callback(*arguments)

    # The three stages

    def _hold(self, numbers: Tensor, if_unread: float = 0.0) -> Magnitude:
        return self._hold_for(Magnitude(if_unread), numbers, keeps_sign=False)

    def _hold_for(self, answer: Magnitude, numbers: Tensor, keeps_sign: bool) -> Magnitude:
        # An alias is held, since torch would copy a gradient to which someone else refers, instead of taking it over.
        held = _Held(numbers.detach(), safe_version_of(numbers), answer)
        storage = self.tensors.storage(numbers)
        with self._lock:
            self._held[current_stream(numbers.device), numbers.device, numbers.dtype, keeps_sign].append(held)
            self._held_count += 1
            if storage not in self.held_storages:
                self.held_storages.add(storage)
                self._held_bytes += numbers.untyped_storage().nbytes()
        return held.magnitude

    def _launch_if_full(self) -> None:
        if self._held_bytes > MOST_HELD_BYTES or self._held_count > MOST_HELD:
            self.launch()
            if len(self._launched) > MOST_UNFETCHED:
                self.fetch()

    def before_write(self, target: Tensor) -> None:
        """Look at a held tensor before it changes, as a running sum does in `total += term`."""
        if self.tensors.storage(target) in self.held_storages:
            self.launch()

    def launch(self) -> None:
        """Have the device work out the magnitudes of the held tensors, and let go of those."""
        if not self._held or is_capturing():
            return
        with self._lock, unnoticed():
            groups = self._held
            self._held = collections.defaultdict(list)
            self._held_bytes = self._held_count = 0
            self.held_storages.clear()
            for (stream, _, _, keeps_sign), group in groups.items():
                intact = [held for held in group if _is_intact(held)]
                if intact:
                    read = _copies if keeps_sign else largest_magnitudes
                    with on_stream(stream):
                        results = read([held.numbers for held in intact])
                    self._launched += zip(results, (held.magnitude for held in intact), strict=True)

    def fetch(self) -> None:
        """Wait for the device if anything is open, and run the callbacks."""
        if is_capturing():
            return
        with self._lock:
            self.launch()
            launched = self._launched
            self._launched = []
            if launched:
                self._has_waited = True
                _fill_in(launched)
            if self._is_calling_back:  # a callback has led to a report, which fetches first
                return
            self._is_calling_back = True
        try:
            while self._callbacks:
                self._callbacks.popleft()()
        finally:
            self._is_calling_back = False

    def has_open_questions(self) -> bool:
        return bool(self._callbacks or self._launched or self._held)

    def fetch_once_an_iteration(self) -> None:
        if not self._has_waited and self.has_open_questions():
            self.fetch()

    def end_iteration(self) -> None:
        self._has_waited = False


def _is_intact(held: _Held) -> bool:
    return safe_version_of(held.numbers) == held.version and numbers_of(held.numbers) is not None


def _fill_in(launched: list[tuple[Tensor, Magnitude]]) -> None:
    """Gather the numbers on one device, in their widest dtype, and copy them to the host at once."""
    groups: dict[object, list[tuple[Tensor, Magnitude]]] = collections.defaultdict(list)
    for number, magnitude in launched:
        groups[number.device, number.dtype].append((number, magnitude))
    with unnoticed(), torch.autocast(launched[0][0].device.type, enabled=False):
        stacks = [torch.stack([number for number, _ in group]) for group in groups.values()]
        if len(stacks) > 1:
            stacks = [torch.cat([stack.to(stacks[0].device) for stack in stacks])]
        values = stacks[0].tolist()
    magnitudes = (magnitude for group in groups.values() for _, magnitude in group)
    for magnitude, value in zip(magnitudes, values, strict=True):
        magnitude.value = value


def _copies(numbers: list[Tensor]) -> list[Tensor]:
    """Copy single numbers in one operation."""
    with torch.autocast(numbers[0].device.type, enabled=False):
        return list(torch.stack([number.reshape(()) for number in numbers]).unbind())
