import math

import pytest
from pages import DIVERGING, NESTED, PHONE
from sample_reports import AWKWARD, deep_model, named_everywhere, spoiled, three_heads

from autograd_probe.render import render
from autograd_probe.render.strings import clean
from autograd_probe.report_data import History


def chart(page, name):
    return page.get_by_role("application", name=f"{name};").first


def readout(page):
    return " ".join(page.locator("#readout").inner_text().split())


def layer_names(page):
    return page.locator(".names:visible").first.locator("li").all_text_contents()


def with_history(report, iterations=(0, 1, 2), **series):
    report.history = History(list(iterations), **series)
    return report


def curve_heights(page):
    points = page.locator(".curve .dots").get_attribute("d").split("M")[1:]
    return [100 - int(point.removesuffix("h0").split()[1]) for point in points]


def test_every_term_has_a_curve_whose_values_show_on_hover(run, show):
    report = run(NESTED).report
    page = show(report)
    names = page.locator("figure:has(.curve) figcaption code").all_text_contents()
    assert names == ["total", "head_loss", "gate_loss", "box_loss", "mask_loss"]
    chart(page, "box_loss").hover()  # its middle
    assert readout(page) == f"iteration 1 box_loss {report.history.losses['box_loss'][1]:.6g}"
    page.locator("h1").hover()
    assert page.locator("#readout").is_hidden()


def test_the_keyboard_reads_a_heat_map(run, show):
    report = run(NESTED).report
    page = show(report)
    assert layer_names(page) == ["trunk", "heads.box.0", "heads.box.2", "heads.mask", "gate"]
    for title, series in (("gradient norm", report.history.gradients), ("update / weight", report.history.updates)):
        chart(page, title).focus()
        assert readout(page) == f"iteration 2 trunk {series['trunk'][2]:.3g}"
        for key in ("Home", "ArrowLeft", "ArrowRight", "ArrowDown", "ArrowDown"):
            page.keyboard.press(key)
        assert readout(page) == f"iteration 1 heads.box.2 {series['heads.box.2'][1]:.3g}"
    page.keyboard.press("Tab")
    assert page.locator("#readout").is_hidden()


def test_a_heat_map_shades_by_size_and_tells_zero_nan_and_unread_apart(show):
    gradients = {"encoder": [1e-3, 1e-2, 1e-1], "classifier": [0.0, 0.0, None], "decoder": [1e-1, "inf", "nan"]}
    page = show(with_history(three_heads(), gradients=gradients))
    paths = page.locator(".heat path:not(.strike)").evaluate_all(
        "all => all.map((p) => [p.classList[0] ?? p.style.getPropertyValue('--level'), p.getAttribute('d')])"
    )
    assert dict(paths) == {
        "0.00": "M0 0h1",
        "0.53": "M1 0h1",
        "1.00": "M2 0h1M0 2h1",
        "zero": "M0 1h2",
        "nonfinite": "M1 2h2",
    }
    strokes = page.locator(".heat path:not(.strike)").evaluate_all("all => all.map((p) => getComputedStyle(p).stroke)")
    assert len(set(strokes)) == 5
    assert page.locator(".lasts li").all_text_contents() == ["0.1", "0", "NaN"]
    chart(page, "gradient norm").press("ArrowDown")
    assert readout(page) == "iteration 2 classifier not read"


def test_shares_are_those_of_the_finest_terms(run, show):
    report = run(NESTED, measure=True).report
    page = show(report)
    box, mask = (report.history.shares[term]["trunk"][-1] for term in ("box_loss", "mask_loss"))
    chart(page, "shares of trunk").focus()
    share = 100 * box / (box + mask)
    assert readout(page) == f"iteration 2 mask_loss {100 - share:.3g}% box_loss {share:.3g}%"


def test_a_gradient_that_is_cleared_has_no_share(run, show):
    program = """
        maker, critic = nn.Linear(4, 4), nn.Linear(4, 1)
        opt_maker, opt_critic = torch.optim.SGD(maker.parameters(), 0.1), torch.optim.SGD(critic.parameters(), 0.1)
        for step in range(3):
            fake = maker(torch.randn(8, 4))
            real_loss, fake_loss = -critic(torch.randn(8, 4)).mean(), critic(fake.detach()).mean()
            opt_critic.zero_grad()
            (real_loss + fake_loss).backward()
            opt_critic.step()
            fool_loss = -critic(fake).mean()
            opt_maker.zero_grad()
            fool_loss.backward()
            opt_maker.step()
    """
    page = show(run(program, measure=True).report)
    assert sorted(page.locator("figure:has(.shares) li code").all_text_contents()) == ["fake_loss", "real_loss"]


def test_the_smallest_of_many_shares_are_joined(run, show):
    program = """
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        for step in range(2):
            out = model(torch.ones(4)).sum()
            terms = {f"term{index}": index * out for index in range(1, 16)}
            optimizer.zero_grad()
            sum(terms.values()).backward()
            optimizer.step()
    """
    page = show(run(program, measure=True).report)
    chart(page, "shares of model").focus()
    assert f"4 others {100 * (1 + 2 + 3 + 4) / 120:.3g}%" in readout(page)


