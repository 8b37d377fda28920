"""Finds the node at which a backward failed, and what had spoiled or freed its saved tensors."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture import internals
from autograd_probe.capture.forward.writes import spoiler
from autograd_probe.capture.naming import variables
from autograd_probe.capture.records import OP, Kept, Mark, Op, Stored
from autograd_probe.capture.tensors import shape_of
from autograd_probe.source.lines import Origin

if TYPE_CHECKING:
    from autograd_probe.capture.backward.runs import Run
    from autograd_probe.capture.recorder import Recorder

_SPOILED = re.compile(r"\[\S+ \[([\d, ]*)\]\].*? is at version (\d+); expected version (\d+)", re.S)
_VIEWS = frozenset("T Transpose Permute View Expand Squeeze Unsqueeze Select Slice Alias ReshapeAlias Split".split())
# Which argument a slot holds
_POSITIONS = {
    **dict.fromkeys(("self", "input"), 0),
    **dict.fromkeys(("other", "weight", "mat2", "vec", "tensor", "exponent", "tensor1", "weight0"), 1),
    **dict.fromkeys(("bias", "tensor2", "weight1"), 2),
}
_POSITIONS_AFTER_BIAS = {"mat1": 1, "mat2": 2, "mat": 1, "vec": 2, "batch1": 1, "batch2": 2}


class BrokenGraph:
    def __init__(self, recorder: Recorder, run: Run) -> None:
        assert run.graph and run.plan and run.mark
        self.recorder, self.run, self.graph, self.plan, self.mark = recorder, run, run.graph, run.plan, run.mark
        nodes = self.graph.nodes
        self.in_turn = sorted(self.plan.runs, key=lambda number: -internals.sequence_number(nodes[number]))

    def _errors(self, number: int) -> dict[str, str]:
        """What each slot raises. Unpacking under hooks would run them, and torch checks nothing there."""
        node, op, found = self.graph.nodes[number], self.graph.ops[number], {}
        for slot in internals.saved_slots(node) if op is None or op.region is None else ():
            if not any(map(internals.is_hooked, internals.raw_saved(node, slot))):
                try:
                    internals.unpack(node, slot)
                except RuntimeError as error:
                    found[slot] = str(error)
        return found

    def spoiled(self, message: str) -> events.Spoiled | None:
        parsed = _SPOILED.search(message)
        if parsed is None:
            return None
        shape, now, version = tuple(map(int, re.findall(r"\d+", parsed[1]))), int(parsed[2]), int(parsed[3])
        errors = {number: self._errors(number) for number in self.in_turn}
        broken = [n for n, found in errors.items() if any(_SPOILED.search(text) for text in found.values())]
        slots = [(n, slot) for n in broken for slot, text in errors[n].items() if parsed[0] in text]
        number, slot, stored, operation, serial = None, "", None, None, 0
        if slots:
            number, slot = slots[0]
            stored = self._storage_in(number, slot, message, shape, now)
            op = self.graph.ops[number]
            operation, serial = op.described() if op else None, op.serial if op else 0
        elif hidden := self._hidden(shape, version):
            number, stored, operation = hidden
            serial = operation.serial
            broken.append(number)
        saved = self.recorder.saved.described(operation, stored, shape, version)
        saved.slot, saved.node = slot, "" if number is None else self.graph.name_of(number)
        self.recorder.saved.add_name(saved, stored)
        write = spoiler(stored, version, serial) if stored else None
        path = [] if number is None else self.graph.path_to(number)
        unsafe = set(self.graph.below(*broken))
        leaves = zip(self.graph.accumulators, self.run.leaves, self.plan.groups, strict=True)
        return events.Spoiled(
            self.run.stack,
            self.mark.event,
            saved,
            now,
            write,
            dropped=write is None and stored is not None and stored.dropped > serial,
            terms=[] if number is None else self.plan.terms_in(self.plan.masks[number]),
            route=self._route(path),
            models=list({op.module.root: None for n in path if (op := self.graph.ops[n]) and op.module}),
            safe=[leaf.record for n, leaf, arrives in leaves if broken and arrives and n not in unsafe and leaf.record],
            reuse=self._reuse(path, freed=False),
        )

    def _storage_in(self, number: int, slot: str, message: str, shape: tuple[int, ...], now: int) -> Stored | None:
        for raw in internals.raw_saved(self.graph.nodes[number], slot):
            tensor = internals.spoiled_tensor(raw, message, now)
            if tensor is not None and (tensor.is_nested or shape_of(tensor) == shape):
                return self.recorder.tensors.stored(tensor)
        return None

    def _hidden(self, shape: tuple[int, ...], version: int) -> tuple[int, Stored, events.Operation] | None:
        """The node of a write to a view shows no slots, and a checkpoint's inputs have no node."""
        for number in self.in_turn:
            if (op := self.graph.ops[number]) is None or (operation := op.described()) is None:
                continue
            saves: list[tuple[Kept, events.Operation]] = []
            region = op.region
            if region is None and self.graph.name_of(number) == "CopySlices":
                saves += [(kept, operation) for kept in op.kept]
            while region is not None:
                entered = events.Operation(region.stack, "checkpoint", region.module, region.serial)
                saves += [(kept, entered) for kept in region.inputs]
                region = region.outer
            for kept, saver in saves:
                if kept.version == version and spoiler(kept.storage, version, saver.serial):
                    if kept.shape == shape or len(saves) == 1:
                        return number, kept.storage, saver
        return None

    def freed(self) -> events.Freed:
        graph = self.graph
        earlier = [n for n in self.in_turn if self._earlier(n, freed=True)]
        errors = {number: self._errors(number) for number in earlier}
        opaque = [n for n in earlier if graph.name_of(n) == "CopySlices" or ((op := graph.ops[n]) and op.region)]
        gone = [n for n in earlier if errors[n]] or opaque
        if not gone:
            return events.Freed(self.run.stack, self.mark.event, None, None, [], [], [], None)
        path, op = graph.path_to(gone[0]), graph.ops[gone[0]]
        mask = 0
        for number in gone:
            mask |= self.plan.masks[number]
        records = {leaf.record: None for n in gone if (user := graph.ops[n]) for leaf in user.leaves}
        return events.Freed(
            self.run.stack,
            self.mark.event,
            op.described() if op else None,
            self._reuse(path, freed=True),
            self.plan.terms_in(mask),
            self._route(path),
            [record for record in records if record and not record.is_input],
            next((found for number in gone if (found := self._next_error(number, list(errors[number])))), None),
        )

    def _next_error(self, number: int, slots: list[str]) -> tuple[events.Saved, events.Write] | None:
        """The slots are empty now, but their names say which arguments they held."""
        graph, op = self.graph, self.graph.ops[number]
        if op is None or op.stack is None:
            return None
        edges = [graph.index.get(node) for node, _ in graph.nodes[number].next_functions]
        leaves = dict(zip(graph.accumulators, self.run.leaves, strict=True))
        table = _POSITIONS_AFTER_BIAS if graph.name_of(number) in ("Addmm", "Addmv", "Baddbmm") else _POSITIONS
        for position in (table[slot] for slot in slots if table.get(slot, len(edges)) < len(edges)):
            child = edges[position]
            while child is not None and graph.name_of(child) in _VIEWS:
                child = graph.children[child][0]
            stored = leaves[child].storage if child in leaves else None
            for write in stored.writes or () if stored else ():
                if write.serial > op.serial and write.address is None:
                    return self.recorder.saved.described(op.described(), stored, (), write.before), write
        return None

    def _route(self, path: list[int]) -> list[events.Operation]:
        ops = dict.fromkeys(self.graph.ops[number] for number in path)
        return [operation for op in ops if op and (operation := op.described())]

    def _earlier(self, number: int, freed: bool) -> Mark | None:
        """The mark of an earlier backward that freed the node, or retained it."""
        op = self.graph.ops[number]
        mark = None if op is None else op.freed if freed else op.retained
        return None if mark is self.mark else mark

    def _reuse(self, path: list[int], freed: bool) -> events.Reuse | None:
        graph = self.graph
        for position, number in enumerate(path):
            mark = self._earlier(number, freed)
            if mark is None:
                continue
            link, maker = graph.ops[path[position - 1]] if position else None, graph.ops[number]
            above = [graph.ops[n] for n in self.plan.runs if not self._earlier(n, freed)]
            below = set(graph.below(number))
            leaves = zip(graph.accumulators, self.run.leaves, strict=True)
            return events.Reuse(
                mark.event,
                link.described() if link else None,
                maker.described() if maker else None,
                mark.first_use.get((maker.stack, maker.module)) if maker else None,
                _names_of_result(maker),
                several=maker is not None and maker.name == "lstm",
                recurs=maker is not None
                and any(
                    op and op is not maker and op.stack is maker.stack and op.module is maker.module for op in above
                ),
                below=[leaf.record for n, leaf in leaves if n in below and leaf.record],
            )
        return None


def _names_of_result(op: Op | None) -> list[str]:
    def is_result(value: object) -> bool:
        if op is None or not issubclass(type(value), Tensor) or not isinstance(value, Tensor):
            return False
        return (
            value.requires_grad
            and internals.made_by(value) is not None
            and internals.made_by(value).metadata.get(OP) is op
        )

    local = [
        name
        for frame in variables.frames((Origin.USER,))
        for name, v in variables.of_frame(frame).items()
        if is_result(v)
    ]
    return list(dict.fromkeys([*local, *(v.name for v in variables.search(Origin.USER) if is_result(v.value))]))
