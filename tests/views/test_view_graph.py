import networkx
from sample_reports import add_layers, chain, deep_model, fate, term, three_heads

from autograd_probe.report import Report, Update


def test_losses_lead_through_modules_to_optimizers():
    report = three_heads()
    report.updates[0].applied = {"encoder.weight": ["confusion_loss", "rebuild_loss"]}
    graph = report.graph
    path = networkx.shortest_path(graph.subgraph(set(graph) - {"classifier"}), "net_loss", "opt_encoder")
    assert path == ["net_loss", "rebuild_loss", "decoder", "encoder", "opt_encoder"]
    assert [graph.nodes[name]["kind"] for name in path] == ["loss", "loss", "module", "module", "optimizer"]
    assert graph.edges["encoder", "opt_encoder"]["losses"] == ["confusion_loss", "rebuild_loss"]


def test_a_cut_is_a_fate_and_not_a_way():
    graph = three_heads().graph
    assert graph.edges["classifier", "encoder"]["losses"] == ["confusion_loss"]
    assert graph.nodes["encoder"]["fates"]["label_loss"] == "cut"


def test_nodes_are_the_largest_modules_that_fare_alike():
    assert list(deep_model().graph) == ["model", "loss", "opt"]
    graph = deep_model(layers=3, odd=[1]).graph
    assert list(graph.successors("model.layers.2")) == ["model.layers.1"]
    assert len(graph.nodes["model.layers.1"]["parameters"]) == 8


def test_a_loss_named_like_a_module_stays_apart():
    report = Report(updates=[Update("opt")], edges=chain(["critic"], ["critic"]))
    add_layers(report, ["critic"])
    report.losses = [term("critic", fate("applied", ["critic"], "opt"), root=True)]
    assert list(report.graph.edges) == [("critic (loss)", "critic")]
