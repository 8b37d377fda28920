import importlib.util
import random
import re
import shutil
from xml.etree import ElementTree

import networkx
import pytest
from sample_reports import (
    AWKWARD,
    TASKS,
    add_layers,
    deep_model,
    every_look,
    fate,
    many_losses,
    named_everywhere,
    spoiled,
    term,
    three_heads,
)

from autograd_probe.render import layout, picture, render
from autograd_probe.render.picture.diagram import flow_diagram
from autograd_probe.render.strings import clean
from autograd_probe.render.table import flow_table
from autograd_probe.report import Edge, Finding, Report

SVG = "{http://www.w3.org/2000/svg}"


def drawn(report, **options):
    return ElementTree.fromstring(render(report, ".svg", **options))


def words(element):
    return [(text.text or "").replace("\xa0", " ").strip() for text in element.iter(f"{SVG}text")]


def shapes(svg, *classes):
    return [group for group in svg.iter(f"{SVG}g") if set(classes) <= set(group.get("class", "").split())]


def diagram_of(report, depth=None):
    return flow_diagram(report, flow_table(report, depth=depth), depth, picture.MOST_MODULES)


def arrows(report):
    diagram = diagram_of(report)

    def name(end):
        return diagram.columns[end].name if isinstance(end, int) else end.branches[0].name

    return {(name(a.source), name(a.target), a.kind): columns for a, columns in diagram.arrows.items()}


@pytest.mark.parametrize("sample", [spoiled, every_look])
def test_snapshot(sample, matches_snapshot):
    matches_snapshot(f"{sample.__name__}.dot", render(sample(), ".dot").decode())


def test_each_loss_is_followed_to_its_optimizers_and_its_cut_has_a_line():
    svg = drawn(three_heads())
    assert [words(node)[0] for node in shapes(svg, "optimizer", "loss-2")] == ["opt_encoder", "opt_decoder"]
    assert [words(edge) for edge in shapes(svg, "edge", "cut", "loss-0")] == [["cut, line 27"]]
    colours = [{e.find(f"{SVG}path").get("stroke") for e in shapes(svg, "edge", f"loss-{i}")} for i in range(3)]
    assert [len(own) for own in colours] == [1, 1, 1]
    assert len(set.union(*colours)) == 3


def test_each_look_differs_without_colour_and_only_those_used_are_in_the_legend():
    svg = drawn(every_look())
    outlines = set()
    for look in ("trained", "cleared", "frozen", "unreached", "freed"):
        node = shapes(svg, "module", look)[0]
        frames = [shape for shape in node if shape.get("stroke") not in (None, "none", "transparent")]
        outlines.add(tuple((frame.tag, frame.get("stroke-dasharray")) for frame in frames))
    assert len(outlines) == 5
    assert "graph already freed" in words(svg)
    assert "graph already freed" not in words(drawn(three_heads()))


def test_an_odd_layer_is_drawn_between_its_neighbours():
    svg = drawn(deep_model(odd=[47]))
    titles = [words(node)[0] for node in shapes(svg, "module")]
    assert {"model.layers.{0-46}", "model.layers.47", "model.layers.{48-95}"} <= set(titles)
    assert len(shapes(svg, "node")) == 6
    assert networkx.is_directed_acyclic_graph(networkx.DiGraph([key[:2] for key in arrows(deep_model(odd=[47]))]))


def test_blocks_with_adapters_stay_whole():
    boxes = [words(node) for node in shapes(drawn(deep_model(trained="qkv")), "module", "trained")]
    assert len(boxes) == 1
    assert {"model.layers.*", "attn.qkv", "attn.out, mlp"} <= set(boxes[0])


def test_one_loss_alone_and_a_deeper_level():
    assert [words(node)[1] for node in shapes(drawn(three_heads(), loss="rebuild_loss"), "loss")] == ["rebuild_loss"]
    assert len(diagram_of(deep_model(layers=6)).parts) == 1
    assert len(diagram_of(deep_model(layers=6), depth=3).parts) == 6 + 2


def test_gradient_stops_where_no_input_lies_ahead():
    assert arrows(every_look())["head", "probe", "excluded"] == [0]


