"""Draws the flow graph. Nodes and arrows have the class `loss-N` for each column that they belong to."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from graphviz import Digraph

from autograd_probe.render.cells import MARKS
from autograd_probe.render.measures import number
from autograd_probe.render.palette import ALARM, FAINT, INK, PAPER, SHADE, loss_colours
from autograd_probe.render.picture.cards import card, look, numbers
from autograd_probe.render.picture.diagram import Arrow, Cuts, Diagram, End
from autograd_probe.render.picture.labels import badge, cell, label, table, text
from autograd_probe.render.picture.order import levels
from autograd_probe.render.picture.parts import Part
from autograd_probe.report_data import REACHING_STATES

WIDEST_BUNDLE = 3  # more losses than this share one arrow
# An optimizer with more boxes, or distant ones, is named in them, since its arrows would cross everything.
_MOST_LINKS = 3
_MOST_OPTIMIZERS = 8
_WIDEST_FAN = 4  # a box that more arrows enter is stretched, so that they arrive side by side
_MOST_NORMS = 12  # on one arrow
_NORMS_IN_A_ROW = 2
_LIT_STATES = REACHING_STATES | {"through", "unknown"}  # the gradient gets to the box, or may

_LOOKS = {
    "trained": {"style": "rounded,filled", "color": INK, "fillcolor": PAPER, "penwidth": "1.3"},
    "cleared": {"style": "rounded,filled,dashed", "color": INK, "fillcolor": PAPER, "penwidth": "1.3"},
    "frozen": {"style": "filled", "color": FAINT, "fillcolor": SHADE},
    "unreached": {"style": "rounded,filled,dotted", "color": FAINT, "fillcolor": PAPER, "penwidth": "1.3"},
    "unknown": {"style": "diagonals,filled", "color": INK, "fillcolor": PAPER},
    "freed": {"style": "filled", "color": ALARM, "fillcolor": PAPER, "peripheries": "2"},
}
_STROKES = {
    "flow": {},
    "cut": {"style": "dashed", "arrowhead": "tee", "arrowsize": "1.4"},
    "excluded": {"style": "dotted", "arrowhead": "odot"},
    "unknown": {"style": "dotted", "arrowhead": "odiamond"},
    "freed": {"arrowhead": "box"},
}


def draw_flow(graph: Digraph, diagram: Diagram, wide: bool) -> None:
    ids: dict[End, str] = {index: f"loss{index}" for index in range(len(diagram.columns))}
    ids |= {part: f"module{index}" for index, part in enumerate(diagram.parts)}
    with graph.subgraph(graph_attr={"rank": "same"}) as row:
        for index in range(len(diagram.columns)):
            _draw_loss(row, ids[index], index, diagram)

    linked, unlinked = optimizers(diagram)
    unlinked.discard(only_optimizer(diagram))
    for part in diagram.parts:
        graph.node(ids[part], label(card(part, diagram, unlinked)), **_box_style(part, diagram, wide))

    level = _levels(diagram)
    # A label lies to the right of its arrow, so cuts come first and their labels keep the other arrows off.
    for arrow in sorted(diagram.arrows, key=lambda arrow: arrow.kind == "flow"):
        if isinstance(arrow.source, Cuts):
            ids[arrow.source] = f"cuts{len(ids)}"
            _draw_cuts(graph, ids[arrow.source], ids[arrow.target], arrow.place, diagram.arrows[arrow])
            continue
        span = level[arrow.target] - level[arrow.source]
        _draw_arrow(graph, ids[arrow.source], ids[arrow.target], arrow, diagram, span)

    loose = _loose(diagram)
    if loose:  # without an invisible arrow, Graphviz would put them among the losses
        deepest = max((end for end in level if end not in loose), key=level.__getitem__)
        distance = "2" if linked else "1"
        for part in loose:
            graph.edge(ids[deepest], ids[part], style="invis", minlen=distance)

    for index, (name, boxes) in enumerate(linked.items()):
        applied = {ids[part]: part.columns_applied_by(name, len(diagram.columns)) for part in boxes}
        _draw_optimizer(graph, f"optimizer{index}", name, diagram.optimizer_types.get(name, ""), applied)


def is_wide(diagram: Diagram) -> bool:
    """Tell whether the graph reads better from left to right, with its many losses or heads one under the other."""
    sizes = Counter(_levels(diagram).values())
    return max(sizes.values(), default=0) > max(5, len(sizes))


def optimizers(diagram: Diagram) -> tuple[dict[str, list[Part]], set[str]]:
    """Return the optimizers that get a node, each with its boxes, and those that get none."""
    owned = defaultdict(list)
    for part in diagram.parts:
        for name in dict.fromkeys(name for routing in part.routings for name in routing.optimizers):
            owned[name].append(part)
    level = _levels(diagram)

    def lie_together(parts: list[Part]) -> bool:
        heights = [level[part] for part in parts]
        return len(parts) <= _MOST_LINKS and max(heights) - min(heights) <= 1

    linked = {name: parts for name, parts in owned.items() if lie_together(parts)}
    if len(linked) > _MOST_OPTIMIZERS:
        linked = {}
    return linked, set(owned) - set(linked)


def only_optimizer(diagram: Diagram) -> str:
    """Return the one optimizer there is, if it gets no node. It is then named once, in the legend."""
    linked, unlinked = optimizers(diagram)
    if linked or len(unlinked) != 1:
        return ""
    return unlinked.pop()


def _levels(diagram: Diagram) -> dict[End, int]:
    after: dict[End, list[End]] = defaultdict(list)
    for arrow in diagram.arrows:
        if not isinstance(arrow.source, Cuts):
            after[arrow.source].append(arrow.target)
    level = levels([*range(len(diagram.columns)), *diagram.parts], after, lambda *_: True)
    return level | dict.fromkeys(_loose(diagram), max(level.values(), default=0) + 1)


def _loose(diagram: Diagram) -> list[Part]:
    """Return the boxes that no arrow touches, such as a frozen stem."""
    touched = {end for arrow in diagram.arrows for end in (arrow.source, arrow.target)}
    return [part for part in diagram.parts if part not in touched]


def _draw_loss(graph: Digraph, node: str, index: int, diagram: Diagram) -> None:
    rows = [[badge(index), cell(text(diagram.columns[index].name, size=13, bold=True, columns=26))]]
    caption = diagram.captions[index]
    if caption:
        rows.append([cell(""), cell(text(caption, colour=FAINT, size=9, columns=40))])
    colour, _ = loss_colours(index)
    style = {"style": "rounded,filled", "color": colour, "fillcolor": PAPER, "penwidth": "2.5"}
    graph.node(node, label(table(rows)), **style | _classes("loss", [index]))


def _box_style(part: Part, diagram: Diagram, wide: bool) -> dict[str, str]:
    entering = [arrow for arrow in diagram.arrows if arrow.target is part]
    columns = {index for index in range(len(diagram.columns)) if part.states(index) & _LIT_STATES}
    for arrow in entering:
        if arrow.kind not in ("cut", "excluded"):
            columns.update(diagram.arrows[arrow])
    kind = look(part, diagram)
    style = _LOOKS[kind] | _classes(f"module {kind}", columns)
    senders = len({arrow.source for arrow in entering})
    if senders > _WIDEST_FAN and wide:
        style["height"] = f"{0.45 * senders:g}"
    elif senders > _WIDEST_FAN:
        style["width"] = f"{0.6 * senders:g}"
    return style


def _draw_cuts(graph: Digraph, node: str, target: str, place: str, columns: list[int]) -> None:
    losses = "losses" if len(columns) > 1 else "loss"
    lines = [text(f"{MARKS['cut']} cut, {place}", size=10, bold=True), text(f"{losses} {numbers(columns)}", size=10)]
    style = {"style": "rounded,dashed", "color": FAINT, "margin": "0.05,0.02"}
    graph.node(node, label(table([[cell(line)] for line in lines], spacing=0)), **style | _classes("cuts", columns))
    graph.edge(node, target, weight="4", **_stroke(columns, 1.5) | _STROKES["cut"] | _classes("cut", columns))


def _draw_arrow(graph: Digraph, source: str, target: str, arrow: Arrow, diagram: Diagram, span: int) -> None:
    """Draw one arrow for each loss that takes this way. `span` is the number of levels that it descends."""
    columns, norms = diagram.arrows[arrow], diagram.norms.get(arrow, {})
    remark = {"cut": f"cut, {arrow.place}", "excluded": "not in inputs="}.get(arrow.kind, "")
    for bundle in _bundles(columns):
        own_norms = {column: norms[column] for column in bundle if column in norms}
        lines = []
        if len(bundle) > 1:
            lines.append(text(f"losses {numbers(bundle)}", size=10))
        if own_norms:
            lines.append(_norms_table(own_norms))
        if remark and columns[-1] in bundle:  # once for all the parallel arrows
            lines.append(text(remark, size=10, bold=True))
        caption = _own_route(columns, passes_boxes=span != 1 or bool(remark))
        if lines:
            caption = label(table([[cell(line)] for line in lines], spacing=3))
        style = _stroke(bundle, 2.0) | _STROKES[arrow.kind] | _classes(arrow.kind, bundle)
        if span < 0:
            style["constraint"] = "false"
        graph.edge(source, target, caption, **style)


def _norms_table(norms: dict[int, float]) -> str:
    """Write each norm beside its loss's badge. Of too many, those that are not finite stay, and then the largest."""
    by_weight = sorted(norms, key=lambda column: -norms[column] if math.isfinite(norms[column]) else -math.inf)
    entries = []
    for column in sorted(by_weight[:_MOST_NORMS]):
        is_alarming = not math.isfinite(norms[column])
        written = text(number(norms[column]), colour=ALARM if is_alarming else INK, size=10, bold=is_alarming)
        entries.append(badge(column) + cell(written))
    rows = [entries[start : start + _NORMS_IN_A_ROW] for start in range(0, len(entries), _NORMS_IN_A_ROW)]
    if len(norms) > _MOST_NORMS:
        rest = text(f"and {len(norms) - _MOST_NORMS} more, none larger", colour=FAINT, size=9)
        rows.append([cell(rest, span=2 * _NORMS_IN_A_ROW)])
    return table(rows, spacing=1)


