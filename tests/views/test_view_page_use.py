"""Does on the page what a user does, mostly with reports of real programs."""

import math

import pytest
from pages import DIVERGING, NESTED, PHONE, lit, opacity, pick, row, row_names
from sample_reports import TASKS, deep_model, many_losses, site, spoiled, three_heads
from scripts import loss_named

from autograd_probe.render import render
from autograd_probe.words import byte_size

# The texts that are cut off, or lie under something else, even after scrolling to them
UNREACHABLE = """(selector) => [...document.querySelectorAll(selector)].filter((element) => {
  if (!element.checkVisibility() || !element.textContent) return false;
  element.scrollIntoView({ block: "center", inline: "end" });
  const [box] = element.getClientRects();
  return [box.left + 2, box.right - 2].some((x) => !element.contains(document.elementFromPoint(x, box.top + 8)));
}).map((element) => element.textContent)"""

# The text of each line, as the browser has wrapped it
WRAPPED = """(element) => {
  const lines = new Map(), range = new Range(), nodes = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  for (let node; (node = nodes.nextNode()); ) {
    for (let index = 0; index < node.length; index++) {
      range.setStart(node, index), range.setEnd(node, index + 1);
      const top = Math.round(range.getBoundingClientRect().top);
      lines.set(top, (lines.get(top) ?? "") + node.data[index]);
    }
  }
  return [...lines.values()];
}"""


def picked_cell(page, name):
    return " ".join(row(page, name).locator(".picked").inner_text().split())


def test_an_inner_term_shows_its_flow_and_its_norm_on_any_layer(run, show):
    report = run(NESTED, measure=True).report
    page = show(report)
    pick(page, "box_loss")
    assert page.locator("#flow thead .picked").inner_text() == "box_loss"
    assert picked_cell(page, "heads").startswith("✓applied in part")
    page.get_by_role("button", name="heads", exact=True).click()
    page.get_by_role("button", name="box", exact=True).click()
    norms = loss_named(report, "box_loss").norms
    layer = math.hypot(norms["heads.box.2.weight"], norms["heads.box.2.bias"])
    assert float(row(page, "2").locator(".picked samp").inner_text()) == pytest.approx(layer, rel=0.01)
    assert picked_cell(page, "mask") == "-"
    assert lit(page, "#graph .loss") == ["1"] and "box_loss" in page.locator("#graph .loss").text_content()

    pick(page, "all losses")
    assert page.locator(".picked, .dimmed").count() == 0 and page.locator("#graph .loss").count() == 2


def test_a_sum_and_a_member_of_a_family_can_be_picked(show):
    page = show(many_losses([f"stage{index}" for index in range(20)]))
    pick(page, "stage3")
    assert "stage3" in page.locator("#graph .loss").text_content()
    assert page.locator("#graph > p").is_hidden()
    pick(page, "stage19")  # there are too many to draw each
    assert "stage*" in page.locator("#graph .loss").text_content()
    assert page.locator("#graph > p").is_visible()
    page.locator("#filter").fill("stage19")
    assert picked_cell(page, "net.stage19_head") == "✓applied"
    pick(page, "total")
    assert page.locator("#graph .dimmed").count() == 0


def test_a_norm_that_is_nan_is_marked_in_every_row_above_it(run, show):
    page = show(run(DIVERGING, measure=True).report)
    page.get_by_role("button", name="model.{0,1}").click()
    for name in ("model.{0,1}", "model.1"):
        healthy, spoilt = row(page, name).locator("[data-column]").all()
        assert float(healthy.locator("samp").inner_text()) > 0 and "nonfinite" not in healthy.get_attribute("class")
        assert spoilt.locator("samp").inner_text() == "NaN" and "nonfinite" in spoilt.get_attribute("class")
    assert "not finite" in page.locator("#flow .key").inner_text()


