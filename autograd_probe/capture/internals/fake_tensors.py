"""Reads Dynamo's fake tensors. They have a real autograd graph, which tells what the FX graph doesn't."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autograd_probe.capture.internals.nodes import (
    ACCUMULATE_GRAD,
    Node,
    is_hooked,
    raw_saved,
    saved_slots,
    sequence_number,
    unpack,
)
from autograd_probe.interrupts import let_interrupt_pass


def requires_grad(example: object) -> bool:
    return isinstance(example, Tensor) and example.requires_grad


def is_floating(example: object) -> bool:
    return isinstance(example, Tensor) and (example.is_floating_point() or example.is_complex())


def is_view_of(example: object, operand: object) -> bool:
    if not isinstance(example, Tensor) or not isinstance(operand, Tensor) or example._base is None:
        return False
    return example._base is operand or example._base is operand._base


def memory_of(example: object) -> int | None:
    if not isinstance(example, Tensor) or example.layout is not torch.strided:
        return None
    memory: int = example.untyped_storage()._cdata
    return memory


def nodes_between(example: object, operands: list[Any]) -> tuple[list[Node], set[int]]:
    """Return the nodes that one call made, and the ids of the operands that they lead to.

    Both are empty where a write has since given one of these tensors another node.
    """
    sources = [each for each in operands if requires_grad(each)]
    if not isinstance(example, Tensor) or not example.requires_grad or example._version:
        return [], set()
    if any(_was_written_after(each, example) for each in sources):
        return [], set()
    ends: dict[object, set[int]] = {}
    for tensor in sources:
        ends.setdefault(id(tensor) if tensor.is_leaf else (tensor.grad_fn, tensor.output_nr), set()).add(id(tensor))
    nodes: list[Node] = []
    reached: set[int] = set()
    edges: list[tuple[Node, int]] = [(example.grad_fn, example.output_nr)]
    for node, result in edges:
        end = id(node.variable) if type(node) is ACCUMULATE_GRAD else (node, result)
        if end in ends:
            reached |= ends[end]
        elif node is None or type(node) is ACCUMULATE_GRAD:
            return [], set()
        elif node not in nodes:
            nodes.append(node)
            edges += [edge for edge in node.next_functions if edge[0] is not None]
    return nodes, reached


def _was_written_after(operand: Tensor, result: Tensor) -> bool:
    if not operand._version:
        return False
    if operand._base is not None or result.is_leaf:  # asking a view that was written to would rebuild its node
        return True
    return not operand.is_leaf and sequence_number(operand.grad_fn) > sequence_number(result.grad_fn)


def memory_saved_by(node: Node) -> Iterator[int]:
    for slot in saved_slots(node):
        if any(map(is_hooked, raw_saved(node, slot))):
            continue
        try:
            tensors = unpack(node, slot)
        except RuntimeError as error:  # the graph has written to it since
            let_interrupt_pass(error)
            continue
        yield from filter(None, map(memory_of, tensors))
