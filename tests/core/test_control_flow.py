"""The program's signals, threads, warnings, tracebacks, profiles and depth of recursion are as without the probe."""

import collections
import contextlib
import copy
import functools
import gc
import inspect
import random
import signal
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from scripts import alarms, cell
from test_harmless import state_of_torch
from torch import nn
from torch.overrides import _get_current_function_mode_stack

from autograd_probe import probe
from autograd_probe.capture.state.context import RAISE_FAULTS


def small_job():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    return model, torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(3, 4)


def train(model, optimizer, x):
    optimizer.zero_grad()
    fit = model(x).square().mean()
    fit.backward()
    optimizer.step()


def raising(error, signum, frame):
    del signum, frame
    raise error("expired")


class OneShot:
    def __init__(self, error):
        self.error = error

    def __call__(self, *arguments):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise self.error("expired")


@pytest.mark.parametrize("make_handler", [OneShot, lambda error: functools.partial(raising, error)])
@pytest.mark.parametrize("error", [TimeoutError, RuntimeError])
def test_an_exception_from_a_signal_handler_reaches_the_program(monkeypatch, make_handler, error):
    monkeypatch.delenv(RAISE_FAULTS)
    model, optimizer, x = small_job()
    calls = countdown = 0

    def trace(frame, event, argument):
        nonlocal calls
        code = frame.f_code
        is_exit = code.co_qualname.startswith("leave_") and code.co_name == "leave"
        if "autograd_probe" in code.co_filename and not (is_exit or code.co_flags & inspect.CO_GENERATOR):
            calls += 1
            if calls == countdown:
                signal.raise_signal(signal.SIGUSR1)

    def traced_step():
        nonlocal calls
        calls = 0
        sys.settrace(trace)
        try:
            train(model, optimizer, x)
        finally:
            sys.settrace(None)
            torch.set_grad_enabled(True)
        return calls

    before, old_handler = state_of_torch(), signal.getsignal(signal.SIGUSR1)
    gc.disable()  # so that an exception in a cycle shows as the graphs that it keeps alive
    try:
        with probe(log=None) as p:
            fewest = min(traced_step() for _ in range(30))  # an iteration whose values are sampled makes more calls
            for countdown in random.Random(0).sample(range(1, fewest * 8 // 10), 60):  # noqa: B007
                signal.signal(signal.SIGUSR1, make_handler(error))
                with pytest.raises(error, match="expired"):
                    traced_step()
                train(model, optimizer, x)
            with pytest.raises(RuntimeError, match="inplace"):
                model(x).exp().add_(1).sum().backward()
    finally:
        gc.enable()
        signal.signal(signal.SIGUSR1, old_handler)
    assert state_of_torch() == before
    assert [finding.code for finding in p.report.findings if finding.severity != "note"] == ["inplace-modified"]
    assert "probe-fault" not in [finding.code for finding in p.report.findings]
    assert cell(p.report, "fit", "model.0.weight") == "applied"


def test_probes_in_several_threads_leave_torch_as_it_was_and_stay_apart():
    model, _, x = small_job()
    together, rng, before = threading.Barrier(4), random.Random(0), state_of_torch()

    def trial(number):
        net = copy.deepcopy(model)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        together.wait(60)
        with probe(log=None) as p:
            for _ in range(number + 1):
                train(net, optimizer, x)
        return p.report.iterations, alarms(p.report), _get_current_function_mode_stack()

    threading.settrace(lambda *_: time.sleep(1e-4) if rng.random() < 0.02 else None)  # threads take turns anywhere
    try:
        with ThreadPoolExecutor(4) as pool:
            for _ in range(5):
                results = list(pool.map(trial, range(4)))
                assert results == [(number + 1, [], []) for number in range(4)], results
                assert state_of_torch() == before
    finally:
        threading.settrace(None)


def test_a_warning_that_is_shown_once_is_shown_once(tmp_path):
    source = "def loss_of(logits):\n    return torch.nn.functional.softmax(logits)[:, 0].mean()\n"
    (path := tmp_path / "losses.py").write_text(source)
    namespace = {"torch": torch}
    exec(compile(source, path, "exec"), namespace)
    model, _, x = small_job()
    probe()
    with warnings.catch_warnings(record=True, action="default") as shown, probe(log=None):
        for _ in range(3):
            namespace["loss_of"](model(x)).backward()
    assert [warning.category for warning in shown] == [UserWarning]


def failing_pack_hook():
    with torch.autograd.graph.saved_tensors_hooks(lambda _: 1 / 0, lambda packed: packed):
        torch.ones(2, requires_grad=True).exp()


def refused_hooks():
    with torch.autograd.graph.disable_saved_tensors_hooks("refused"):
        failing_pack_hook()


FAILURES = {
    "a pack hook": failing_pack_hook,
    "refused hooks": refused_hooks,
    "zero_grad": lambda: small_job()[1].zero_grad(to_none=True),
    "Parameter": lambda: nn.Parameter(torch.arange(4)),
    "a layer": lambda: small_job()[0](torch.ones(5)),
    "a disabled scaler": lambda: torch.amp.GradScaler("cpu", enabled=False).step(None),
    "a closure": lambda: small_job()[1].step(lambda: 1 / 0),
    "a thread": lambda: threading.current_thread().start(),
    "the recursion limit": lambda: sys.setrecursionlimit(0),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_traceback_that_is_caught_in_the_block_has_no_frame_of_the_probes(name):
    with probe(log=None):
        try:
            FAILURES[name]()
        except Exception as error:
            files = [entry.filename for entry in traceback.extract_tb(error.__traceback__)]
    assert [file for file in files if "/autograd_probe/capture/" in file] == []


@pytest.mark.parametrize("options", [{}, {"deep": True, "measure": True}], ids=str)
def test_a_profile_has_only_the_programs_own_operators(options):
    def operators(block):
        model, optimizer, x = small_job()
        with block, torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            torch.autograd.grad(model(x).sum(), model[0].bias)
            (0.5 * model(x).sum() * torch.tensor(2.0)).backward()
            train(model, optimizer, x)
        return collections.Counter(event.name for event in profile.events())

    assert operators(probe(log=None, **options)) == operators(contextlib.nullcontext())


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(4, 4)

    def forward(self, state, length):
        return self.cell(self(state, length - 1)).tanh() if length else state


def by_modules(length):
    Chain()(torch.ones(4), length).sum().backward()


def by_functions(length):
    return by_functions(length - 1) if length else by_modules(1)


@pytest.mark.parametrize("program", [by_modules, by_functions])
def test_a_program_at_the_recursion_limit_still_runs(program):
    def fits(length):
        try:
            program(length)
        except RecursionError:
            return False
        return True

    limit = sys.getrecursionlimit()
    longest = 1
    for power in reversed(range(limit.bit_length())):
        longest += 2**power * fits(longest + 2**power)
    with probe(log=None) as p:
        assert sys.getrecursionlimit() == limit
        assert fits(longest)
    assert (sys.getrecursionlimit(), p.report.findings) == (limit, [])


def test_a_recursion_limit_that_is_set_in_the_block_stays():
    limit = sys.getrecursionlimit()
    try:
        with probe(log=None):
            sys.setrecursionlimit(limit + 7)
            assert sys.getrecursionlimit() == limit + 7
        assert sys.getrecursionlimit() == limit + 7
    finally:
        sys.setrecursionlimit(limit)