def test_one_nan_among_finite_norms_is_not_summed_away(show):
    report = three_heads(measured=True)
    del report.losses[2].norms["encoder.bias"], report.losses[3].norms["decoder.weight"]
    report.losses[2].nan_norms, report.losses[3].infinite_norms = ["encoder.bias"], ["decoder.weight"]
    page = show(report)
    page.get_by_role("button", name="encoder").click()
    page.get_by_role("button", name="decoder").click()
    assert page.locator('#flow td[data-column="1"] samp').all_text_contents() == ["NaN", "3", "NaN", "0"]
    assert page.locator("#flow td.nonfinite samp").all_text_contents() == ["NaN", "NaN", "inf", "inf"]


def test_graph_freed_names_the_guilty_term_of_a_sum(run, show):
    report = run("""
        encoder, memory = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        prior = memory(torch.randn(3, 4))
        for step in range(2):
            code = encoder(torch.randn(3, 4))
            fit_loss = code.square().mean()
            prior_loss = F.mse_loss(code, prior)
            total = fit_loss + prior_loss
            total.backward()
    """).report
    page = show(report)
    for place in (".finding h3", "#timeline .raised"):
        assert "fit_loss" not in page.locator(place).text_content()
    for place in (".finding h3", ".finding svg", "#timeline .raised"):
        assert "prior_loss" in page.locator(place).text_content()


