"""What only a GPU has: the fused kernels, CUDA graphs and a second device."""

import numpy as np
import pytest
import torch
from transformers.masking_utils import chunked_causal_mask_function, sliding_window_causal_mask_function

import unspool
from tests.backends.torch.compare import PROMPTS, assert_like_generate, assert_same, generated
from tests.backends.torch.test_architectures import METHODS
from tests.backends.torch.tiny import DEVICE, VOCAB, build, plain_logits, tiny
from unspool.backends import Feed
from unspool.backends.torch import load
from unspool.backends.torch.attention import MaskRule

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="`make gpu` runs these where there is a CUDA GPU")
EXPERTS = ("mixtral", "gpt_oss", "deepseek_v3")


@pytest.mark.parametrize("model_type", METHODS["packed"])
def test_packed_models_get_the_kernels_and_dense_ones_get_graphs(model_type):
    driver = load(tiny(model_type))._plain
    assert driver.fused
    assert driver.graphs or model_type in EXPERTS
    torch.rand(1, device=DEVICE)  # This raises after a recording that failed.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"head_dim": 128}),
        ("llama", {"head_dim": 80, "num_attention_heads": 32, "num_key_value_heads": 1}),
        ("gemma2", {"head_dim": 256, "sliding_window": 150}),
        ("gpt_oss", {"head_dim": 64, "sliding_window": 150}),
        ("deepseek_v3", {}),
    ],
)
def test_long_ragged_steps_round_no_worse_than_the_models_own_forward(model_type, settings, dtype, monkeypatch):
    monkeypatch.setattr("unspool.backends.torch.packed._MOST_REREADS", 30_000)
    model = build(model_type, max_position_embeddings=512, **settings).to(dtype)
    model.set_attn_implementation("eager")
    sequences = np.random.default_rng(0).integers(3, VOCAB, (6, 400)).tolist()
    backend = load(model)
    assert backend._plain.fused
    states, given = [backend.open(None) for _ in sequences], [[] for _ in sequences]
    # Steps for the kernels, for torch's attention with and without a mask, and for graphs of several sizes.
    for sizes in ([70] * 5, [230, 120, 1, 1, 200, 60], [1] * 6, [9, 1, 20, 1, 3, 7], [20] * 6, [2], [1]):
        runs = zip(states, sequences, sizes, strict=False)
        feeds = [Feed(state, tokens[state.length :][:size], rows=size) for state, tokens, size in runs]
        for pieces, logits in zip(given, backend.forward(feeds), strict=False):
            pieces.append(logits.cpu())

    def whole():
        pairs = zip(sequences, states, strict=True)
        return torch.cat([plain_logits(model, tokens[: state.length]) for tokens, state in pairs])

    ours, theirs = torch.cat([piece for pieces in given for piece in pieces]), whole()
    model.float()
    exact = whole()
    if dtype == torch.float32:
        assert (ours - exact).abs().max() <= 1e-3 * exact.abs().max()
    else:
        assert (ours - exact).abs().mean() <= 1.25 * (theirs - exact).abs().mean()


def test_a_step_too_long_for_a_graph_uses_the_kernels_alone():
    prompts = np.random.default_rng(0).integers(3, VOCAB, (6, 100)).tolist()
    backend = load(tiny("llama"))
    outputs = backend.forward([Feed(backend.open(None), prompt, rows=100) for prompt in prompts])
    for prompt, logits in zip(prompts, outputs, strict=True):
        torch.testing.assert_close(logits.cpu(), plain_logits(tiny("llama"), prompt), atol=1e-3, rtol=0)
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_weights_that_move_are_not_read_at_their_old_address():
    model = build("llama")
    backend = load(model)
    state = backend.open(None)
    backend.forward([Feed(state, PROMPTS[0])])
    old = model.lm_head.weight.data
    model.lm_head.weight.data = old.clone()
    old.zero_()
    (logits,) = backend.forward([Feed(state, [7])])
    torch.testing.assert_close(logits.cpu(), plain_logits(model, [*PROMPTS[0], 7])[-1:], atol=1e-3, rtol=0)
    backend.weights_version()
    assert backend._plain.graphs.can_replay(1)


def test_a_model_that_leaves_the_gpu_is_followed():
    model = build("llama")
    with unspool.load(model) as engine:
        for device in ("cpu", DEVICE):
            assert_like_generate(engine, model.to(device), PROMPTS, max_tokens=4)


def test_the_owner_can_record_graphs_of_their_own():
    model = tiny("llama")
    with unspool.load(model) as engine:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            torch.rand(4, device=DEVICE)
        graph.replay()
        assert_like_generate(engine, model, PROMPTS, max_tokens=4)


def test_a_global_hook_sees_every_step():
    model, steps = tiny("llama"), []
    with (
        unspool.load(model) as engine,
        torch.nn.modules.module.register_module_forward_hook(lambda module, *_: steps.append(type(module))),
    ):
        engine.generate(PROMPTS[1], max_tokens=1)  # The hook also sees the probe of the driver that it needs.
        steps.clear()
        engine.generate(PROMPTS[1], max_tokens=5, ignore_eos=True)
    assert steps.count(type(model)) == 5


def test_a_draft_model_may_be_on_another_device():
    with unspool.load(tiny("llama"), draft_model=build("llama").cpu()) as engine:
        assert_same(engine.generate(PROMPTS[1], max_tokens=12, logprobs=0), generated(tiny("llama"), PROMPTS[1], 12))


@pytest.mark.parametrize("chunks", [False, True])
def test_the_kernels_begin_where_the_models_mask_does(chunks):
    positions = torch.arange(23, device=DEVICE)
    zero = positions.new_zeros(1)
    rule = chunked_causal_mask_function(5, zero) if chunks else sliding_window_causal_mask_function(5)
    mask = rule(zero, zero, positions[:, None], positions[None])
    assert torch.equal(MaskRule(rule, positions.device, 5).first_visible(positions), mask.int().argmax(1))
