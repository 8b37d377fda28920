"""Finds the node at which a backward failed, and what had spoiled or freed its saved tensors.

Torch's error doesn't say which node raised it. So the saved tensors of each node are unpacked again, in the order in
which the engine runs the nodes, to see which raise. A slot is the name under which a node saves a tensor, such as
`self` or `result`. A saved tensor is spoiled if it was changed in place after it was saved.
"""

from __future__ import annotations

from collections.abc import Iterator

from autograd_probe import events
from autograd_probe.capture.checks.compiled_saves import leaves_saved_inside, saver_inside
from autograd_probe.capture.checks.reused_graph import ReusedGraph
from autograd_probe.capture.internals import derivatives, nodes
from autograd_probe.capture.internals.errors import Modification, TorchError, modification_in
from autograd_probe.capture.internals.tensors import safe_version_of
from autograd_probe.capture.naming.names import Names
from autograd_probe.capture.naming.saved_tensors import describe_saved, name_saved
from autograd_probe.capture.state.arguments import shape_of
from autograd_probe.capture.state.op import Op, SavedTensor
from autograd_probe.capture.state.provenance import Leaf, StorageRecord
from autograd_probe.capture.state.running import RunningBackward
from autograd_probe.capture.tracking.writes import write_past
from autograd_probe.source.lines import Stack


