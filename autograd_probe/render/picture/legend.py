"""Explains the marks that a flow graph uses, and no others."""

from autograd_probe.render.palette import ALARM, FAINT, INK, SHADE
from autograd_probe.render.picture.cards import look
from autograd_probe.render.picture.diagram import Diagram
from autograd_probe.render.picture.flow import WIDEST_BUNDLE, optimizers
from autograd_probe.render.picture.labels import cell, table, text

_ARROWS = {
    "flow": ("──▶\ufe0e", "gradient, in its loss's colour"),
    "bundle": ("━━▶\ufe0e", "gradient of several losses"),
    "cut": ("╌╌┤", "cut: no gradient comes back"),
    "excluded": ("┈┈○", "left out by backward(inputs=…)"),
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
    used = {arrow.kind for arrow in diagram.arrows}
    used |= {"bundle" for columns in diagram.arrows.values() if len(columns) > WIDEST_BUNDLE}
    for name, parts in optimizers(diagram)[0].items():
        for part in parts:
            outcomes = {(o.state, o.by) for f in part.fortunes for entry in f.cells for o, _ in entry.outcomes}
            used.add("step" if ("applied", name) in outcomes else "owns")
    looks = {look(part, diagram) for part in diagram.parts}

    entries = [(cell(text(mark, size=9)), meaning) for kind, (mark, meaning) in _ARROWS.items() if kind in used]
    entries += [
        (cell("", extra=f'{box} width="22"'), meaning) for kind, (box, meaning) in _BOXES.items() if kind in looks
    ]
    cells = [part for sample, meaning in entries for part in (sample, cell(text(meaning, colour=FAINT, size=9)))]
    rows = [cells[start : start + 4] for start in range(0, len(cells), 4)]
    rows += [[cell(text(remark, size=10, bold=True, columns=64), span=4)] for remark in diagram.remarks]
    return table([[cell("", span=4, extra='height="6"')], *rows], spacing=4)
