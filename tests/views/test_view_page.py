import re

import pytest
from pages import lit, row_names
from sample_reports import AWKWARD, TASKS, deep_model, every_look, many_losses, named_everywhere, spoiled, three_heads

from autograd_probe import load
from autograd_probe.render import render
from autograd_probe.render.strings import clean

# For each box of each picture: text that pokes out of it, and other boxes that it overlaps.
COLLISIONS = """() => [...document.querySelectorAll(".picture svg")].flatMap((svg) => {
  const boxes = [...svg.querySelectorAll(".node")].map((node) => [node, node.firstElementChild.getBBox()]);
  const right = (box) => box.x + box.width, bottom = (box) => box.y + box.height;
  const meet = (a, b) => a.x < right(b) && b.x < right(a) && a.y < bottom(b) && b.y < bottom(a);
  return boxes.flatMap(([node, box]) => [
    ...[...node.querySelectorAll("text")].filter((text) => right(text.getBBox()) > right(box) + 1),
    ...boxes.filter(([other, its]) => other !== node && meet(box, its)).map(([other]) => other),
  ]).map((element) => element.textContent);
})"""


def test_snapshot(matches_snapshot):
    body = render(spoiled(), ".html").decode().partition("<main>")[2].partition("</main>")[0]
    body = re.sub(r"<svg.*?</svg>", "<svg/>", body, flags=re.DOTALL)
    matches_snapshot("spoiled.html", re.sub(r"(?=<(tr|li|h\d|script|dl)\b)", "\n", body))


def test_findings_come_first_with_their_source_and_picture(show):
    page = show(spoiled())
    assert page.locator("h2").all_text_contents() == ["Findings", "Which loss trains what", "Graph", "Timeline"]
    assert page.locator(".finding mark").first.text_content() == "self.out(steps)"
    assert "to version 2" in page.locator(".finding svg").text_content()


def test_the_timeline_brackets_the_save_and_its_use_around_the_write(show):
    rows = show(spoiled()).locator("#timeline .span:visible .role")
    assert rows.all_text_contents() == ["saved here", "", "changed here", "needed here; raised"]


def test_choosing_a_loss_dims_the_others(show):
    page = show(three_heads())
    page.get_by_role("radio", name="rebuild_loss").check()
    assert sorted(lit(page, "#graph .module")) == ["decoder", "encoder"]
    assert lit(page, "#flow thead [data-column]") == ["3rebuild_loss"]
    assert page.locator("#graph .cut").evaluate("edge => getComputedStyle(edge).opacity") == "0.2"
    page.locator("#graph .loss.loss-0").click()
    assert lit(page, "#flow thead [data-column]") == ["1label_loss"]
    page.locator("#graph .loss.loss-0").click()
    assert page.locator(".dimmed").count() == 0


def test_rows_unfold_to_parameters_and_fold_again(show):
    page = show(deep_model(layers=2))
    for name in ("model", "head"):
        page.get_by_role("button", name=name, exact=True).click()
    assert row_names(page) == ["model", "embed", "layers", "head", "weight", "bias"]
    assert page.locator("#flow tbody tr").last.inner_text().split() == ["bias[4]", "✓applied", "opt"]
    page.get_by_role("button", name="model", exact=True).click()
    assert row_names(page) == ["model"]


def test_a_long_list_unfolds_in_portions(show):
    page = show(deep_model(layers=130))
    page.locator("#filter").fill("attn.qkv.weight")
    assert page.locator("#matches").text_content() == "130 matches"
    page.get_by_role("button", name="30 more").click()
    assert row_names(page)[-1] == "model.layers.129.attn.qkv.weight"


def test_the_filter_finds_names_inside_folded_rows(show):
    page = show(deep_model(odd=[47]))
    everything = row_names(page)
    page.locator("#filter").fill("S.47.*up")
    assert row_names(page) == ["model.layers.47", "model.layers.47.mlp.up"]
    page.locator("#filter").fill("nothing (")
    assert (row_names(page), page.locator("#matches").text_content()) == ([], "0 matches")
    page.locator("#filter").fill("")
    assert row_names(page) == everything


