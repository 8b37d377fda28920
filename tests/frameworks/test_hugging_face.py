"""Trainer, PEFT and accelerate, with a tiny GPT-2."""

import pytest
import torch
from scripts import alarms, cell, loss_named, source_at

from autograd_probe import probe
from autograd_probe.render.measures import cosines
from autograd_probe.render.table import flow_table

transformers, peft, accelerate = map(pytest.importorskip, ("transformers", "peft", "accelerate"))
pytestmark = pytest.mark.filterwarnings("ignore")


def tiny_gpt():
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["c_attn"], task_type="CAUSAL_LM"))


def train(model, folder, trainer_type=transformers.Trainer, **options):
    texts = torch.randint(20, (12, 6), generator=torch.Generator().manual_seed(0))
    quiet = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, max_steps=3, per_device_train_batch_size=2, **quiet, **options)
    trainer = trainer_type(model, arguments, train_dataset=[{"input_ids": text, "labels": text} for text in texts])
    trainer.train()
    return model.state_dict()


def same_bits(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def checkpointing(reentrant):
    return {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_accumulation_steps": 2}, checkpointing(False), checkpointing(True), {"bf16": True}],
    ids=["plain", "accumulation", "checkpoint", "reentrant", "bf16"],
)
def test_trainer(options, tmp_path):
    plain, model = train(tiny_gpt(), tmp_path, **options), tiny_gpt()
    with probe(log=None) as p:
        assert same_bits(train(model, tmp_path, **options), plain)
    assert (p.report.findings, p.report.iterations) == ([], 3)
    (update,) = p.report.updates
    assert update.optimizer == "trainer.optimizer"
    assert update.applied == {f"model.{name}": ["loss"] for name, _ in model.named_parameters()}


def test_trainer_with_lora(tmp_path):
    plain, model = train(with_lora(tiny_gpt()), tmp_path, **checkpointing(False)), with_lora(tiny_gpt())
    with probe(log=None) as p:
        assert same_bits(train(model, tmp_path, **checkpointing(False)), plain)
    assert p.report.findings == []
    assert loss_named(p.report, "loss").reaches == [
        f"model.{n}" for n, w in model.named_parameters() if w.requires_grad
    ]
    assert cell(p.report, "loss", "model.base_model.model.transformer.h.1.mlp.c_fc.weight") == "through"


def test_a_dead_term_in_a_trainers_compute_loss(tmp_path):
    class Regularised(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            outputs = model(**inputs)
            z_loss = outputs.logits.logsumexp(-1).square().mean().item()
            return outputs.loss + 0.1 * z_loss

    model = tiny_gpt()
    with probe(log=None) as p:
        train(model, tmp_path, Regularised)
    (finding,) = p.report.findings
    assert finding.message == "z_loss trains nothing: item() cut it off from model"
    assert source_at(finding, "cut") == "z_loss = outputs.logits.logsumexp(-1).square().mean().item()"


def test_a_hook_that_spoils_a_tensor_of_the_library(tmp_path):
    def scale(module, inputs):
        inputs[0].mul_(2)

    model = tiny_gpt()
    model.transformer.h[1].mlp.c_fc.register_forward_hook(lambda module, inputs, _: scale(module, inputs))
    with pytest.raises(RuntimeError), probe(log=None) as p:
        train(model, tmp_path)
    saved, write, raised = p.report.findings[0].sites
    assert (write.source.strip(), write.module) == ("inputs[0].mul_(2)", "model.transformer.h.1.mlp.c_fc")
    assert saved.source.strip() == raised.source.strip() == "trainer.train()"
    assert "addmm" in saved.library.source
    assert "backward" in raised.library.source


def accelerated(forgets_to_clear=False):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = tiny_gpt()
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer = accelerator.prepare(model, optimizer)
    for text in torch.randint(20, (6, 2, 6)):
        with accelerator.accumulate(model):
            language_loss = model(input_ids=text, labels=text).loss
            accelerator.backward(language_loss)
            optimizer.step()
            if not forgets_to_clear:
                optimizer.zero_grad()
    return model.state_dict()


def test_accelerate():
    accelerate.state.AcceleratorState._reset_state(True)
    plain = accelerated()
    with probe(log=None) as p:
        assert same_bits(accelerated(), plain)
    assert (p.report.findings, p.report.iterations) == ([], 3)
    assert (p.report.updates[0].optimizer, p.report.updates[0].applied["model.transformer.wte.weight"]) == (
        "optimizer",
        ["language_loss"],
    )
    with probe(log=None) as p:
        accelerated(forgets_to_clear=True)
    assert alarms(p.report) == ["stale-gradient"]
    assert source_at(p.report.findings[0], "step") == "optimizer.step()"


def tiny_mixtral():
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads, output_router_logits=True))


