"""The manual's decoding methods, as they are printed, against references on transformers' models."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from scipy.spatial.distance import jensenshannon

import unspool
from tests.backends.native.checkpoints import random_tensors, write
from tests.backends.native.configs import LLAMA
from tests.backends.torch.compare import PROMPTS, generated, plain_greedy
from tests.product.manual import ROOT, examples


@torch.no_grad()
def dola(model, _, tokens):
    """Chuang et al., 2024."""
    output = model(torch.tensor([tokens]), output_hidden_states=True)
    mature = output.logits[0, -1].double().softmax(0)
    early = [model.lm_head(output.hidden_states[layer][0, -1]).double().softmax(0) for layer in (0, 2, 4)]
    premature = max(early, key=lambda each: jensenshannon(mature.numpy(), each.numpy()))
    return (mature / premature).masked_fill(mature < 0.1 * mature.max(), 0)


@torch.no_grad()
def contrast(model, amateur, tokens):
    """Li et al., 2023."""
    strong, weak = (each(torch.tensor([tokens])).logits[0, -1].double().softmax(0) for each in (model, amateur))
    return (strong / weak).masked_fill(strong < 0.1 * strong.max(), 0)


@pytest.mark.sweep
@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", ["dola", "contrast", "watermark"])
def test_a_recipe_equals_its_reference_alone_and_in_a_batch(name, backend, tmp_path, monkeypatch):
    monkeypatch.setenv("UNSPOOL_CACHE", str(tmp_path / "cache"))
    config = LLAMA | {"num_hidden_layers": 6, "eos_token_id": None}
    folders = [write(tmp_path / str(seed), config, random_tensors(config, 0.15, seed)) for seed in range(2)]
    model, other = map(transformers.AutoModelForCausalLM.from_pretrained, folders)
    model.generation_config.eos_token_id = None
    if name == "watermark":
        marked = transformers.WatermarkingConfig()
        expected = [generated(model, prompt, 20, watermarking_config=marked)[0][0] for prompt in PROMPTS]
    else:
        reference = {"dola": dola, "contrast": contrast}[name]
        expected = [plain_greedy(lambda tokens: reference(model, other, tokens), prompt, 20) for prompt in PROMPTS]

    [example] = [each for each in examples(ROOT / "docs" / "own_methods.md", "python") if f"def {name}(" in each]
    assert len(example.splitlines()) < 15
    engine, amateur = (unspool.load(folder, backend=backend, precision="exact") for folder in folders)
    results = []

    def generate(self, prompts, **options):
        """The example's own call, for more prompts and tokens. These models have no tokenizer, and so no text."""
        results[:] = self.generate_batch(prompts, **options | {"max_tokens": 20})
        return SimpleNamespace(text="")

    monkeypatch.setattr(type(engine), "generate", generate)
    with engine, amateur:
        assert expected != [result.tokens for result in engine.generate_batch(PROMPTS, max_tokens=20)]
        for part in slice(None), slice(1), slice(2, 3):
            exec(example, {"unspool": unspool, "np": np, "engine": engine, "amateur": amateur, "france": PROMPTS[part]})
            assert [result.tokens for result in results] == expected[part]
