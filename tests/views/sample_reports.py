"""Reports built by hand, so that the views are tested apart from capture."""

from autograd_probe.report import (
    REACHING_STATES,
    Edge,
    Excerpt,
    Fate,
    Finding,
    Iteration,
    Loss,
    Module,
    Moment,
    Overlap,
    Parameter,
    PathNode,
    Report,
    Site,
    Update,
)

AWKWARD = [
    "</script><script>window.ran=1</script>",
    '<img src=x onerror="window.ran=1">',
    "a\"b'c\\",
    "\\N\\G\\l&amp;&#60;",
    "x|y`z``*_[l](u)",
    "{a;b}->c:d",
    "損失λ غ",
    "two\nlines\x1b[31m\x00\ud800",
]

TASKS = [
    *("box", "cls", "obj", "mask", "joints", "depth", "normal", "edge", "flow", "parts"),
    *("pose", "centre", "size", "angle", "iou", "focal", "aux", "anchor", "identity", "track"),
]


def site(line, source="", mark="", **more):
    start = source.find(mark) if mark else 0
    return Site("train.py", line, source, start, start + len(mark), **more)


def add_layers(report, names, optimizer="opt"):
    """Add a Linear for each dotted name, and the modules above it."""
    known = {module.name for module in report.modules}
    for name in names:
        parts = name.split(".")
        for length in range(1, len(parts) + 1):
            path = ".".join(parts[:length])
            if path not in known:
                known.add(path)
                kind = "Linear" if path == name else "Block"
                report.modules.append(Module(path, kind, ".".join(parts[: length - 1])))
        owners = [optimizer] if optimizer else []
        report.parameters += [Parameter(f"{name}.weight", name, [4, 4], owners)]
        report.parameters += [Parameter(f"{name}.bias", name, [4], owners)]


