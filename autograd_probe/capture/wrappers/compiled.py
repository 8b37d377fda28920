"""Wraps each graph that torch.compile has built. One without a backward is no Function, so nothing else sees it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn

from autograd_probe.capture.internals.compilers import hide_from_compiler
from autograd_probe.capture.internals.installed_graphs import (
    COMPILE_CONTEXT,
    Place,
    graphs_among,
    installed_graphs,
    registry_of_globals,
    replace_plain_call,
    traced_graph_of,
)
from autograd_probe.capture.state.own_frames import calling_frame, hide_own_frames
from autograd_probe.capture.wrappers.active import hooks_if_recording
from autograd_probe.capture.wrappers.patches import Function, Patches

_wrappers: weakref.WeakSet[Function] = weakref.WeakSet()
_waiting_for_dynamo: list[Patches] = []


def install(patches: Patches) -> None:
    """Importing Dynamo takes seconds, so a program that hasn't done so is left alone until it compiles."""
    wrapper: Any = nn.Module.__call__
    patches.on_undo(lambda: replace_plain_call(wrapper, wrapper.__wrapped__))  # Dynamo may be imported meanwhile
    if registry_of_globals() is not None:
        _follow_registry(patches)
    elif COMPILE_CONTEXT is not None:
        patches.on_undo(_waiting_for_dynamo.clear)
        _waiting_for_dynamo.append(patches)
        patches.wrap(COMPILE_CONTEXT, "__init__", _start_compiling)


def _start_compiling(original: Function) -> Function:
    def __init__(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if _waiting_for_dynamo and registry_of_globals() is not None:
            _follow_registry(_waiting_for_dynamo.pop())

    return __init__


def _follow_registry(patches: Patches) -> None:
    # If Dynamo traced the probe's wrapper of `Module.__call__`, it would compile again once that is gone.
    wrapper: Any = nn.Module.__call__
    replace_plain_call(getattr(wrapper, "__wrapped__", wrapper), wrapper)
    patches.on_undo(_unwrap_all)
    patches.wrap(registry_of_globals(), "__setitem__", _register)
    _wrap(installed_graphs())


def _register(original: Function) -> Function:
    def __setitem__(registry: object, code: object, entry: Any) -> None:
        original(registry, code, entry)
        _wrap(graphs_among(entry))

    return __setitem__


def _wrap(places: Iterable[Place]) -> None:
    for scope, name in places:
        if traced_graph_of(scope[name]) is not None and scope[name] not in _wrappers:
            scope[name] = _wrapper_of(scope[name])


def _unwrap_all() -> None:
    for scope, name in installed_graphs():
        if scope[name] in _wrappers:
            scope[name] = scope[name].__wrapped__


def _wrapper_of(original: Function) -> Function:
    graph = traced_graph_of(original)
    assert graph is not None

    def run_graph(*args: Any, **kwargs: Any) -> Any:
        hooks = hooks_if_recording()
        try:
            running = hooks.compiled_runs.before_run(graph, args) if hooks else None
            results = original(*args, **kwargs)
            if hooks and running:
                hooks.compiled_runs.after_run(running, calling_frame(), args, results)
            return results
        except BaseException as error:
            hide_own_frames(error)
            raise

    hide_from_compiler(run_graph.__code__, callees_too=True)
    _wrappers.add(run_graph)
    return functools.update_wrapper(run_graph, original)