def test_mixtrals_losses_are_named_as_its_output_names_them():
    model, text = tiny_mixtral(), torch.randint(20, (2, 6))
    with probe(log=None) as p:
        outputs = model(text, labels=text)
        z_loss = outputs.logits.logsumexp(-1).square().mean()
        loss = outputs.loss + 1e-3 * z_loss
        loss.backward()
    assert loss_named(p.report, "loss").terms == ["outputs.loss", "z_loss"]
    assert loss_named(p.report, "outputs.loss").terms == ["ForCausalLMLoss", "aux_loss"]
    auxiliary = loss_named(p.report, "aux_loss")
    assert auxiliary.terms == []
    assert "model.lm_head.weight" not in auxiliary.reaches


def test_mixtrals_auxiliary_loss_is_a_term_under_the_trainer(tmp_path):
    with probe(log=None) as p:
        train(tiny_mixtral(), tmp_path)
    assert [loss.name for loss in p.report.losses] == ["loss", "ForCausalLMLoss", "aux_loss"]


def test_what_the_trainer_does_itself_is_shown_at_its_own_lines(tmp_path):
    with probe(log=None) as p:
        train(tiny_gpt(), tmp_path)
    text = str(p.report)
    assert "test_hugging_face.py" not in text
    assert "trainer.py:" in text and "accelerator.py:" in text


def test_an_output_that_is_added_again_keeps_its_name_and_is_compared_as_a_whole():
    model, text = tiny_mixtral(), torch.randint(20, (2, 6))
    gate = model.model.layers[0].mlp.gate.weight
    out = model(text, labels=text)
    whole, again = (torch.autograd.grad(part, gate, retain_graph=True)[0] for part in (out.loss, 0.1 * out.aux_loss))
    with probe(log=None, measure=True) as p:
        out = model(text, labels=text)
        loss = out.loss + 0.1 * out.aux_loss
        loss.backward()
    assert loss_named(p.report, "loss").terms == ["out.loss", "out.aux_loss"]
    assert loss_named(p.report, "out.loss").terms == ["ForCausalLMLoss", "aux_loss"]
    (dots,) = [each.dots for each in p.report.overlaps if each.losses == ["out.loss", "out.aux_loss"]]
    assert dots["model.model.layers.0.mlp.gate.weight"] == pytest.approx(float((whole * again).sum()), rel=1e-3)
    pairs = {(each.first, each.second) for each in cosines(p.report, flow_table(p.report))}
    assert pairs == {("out.loss", "out.aux_loss"), ("ForCausalLMLoss", "aux_loss")}


def test_a_mixtral_that_is_called_several_times_shows_no_inner_variable():
    model, texts = tiny_mixtral(), torch.randint(20, (2, 1, 6))
    with probe(log=None) as p:
        total = 0
        for text in texts:
            total = total + model(text, labels=text).loss
        total.backward()
    assert [loss.name for loss in p.report.losses] == ["total", "ForCausalLMLoss", "aux_loss"]
    with probe(log=None) as p:
        chosen = model(texts[0], labels=texts[0])
        rejected = model(texts[1], labels=texts[1])
        margin = chosen.loss - rejected.loss
        margin.backward()
    assert loss_named(p.report, "chosen.loss").terms == ["ForCausalLMLoss", "aux_loss"]
    assert [term.partition("@")[0] for term in loss_named(p.report, "rejected.loss").terms] == [
        "ForCausalLMLoss",
        "aux_loss",
    ]
