"""From running frames to interned call stacks. Only code and offsets are kept, never a frame."""

from __future__ import annotations

from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any

from autograd_probe.capture import internals
from autograd_probe.capture.internals import CALL_CODE
from autograd_probe.source.lines import TRAMPOLINE, Code, Line, Origin, Stack

DEEPEST = 128
MOST_STACKS = 50_000

# A frame with this code calls a module, and the stack above it is already known.
boundary: list[CodeType | None] = [None]

_codes: dict[int, Code] = {}
_by_frames: dict[tuple[Any, ...], Stack] = {}
_by_line: dict[tuple[Line, Stack | None], Stack] = {}
_trampolines: dict[Line, CodeType] = {}
_TRAMPOLINE = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


def stack_at(frame: FrameType, base: Stack | None) -> Stack:
    """`base` is the stack of the module call in progress, or of the backward for which this thread works."""
    above = frame.f_back
    if base is not None and above is not None and above.f_code is CALL_CODE:  # a line of a module's own forward
        short = base, id(frame.f_code), frame.f_lasti
        return _by_frames.get(short) or _intern(frame, list(short))
    stop = boundary[0]
    key: list[Any] = [base]
    above = frame
    for _ in range(DEEPEST):
        if above is None or (code := above.f_code) is stop:
            break
        key += id(code), above.f_lasti
        above = above.f_back
    return _by_frames.get(tuple(key)) or _intern(frame, key)


def _intern(frame: FrameType, key: list[Any]) -> Stack:
    if len(_by_frames) > MOST_STACKS:
        for cache in (_by_frames, _by_line, _codes, _trampolines):
            cache.clear()
    lines = [line_of(frame)]
    while len(lines) < len(key) // 2 and frame.f_back:
        frame = frame.f_back
        lines.append(line_of(frame))
    stack: Stack | None = key[0]
    for line in reversed(lines):
        stack = _by_line.get((line, stack)) or _by_line.setdefault((line, stack), Stack(line, stack))
        stack.is_cut_off |= len(lines) >= DEEPEST
    assert stack is not None
    _by_frames[tuple(key)] = stack
    return stack


def line_of(frame: FrameType) -> Line:
    return code_of(frame).line_at(frame.f_lasti)


def code_of(frame: FrameType) -> Code:
    code = frame.f_code
    return _codes.get(id(code)) or _codes.setdefault(id(code), Code(code, frame.f_globals))


def caller_of(frame: FrameType) -> FrameType:
    """Skips the frames by which one of torch's Python functions hands itself to a mode."""
    if frame.f_code is internals.HANDLER_CODE and frame.f_back and frame.f_back.f_back:
        return frame.f_back.f_back
    return frame


def trampoline(frame: FrameType, line: Line) -> FunctionType:
    """A function that makes a call as if from `frame`, so that torch's warnings still name the caller."""
    code = _trampolines.get(line)
    if code is None:
        file = frame.f_code.co_filename
        code = _TRAMPOLINE.replace(co_filename=file, co_firstlineno=line.number, co_qualname=TRAMPOLINE)
        code = _trampolines[line] = code.replace(co_name=line.function)
        internals.hide_from_compiler(code, callees_too=False)
    return FunctionType(code, frame.f_globals)


def hide_detours(error: BaseException) -> None:
    """Drop the two frames by which one of torch's functions went to the mode and was called again."""
    entry = error.__traceback__
    while entry is not None:
        first = entry.tb_next
        handler = first.tb_next if first else None
        again = handler.tb_next if handler else None
        is_detour = first and handler and again and handler.tb_frame.f_code is internals.HANDLER_CODE
        if is_detour and first and again and again.tb_frame.f_code is first.tb_frame.f_code:
            entry.tb_next = again
        entry = entry.tb_next


def hide_own_frames(error: BaseException) -> None:
    """Followed by a bare `raise`, this leaves the traceback as it would be without the probe."""
    entry: TracebackType | None = error.__traceback__
    while entry is not None and code_of(entry.tb_frame).origin is Origin.PROBE:
        entry = entry.tb_next
    error.__traceback__ = entry
