"""Builds the way from a loss to the place where its backward failed. The error's picture is drawn from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from autograd_probe import events
from autograd_probe.analysis.sites import operation_site, site
from autograd_probe.analysis.wording import listed, loss_of, operation_name
from autograd_probe.report_data import PathNode, Site
from autograd_probe.words import counted

_LONGEST_WHOLE_ROUTE = 5


class Cause(NamedTuple):
    """The cause is the write or earlier backward that damaged the last operation on the way."""

    kind: str
    label: str
    detail: str
    site: Site | None


def cut_path(loss: str, raised: Site | None, cause: str, hidden: str, cut: Site | None) -> list[PathNode]:
    """Return the way for a loss that has no graph: it leads straight to the cut."""
    return [
        PathNode(0, "loss", loss, site=raised, next=[1]),
        PathNode(1, "cut", cause, f"hides {hidden}", cut),
    ]


def guilty_terms(backward: events.Backward, terms: Sequence[events.Term]) -> list[events.Term]:
    """Return the terms that lead to the failure, if that singles them out among those of a summed loss."""
    finest = [term for root in backward.flow.roots for term in root.family() if not term.parts]
    if len(terms) < len(finest):
        return list(terms)
    return []


def path(
    backward: events.Backward,
    route: Sequence[events.Operation],
    kind: str,
    detail: str,
    cause: Cause | None,
    link: events.Operation | None = None,
    terms: Sequence[events.Term] = (),
) -> list[PathNode]:
    """Return the way along `route`, whose last operation failed and gets `kind` and `detail`.

    `link` is the operation that joins the new graph to an old one. `terms` are the guilty ones. Of a long route,
    only those and the ends are shown.
    """
    if not route:
        return []
    last = len(route) - 1
    links = [index for index, operation in enumerate(route) if link and operation.serial == link.serial]
    term_at = _place_of_term(route, terms)
    shown = list(range(len(route)))
    if len(route) > _LONGEST_WHOLE_ROUTE:
        shown = sorted({min(term_at, default=0), last - 1, last, *links})

    nodes = [PathNode(0, "loss", loss_of(backward), site=site(backward.stack, "raised"))]
    previous = -1
    for index in shown:
        skipped = index - previous - 1
        if skipped:
            nodes.append(PathNode(len(nodes), "skipped", counted(skipped, "operation")))
        if index in term_at:
            nodes.append(_term_node(len(nodes), term_at[index], terms))
            if index != last and index not in links:  # the term stands for the operation that made it
                previous = index
                continue
        operation = route[index]
        node = PathNode(len(nodes), "operation", operation_name(operation.name), site=operation_site(operation, "", ""))
        if index == last:
            node.kind, node.detail = kind, detail
        elif index in links:
            node.detail = "hangs on the old graph"
        nodes.append(node)
        previous = index
    for node in nodes[:-1]:
        node.next = [node.id + 1]
    if cause:
        nodes.append(PathNode(len(nodes), *cause, next=[nodes[-1].id]))
    return nodes


def _place_of_term(route: Sequence[events.Operation], terms: Sequence[events.Term]) -> dict[int, events.Term]:
    """Return the term that the route takes, under the index of the operation that made it."""
    for index, operation in enumerate(route):
        for term in terms:
            if term.stack is operation.stack:
                return {index: term}
    return {0: terms[0]} if len(terms) == 1 else {}


def _term_node(number: int, term: events.Term, terms: Sequence[events.Term]) -> PathNode:
    others = [other.name for other in terms if other is not term]
    detail = "the term that leads there"
    if others:
        detail = f"a term that leads there, like {listed(others)}"
    return PathNode(number, "loss", term.name, detail, site(term.stack, "loss"))
