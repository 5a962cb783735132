"""A feed's embeddings, positions, spans and layers give what one plain call of the model gives."""

import numpy as np
import pytest
import torch

from tests.backends.torch.tiny import build, tiny
from tests.backends.torch.vision import vision_model
from tests.backends.wide_steps import BAD_FIELDS, assert_like_transformers, assert_near, draw, each_field_and_all
from unspool.backends import Feed
from unspool.backends.protocol import HEAD_INPUT, OPTIONAL_FIELDS
from unspool.backends.torch import load
from unspool.errors import InputError

SUPPORTED = {
    **dict.fromkeys(["llama", "gpt2", "mistral", "gemma3_text", "granite", "gpt_oss"], OPTIONAL_FIELDS),
    **dict.fromkeys(["gpt_neo", "gemma4_text", "lfm2", "qwen3_5_text"], ("embeddings", "positions", "layers", "steer")),
    **dict.fromkeys(["bloom", "mamba", "jamba", "rwkv"], ("embeddings", "layers", "steer")),
}


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", SUPPORTED)
def test_each_field_alone_and_in_a_batch(model_type):
    model = tiny(model_type)
    backend = load(model)
    assert tuple(filter(backend.supports_field, OPTIONAL_FIELDS)) == SUPPORTED[model_type]
    assert_like_transformers(backend, model, each_field_and_all(backend, 16))


@pytest.mark.parametrize("method", ["packed", "ragged batches"])
def test_three_rows_of_positions(method):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    model = vision_model("qwen2_vl") if method == "packed" else build("qwen3_5_text", rope_parameters=rope)
    backend = load(model)
    assert backend.method == method
    sequences = [draw(backend, 12, ["positions", "embeddings"], seed, axes=axes) for seed, axes in enumerate((3, 1, 3))]
    assert_like_transformers(backend, model, sequences)


def test_the_heads_input_differs_from_the_last_layer_where_the_model_transforms_it():
    backend = load(tiny("roberta"))
    feed = Feed(backend.open(None), [4, 5, 6], 3, layers=[HEAD_INPUT, -1])
    (logits,) = backend.forward([feed])
    assert_near(backend.head(feed.hidden_states[HEAD_INPUT]), torch.as_tensor(logits).cpu().numpy())
    assert not (feed.hidden_states[HEAD_INPUT] == feed.hidden_states[-1]).all()


@pytest.mark.filterwarnings("ignore:.*runs without a cache")
@pytest.mark.parametrize(
    ("model_type", "settings", "name"),
    [
        ("lfm2", {}, "spans"),
        ("bloom", {}, "positions"),
        ("falcon", {"alibi": True}, "positions"),  # It takes position_ids, and ignores them.
        ("openai-gpt", {}, "embeddings"),
        ("t5", {}, "layers"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}}, "positions"),
    ],
)
def test_a_field_that_the_model_cannot_honour_is_refused_by_name(model_type, settings, name):
    backend = load(build(model_type, **settings))
    with pytest.raises(InputError, match=f"cannot take a feed's {name}"):
        backend.forward([draw(backend, 12, [name]).feed(backend.open(None))])


def test_a_state_with_a_context_gives_hidden_states_and_refuses_the_rest():
    backend = load(tiny("gpt2"))
    context = {"token_type_ids": np.array([[1, 1, 2]])}
    feed = Feed(backend.open(context), [4, 5, 6], layers=[1])
    backend.forward([feed])
    inputs = {"input_ids": [[4, 5, 6]], **context}
    inputs = {name: torch.tensor(value, device=tiny("gpt2").device) for name, value in inputs.items()}
    with torch.no_grad():
        expected = tiny("gpt2")(**inputs, output_hidden_states=True).hidden_states[1][0]
    assert_near(feed.hidden_states[1], expected.cpu().numpy())
    with pytest.raises(InputError, match="context cannot take a feed's spans"):
        backend.forward([Feed(backend.open(context), [4, 5, 6], spans=[(0, 2)])])


def test_bad_values_are_refused():
    backend = load(tiny("llama"))
    for fields in BAD_FIELDS:
        with pytest.raises(InputError, match=f"a feed's {next(iter(fields))} must"):
            backend.forward([Feed(backend.open(None), [1, 2, 3], **fields)])


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_a_refused_layer_leaves_the_state_as_it_was(model_type):
    backend = load(tiny(model_type))
    state = backend.open(None)
    with pytest.raises(InputError, match="layers must be"):
        backend.forward([Feed(state, [1, 2, 3], layers=[9])])
    assert_near(*(backend.forward([Feed(each, [1, 2, 3])])[0] for each in (state, backend.open(None))))
