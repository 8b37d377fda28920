"""Reads a page in the browser, and holds programs whose pages several tests open."""

PHONE = {"width": 360, "height": 740}

# Terms inside terms, a cut, a frozen stem, and a module that only the innermost terms tell apart
NESTED = """
    stem, trunk, gate = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4), nn.Linear(4, 1)
    heads = nn.ModuleDict({"box": nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)), "mask": nn.Linear(4, 1)})
    optimizer = torch.optim.SGD([*trunk.parameters(), *heads.parameters(), *gate.parameters()], lr=0.01)
    x = torch.randn(16, 4)
    for step in range(3):
        features = trunk(stem(x))
        box_loss = heads["box"](features).square().mean()
        mask_loss = heads["mask"](features).square().mean()
        gate_loss = gate(features.detach()).square().mean()
        head_loss = 3 * box_loss + mask_loss
        total = head_loss + gate_loss
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
"""

# The gradient of root_loss becomes NaN in iteration 5, for the second layer's weight and all below it.
DIVERGING = """
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    x = torch.randn(16, 4)
    for step in range(6):
        hidden = model[1](model[0](x))
        fit_loss = model[2](hidden).square().mean()
        root_loss = (hidden.square().sum() * (step != 5)).sqrt()
        total = fit_loss + root_loss
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
"""


def row_names(page):
    return page.locator("#flow tbody:visible th > :first-child").all_text_contents()


def row(page, name):
    return page.locator("#flow tbody tr").filter(has=page.locator("th").get_by_text(name, exact=True))


def lit(page, selector):
    return [text.split()[0] for text in page.locator(f"{selector}:not(.dimmed)").all_text_contents()]


def pick(page, loss):
    page.get_by_role("radio", name=loss, exact=True).check()


def opacity(element):
    """How opaque the element looks, which its ancestors have a part in."""
    return element.evaluate(
        """(element) => {
          let product = 1;
          for (; element; element = element.parentElement) product *= getComputedStyle(element).opacity;
          return product;
        }"""
    )