def test_a_finding_is_marked_at_its_iteration_in_every_chart(run, show):
    page = show(run(DIVERGING, measure=True).report)
    assert page.locator(".marks .marked").all_text_contents() == ["iteration 5: warning[nonfinite-gradient]"]
    assert page.locator(".plot .mark").count() == page.locator(".plot").count() > 5
    assert page.locator(".names .blamed").all_text_contents()[:2] == ["model.0", "model.1"]
    for name in ("fit_loss", "gradient norm"):
        chart(page, name).scroll_into_view_if_needed()
        mark = chart(page, name).locator(".mark").bounding_box()
        page.mouse.move(mark["x"] - 2, mark["y"] + 5)
        assert readout(page).startswith("iteration 5 ") and readout(page).endswith("warning[nonfinite-gradient]")


def test_a_finding_between_or_after_the_samples_gets_its_own_place(show):
    report = with_history(spoiled(), [0, 10, 20], losses={"net_loss": [3.0, 2.0, 1.0]})
    report.findings[0].iteration = 40
    page = show(report)
    assert page.locator(".curve .line").get_attribute("d") == "M0 0L250 50L500 100"
    chart(page, "net_loss").press("End")
    assert readout(page) == "iteration 40 net_loss not read error[inplace-modified]"


@pytest.mark.parametrize(
    ("values", "heights"),
    [
        ([0.6931, 0.6935, 0.6929], [50, 50, 50]),  # it doesn't learn, and looks so
        ([1e4, 1.0, 1e-4], [100, 50, 0]),
        ([1.0, "nan", -1.0], [100, 0]),
        ([0.0, None, 0.0], [50, 50]),
        ([1.7e308, 0.0, -1.7e308], [100, 50, 0]),
    ],
    ids=["flat", "logarithmic", "nan", "zero", "huge"],
)
def test_the_scale_of_a_curve(show, values, heights):
    page = show(with_history(three_heads(), losses={"net_loss": values}))
    assert curve_heights(page) == heights
    assert ("A red line" in page.inner_text("#run")) == ("nan" in values)


def test_a_deep_model_is_bundled_and_a_nan_in_a_bundle_shows(show):
    report = deep_model(layers=400, parts=("mlp",))
    series = {module.name: [2.0, 2.0, 2.0] for module in report.modules}
    series["model.layers.5"] = [2.0, 2.0, "nan"]
    page = show(with_history(report, gradients=series, updates=series))
    names = layer_names(page)
    assert len(names) <= 24 and names[:2] == ["model.embed", "model.layers.0 to 18"] and names[-1] == "model.head"
    norms, ratios = (each.locator("li").all_text_contents() for each in page.locator(".lasts:visible").all())
    assert (norms[1:3], ratios[1:3]) == (["NaN", f"{2 * math.sqrt(19):.3g}"], ["NaN", "2"])
    page.get_by_text("Finer, in").click()
    assert "model.layers.4 to 5" in page.locator("details .names").first.locator("li").all_text_contents()


def test_a_modules_own_parameters_stay_on_the_map(run, show):
    program = """
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        model.token = nn.Parameter(torch.ones(4))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(model.token).sum().backward()
        optimizer.step()
    """
    page = show(run(program).report)
    assert layer_names(page) == ["model", "model.0", "model.1"]
    assert page.locator(".curve").count() == 0  # one sample makes no curve


def test_one_loss_alone_is_charted_with_its_terms(run, browse):
    page = browse(render(run(NESTED).report, ".html", loss="head_loss"))
    assert page.locator("figure:has(.curve) code").all_text_contents() == ["head_loss", "box_loss", "mask_loss"]


def test_charts_need_no_script(run, show):
    page = show(run(NESTED, measure=True).report, java_script_enabled=False)
    assert [page.locator(f".{kind} svg").first.is_visible() for kind in ("curve", "heat", "shares")] == [True] * 3


def test_in_a_notebook_charts_answer_and_links_stay_in_the_frame(run, browse):
    page = browse(f"<meta charset=utf-8>{run(DIVERGING).report._repr_mimebundle_()['text/html']}".encode())
    inner = page.frame_locator("iframe")
    inner.get_by_role("radio", name="fit_loss").check()
    inner.get_by_role("link", name="Charts").click()
    page.wait_for_function("scrollY > 0")
    chart(inner, "fit_loss").press("Home")
    assert readout(inner).startswith("iteration 0 fit_loss")
    assert page.frames[1].url == "about:srcdoc"


def test_names_in_charts_stay_text(show):
    text = "".join(AWKWARD)
    report = named_everywhere(text)
    values = [1.0, 2.0, 3.0]
    page = show(with_history(report, losses={text: values}, gradients={text: values}))
    for plot in page.locator(".plot").all():
        plot.focus()
        assert page.locator("#readout code").text_content() == clean(text)
    assert page.locator(".plot").count() == 2 and page.evaluate("window.ran") is None


def test_a_long_runs_axes_fit_a_phone(run, show):
    report = run(NESTED, measure=True).report
    report.history.iterations = [0, 600_000, 1_200_000]
    page = show(report, viewport=PHONE)
    ends = page.locator(".axis :last-child").evaluate_all("all => all.map((end) => end.getBoundingClientRect().right)")
    assert len(ends) > 7 and max(ends) <= PHONE["width"]
