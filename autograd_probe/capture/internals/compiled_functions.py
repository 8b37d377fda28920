"""Reads the custom Function that AOTAutograd makes for each graph of torch.compile, and finds Dynamo's graph for it.

Its results are the inputs that the graph writes to, then the graph's outputs, then the bases of outputs that are views.
All of this is private and changes between releases, so each reader raises `Unreadable` where it finds something else.
"""

from __future__ import annotations

import ast
import contextlib
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import fx

from autograd_probe.capture.internals.code import is_torchs, original_of
from autograd_probe.capture.internals.derivatives import COMPILED_REGION
from autograd_probe.capture.internals.features import find
from autograd_probe.capture.internals.installed_graphs import traced_graph_of
from autograd_probe.interrupts import let_interrupt_pass

_WITH_OWN_GRADIENT = ("non_alias", "unsafe_view_alias", "custom_function_view")  # other outputs are rebuilt as views
_TANGENT = re.compile(r"tangents_\d+")
_READING_ONLY_A_SHAPE = re.compile(r"\.(sym_\w+|new_\w+|\w+_like)\b")
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)+")

# The runtime calls this just before a graph writes to its inputs, also for a graph that has no Function.
ANNOUNCING_WRITES: list[tuple[Any, str]] = []
if find("_C._increment_version", "see a compiled step when it runs"):
    ANNOUNCING_WRITES.append((torch._C, "_increment_version"))


class Unreadable(Exception):
    """This torch keeps a compiled graph in a form that the probe doesn't know."""


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Turn a private name that is missing, or that holds something else now, into `Unreadable`."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, SyntaxError) as error:
        let_interrupt_pass(error)
        raise Unreadable(repr(error)) from error


def is_compiled(function: type | None) -> bool:
    return function is not None and function.__name__ == COMPILED_REGION and is_torchs(function)


@reading()
def counts_of(function: Any) -> tuple[int, int]:
    """Return how many arguments and results it has."""
    metadata = function.metadata
    written, outputs = len(metadata.mutated_inp_runtime_indices), len(metadata.output_info)
    return len(metadata.input_info), written + outputs + metadata.num_intermediate_bases


@reading()
def arguments_with_history(function: Any) -> list[int]:
    """Return the positions of the arguments that require grad."""
    return [position for position, info in enumerate(function.metadata.input_info) if info.requires_grad]


@reading()
def written_arguments(function: Any) -> list[int]:
    """Return the positions of the arguments whose new values come first among the results."""
    return list(function.metadata.mutated_inp_runtime_indices)


@reading()
def outputs_with_returned_base(function: Any) -> list[int]:
    """For each base that comes last among the results, return an output that is a view of it."""
    outputs = enumerate(function.metadata.output_info)
    return [at for at, info in outputs if info.output_type.name == "alias_of_intermediate_save_as_output"]


def tensor_of_result(result: object) -> object:
    """An output that shares another's memory comes in a box, which hides it from autograd."""
    if type(result).__name__ == "TensorAlias":
        return getattr(result, "alias", None)
    return result


# The backward graph


@reading()
def reach_of(function: Any) -> dict[int, int]:
    """Map each result that has a history to the mask of the arguments whose gradient the backward computes from its."""
    module = ast.parse(_code_of_backward(function))
    definition = next(node for node in module.body if isinstance(node, ast.FunctionDef))
    tangents = [each.arg for each in definition.args.args if _TANGENT.fullmatch(each.arg)]
    results = _results_with_history(function.metadata)
    feeding = {tangent: {result} for tangent, result in zip(tangents, results, strict=True)}
    reach = dict.fromkeys(results, 0)
    for statement in definition.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) | ast.AnnAssign(ast.Name(id=name), _, value):
                feeding[name] = _feeding(value, feeding)
            case ast.Return(value=ast.Tuple(elts=gradients) | ast.List(elts=gradients)):
                for position, gradient in enumerate(_one_for_each_argument(gradients, function.metadata)):
                    for result in _feeding(gradient, feeding):
                        reach[result] |= 1 << position
                return reach
    raise Unreadable("the backward returns no gradients")


def _code_of_backward(function: Any) -> str:
    """From the cache, the graph comes as code. Having torch trace that again would patch `nn.Module` for a while."""
    info = function._lazy_backward_info
    if hasattr(info, "bw_module"):
        return str(info.bw_module.graph.python_code("self").src)
    return str(info.bw_module_fn.__self__.args[0]["_code"])


def _results_with_history(metadata: Any) -> list[int]:
    written = [metadata.input_info[position] for position in metadata.mutated_inp_runtime_indices]
    has_history = [info.mutates_data and info.requires_grad for info in written]
    for info in metadata.output_info:
        requires_grad = getattr(info, "requires_grad_for_backward", info.requires_grad)
        has_history.append(requires_grad and info.output_type.name in _WITH_OWN_GRADIENT)
    has_history += [True] * metadata.num_intermediate_bases
    return [result for result, has in enumerate(has_history) if has]


def _one_for_each_argument(gradients: list[ast.expr], metadata: Any) -> list[ast.expr]:
    """A tensor subclass may have been taken apart into several, and then positions mean nothing."""
    extras = metadata.num_backward_tokens + bool(metadata.is_rng_op_functionalized)
    if len(gradients) != len(metadata.input_info) + extras:
        raise Unreadable("the backward's gradients don't match the arguments")
    return gradients[: len(metadata.input_info)]


def _feeding(expression: ast.expr | None, feeding: dict[str, set[int]]) -> set[int]:
    if expression is None:
        return set()
    if isinstance(expression, ast.Call) and _READING_ONLY_A_SHAPE.search(ast.unparse(expression.func)):
        return set()
    names = [node.id for node in ast.walk(expression) if isinstance(node, ast.Name)]
    return set().union(*(feeding.get(name, ()) for name in names))


# Dynamo


def running_graph(frame: FrameType | None) -> tuple[fx.GraphModule, tuple[object, ...]]:
    """Return Dynamo's graph that is being run and its arguments, given a frame of AOTAutograd's runtime."""
    while frame is not None and original_of(frame.f_code) is None:
        if frame.f_globals.get("__name__") == "torch._dynamo.eval_frame":
            variables = frame.f_locals
            graph = traced_graph_of(variables.get("fn"))
            if graph is not None and "args" in variables:
                return graph, variables["args"]
        frame = frame.f_back
    raise Unreadable("Dynamo's graph is not among the callers")


def undetached(arguments: tuple[object, ...], frame: FrameType) -> tuple[object, ...]:
    """Return a Function's arguments as the program gave them. AOTAutograd detaches those that get no gradient."""
    try:
        _, given = running_graph(frame)
    except Unreadable:
        return arguments
    if len(given) > len(arguments):  # it has merged some
        return arguments
    return (*arguments[: len(arguments) - len(given)], *given)


def is_compiled_autograd_on() -> bool:
    """Whether backward() would trace the graph with all its hooks, and compile that."""
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def written_name(function: str) -> str:
    """Return `forward` for the function with which Dynamo goes on in `forward` after a graph break."""
    resumed = _RESUMED.fullmatch(function)
    return resumed[1] if resumed else function