def test_only_the_loss_that_failed_ends_at_the_freed_graph():
    report = three_heads()
    report.edges[0].freed = True
    report.findings = [Finding("graph-freed", "error", "", losses=["confusion_loss"])]
    assert [key for key in arrows(report) if key[2] == "freed"] == [("confusion_loss", "classifier", "freed")]


def test_many_losses_run_sideways_and_share_an_arrow():
    report = many_losses(TASKS)
    add_layers(report, ["stem"], optimizer="")
    report.edges.append(Edge("net.trunk", "stem", TASKS))
    source = render(report, ".dot").decode()
    assert "rankdir=LR" in source
    assert source.count("losses 1–20") == 1


def test_an_error_is_drawn_with_its_versions_and_its_write():
    shown = words(drawn(spoiled()))
    assert {"saved decoder.weight [4, 4] at version 1", "opt_decoder.step()", "to version 2"} <= set(shown)


def test_an_error_with_no_way_through_a_graph_is_drawn_from_its_lines():
    finding = spoiled().findings[0]
    finding.path = []
    svg = drawn(Report([finding]))
    assert [words(node)[0] for node in shapes(svg, "node")] == ["saved", "write", "raised"]
    assert "error[inplace-modified]" in words(svg)


def tangle(modules, losses):
    """Separate modules that all fare differently, joined at random."""
    generator, report = random.Random(0), Report()
    names = ["".join(generator.choices("abcdefgh", k=8)) for _ in range(modules)]
    add_layers(report, names)
    for loss in (name + "_loss" for name in names[:losses]):
        report.losses.append(term(loss, fate("applied", generator.sample(names, modules // 2), "opt"), root=True))
        report.edges += [Edge(generator.choice(["", *names]), generator.choice(names), [loss]) for _ in names]
    return report


@pytest.mark.parametrize("report", [deep_model(odd=range(0, 96, 2)), tangle(400, 40)], ids=["stripes", "tangle"])
def test_too_large_a_graph_is_folded_further_and_says_so(report):
    svg = drawn(report)
    assert len(shapes(svg, "module")) <= picture.MOST_MODULES
    assert "folded further" in " ".join(words(svg))


def test_a_layout_that_fails_is_tried_again_with_fewer_boxes(monkeypatch):
    def only_small(source, kind):
        if len(re.findall(r"^\s*module\d+ \[", source, re.MULTILINE)) > picture.FEWEST_MODULES:
            raise layout.LayoutError("too slow")
        return layout.lay_out(source, kind)

    monkeypatch.setattr(picture, "lay_out", only_small)
    assert "folded further" in " ".join(words(drawn(many_losses(TASKS))))


def test_a_layout_that_never_ends_is_given_up(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    monkeypatch.setattr(layout, "_WITH_PYGRAPHVIZ", "import time; time.sleep(600)")
    monkeypatch.setattr(layout, "PATIENCE", 0.1)
    with pytest.raises(layout.LayoutError, match="did not finish"):
        render(three_heads(), ".svg")
    assert b"Not drawn: Graphviz did not finish" in render(three_heads(), ".html")


def test_the_systems_dot_comes_first(monkeypatch, tmp_path):
    (tmp_path / "dot").write_text('#!/bin/sh\necho "<svg>$1</svg>"\n')
    (tmp_path / "dot").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert render(three_heads(), ".svg") == b"<svg>-Tsvg</svg>\n"


def test_without_graphviz_only_pictures_are_missing(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(RuntimeError, match="pip install 'pygraphviz>=2'"):
        layout.require_graphviz()
    assert render(spoiled(), ".dot").startswith(b"digraph")
    page = render(spoiled(), ".html")
    assert b"cut, line 27" in page
    assert b"pygraphviz" in page


def test_png():
    assert render(spoiled(), ".png").startswith(b"\x89PNG")


@pytest.mark.parametrize("text", [*AWKWARD, "]", "]]>", "--> <!--"], ids=ascii)
def test_names_stay_text(text):
    svg = drawn(named_everywhere(text))
    assert {element.tag.removeprefix(SVG) for element in svg.iter()} <= {
        "svg",
        "g",
        "text",
        "path",
        "polygon",
        "polyline",
    }
    assert clean(text).replace(" ", "") in "".join(words(shapes(svg, "loss", "loss-0")[0])).replace(" ", "")
