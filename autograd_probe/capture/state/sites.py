"""Turns running frames into call stacks, with one object for equal stacks. It keeps code and offsets, never a frame."""

from __future__ import annotations

from types import CodeType, FrameType, TracebackType
from typing import Any

from autograd_probe.capture.internals.code import parts_of_torch, written_code_of
from autograd_probe.capture.internals.modules import CALL_IMPL
from autograd_probe.source.lines import Code, Line, Stack

DEEPEST = 128  # frames
MOST_STACKS = 50_000
_DEPTHS = range(DEEPEST)

# The code of the probe's wrapper of `Module.__call__`. The stack above such a frame is already known.
module_call: list[CodeType | None] = [None]

_codes: dict[int, Code] = {}
_by_frames: dict[tuple[Any, ...], Stack] = {}  # the key is a base, then the id of each frame's code and its offset
_by_line: dict[tuple[Line, Stack | None], Stack] = {}


def stack_at(frame: FrameType, base: Stack | None) -> Stack:
    """Return the frame's stack. `base` is that of the module call in progress, or of the backward being run."""
    above = frame.f_back
    if base is not None and above is not None and above.f_code is CALL_IMPL:  # a line of a module's own forward
        short_key = base, id(frame.f_code), frame.f_lasti
        return _by_frames.get(short_key) or _intern(frame, list(short_key))
    # The frames from that of `Module._call_impl` up to the wrapper add nothing to a module's call.
    boundary = module_call[0]
    inner_boundary = boundary if base is None else CALL_IMPL
    key: list[Any] = [base]
    above = frame
    for _ in _DEPTHS:
        code = above.f_code
        if code is boundary or (code is inner_boundary and above is not frame):
            break
        key += id(code), above.f_lasti
        above = above.f_back
        if above is None:
            break
    return _by_frames.get(tuple(key)) or _intern(frame, key)


def make_room() -> None:
    """Empty caches that are half full, before a new run. In the middle of one, a line would then count as two."""
    _clear_beyond(MOST_STACKS // 2)


def _clear_beyond(size: int) -> None:
    if len(_by_frames) > size:
        for cache in (_by_frames, _by_line, _codes):
            cache.clear()


def _intern(frame: FrameType, key: list[Any]) -> Stack:
    _clear_beyond(MOST_STACKS)
    frame_count = len(key) // 2
    lines = [line_of(frame)]
    while len(lines) < frame_count and frame.f_back:
        frame = frame.f_back
        lines.append(line_of(frame))
    stack: Stack | None = key[0]
    for line in reversed(lines):
        stack = _by_line.get((line, stack)) or _by_line.setdefault((line, stack), Stack(line, stack))
        stack.is_cut_off |= len(lines) >= DEEPEST
    assert stack is not None
    _by_frames[tuple(key)] = stack
    return stack


def stack_of_traceback(trace: TracebackType, base: Stack | None) -> Stack:
    """Return the stack at which an exception was raised. Its frames have moved on since, or have ended."""
    caller = trace.tb_frame.f_back
    stack = stack_at(caller, base) if caller else base
    entry: TracebackType | None = trace
    while entry is not None:
        line = code_of(entry.tb_frame).line_at(entry.tb_lasti)
        stack = _by_line.get((line, stack)) or Stack(line, stack)
        entry = entry.tb_next
    assert stack is not None
    return stack


def line_of(frame: FrameType) -> Line:
    """Dynamo's rewrite of a function keeps the columns only of the calls that it could not trace."""
    line = code_of(frame).line_at(frame.f_lasti)
    original = written_code_of(frame.f_code)
    if original is frame.f_code or line.span is None:
        return line
    for index, (first, last, start, end) in enumerate(original.co_positions()):
        if (first, start, last, end) == line.span:
            return known_code(original, frame.f_globals).line_at(2 * index)
    return line


def code_of(frame: FrameType) -> Code:
    return _codes.get(id(frame.f_code)) or known_code(frame.f_code, frame.f_globals)


def known_code(code: CodeType, namespace: dict[str, Any]) -> Code:
    known = _codes.get(id(code))
    if known is None:
        known = _codes.setdefault(id(code), Code(code, namespace, parts_of_torch(code, namespace)))
    return known