class BrokenGraph:
    """The graph of a backward that has just raised. Nodes are given by their numbers in the `Graph`."""

    def __init__(self, backward: RunningBackward, names: Names) -> None:
        self.backward = backward
        self.names = names
        self.graph = backward.graph
        self.plan = backward.plan
        self.mark = backward.mark
        # The engine runs the newest node first.
        self._in_turn = sorted(self.plan.executed, key=lambda number: -nodes.sequence_number(self.graph.nodes[number]))

    def spoiled(self, message: str) -> events.Spoiled | None:
        """Explain torch's error that a variable "has been modified by an inplace operation"."""
        modification = modification_in(message)
        if modification is None:
            return None
        complaint, shape, version_now, version_saved = modification

        broken, number, slot = self._spoiled_slots(complaint)
        storage = operation = None
        if number is not None:
            storage = self._storage_in(number, slot, message, shape, version_now)
            operation = _described(self.graph.ops[number])
        else:
            hidden = self._spoiled_without_slot(shape, version_saved)
            if hidden is not None:
                number, storage, operation = hidden
                broken.append(number)
        return self._spoiled(modification, broken, number, slot, storage, operation)

    def spoiled_view(self, message: str) -> events.Spoiled | None:
        """For a saved view from `chunk` or `unbind`, torch words that error differently, and gives no versions."""
        broken, number, slot = self._spoiled_slots(message)
        operation = None if number is None else _described(self.graph.ops[number])
        if number is None or operation is None:
            return None
        for raw in nodes.raw_saved(self.graph.nodes[number], slot):
            tensor = nodes.modified_tensor(raw, message)
            storage = None if tensor is None else self.names.tensors.storage_of_values(tensor)
            if tensor is None or storage is None:
                continue
            for write in storage.writes or ():
                if write.tracked and write.serial > operation.serial:
                    modification = Modification(message, shape_of(tensor), safe_version_of(tensor), write.before)
                    return self._spoiled(modification, broken, number, slot, storage, operation)
        return None

    def _spoiled(
        self,
        modification: Modification,
        broken: list[int],
        number: int | None,
        slot: str,
        storage: StorageRecord | None,
        operation: events.Operation | None,
    ) -> events.Spoiled:
        _, shape, version_now, version_saved = modification
        serial = operation.serial if operation else 0
        node_name, path, terms = "", [], []
        if number is not None:
            node_name = self.graph.name_of(number)
            path = self.graph.path_to(number)
            terms = self.plan.terms_in(self.plan.masks[number])
        route = self._route(path)
        if number is not None and storage is not None and node_name == derivatives.COMPILED_REGION:
            saver = saver_inside(self.graph, number, storage, self.names.tensors)
            if saver is not None:
                operation = route[-1] = saver.operation
                slot = "result" if saver.is_result else ""
                node_name = "" if saver.is_needed_uncompiled else node_name
        saved = describe_saved(operation, storage, shape, version_saved)
        saved.slot, saved.node = slot, node_name
        name_saved(saved, storage, self.names)
        write = write_past(storage, version_saved, serial) if storage else None
        if write is not None:
            saved.alike = self._results_changed_by(write, broken)
        return events.Spoiled(
            self.backward.stack,
            self.mark.event,
            saved,
            version_now,
            write,
            dropped=write is None and storage is not None and storage.latest_dropped_write > serial,
            terms=terms,
            route=route,
            models=list(dict.fromkeys(op.module.root for op in self._ops_of(path) if op.module)),
            safe=self._safe_parameters(broken),
            reuse=ReusedGraph(self.backward, freed=False).describe(path),
            forward=self._forward(),
        )

    def _results_changed_by(self, write: events.Write, broken: list[int]) -> list[Stack]:
        """Return the lines of the operations whose saved results were spoiled on the write's line."""
        stacks: dict[Stack, None] = {}
        for number in broken:
            op = self.graph.ops[number]
            message = self._errors(number).get("result", "")
            modification = modification_in(message)
            if op is None or op.stack is None or modification is None:
                continue
            _, shape, version_now, version_saved = modification
            storage = self._storage_in(number, "result", message, shape, version_now)
            other = write_past(storage, version_saved, op.serial) if storage else None
            if other is not None and other.stack is write.stack:
                stacks[op.stack] = None
        return list(stacks)

    def _errors(self, number: int) -> dict[str, str]:
        """Unpack each of a node's slots, and return the messages of those that raise.

        Slots under saved-tensor hooks are left alone: unpacking would run the hooks, and torch checks nothing there.
        """
        node, op = self.graph.nodes[number], self.graph.ops[number]
        if op is not None and op.saves.region is not None:
            return {}
        errors = {}
        for slot in nodes.saved_slots(node):
            if any(map(nodes.is_hooked, nodes.raw_saved(node, slot))):
                continue
            try:
                nodes.unpack(node, slot)
            except RuntimeError as error:
                errors[slot] = str(error)
        return errors

    def _spoiled_slots(self, complaint: str) -> tuple[list[int], int | None, str]:
        """Return all nodes that have a spoiled slot, then the first node and slot whose error has this complaint."""
        errors = {number: self._errors(number) for number in self._in_turn}
        broken = [number for number in errors if any(map(_is_about_a_write, errors[number].values()))]
        for number in broken:
            for slot, message in errors[number].items():
                if complaint in message:
                    return broken, number, slot
        return broken, None, ""

    def _storage_in(
        self, number: int, slot: str, message: str, shape: tuple[int, ...], version: int
    ) -> StorageRecord | None:
        """Return the storage of the tensor that the message describes. A slot may hold a list of tensors."""
        for raw in nodes.raw_saved(self.graph.nodes[number], slot):
            tensor = nodes.modified_tensor(raw, message, version)
            if tensor is not None and (tensor.is_nested or shape_of(tensor) == shape):
                return self.names.tensors.storage_of_values(tensor)
        return None

    def _spoiled_without_slot(
        self, shape: tuple[int, ...], version: int
    ) -> tuple[int, StorageRecord, events.Operation] | None:
        """Find the spoiled tensor among those that no slot shows. Return its node, its storage and what saved it."""
        for number in self._in_turn:
            saves = self._saves_without_slot(number)
            for saved, saver in saves:
                if saved.version == version and write_past(saved.storage, version, saver.serial):
                    if saved.shape == shape or len(saves) == 1:
                        return number, saved.storage, saver
        return None

    def _saves_without_slot(self, number: int) -> list[tuple[SavedTensor, events.Operation]]:
        """Return what the forward recorded for a node that needs more than its slots show.

        The node of a write to a view shows no slots, and the inputs of a checkpoint are saved on no node.
        """
        op = self.graph.ops[number]
        operation = _described(op)
        if op is None or operation is None:
            return []
        region = op.saves.region
        if region is None and self.graph.name_of(number) == derivatives.WRITE_TO_VIEW:
            return [(saved, operation) for saved in op.saves.tensors]
        saves = []
        while region is not None:
            entered = events.Operation(region.stack, "checkpoint", region.module, region.serial)
            saves += [(saved, entered) for saved in region.inputs]
            region = region.outer
        return saves

    def _safe_parameters(self, broken: list[int]) -> list[events.Parameter]:
        """Return the parameters whose gradient passes none of the broken nodes. If none is known, none is safe."""
        if not broken:
            return []
        unsafe = set(self.graph.below(*broken))
        leaves = zip(self.graph.accumulators, self.backward.leaves, self.plan.groups, strict=True)
        return [leaf.record for number, leaf, shares in leaves if shares and number not in unsafe and leaf.record]

    def freed(self) -> events.Freed:
        """Explain torch's error about "trying to backward through the graph a second time"."""
        graph = self.graph
        reused = ReusedGraph(self.backward, freed=True)
        run_before = [number for number in self._in_turn if reused.earlier_mark(number)]
        errors = {number: self._errors(number) for number in run_before}
        emptied = [number for number in run_before if errors[number]]
        if not emptied:
            emptied = [number for number in run_before if self._hides_its_slots(number)]
        if not emptied:
            return events.Freed(self.backward.stack, self.mark.event, None, None, [], [], [], None)
        path = graph.path_to(emptied[0])
        terms = 0
        for number in emptied:
            terms |= self.plan.masks[number]
        records = dict.fromkeys(leaf.record for op in self._ops_of(emptied) for leaf in op.leaves)
        next_errors = (self._next_error(number, list(errors[number])) for number in emptied)
        return events.Freed(
            self.backward.stack,
            self.mark.event,
            _described(graph.ops[emptied[0]]),
            reused.describe(path),
            self.plan.terms_in(terms),
            self._route(path),
            [record for record in records if record and not record.is_input],
            next(filter(None, next_errors), None),
            self._forward(),
        )

    def _hides_its_slots(self, number: int) -> bool:
        """Tell whether `_errors` can't see what the node saved."""
        op = self.graph.ops[number]
        return self.graph.name_of(number) == derivatives.WRITE_TO_VIEW or (
            op is not None and op.saves.region is not None
        )

    def _next_error(self, number: int, slots: list[str]) -> tuple[events.Saved, events.Write] | None:
        """Find a write, such as an optimizer's step, that would make the node fail even with `retain_graph=True`."""
        op = self.graph.ops[number]
        if op is None or op.stack is None:
            return None
        if op.is_compiled:
            saves = leaves_saved_inside(self.graph, number, self.names.tensors)
        else:
            saves = [(leaf, op.described()) for leaf in self._leaves_in_slots(number, slots)]
        for leaf, operation in saves:
            writes = leaf.storage.writes if leaf.storage else None
            for write in writes or ():
                if write.serial > op.serial and write.address is None:
                    return describe_saved(operation, leaf.storage, (), write.before), write
        return None

    def _leaves_in_slots(self, number: int, slots: list[str]) -> Iterator[Leaf]:
        """The slots are empty now, but their names say which arguments they held."""
        graph = self.graph
        arguments = [graph.index.get(node) for node, _ in graph.nodes[number].next_functions]
        leaves = dict(zip(graph.accumulators, self.backward.leaves, strict=True))
        for slot in slots:
            position = derivatives.argument_position(graph.name_of(number), slot)
            if position is None or position >= len(arguments):
                continue
            child = arguments[position]
            while child is not None and graph.name_of(child) in derivatives.VIEWS:
                child = graph.children[child][0]
            if child in leaves:
                yield leaves[child]

    def _ops_of(self, numbers: list[int]) -> list[Op]:
        """Return the operations that made these nodes, each once."""
        ops = dict.fromkeys(self.graph.ops[number] for number in numbers)
        return [op for op in ops if op is not None]

    def _route(self, path: list[int]) -> list[events.Operation]:
        """Describe the operations along a path, as far as their lines are known."""
        operations = [op.described() for op in self._ops_of(path)]
        return [operation for operation in operations if operation]

    def _forward(self) -> list[events.Operation]:
        """Describe all the operations that the backward runs through, in the order of the forward."""
        return self._route(sorted(self.plan.executed, key=self.graph.serial_of))


def _is_about_a_write(message: str) -> bool:
    return modification_in(message) is not None or TorchError.BASE_MODIFIED.value in message


def _described(op: Op | None) -> events.Operation | None:
    return op.described() if op else None
