"""What all parts of capture share: flags, counters, each thread's state, and the way to the probes that listen."""

from __future__ import annotations

import contextlib
import os
import threading
import traceback
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

from torch import nn
from torch.amp import GradScaler
from torch.overrides import TorchFunctionMode

from autograd_probe import events
from autograd_probe.capture.internals.modes import insert_mode, mode_depth, remove_mode
from autograd_probe.capture.internals.nodes import running_node
from autograd_probe.capture.state.op import HooksRegion, Op, SavedTensor
from autograd_probe.capture.state.running import GradOff, RunningBackward, RunningStep
from autograd_probe.capture.state.tensors import Tensors
from autograd_probe.interrupts import is_interrupt, let_interrupt_pass
from autograd_probe.source.lines import Stack

RAISE_FAULTS = "AUTOGRAD_PROBE_RAISE"  # set in the environment, this makes the probe's own faults raise


class Sink(Protocol):
    """One probe, as capture sees it."""

    measures: bool
    is_deep: bool
    may_sleep: bool
    is_recording: bool

    @property
    def may_record(self) -> bool:
        """Whether it records now, or will later."""

    @property
    def iterations(self) -> int:
        """How many iterations it has seen end."""

    def receive(self, event: object) -> None: ...

    def note_step(self, optimizer: events.Optimizer | None, is_done: bool) -> None:
        """An optimizer begins or ends a step, recorded or not. None ends a round of updates by hand."""

    def explain(self, failure: events.Failure) -> str:
        """Return the note to add to torch's exception."""


class ThreadState(threading.local):
    """Where one thread stands in the program."""

    module: nn.Module | None = None  # the innermost that is running
    module_record: events.Module | None = None
    module_call: Stack | None = None
    grad_off: GradOff = ()
    inference_mode: Stack | None = None  # the line that entered it
    region: HooksRegion | None = None
    backward: RunningBackward | None = None
    steps: tuple[RunningStep, ...] = ()  # the innermost last
    scaler: GradScaler | None = None  # while its `step` runs
    has_mode = False  # the mode has been put on this thread's stack, though it may be off for a moment
    is_paused = False
    is_clipping = False  # it is inside `clip_grad_norm_` or one of its kin
    first_new_node = 0  # the sequence number that followed its latest backward
    compiled_node = -1  # the sequence number of the latest compiled graph that it has run
    host: RunningBackward | None = None  # for a device's thread: the backward that it works for
    own_sinks: tuple[Sink, ...] = ()  # the probes that this thread has entered
    inherited_sinks: tuple[Sink, ...] = ()  # those inside which it was started

    def __init__(self) -> None:
        # What the operation in progress has saved under hooks, each with its dtype
        self.unclaimed_saves: list[tuple[SavedTensor, str]] = []

    @property
    def module_name(self) -> str:
        if self.module_record is None:
            return ""
        return self.module_record.name