def _draw_optimizer(graph: Digraph, node: str, name: str, kind: str, applied: dict[str, list[int]]) -> None:
    """Draw an optimizer. `applied` has each of its boxes, with the columns whose gradient it applied there."""
    rows = [[cell(text(name, colour=PAPER, size=12, bold=True, columns=26), align="center")]]
    if kind:
        rows.append([cell(text(kind, colour=PAPER, size=9), align="center")])
    columns = {column for taken in applied.values() for column in taken}
    style = {"style": "rounded,filled", "color": INK, "fillcolor": INK}
    graph.node(node, label(table(rows, spacing=0)), **style | _classes("optimizer", columns))
    for source, taken in applied.items():
        caption = _own_route(taken, passes_boxes=len(applied) > 1)
        for bundle in _bundles(taken):
            graph.edge(source, node, caption, arrowhead="empty", **_stroke(bundle, 1.1) | _classes("step", bundle))
        if not taken:
            graph.edge(source, node, color=FAINT, style="dotted", dir="none", **_classes("owns", []))


def _bundles(columns: list[int]) -> list[list[int]]:
    """Group the columns by the arrow that is drawn for them: one each, or one for all if they are many."""
    if len(columns) > WIDEST_BUNDLE:
        return [columns]
    return [[column] for column in columns]


def _own_route(columns: list[int], passes_boxes: bool) -> str | None:
    """Graphviz routes parallel arrows as one and then spreads them over whatever is near, unless they have labels."""
    if passes_boxes and len(_bundles(columns)) > 1:
        return " "
    return None


def _stroke(bundle: list[int], width: float) -> dict[str, str]:
    if len(bundle) > 1:
        return {"color": FAINT, "penwidth": f"{2 * width:g}"}
    return {"color": loss_colours(bundle[0])[0], "penwidth": f"{width:g}"}


def _classes(kind: str, columns: Iterable[int]) -> dict[str, str]:
    return {"class": " ".join([kind, *(f"loss-{column}" for column in sorted(columns))])}
