"""Models that others wrote and trained. `make pretrained` runs these; they download from the Hugging Face Hub."""

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from scripts import cell, loss_named, source_at
from torch import nn

from autograd_probe import probe


def test_gpt2_with_a_second_head():
    gpt, topic_head = (
        transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train(),
        nn.Linear(768, 3),
    )
    optimizer = torch.optim.SGD([*gpt.parameters(), *topic_head.parameters()], lr=1e-4)
    tokens = torch.randint(50_000, (2, 8))
    with probe() as p:
        for _ in range(2):
            output = gpt(tokens, labels=tokens, output_hidden_states=True)
            language_loss = output.loss
            topic_loss = F.cross_entropy(topic_head(output.hidden_states[3][:, -1]), torch.tensor([0, 2]))
            optimizer.zero_grad()
            (language_loss + 0.5 * topic_loss).backward()
            optimizer.step()
    assert p.report.findings == []
    assert loss_named(p.report, "language_loss").reaches == [f"gpt.{name}" for name, _ in gpt.named_parameters()]
    assert [cell(p.report, "topic_loss", f"gpt.transformer.h.{n}.ln_1.bias") for n in (2, 3)] == ["applied", "-"]


def test_resnet_with_a_fault_in_a_hook():
    def silence(module, inputs, output):
        output[:, :4] = 0

    resnet = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).train()
    resnet.layer3[1].register_forward_hook(silence)
    with pytest.raises(RuntimeError), probe() as p:
        loss = F.cross_entropy(resnet(torch.randn(2, 3, 64, 64)), torch.tensor([1, 2]))
        loss.backward()
    finding = p.report.findings[0]
    print(finding)
    assert source_at(finding, "write") == "output[:, :4] = 0"
    assert (finding.sites[0].module, finding.sites[0].library.source.strip()) == (
        "resnet.layer3.1.act2",
        "x = self.act2(x)",
    )
    assert finding.help[0].endswith("output[:, :4] = 0\nreturn output")