class Context:
    """It holds no part, so that sharing it gives no part a way to the others."""

    mode: TorchFunctionMode  # the probe's; parts only put it on and take it off

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self.thread = ThreadState()
        self.sinks: list[Sink] = []  # the outermost probe first
        self.lock = threading.RLock()  # sinks get one event at a time
        self.home_thread = threading.get_ident()  # the one that entered the block
        self.started_threads: dict[int, tuple[Sink, ...]] = {}  # for one about to run, the sinks that it inherits
        self.backwards: list[RunningBackward] = []  # those in progress, in any thread

        # What the sinks ask for at present
        self.is_recording = False
        self.is_counting = False  # steps are counted, since some sink may yet record
        self.may_sleep = False  # some sink has steps="auto", and so watches the iterations that it doesn't record
        self.is_deep = False
        self.is_measuring = False

        self.is_sound = True  # no fault or interrupt has left records half written

        # An interrupt that the program outlives may have cut an event short. Of these, the ledger is right again.
        self.recovered_parameters: set[events.Parameter] | None = None

        # The serial of the latest of each
        self.latest_operation = 0  # with a history
        self.latest_freeing_backward = 0
        self.latest_untracked_write = 0

        # How often each has happened
        self.freezes = 0  # a parameter's `requires_grad` changed
        self.special_calls = 0  # of those that `hooks/attributes.py` follows, apart from switches of grad mode
        self.events_besides_forwards = 0

        # Each of these spares work until the program first does such a thing.
        self.has_hooks_regions = False
        self.was_any_grad_fetched = False
        self.has_passing_functions = False
        self.has_gradient_observers = False

        self.has_open_hand_updates = False  # there have been updates by hand since the latest backward
        self.graph_starts: list[weakref.ref[Op]] = []  # this iteration's first operations that take a leaf
        self.earlier_graph_starts: list[list[weakref.ref[Op]]] = []  # those of earlier ones, as far as they may live

    # Threads

    def join_backward(self) -> None:
        """On a device, nodes run on the device's own thread. Have that thread stand where backward's caller does."""
        thread = self.thread
        host = thread.host
        if thread.backward is not host or running_node() is None:  # it is the caller, or no thread of the engine's
            return
        if host is not None and (len(self.backwards) == 1 or host.running_node() is not None):
            return
        latest_first = self.backwards[::-1]
        found = next((each for each in latest_first if each.running_node() is not None), latest_first[0])
        if found is host:
            return
        for name in ("module", "module_record", "own_sinks", "inherited_sinks", "steps"):
            setattr(thread, name, found.caller.get(name, getattr(ThreadState, name)))
        thread.module_call = found.stack  # its own frames have no line of the user's above them
        thread.backward = thread.host = found
        found.guests.append(vars(thread))

    def listeners(self) -> list[Sink]:
        """Return the sinks that hear of this thread's work. Probes in threads that run side by side stay apart."""
        thread = self.thread
        if len(self.sinks) == 1 or not thread.own_sinks:
            return self.sinks
        return [sink for sink in self.sinks if sink in thread.own_sinks or sink in thread.inherited_sinks]

    # The mode

    def give_thread_the_mode(self) -> None:
        if not self.thread.has_mode and not self.backwards:
            self.thread.has_mode = True
            insert_mode(self.mode, 0)

    def sees_operations(self) -> bool:
        """Whether the mode is on. It is off inside a step, and inside a torch function that it has already seen."""
        return mode_depth(self.mode) is not None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Record nothing of what this thread does."""
        depth = remove_mode(self.mode)
        self.thread.is_paused = True
        try:
            yield
        finally:
            self.thread.is_paused = False
            if depth is not None:
                insert_mode(self.mode, depth)

    # The sinks

    def emit(self, event: object) -> None:
        with self.lock:
            self.events_besides_forwards += type(event) is not events.Forward
            for sink in self.listeners():
                sink.receive(event)

    def explain(self, error: BaseException, failure: events.Failure) -> None:
        """Tell every sink of the failure, and add the innermost one's explanation to the exception."""
        with self.lock:
            texts = [sink.explain(failure) for sink in self.listeners()]
        for text in reversed(texts):
            if text:
                error.add_note(Explanation(text))
                return

    def fault(self, error: BaseException, sink: Sink | None = None) -> None:
        """Turn a failure of the probe's own into a note, for one sink or for all. An interrupt goes on its way."""
        if is_interrupt(error):
            self.recovered_parameters = set()
            raise error
        if os.environ.get(RAISE_FAULTS):
            raise error
        self.is_sound = False
        self.is_measuring = False  # measuring would no longer know what to restore
        where = traceback.extract_tb(error.__traceback__)[-1]
        event = events.Fault(f"{type(error).__name__}: {error} ({os.path.basename(where.filename)}:{where.lineno})")
        try:
            with self.lock:
                for each in self.sinks if sink is None else [sink]:
                    each.receive(event)
        except Exception as second:
            let_interrupt_pass(second)


class Explanation(str):
    """A note of the probe's, told from other notes by its type. It is pickled as the plain string that it is."""

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def is_explained(error: BaseException) -> bool:
    return any(isinstance(note, Explanation) for note in getattr(error, "__notes__", ()))
