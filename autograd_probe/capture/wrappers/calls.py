"""Wraps what runs in a forward or a backward, and the threads that these run in."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

from torch import is_grad_enabled, nn
from torch.compiler import is_compiling

from autograd_probe.capture.internals.nodes import own_apply
from autograd_probe.capture.state import sites
from autograd_probe.capture.state.own_frames import calling_frame, hide_own_frames
from autograd_probe.capture.wrappers.active import active, hooks_if_recording, hooks_in_block
from autograd_probe.capture.wrappers.patches import Function


def engine(original: Function) -> Function:
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        hooks = hooks_in_block()
        backward = None
        try:
            if hooks and not hooks.context.thread.is_paused:
                backward = hooks.engine.open(calling_frame(), args, kwargs)
                if backward:
                    hooks.engine.prepare(backward)
            results = original(*args, **kwargs)
            if hooks and backward:
                hooks.engine.close(backward, results, None)
            return results
        except BaseException as error:
            if hooks and backward:
                hooks.engine.close(backward, None, error)
            hide_own_frames(error)
            raise

    return run_backward


def start_gradients(original: Function) -> Function:
    def make_grads(outputs: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(outputs, gradients, *args, **kwargs)
        except BaseException as error:
            hooks = hooks_in_block()
            if hooks and not hooks.context.thread.is_paused and isinstance(error, Exception):
                hooks.starts.explain(error, calling_frame(), outputs, gradients, any((*args, *kwargs.values())))
            hide_own_frames(error)
            raise

    return make_grads


def call_module(original: Function) -> Function:
    def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(module, *args, **kwargs)
        hooks = active[0]  # on the hot path, `hooks_if_recording` would be felt
        entered = repeated = None
        try:
            if hooks is None or not hooks.context.is_recording or hooks.context.thread.is_paused:
                return original(module, *args, **kwargs)
            entered = hooks.modules.enter(module, calling_frame(), args, kwargs)
            if not is_grad_enabled():
                repeated = hooks.no_grad_calls.find(module, args, kwargs)
            if repeated:
                hooks.no_grad_calls.begin(repeated, module)
            result = original(module, *args, **kwargs)
            if repeated:
                hooks.no_grad_calls.end(repeated, result, has_failed=False)
            hooks.modules.leave(entered, result, None)
            return result
        except BaseException as error:
            if hooks and repeated:
                hooks.no_grad_calls.end(repeated, None, has_failed=True)
            if hooks and entered:
                hooks.modules.leave(entered, None, error)
            hide_own_frames(error)
            raise

    sites.module_call[0] = __call__.__code__
    return __call__


def apply_function(_: object) -> Function:
    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        hooks = hooks_if_recording()
        applied = None
        try:
            if hooks:
                applied = hooks.functions.before_apply(cls, calling_frame(), args)
            result = own_apply(cls)(*args, **kwargs)
            if hooks and applied:
                hooks.functions.after_apply(applied, result, None)
            return result
        except BaseException as error:
            if hooks and applied:
                hooks.functions.after_apply(applied, None, error)
            hide_own_frames(error)
            raise

    return apply


def replay(original: Function) -> Function:
    def replay(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            result = original(self, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise
        hooks = hooks_if_recording()
        if hooks:
            hooks.cuda_graphs.after_replay()
        return result

    return replay


def enter_inference(original: Function) -> Function:
    def enter(self: Any) -> Any:
        hooks = hooks_if_recording()
        if hooks:
            hooks.grad_mode.enter_inference(self, calling_frame())
        return original(self)

    return enter


def leave_inference(original: Function) -> Function:
    def leave(self: Any, *details: object) -> Any:
        result = original(self, *details)
        hooks = hooks_if_recording()
        if hooks:
            hooks.grad_mode.leave_inference(self)
        return result

    return leave


def enter_autocast(original: Function) -> Function:
    def enter(self: Any) -> Any:
        hooks = hooks_if_recording()
        if hooks:
            hooks.casts.enter_autocast(calling_frame())
        return original(self)

    return enter


def enter_hooks(original: Function) -> Function:
    def enter(self: Any) -> Any:
        hooks = hooks_if_recording()
        theirs = self.pack_hook
        try:
            if hooks:
                self.pack_hook = hooks.saves.enter_hooks(self, calling_frame()) or theirs
            return original(self)
        except BaseException as error:
            if hooks:
                hooks.saves.leave_hooks(self)
            hide_own_frames(error)
            raise
        finally:
            self.pack_hook = theirs

    return enter


def leave_hooks(original: Function) -> Function:
    def leave(self: Any, *details: object) -> Any:
        result = original(self, *details)  # first, so that no interrupt in the probe can come before it
        hooks = hooks_in_block()
        if hooks:
            hooks.saves.leave_hooks(self)
        return result

    return leave


def start_thread(original: Function) -> Function:
    def start(thread: threading.Thread) -> Any:
        hooks = hooks_if_recording()
        if hooks:
            state = hooks.context.thread
            hooks.context.started_threads[id(thread)] = (*state.inherited_sinks, *state.own_sinks)
        try:
            return original(thread)
        except BaseException as error:
            hide_own_frames(error)
            raise

    return start


def run_thread(original: Function) -> Function:
    def bootstrap(thread: threading.Thread) -> Any:
        hooks = hooks_if_recording()
        if hooks:
            with contextlib.suppress(Exception):
                hooks.context.thread.inherited_sinks = hooks.context.started_threads.pop(id(thread), ())
                hooks.context.give_thread_the_mode()
        del hooks  # the thread may outlive the block
        return original(thread)

    return bootstrap
