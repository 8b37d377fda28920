"""Finds the graphs that Dynamo has compiled. Each is a global of the user's module, which the rewritten code calls."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import fx

from autograd_probe.capture.internals.features import find

Place = tuple[dict[str, Any], str]  # the globals of a module, and a name in them

# Dynamo makes one whenever it starts on a function. Unlike Dynamo itself, this class is always imported.
COMPILE_CONTEXT: type | None = find("_guards.CompileContext", "follow compiled graphs that have no backward")


def registry_of_globals() -> Any:
    """Return the class whose `instance` maps rewritten code to the globals that it needs, once Dynamo is imported."""
    return getattr(sys.modules.get("torch._dynamo.utils"), "CleanupManager", None)


def installed_graphs() -> list[Place]:
    entries = getattr(getattr(registry_of_globals(), "instance", None), "values", {})
    return [place for entry in list(entries.values()) for place in graphs_among(entry)]


def graphs_among(entry: Iterable[Any]) -> Iterator[Place]:
    for each in entry:
        scope, name = getattr(each, "scope", {}), getattr(each, "name", "")
        if name.startswith("__compiled_fn") and name in scope:
            yield scope, name


def traced_graph_of(compiled: object) -> fx.GraphModule | None:
    """AOTAutograd leaves the graph's bound `zero_grad` on the callable that it returns, and wrappers copy that."""
    graph = getattr(getattr(compiled, "zero_grad", None), "__self__", None)
    return graph if isinstance(graph, fx.GraphModule) else None


def replace_plain_call(old: object, new: object) -> None:
    """Dynamo goes straight to a module's `forward` if its `__call__` is the one that `nn.Module` had at its import."""
    for name in ("torch._dynamo.utils", "torch._dynamo.variables.nn_module"):
        scope = getattr(sys.modules.get(name), "__dict__", {})
        if scope.get("unpatched_nn_module_call") is old:
            scope["unpatched_nn_module_call"] = new
