"""Unusual tensors and transforms give the same bits under the probe, and its own failures stay its own."""

import contextlib
import gc
import inspect
import io
import json
import random
import re
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from scripts import alarms
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from autograd_probe import probe
from autograd_probe.capture import internals, recorder  # noqa: F401 (it imports every part)
from autograd_probe.capture.internals.nodes import ENGINES
from autograd_probe.capture.state.context import RAISE_FAULTS
from autograd_probe.capture.state.part import Part


def trained(parameter, compute_loss, optimizer=torch.optim.SGD):
    optimizer = optimizer([parameter], lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        compute_loss(parameter).backward()
        optimizer.step()
    return parameter.detach()


def vector(**options):
    return nn.Parameter(torch.randn(4, **options))


def transforms():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(5, 3)
    func = torch.func
    slopes = func.vmap(func.grad(lambda p, row: func.functional_call(model, p, row).sum()), (None, 0))
    _, pull = func.vjp(model, x)
    return slopes(dict(model.named_parameters()), x), func.hessian(lambda v: model(v).sum())(x[0]), pull(x)


def functional():
    x = torch.randn(3)
    return torch.autograd.functional.jacobian(torch.sin, x, vectorize=True), torch.autograd.functional.hessian(
        torch.norm, x
    )


def forward_mode():
    with forward_ad.dual_level():
        loss = nn.Linear(3, 1)(forward_ad.make_dual(torch.randn(3), torch.ones(3))).tanh().sum()
        tangent = forward_ad.unpack_dual(loss).tangent
        loss.backward()
    return tangent.detach()


def scripted():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    script, trace = torch.jit.script(model), torch.jit.trace(model, torch.ones(4))
    return trained(vector(), lambda p: script(p).sum() + trace(p).sum()), str(trace.code)


def symbolic():
    return torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4), nn.ReLU())).code


def sparse():
    matrix = nn.Parameter(torch.eye(4).to_sparse())
    table = nn.Embedding(5, 4, sparse=True)
    return (
        trained(matrix, lambda p: torch.sparse.mm(p, torch.ones(4, 2)).square().sum()).to_dense(),
        trained(vector(), lambda p: (torch.eye(4).to_sparse_csr() @ p).sum()),
        trained(table.weight, lambda _: table(torch.tensor([1, 1])).sum(), torch.optim.SparseAdam),
    )


def nested():
    def loss(parameter, layout):
        rows = torch.nested.as_nested_tensor(
            [torch.ones(2, 4) * parameter, torch.ones(3, 4) * parameter], layout=layout
        )
        return torch.nested.to_padded_tensor(rows.relu(), 0).sum()

    return [trained(vector(), lambda p, layout=layout: loss(p, layout)) for layout in (torch.strided, torch.jagged)]


def complex_numbers():
    return trained(vector(dtype=torch.cfloat), lambda p: (torch.fft.fft(p).conj() * p).abs().sum() + p.real.sum())


def meta():
    return trained(vector(device="meta"), lambda p: p.exp().sum() + p.sum()).shape


def wrapper_subclass():
    from torch.testing._internal.two_tensor import TwoTensor

    return trained(nn.Parameter(TwoTensor(torch.randn(4), torch.randn(4))), lambda p: p.exp().sum()).a


def counted_flops():
    with FlopCounterMode(display=False) as counter:
        trained(nn.Parameter(torch.ones(4, 4)), lambda p: (p @ p).sum())
    return counter.get_total_flops()


def anomaly_inside():
    with torch.autograd.detect_anomaly():
        return trained(vector(), lambda p: p.exp().sum())


def exported():
    return torch.export.export(nn.Linear(2, 2), (torch.ones(2),)).module()(torch.ones(2)).detach()


PROGRAMS = [transforms, functional, forward_mode, scripted, symbolic, sparse, nested, complex_numbers, meta]
PROGRAMS += [wrapper_subclass, counted_flops, anomaly_inside, exported]


def same(one, other):
    if isinstance(one, (list, tuple, dict)):
        pairs = zip(*(x.values() if isinstance(x, dict) else x for x in (one, other)), strict=True)
        return all(same(a, b) for a, b in pairs)
    return torch.equal(one, other) if isinstance(one, torch.Tensor) else one == other


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"deep": True, "measure": True}], ids=["default", "deep and measure"])
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_the_same_bits(program, options):
    torch.manual_seed(0)
    plain = program()
    torch.manual_seed(0)
    with probe(log=None, **options) as p:
        assert same(program(), plain)
    assert alarms(p.report) == []


@pytest.mark.filterwarnings("ignore")
def test_inside_detect_anomaly_the_error_is_still_explained():
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError) as caught, probe(log=None):
        torch.ones(2, requires_grad=True).exp().add_(1).sum().backward()
    assert "inplace-modified" in caught.value.__notes__[0]


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, incoming: incoming * 2)


