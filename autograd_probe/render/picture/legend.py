"""Explains the marks that a flow graph uses, and no others."""

from autograd_probe.render.palette import ALARM, FAINT, INK, SHADE
from autograd_probe.render.picture.cards import look
from autograd_probe.render.picture.diagram import Diagram
from autograd_probe.render.picture.flow import WIDEST_BUNDLE, only_optimizer, optimizers
from autograd_probe.render.picture.labels import cell, table, text

_ARROWS = {
    "flow": ("──▶\ufe0e", "gradient, in its loss's colour"),
    "bundle": ("━━▶\ufe0e", "gradient of several losses"),
    "cut": ("╌╌┤", "cut: no gradient comes back"),
    "excluded": ("┈┈○", "left out by backward(inputs=…)"),
    "unknown": ("┈┈◇", "not followed: gradient may come"),
    "freed": ("──■", "backward failed here"),
    "step": ("──▷", "applied by the optimizer"),
    "owns": ("┈┈┈", "owned, but nothing applied"),
}
_BOXES = {
    "cleared": (f'border="1" style="dashed" color="{INK}"', "cleared or skipped"),
    "frozen": (f'border="1" color="{FAINT}" bgcolor="{SHADE}"', "frozen"),
    "unreached": (f'border="1" style="dotted" color="{FAINT}"', "gets no gradient"),
    "freed": (f'border="3" color="{ALARM}"', "graph already freed"),
}


def legend(diagram: Diagram) -> str:
    arrows = _arrow_kinds(diagram)
    looks = {look(part, diagram) for part in diagram.parts}
    cells = []
    for kind, (mark, meaning) in _ARROWS.items():
        if kind in arrows:
            cells += [cell(text(mark, size=9)), _explanation(meaning)]
    for kind, (border, meaning) in _BOXES.items():
        if kind in looks:
            cells += [cell("", extra=f'{border} width="22"'), _explanation(meaning)]
    if diagram.norms:
        cells += [cell(text("0.12", size=9)), _explanation("its norm on the parameters of the box ahead")]
    rows = [cells[start : start + 4] for start in range(0, len(cells), 4)]  # two entries to a row
    facts = list(diagram.facts)
    if only_optimizer(diagram):
        facts.insert(0, f"Stepped by {only_optimizer(diagram)}.")
    rows += [[cell(text(fact, size=10, columns=64), span=4)] for fact in facts]
    rows += [[cell(text(remark, size=10, bold=True, columns=64), span=4)] for remark in diagram.remarks]
    gap = [cell("", span=4, extra='height="6"')]
    return table([gap, *rows], spacing=4)


def _arrow_kinds(diagram: Diagram) -> set[str]:
    kinds = {arrow.kind for arrow in diagram.arrows}
    if any(len(columns) > WIDEST_BUNDLE for arrow, columns in diagram.arrows.items() if arrow.kind != "cut"):
        kinds.add("bundle")
    linked, _ = optimizers(diagram)
    for name, parts in linked.items():
        for part in parts:
            kinds.add("step" if part.columns_applied_by(name) else "owns")
    return kinds


def _explanation(meaning: str) -> str:
    return cell(text(meaning, colour=FAINT, size=9, columns=48))