def fate(state, layers, by="", line=None):
    names = [f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")]
    return Fate(state, names, by, site(line) if line else None)


def term(name, *fates, root=False, terms=(), line=30):
    reaches = [name for entry in fates if entry.state in REACHING_STATES for name in entry.parameters]
    return Loss(name, list(terms), reaches, root=root, site=site(line), fates=list(fates))


def chain(layers, losses):
    """Edges from the losses back through the layers, which are given in forward order."""
    stops = ["", *reversed(layers)]
    return [Edge(source, target, list(losses)) for source, target in zip(stops, stops[1:], strict=False)]


def three_heads(measured=False):
    report = Report(iterations=2)
    for name in ("encoder", "classifier", "decoder"):
        add_layers(report, [name], f"opt_{name}")
        report.updates.append(Update(f"opt_{name}", type="SGD", steps=2))
    encoder, classifier, decoder = (fate("applied", [n], f"opt_{n}") for n in ("encoder", "classifier", "decoder"))
    names = ["label_loss", "confusion_loss", "rebuild_loss"]
    report.losses = [
        term("net_loss", encoder, classifier, decoder, root=True, terms=names, line=32),
        term("label_loss", fate("cut", ["encoder"], line=27), classifier),
        term("confusion_loss", encoder, classifier),
        term("rebuild_loss", encoder, decoder),
    ]
    report.edges = [
        Edge("", "classifier", names[:2]),
        Edge("classifier", "encoder", ["label_loss"], cut=site(27, "classifier(code.detach())", "code.detach()")),
        Edge("classifier", "encoder", ["confusion_loss"]),
        *chain(["encoder", "decoder"], ["rebuild_loss"]),
    ]
    moments = [
        Moment("forward", "encoder", site=site(26)),
        Moment("forward", "classifier", site=site(27), repeats=2),
        Moment("backward", "net_loss", "frees encoder, classifier, decoder", site(33)),
        Moment("step", "opt_encoder", site=site(35)),
    ]
    report.timeline = [Iteration(moments, count=2)]
    if measured:
        report.losses[1].not_measured = "a hook on classifier can't be muted"
        report.losses[2].norms = {"encoder.weight": 3.0, "encoder.bias": 4.0, "classifier.weight": 0.0}
        report.losses[3].norms = {"encoder.weight": 0.02, "decoder.weight": 0.5}
        report.overlaps = [Overlap(names[1:], {"encoder.weight": -0.05})]
        report.modules[0].saved_bytes, report.modules[0].saved_tensors = 3 * 2**20, 4
    return report


def spoiled():
    """An optimizer's step between a save and its use."""
    report = three_heads()
    saved = site(21, "        return self.out(steps), state", "self.out(steps)", role="saved", module="decoder")
    saved.label = "saved decoder.weight [4, 4] at version 1"
    saved.library = Excerpt("/env/site-packages/zoo/blocks.py", 310, "    return x @ self.weight", 11, 26)
    write = site(43, "    opt_decoder.step()", "opt_decoder.step()", role="write")
    write.label = "Adam changed it in place, to version 2"
    raised = site(45, "    rebuild_loss.backward()", "rebuild_loss.backward()", role="raised", label="needs version 1")
    report.findings = [
        Finding(
            "inplace-modified",
            "error",
            "opt_decoder.step() changed decoder.weight, which rebuild_loss.backward() still needed",
            [saved, write, raised],
            ["decoder.weight"],
            ["rebuild_loss"],
            help=["call every backward() before the first step():\nrebuild_loss.backward()\nopt_decoder.step()"],
            notes=["retain_graph=True keeps the graph, not the values in it"],
            path=[
                PathNode(0, "loss", "rebuild_loss", site=raised, next=[1]),
                PathNode(1, "skipped", "3 operations", next=[2]),
                PathNode(2, "saved", "Addmm", saved.label, saved),
                PathNode(3, "write", "opt_decoder.step()", "to version 2", write, next=[2]),
            ],
        )
    ]
    moments = [
        Moment("forward", "encoder", site=site(26)),
        Moment("forward", "decoder", site=site(28), role="saved"),
        Moment("backward", "label_loss", "retains the graph", site(41)),
        Moment("step", "opt_decoder", site=write, role="write"),
        Moment("backward", "rebuild_loss", site=raised, role="raised"),
    ]
    report.timeline.append(Iteration(moments, first=2))
    return report


def every_look():
    """One loss, and a module for each way in which it can fare."""
    report = Report(iterations=1, updates=[Update("opt", type="SGD", steps=1)])
    add_layers(report, ["head", "spare"])
    add_layers(report, ["critic", "frozen", "old", "teacher", "probe"], optimizer="")
    fates = [
        fate("applied", ["head"], "opt"),
        fate("cleared", ["critic"], line=31),
        fate("through", ["frozen"]),
        fate("reached", ["old"]),
        fate("cut", ["teacher"], line=12),
        fate("excluded", ["probe"], line=30),
    ]
    report.losses = [term("loss", *fates, root=True)]
    report.edges = [
        *chain(["head", "frozen", "critic"], ["loss"]),
        Edge("head", "old", ["loss"], freed=True),
        Edge("head", "probe", ["loss"]),
        Edge("", "teacher", ["loss"], cut=site(12)),
    ]
    return report


def deep_model(layers=96, odd=(), parts=("attn.qkv", "attn.out", "mlp.up", "mlp.down"), trained=""):
    """A trunk in which the `odd` layers are frozen, and so is every part without `trained` in its name."""
    report = Report(iterations=2, updates=[Update("opt", type="AdamW", steps=2)])
    names = ["model.embed", *(f"model.layers.{i}.{part}" for i in range(layers) for part in parts), "model.head"]
    prefixes = tuple(f"model.layers.{index}." for index in odd)
    frozen = {name for name in names if trained not in name or name.startswith(prefixes)}
    for name in names:
        add_layers(report, [name], "" if name in frozen else "opt")
    fates = [fate("applied", [n for n in names if n not in frozen], "opt"), fate("through", sorted(frozen))]
    report.losses = [term("loss", *fates, root=True)]
    report.edges = chain(names, ["loss"])
    return report


def many_losses(names):
    """One trunk, and a head for each loss."""
    report = Report(iterations=2, updates=[Update("opt", type="SGD", steps=2)])
    add_layers(report, ["net.trunk", *(f"net.{name}_head" for name in names)])
    report.losses = [term("total", root=True, terms=names)]
    for name in names:
        layers = ["net.trunk", f"net.{name}_head"]
        report.losses.append(term(name, fate("applied", layers, "opt")))
        report.edges += chain(layers, [name])
    return report


def named_everywhere(text):
    """A report in which every string that a user or a file can choose is `text`."""
    place = Site(text, 1, text, 0, 3, text, text, text, Excerpt(text, 2, text))
    weight, other = text + ".weight", text + "!"
    path = [PathNode(0, "loss", text, text, place, [1, 7]), PathNode(1, text, text, text, place, [0])]
    fates = [Fate("applied", [weight], text), Fate("cut", [other], site=place)]
    return Report(
        findings=[Finding(text, text, text, [place], [weight], [text], [f"{text}\n{text}"], [text], path)],
        losses=[
            Loss(text, [], [weight], {weight: 1.0}, site=place, fates=fates),
            Loss(other, [], [], {weight: 2.0}, fates=[Fate(text, [weight], text, place)], not_measured=text),
        ],
        updates=[Update(text, {weight: [text]}, text, 1)],
        modules=[Module(text, text, "", 1, 1)],
        parameters=[Parameter(weight, text, [1], [text]), Parameter(other)],
        edges=[Edge("", text, [text]), Edge(text, other, [text], place)],
        overlaps=[Overlap([text, other], {weight: 1.0})],
        timeline=[Iteration([Moment(text, text, text, place, 2, text)])],
        limits=[text],
        versions={text: text},
    )
