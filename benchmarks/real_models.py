"""Steps of real architectures, so narrow that Python is the bottleneck, as it is on a fast GPU."""

import peft
import torch
import transformers
from torch import nn
from torch.distributions import Categorical

SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}

transformers.logging.set_verbosity_error()


def trainer(model, compute_loss):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-5)

    def step():
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def language_trainer(model, **options):
    tokens = torch.randint(256, (2, 16))
    return trainer(model, lambda: model(tokens, labels=tokens, **options).loss)


def wav2vec2():
    """Its loss has two terms, which lie in a file of the library's with some 2,000 lines."""
    layers = {"num_hidden_layers": 2, "conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    config = transformers.Wav2Vec2Config(hidden_size=48, intermediate_size=32, layerdrop=0.0, **layers)
    model, sound = transformers.Wav2Vec2ForPreTraining(config), torch.randn(2, 400)
    masks = {"mask_time_indices": torch.rand(2, 39) > 0.5, "sampled_negative_indices": torch.randint(39, (2, 39, 4))}
    return trainer(model, lambda: model(sound, **masks).loss)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def narrow_llama():
    return language_trainer(llama())


def checkpointed_lora():
    model = llama()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear")).train()
    return language_trainer(model, use_cache=False)


def mixtral():
    config = transformers.MixtralConfig(num_local_experts=8, output_router_logits=True, **SIZES)
    return language_trainer(transformers.MixtralForCausalLM(config))


def generate_then_train():
    model, prompt = llama(), torch.randint(256, (2, 4))

    def compute_loss():
        text = model.generate(prompt, max_new_tokens=16, min_new_tokens=16, do_sample=True, pad_token_id=0)
        return model(text, labels=text).loss

    return trainer(model, compute_loss)


def rollout_then_train():
    policy = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))

    def compute_loss():
        states, actions = torch.randn(32, 4), torch.zeros(32, dtype=torch.long)
        with torch.no_grad():
            for index, state in enumerate(states):
                actions[index] = Categorical(logits=policy(state)).sample()
        return -Categorical(logits=policy(states)).log_prob(actions).mean()

    return trainer(policy, compute_loss)