def test_a_mixtrals_terms_and_cosines_have_the_outputs_names(run, show):
    pytest.importorskip("transformers")
    program = """
        import transformers
        sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_local_experts=4)
        heads = dict(num_attention_heads=2, num_key_value_heads=2)
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads, output_router_logits=True))
        optimizer = torch.optim.AdamW(model.parameters())
        ids = torch.randint(32, (2, 8))
        for step in range(2):
            out = model(ids, labels=ids)
            out.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    page = show(run(program, measure=True).report)
    columns = page.locator("#flow thead [data-column] .badge + span").all_text_contents()
    assert columns == ["ForCausalLMLoss", "aux_loss"]
    assert set(page.locator("#measures td:first-child").all_text_contents()) == {" and ".join(columns)}


def test_on_a_phone_every_figure_can_be_scrolled_to(run, show):
    long_names = NESTED.replace("trunk", "a_shared_trunk_with_a_name_as_long_as_a_librarys_attention_projection")
    page = show(run(long_names, measure=True, deep=True).report, viewport=PHONE)
    page.get_by_role("button", name="heads", exact=True).click()
    figures = "#flow samp, #flow .bar, #run samp, .lasts li, #measures td, #memory td, #timeline td"
    assert page.locator(figures).count() > 60
    assert page.evaluate(UNREACHABLE, figures) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_on_a_phone_the_timeline_fits_and_a_wide_picture_scrolls(show):
    page = show(spoiled(), viewport=PHONE)
    assert page.locator("#timeline .scroll:visible").evaluate("frame => frame.scrollWidth <= frame.clientWidth")
    assert page.evaluate(UNREACHABLE, "#timeline code") == []

    page = show(many_losses(TASKS), viewport=PHONE)
    assert page.locator("#graph svg").evaluate("svg => svg.clientWidth / svg.width.baseVal.value") > 0.5
    for box in (page.locator("#graph .loss").last, page.locator("#graph .module", has_text="trunk")):
        box.scroll_into_view_if_needed()
        assert 0 <= box.bounding_box()["x"] < PHONE["width"]


def test_back_forward_and_reload_keep_the_controls_and_the_view_in_step(show):
    page = show(three_heads())

    def assert_shows(label, columns):
        page.locator("#losses label:has(:checked)", has_text=label).wait_for()
        assert lit(page, "#flow thead [data-column]") == columns

    pick(page, "label_loss")
    pick(page, "rebuild_loss")
    page.go_back()
    assert_shows("label_loss", ["1label_loss"])
    page.go_back()
    assert_shows("all losses", ["1label_loss", "2confusion_loss", "3rebuild_loss"])
    page.go_forward()
    page.get_by_role("link", name="Timeline").click()
    page.locator("#filter").fill("decoder")
    for leave_and_return in (page.reload, lambda: (page.goto("about:blank"), page.go_back())):
        leave_and_return()
        assert_shows("label_loss", ["1label_loss"])
        assert (page.locator("#filter").input_value(), len(row_names(page))) in (("", 3), ("decoder", 1))


def test_all_that_a_loss_does_not_reach_is_dimmed(run, show):
    page = show(run(NESTED, measure=True).report)
    pick(page, "gate_loss")
    page.get_by_role("button", name="trunk").click()

    def bright(selector):
        return [each.text_content().split()[0] for each in page.locator(selector).all() if opacity(each) == 1]

    assert bright("#flow tbody th > :first-child") == ["gate"]
    assert bright("#flow .optimizers") == ["optimizer"]
    assert bright(".formulas li") == ["total"]
    assert bright(".charts figure:has(.curve) code") == ["gate_loss"]
    assert set(bright(".names li")) == {"gate"}
    assert bright(".charts figure:has(.shares) figcaption") == []
    assert bright("#measures tbody tr") == [] and page.locator("#measures tbody tr").count()
    assert opacity(row(page, "trunk").locator(".cut")) == 1  # it says why


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("linear", ["net.trunk", "net.box_head", "net.mask_head"]),
        ("LayerNorm", ["net.trunk", "net.trunk.norm"]),  # inside a folded row
        ("TwoHeadNet", ["net.trunk", "net.box_head", "net.mask_head"]),  # it is split into rows
        ("head", ["net.box_head", "net.mask_head"]),  # a name, though it is a part of a class too
        ("layern", ["net.trunk", "net.trunk.norm"]),
    ],
)
def test_the_filter_finds_a_class(run, show, query, names):
    report = run("""
        class TwoHeadNet(nn.Module):
            def __init__(self):
                super().__init__()
                self.trunk, self.box_head, self.mask_head = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)
                self.trunk.norm = nn.LayerNorm(4)
        net = TwoHeadNet()
        features = net.trunk.norm(net.trunk(torch.randn(3, 4)))
        box_loss, mask_loss = net.box_head(features).mean(), net.mask_head(features).mean()
        (box_loss + mask_loss).backward()
    """).report
    page = show(report)
    page.locator("#filter").fill(query)
    assert row_names(page) == names


@pytest.mark.parametrize("zooms", [0, 3])
def test_dragging_pans_the_graph_and_neither_selects_nor_picks(show, zooms):
    page = show(three_heads())
    for _ in range(zooms):
        page.get_by_role("button", name="Zoom in").click()
    label = page.locator("#graph .loss text", has_text="confusion_loss")
    label.hover()
    before = label.bounding_box()
    x, y = before["x"] + before["width"] / 2, before["y"] + before["height"] / 2
    page.mouse.down()
    page.mouse.move(x + 120, y + 90, steps=6)
    page.mouse.up()
    after = label.bounding_box()
    assert (after["x"] - before["x"], after["y"] - before["y"]) == pytest.approx((120, 90), abs=3)
    assert page.evaluate("String(getSelection())") == "" and page.locator(".dimmed").count() == 0


@pytest.mark.parametrize("window", [{"width": 1200, "height": 500}, PHONE], ids=["low", "narrow"])
def test_fit_shows_the_whole_graph_in_the_window(show, window):
    page = show(many_losses(TASKS), viewport=window)
    assert page.locator("#graph svg").bounding_box()["height"] > window["height"]
    page.get_by_role("button", name="Zoom in").click()
    page.get_by_role("button", name="Fit").click()
    box = page.locator("#graph svg").bounding_box()
    chooser = page.locator("#losses").bounding_box()
    assert box["x"] >= 0 and box["x"] + box["width"] <= window["width"]
    assert box["y"] >= max(chooser["y"] + chooser["height"], 0) and box["y"] + box["height"] <= window["height"] + 1


@pytest.mark.parametrize("in_notebook", [False, True])
def test_a_repair_is_copied_as_it_is_written(browse, in_notebook):
    report = spoiled()
    code = "if a < b:\n    model.encoder.layers[0].self_attention_projection.weight.grad = None"
    report.findings[0].help = [f"clear it:\n{code}"]
    if in_notebook:
        page = browse(f"<meta charset=utf-8>{report._repr_mimebundle_()['text/html']}".encode(), viewport=PHONE)
        button = page.frame_locator("iframe").locator(".copy")
    else:
        page = browse(render(report, ".html"), viewport=PHONE)
        button = page.locator(".copy")
    button.click()
    assert button.inner_text() == "Copied"
    page.evaluate("document.body.appendChild(document.createElement('textarea')).focus()")
    page.keyboard.press("Control+V")
    assert page.locator("textarea").input_value() == code


def test_long_paths_and_names_break_at_their_separators(show):
    report = spoiled()
    name = "model.backbone.stages.10.blocks.3.cross_attention.output_projection.weight"
    place = site(7, f"loss = criterion({name},targets)", role="saved")
    place.file = "experiments/segmentation/architectures/transformer_decoder_with_masks/modeling.py"
    report.findings[0].sites, report.findings[0].message = [place], name
    page = show(report, viewport=PHONE)
    for selector in (".finding .place", ".finding li pre", ".finding h3"):
        *broken, _ = page.locator(selector).evaluate(WRAPPED)
        assert broken and all(line[-1] in "/._(, ]" for line in broken), broken
    assert page.locator(".finding .place").evaluate(WRAPPED)[-1].endswith("modeling.py:7")


def test_on_a_phone_names_in_charts_break_at_underscores_and_cells_stay_low(run, show):
    page = show(run(NESTED.replace("box_loss", "loss_rpn_box_reg"), measure=True).report, viewport=PHONE)
    names = page.locator(".charts code", has_text="loss_rpn_box_reg").all()
    assert [name.evaluate(WRAPPED) for name in names] == [["loss_rpn_box_", "reg"]] * len(names) and len(names) > 1
    assert row(page, "trunk").locator(".cut span").evaluate(WRAPPED) == ["cut, line 10"]


def test_the_graph_has_no_backdrop_and_its_legend_keeps_its_shade(run, show):
    shapes = show(run(NESTED).report).locator("#graph .graph > polygon")
    backdrop, *legend = shapes.evaluate_all("all => all.map((shape) => getComputedStyle(shape).fill)")
    assert backdrop == "none" and "rgb(232, 236, 240)" in legend


def test_the_table_counts_the_elements_of_a_partly_frozen_model(run, show):
    program = """
        model = nn.Sequential(nn.Linear(100, 100).requires_grad_(False), nn.Linear(100, 10))
        model(torch.ones(100)).sum().backward()
    """
    assert "model has 1,010 trainable and 10,100 frozen elements." in show(run(program).report).inner_text("#flow")


def test_the_table_shows_saved_memory_down_to_layers_without_parameters(run, show):
    program = """
        model = nn.Sequential(nn.Linear(8, 64), nn.Sigmoid(), nn.Linear(64, 4), nn.GELU())
        head = nn.Linear(4, 1)
        head(model(torch.randn(256, 8))).sum().backward()
    """
    page = show(run(program, deep=True).report)
    page.get_by_role("button", name="model").click()
    sizes = dict(zip(row_names(page), page.locator("#flow tbody .bar").all_text_contents(), strict=True))
    columns = {"model": 8 + 64 + 4, "0": 8, "1": 64, "3": 4, "head": 4}  # the second Linear saves the sigmoid's result
    assert sizes == {"2": "-"} | {name: byte_size(256 * 4 * count) for name, count in columns.items()}


def test_memory_that_lies_in_no_row_is_not_lost():
    report = deep_model(layers=2, odd=[1])
    report.modules[0].saved_bytes = 2048
    assert "2.0 KiB" in render(report, ".html").decode().partition("<tfoot>")[2].partition("</tfoot>")[0]


def test_further_warnings_of_one_code_are_folded(run, show):
    report = run(DIVERGING).report
    report.findings = [report.findings[0]] * 3
    page = show(report)
    assert [each.is_visible() for each in page.locator(".finding .story").all()] == [True, False, False]
    page.locator(".finding h3").last.click()
    assert page.locator(".finding .story").last.is_visible()
