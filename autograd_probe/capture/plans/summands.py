"""Code for a term's contribution to its loss, as it can be written where backward is called."""

from __future__ import annotations

import ast

from autograd_probe.capture.forward.functions import Role
from autograd_probe.capture.plans.terms import Piece
from autograd_probe.capture.records import Op
from autograd_probe.source.dataflow import flows
from autograd_probe.source.lines import Stack, shared_depth
from autograd_probe.source.syntax import Located, Tree, bracketed, brief, expression_at


def summand(piece: Piece, spelled: str, bearer: Op | None, call: Stack) -> str:
    """With its sign, its weights and its reduction; empty unless all of them are certain.

    `spelled` gives the result of `bearer`, the operation that the term is named after.
    """
    if piece.parent is None or not piece.chain:
        return spelled
    below = piece.chain[0]
    text = (spelled if below is bearer else "") or _as_added(piece, call)
    is_reduced = below.scalar
    part: Piece = piece
    while part.parent is not None and text:
        text = f"-{bracketed(text)}" if part.subtracted else text
        part = part.parent
        for op in reversed(part.chain):
            stem = op.kind.stem
            if stem in ("mean", "sum") and not is_reduced:
                text, is_reduced = f"{bracketed(text)}.{stem}()", op.scalar
            elif stem == "neg":
                text = f"-{bracketed(text)}"
            elif op.kind.role is Role.SCALE and not op.is_scaling:
                text = _weighted(text, op, below, call)
            elif stem == "rsub" or (stem == "mean" and not below.scalar):
                text = ""
            if not text:
                return ""
            below = op
    return brief(text, 1000)


def _source(op: Op, call: Stack) -> tuple[Tree, Located] | None:
    """If the operation ran in the frame that calls backward."""
    depth = len(call.levels)
    if op.stack is None or not depth or len(op.stack.levels) != depth or shared_depth(op.stack, call) < depth - 1:
        return None
    return expression_at(op.stack.innermost)


def _as_added(piece: Piece, call: Stack) -> str:
    """The operand of the sum that took it."""
    parent = piece.parent
    at = _source(parent.chain[-1], call) if parent and parent.chain else None
    if at is None or parent is None or len(parent.parts) != 2 or any(part.dead for part in parent.parts):
        at = _source(piece.chain[0], call)
        return at[0].text(at[1]) if at and isinstance(at[1], ast.BinOp) else ""
    tree, node = at
    is_second = parent.parts[1] is piece
    operand = None
    if isinstance(node, ast.BinOp):
        operand = node.right if is_second else node.left
    elif isinstance(node, ast.AugAssign) and is_second:
        operand = node.value
    statement = tree.statement(node)
    targets = [tree.text(target) for target in statement.targets] if isinstance(statement, ast.Assign) else []
    return tree.text(operand) if operand and tree.text(operand) not in targets else ""


def _weighted(text: str, op: Op, below: Op, call: Stack) -> str:
    """The product or quotient at `op`, with `text` in place of the sum that it weighs."""
    at = _source(op, call)
    if at is None or op.stack is None or below.stack is None:
        return ""
    tree, node = at
    if isinstance(node, ast.AugAssign):
        return f"{bracketed(text)} {'*' if isinstance(node.op, ast.Mult) else '/'} {bracketed(tree.text(node.value))}"
    sides = (node.left, node.right) if isinstance(node, ast.BinOp) else ()
    values = [side for side in sides if flows(below.stack, op.stack, side)]
    return tree.text(node, (values[0], bracketed(text))) if len(values) == 1 else ""
