import io
import re
import subprocess
import sys

import pytest
from sample_reports import AWKWARD, TASKS, deep_model, many_losses, named_everywhere, spoiled, three_heads

from autograd_probe.render import render
from autograd_probe.render.strings import split_name, width
from autograd_probe.render.table import flow_table
from autograd_probe.render.text import flow_text, report_text, wants_colour
from autograd_probe.report import Report

ENDINGS = [".txt", ".md", ".dot", ".html", ".svg", ".png"]
SAMPLES = {
    "spoiled": spoiled,
    "measured": lambda: three_heads(measured=True),
    "twenty_losses": lambda: many_losses(TASKS),
}


@pytest.mark.parametrize("ending", [".txt", ".md"])
@pytest.mark.parametrize("name", SAMPLES)
def test_snapshot(name, ending, matches_snapshot):
    matches_snapshot(name + ending, render(SAMPLES[name](), ending).decode())


@pytest.mark.parametrize(
    "report",
    [many_losses(TASKS), many_losses([task * 20 for task in TASKS]), many_losses(["損失" * 90, "λ"]), spoiled()],
    ids=["twenty losses", "long names", "wide characters", "error"],
)
def test_text_fits_100_columns(report):
    assert max(map(width, report_text(report).splitlines())) <= 100


def test_an_odd_layer_among_96_gets_its_own_row():
    report = deep_model(odd=[47])
    rows = [row.name for row in flow_table(report).rows]
    assert rows == ["model.embed", "model.layers.{0-46,48-95}", "model.layers.47", "model.head"]
    assert len(report_text(report).splitlines()) <= 50


def test_adapters_in_every_layer_fold_into_patterns():
    rows = [row.name for row in flow_table(deep_model(trained="qkv")).rows]
    assert rows == ["model.layers.*.attn.qkv", "model (frozen base)"]


def test_scattered_layers_are_counted_and_not_listed():
    rows = [row.name for row in flow_table(deep_model(odd=[n * n for n in range(10)])).rows]
    assert "model.layers.{0,1,4,… 10 of 96}" in rows


def test_a_numbered_family_of_losses_is_one_column_until_it_is_asked_for():
    report = many_losses([f"stage_{index}" for index in range(6)])
    assert [column.name for column in flow_table(report).columns] == ["stage_*"]
    assert len(flow_table(report, loss="stage_*").columns) == 6


def test_a_sum_that_is_named_by_its_source_is_not_spelled_twice():
    report = many_losses(["pixel", "style"])
    report.losses[0].name = "pixel + 0.1 * style"
    assert flow_text(report).startswith("pixel + 0.1 * style    train.py:30")


def test_one_loss_and_a_deeper_level():
    assert "label_loss" not in flow_text(three_heads(), loss="rebuild_loss")
    assert [row.name for row in flow_table(deep_model(layers=2), depth=3).rows][2:4] == [
        "model.layers.0",
        "model.layers.1",
    ]


def test_flow_text_does_not_change_with_the_number_of_iterations():
    longer = three_heads()
    longer.iterations = longer.updates[0].steps = longer.timeline[0].count = 500
    assert flow_text(longer) == flow_text(three_heads())
    assert flow_text(Report()) == ""


def test_colour_adds_nothing_but_colour():
    coloured = report_text(spoiled(), colour=True)
    assert "\x1b[" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == report_text(spoiled())


@pytest.mark.parametrize(
    ("terminal", "variable", "expected"),
    [(True, None, True), (False, None, False), (True, "NO_COLOR", False), (False, "FORCE_COLOR", True)],
)
def test_colour_is_for_terminals(terminal, variable, expected, monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "TERM"):
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv(variable, "1")
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    assert wants_colour(stream) is expected


@pytest.mark.parametrize("text", AWKWARD, ids=ascii)
def test_names_cannot_control_the_terminal(text):
    assert not re.search("[\x00-\x09\x0b-\x1f]", render(named_everywhere(text), ".txt").decode())


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_unknown_loss_or_depth_is_refused(ending):
    with pytest.raises(ValueError, match="'typo'; the losses are: net_loss, label_loss, confusion_loss, rebuild_loss"):
        render(three_heads(), ending, loss="typo")
    with pytest.raises(ValueError, match="use 1 for the outermost"):
        render(three_heads(), ending, depth=0)


def test_an_unknown_ending_is_refused():
    with pytest.raises(ValueError, match=r"use one of \.html"):
        render(three_heads(), ".pdf")


@pytest.mark.parametrize("ending", ENDINGS[:-1])
def test_an_empty_report_says_so(ending):
    assert b"Nothing was recorded" in render(Report(), ending)


def test_text_imports_nothing_heavy():
    check = "import sys, autograd_probe.render.text; print({'torch', 'networkx', 'graphviz'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", check], capture_output=True, text=True).stdout == "set()\n"


def test_a_heading_that_fits_up_to_a_space_is_broken_there():
    assert split_name("loss_cls_stage* (largest)", 15) == ["loss_cls_stage*", "(largest)"]