def busy_program():
    """Passes through each of the probe's entry points."""
    torch.manual_seed(0)
    model, scaler = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def closure(scale=lambda loss: loss):
        optimizer.zero_grad()
        hidden = checkpoint(model, torch.randn(4, 3), use_reentrant=False)
        hidden.retain_grad()
        fit, size = Doubled.apply(hidden).sin().sum(), hidden.square().mean()
        scale(fit + size + model(torch.randn(4, 3)).sum()).backward()
        model[0].bias.grad.data.mul_(0.5)
        return fit.item()

    optimizer.step(closure)
    closure(scaler.scale)
    scaler.step(optimizer)
    with torch.inference_mode():
        model(torch.randn(4, 3))
    with contextlib.suppress(RuntimeError):
        torch.ones(2, requires_grad=True).exp().add_(1).sum().backward()
    return [tensor.clone() for tensor in model.state_dict().values()]


def state_of_torch():
    owners = [
        nn.Module,
        nn.Parameter,
        torch.optim.Optimizer,
        torch.amp.GradScaler,
        torch.inference_mode,
        threading.Thread,
    ]
    owners += [torch.autograd.graph.saved_tensors_hooks, torch.autograd.profiler.record_function]
    owners += [*torch.autograd.Function.__mro__[:2], type(torch.autograd.Variable)]
    tables = vars(sys.modules["torch.optim.optimizer"]) | vars(torch.nn.modules.module)
    return (
        [dict(vars(owner)) for owner in owners],
        [getattr(owner, name) for owner, name in ENGINES],
        {name: list(table) for name, table in tables.items() if name.startswith("_global") and isinstance(table, dict)},
        _get_current_function_mode_stack(),
        sys.getprofile(),
        (sys.getrecursionlimit, sys.setrecursionlimit, sys.getrecursionlimit(), torch.cuda.CUDAGraph.replay),
        torch.is_grad_enabled(),
    )


def descendants_of(base):
    return [each for child in base.__subclasses__() for each in (child, *descendants_of(child))]


PARTS = descendants_of(Part)


def methods_of_parts():
    """All but those that only guard the others."""
    guards = {"__init__", "setup", "begin", "finish", "enter", "leave", "_hook", "leave_inference", "__replace__"}
    for part in PARTS:
        for name, method in vars(part).items():
            if inspect.isfunction(method) and name not in guards:
                yield pytest.param(part, name, id=f"{part.__name__}.{name}")


@pytest.mark.parametrize("options", [{}, {"measure": True, "deep": True}], ids=["default", "closer"])
@pytest.mark.parametrize(("part", "name"), list(methods_of_parts()))
def test_a_fault_anywhere_in_capture_becomes_one_note(part, name, options, monkeypatch):
    expected, before, code = busy_program(), state_of_torch(), inspect.unwrap(vars(part)[name]).__code__
    monkeypatch.delenv(RAISE_FAULTS)
    calls = []

    def fail(*args, **kwargs):
        calls.append(name)
        raise ZeroDivisionError("injected")

    method = vars(part)[name]
    if hasattr(method, "__wrapped__"):
        while hasattr(method.__wrapped__, "__wrapped__"):
            method = method.__wrapped__
        (cell,) = [cell for cell in method.__closure__ if getattr(cell.cell_contents, "__code__", None) is code]
        monkeypatch.setattr(cell, "cell_contents", fail)
    else:
        monkeypatch.setattr(part, name, fail)
    with probe(log=None, **options) as p:
        assert same(busy_program(), expected)
    assert state_of_torch() == before
    assert [finding.code for finding in p.report.findings].count("probe-fault") == bool(calls)
    assert set(alarms(p.report)) <= {"inplace-modified"}


@pytest.mark.parametrize("part", [part for part in PARTS if hasattr(part, "inherit")])
def test_a_fault_while_a_block_takes_over_from_the_last_becomes_one_note(part, monkeypatch):
    monkeypatch.delenv(RAISE_FAULTS)
    monkeypatch.setattr(part, "inherit", lambda *_: 1 / 0)
    model, codes = nn.Linear(2, 2), []
    for _ in range(2):
        with probe(log=None) as p:
            model(torch.ones(2)).sum().backward()
        codes.append([finding.code for finding in p.report.findings])
    assert (codes[1], model.bias.grad.tolist()) == (["probe-fault"], [2, 2])


def test_a_fault_in_a_rule_or_the_log_does_not_end_the_run(monkeypatch):
    expected = busy_program()
    monkeypatch.delenv(RAISE_FAULTS)
    monkeypatch.setattr("autograd_probe.analysis.ledger.Ledger.on_step", lambda *_: 1 / 0)
    monkeypatch.setattr("autograd_probe.output.table_text", lambda *_, **__: 1 / 0)
    log = io.StringIO()
    with probe(log=log):
        assert same(busy_program(), expected)
    assert log.getvalue().count("note[probe-fault]") == 1


