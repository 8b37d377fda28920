"""Gives the steps of a compiled graph the stacks that they would have had uncompiled."""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import sys
from collections.abc import Iterable, Sequence
from types import CodeType, FunctionType
from typing import cast

import torch

from autograd_probe.capture.internals.code import is_torchs, original_of
from autograd_probe.capture.internals.traces import Step
from autograd_probe.capture.state.sites import MOST_STACKS, known_code
from autograd_probe.source.lines import Code, Line, Origin, Stack, TorchPart
from autograd_probe.source.syntax import decorator_line
from autograd_probe.source.traced_calls import LineMatcher, TracedFrame, grad_mode_around

_FUNCTIONS_OF_MODULES = ("forward", "__call__")


def lines_of(steps: Sequence[Step]) -> list[tuple[Line, ...]]:
    """Return each step's lines inside the compiled function, the outermost first. They end where code is not found."""
    codes = _codes_of({frame for step in steps for frame in step.frames})
    matchers: dict[object, LineMatcher] = {}
    found = []
    for step in reversed(steps):
        known = itertools.takewhile(codes.__contains__, step.frames)
        frames = [frame for frame in known if codes[frame].origin is not Origin.PROBE]  # Dynamo traces the wrappers too
        lines: tuple[Line, ...] = ()
        for frame, callee in itertools.zip_longest(frames, frames[1:]):
            place = lines, codes[frame], frame.number
            if place not in matchers:
                matchers[place] = LineMatcher(codes[frame], frame.number)
            lines += (_matched(matchers[place], step, frame, callee and codes[callee]),)
        found.append(lines)
    return found[::-1]


def _matched(matcher: LineMatcher, step: Step, frame: TracedFrame, callee: Code | None) -> Line:
    module_names = {path.rpartition(".")[2] for path, _ in step.modules}
    if callee is not None and callee.origin is not Origin.TORCH:
        function = callee.code.co_name
        return matcher.call(module_names if function in _FUNCTIONS_OF_MODULES else {function}, frame.column)
    if step.modules and is_torchs(step.modules[-1][1]):  # Dynamo leaves out the frames of torch's layers
        return matcher.call(module_names, frame.column)
    if callee is not None and not callee.code.co_name.startswith("_") and matcher.has(callee.code.co_name):
        return matcher.call({callee.code.co_name}, frame.column)
    return matcher.operation(step.kind.stem or step.kind.name, frame.column)


@functools.lru_cache(maxsize=MOST_STACKS)
def stack_below(caller: Stack, lines: tuple[Line, ...]) -> Stack:
    if not lines:
        return caller
    return Stack(lines[-1], stack_below(caller, lines[:-1]))


def grad_switch(caller: Stack, lines: tuple[Line, ...]) -> Stack | None:
    """Dynamo's graph has no line for a switch of grad mode, but the source shows what covers a step's lines."""
    for depth, line in enumerate(lines):
        if decorator_line(line):  # uncompiled, torch's wrapper of the function makes the switch
            wrapper = cast(FunctionType, torch.no_grad()(grad_switch))
            switch: Line | None = known_code(wrapper.__code__, wrapper.__globals__).line_at(0)
        elif TorchPart.SAMPLING in line.code.torch_parts:
            switch = line
        else:
            switch = grad_mode_around(line)
        if switch is not None:
            return stack_below(caller, (*lines[:depth], switch))
    return None


@functools.lru_cache(maxsize=4096)
def callers_of_graph(stack: Stack) -> Stack:
    """Return the stack that calls the function whose graph is running. It stays the same if that is compiled again."""
    chain = [stack]
    while chain[-1].caller is not None:
        chain.append(chain[-1].caller)
    rewrites = [position for position, each in enumerate(chain[:-1]) if original_of(each.line.code.code)]
    if not rewrites:
        return stack
    between = [chain[position].line for position in range(rewrites[0], rewrites[-1]) if position not in rewrites]
    return stack_below(chain[rewrites[-1] + 1], tuple(reversed(between)))


def _codes_of(frames: Iterable[TracedFrame]) -> dict[TracedFrame, Code]:
    """Find the code that ran among all live functions. The file itself may have been edited since it was imported."""
    wanted = collections.defaultdict(list)
    for frame in frames:
        wanted[frame.file, frame.function].append(frame)
    files = {file for file, _ in wanted}
    functions = [each for each in gc.get_objects() if type(each) is FunctionType]
    in_files = [each for each in functions if each.__code__.co_filename in files and not original_of(each.__code__)]
    found = {}
    for function in sorted(in_files, key=_is_of_loaded_module):  # an earlier run of the file may have left its own
        codes = [function.__code__]
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            for frame in wanted.get((code.co_filename, code.co_name), ()):
                if any(number == frame.number for _, _, number in code.co_lines()):
                    found[frame] = known_code(code, function.__globals__)
    return found


def _is_of_loaded_module(function: FunctionType) -> bool:
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return getattr(module, "__dict__", None) is function.__globals__