def test_measured_cells_are_a_heat_map_down_to_the_parameters(show):
    page = show(three_heads(measured=True))
    page.get_by_role("button", name="encoder").click()
    assert page.locator('#flow td[data-column="1"] samp').all_text_contents() == ["5", "3", "4", "0"]
    heats = page.locator('#flow td[data-column="1"][style]').evaluate_all(
        "cells => cells.map((cell) => Number(cell.style.getPropertyValue('--heat')))"
    )
    assert heats[0] == 1 > heats[2] > heats[1] > heats[3] == 0


def test_zoom(show):
    page = show(three_heads())

    def width():
        return page.locator("#graph svg").bounding_box()["width"]

    fitted = width()
    page.get_by_role("button", name="Zoom in").click()
    assert width() > fitted
    page.locator("#graph .picture").press("0")
    assert width() == fitted
    page.locator("#graph .picture").press("-")
    assert width() < fitted


def test_the_keyboard_alone_chooses_filters_and_unfolds(show):
    page = show(three_heads())
    page.locator("#theme").focus()
    for key in ("Tab", "ArrowRight", "Tab", "d", "e", "c", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert lit(page, "#flow thead [data-column]") == ["1label_loss"]
    assert row_names(page) == ["decoder", "weight", "bias"]


def test_dark_follows_the_system_until_the_button_is_pressed(show):
    page = show(three_heads(), color_scheme="dark")
    box = page.locator("#graph .module path").first
    assert box.evaluate("shape => getComputedStyle(shape).fill") == "rgb(20, 23, 28)"
    page.get_by_role("button", name="Light / dark").click()
    assert box.evaluate("shape => getComputedStyle(shape).fill") == "rgb(255, 255, 255)"


def test_it_is_readable_with_scripts_off(show):
    page = show(spoiled(), java_script_enabled=False)
    assert row_names(page) == ["encoder", "classifier", "decoder"]
    assert page.locator("svg:visible").count() == 2
    assert page.locator("button:visible, input:visible").count() == 0


@pytest.mark.parametrize("report", [spoiled(), every_look(), many_losses(TASKS)], ids=["error", "looks", "twenty"])
def test_nothing_overlaps_or_overflows_on_a_narrow_screen(show, report):
    page = show(report, viewport={"width": 420, "height": 800})
    assert page.evaluate(COLLISIONS) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 420


@pytest.mark.parametrize("text", [*AWKWARD, "<!--<script>"], ids=ascii)
def test_names_from_a_file_stay_text(show, text, tmp_path):
    report = named_everywhere(text)
    report.findings[0].severity, report.losses[1].fates[0].state = "error", "cut"  # load() refuses any other words
    report.save(tmp_path / "theirs.json")
    page = show(load(tmp_path / "theirs.json"))
    page.locator("#flow tbody button").first.click()
    assert row_names(page)[0] == clean(text)
    assert page.locator("#flow tbody tr + tr th").first.get_attribute("title") == clean(text) + ".weight"
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)
    assert page.evaluate("window.ran") is None


def test_in_a_notebook_the_frame_keeps_styles_apart_and_fits_its_page(browse):
    output = spoiled()._repr_mimebundle_()["text/html"]
    page = browse(f"<meta charset=utf-8><style>h2 {{ display: none }}</style><h1>Title</h1>{output}".encode())
    inner = page.frame_locator("iframe")
    inner.get_by_role("button", name="encoder").click()
    assert inner.locator("h2").first.is_visible()
    assert page.locator("h1").evaluate("title => getComputedStyle(title).fontSize") == "32px"
    height = inner.locator("html").evaluate("root => root.getBoundingClientRect().height")
    page.wait_for_function("height => Math.abs(document.querySelector('iframe').clientHeight - height) < 2", arg=height)