def interrupted(after):
    """Raise KeyboardInterrupt at that call in the probe's code, where Python may deliver a signal.

    Not on entering the wrapper of an `__exit__`: there, torch's own method would be cut off just the same.
    """
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        code = frame.f_code
        is_exit = code.co_qualname.startswith("_leave_") and code.co_name == "leave"
        if "autograd_probe" in code.co_filename and not (is_exit or code.co_flags & inspect.CO_GENERATOR):
            count += 1
            if count == after:
                raise KeyboardInterrupt

    try:
        with probe(log=None):
            sys.settrace(trace)
            try:
                busy_program()
            finally:
                sys.settrace(None)
    except KeyboardInterrupt:
        return count, True
    return count, False


def test_an_interrupt_while_a_step_is_announced_is_no_fault_of_the_probe(monkeypatch):
    pending = [KeyboardInterrupt]

    def versions_of(tensors):
        if pending:
            raise pending.pop()
        return [tensor._version for tensor in tensors]

    monkeypatch.setattr("autograd_probe.capture.hooks.updates.versions_of", versions_of)
    weight = torch.ones(2, requires_grad=True)
    with pytest.raises(KeyboardInterrupt), probe(log=None) as p:
        weight.sum().backward()
        torch.optim.SGD([weight]).step()
    assert "probe-fault" not in [finding.code for finding in p.report.findings]


@pytest.mark.parametrize("seed", range(4))
def test_an_interrupt_at_any_moment_arrives_and_leaves_torch_as_it_was(seed):
    expected, before = busy_program(), state_of_torch()
    calls = min(interrupted(None)[0] for _ in range(2))
    for after in random.Random(seed).sample(range(1, calls * 9 // 10), 40):
        with warnings.catch_warnings(action="ignore"):
            assert interrupted(after) == (after, True)
        torch.set_grad_enabled(True)  # torch's own contexts are no safer against an interrupt
        assert state_of_torch() == before
        assert not torch.is_inference_mode_enabled()
        with torch.autograd.graph.disable_saved_tensors_hooks("some were left"):
            assert gc.isenabled()
    with probe(log=None) as p:
        assert same(busy_program(), expected)
    assert alarms(p.report) == ["inplace-modified"]


WITHOUT_EACH_NAME = """
import json, sys, torch, torch.utils.checkpoint
from torch.overrides import _get_current_function_mode_stack

def without(name):
    for module in [module for module in sys.modules if module.startswith("autograd_probe")]:
        del sys.modules[module]
    owner, _, attribute = f"torch.{name}".rpartition(".")
    kept = getattr(eval(owner), attribute)
    delattr(eval(owner), attribute)
    from autograd_probe import probe
    p = probe(log=None)
    setattr(eval(owner), attribute, kept)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    try:
        with p:
            model(torch.ones(2)).sum().backward()
            torch.optim.SGD(model.parameters()).step()
            result = torch.ones(2, requires_grad=True).exp()
            result += 1
            result.sum().backward()
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error) and not _get_current_function_mode_stack()
        return [finding.message for finding in p.report.findings if finding.severity != "note"], p.report.limits

print(json.dumps({name: without(name) for name in sys.argv[1:]}))
"""


def test_a_missing_private_name_costs_one_feature_and_is_said(tmp_path):
    source = "".join(path.read_text() for path in Path(internals.__file__).parent.glob("*.py"))
    names = re.findall(r'\bfind\(\s*"(.+?)"', source)
    (script := tmp_path / "train.py").write_text(WITHOUT_EACH_NAME)
    printed = subprocess.run(
        [sys.executable, "-c", "import runpy, sys; runpy.run_path(sys.argv.pop(1))", script, *names],
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    outcomes = json.loads(printed)
    assert len(outcomes) > 15
    for name, (messages, limits) in outcomes.items():
        (said,) = [limit for limit in limits if f"this torch has no torch.{name}," in limit]
        writer = "a write that the probe did not see" if said.endswith("see operations") else "`result += 1`"
        expected = [] if said.endswith("see backward()") else [writer]
        assert [message.partition(" changed ")[0] for message in messages] == expected, name


def test_freeing_a_deep_graph_does_not_overflow_the_stack():
    program = """
import threading, weakref, torch
from autograd_probe import probe

def chain(x):
    for _ in range(15_000):
        x = x.sin()
    return x

def main():
    weight, cell = torch.ones(2, requires_grad=True), torch.nn.GRU(1, 1)
    before = chain(weight)
    with probe(log=None):
        saved = torch.ones(2)
        reference, end = weakref.ref(saved.untyped_storage()), chain(weight * saved)
        del saved, end
        assert reference() is None
        (before * 2).sum()
        del before
        cell(torch.ones(3000, 1))[1].sum().backward()
        after = chain(weight)
    del after
    print("freed")

probe()
threading.stack_size(2**21)
threading.Thread(target=main).start()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "freed\n"), done.stderr
