"""Feeds with embeddings, positions, spans, layers and steering, and what transformers computes for them."""

from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import torch

from unspool.backends import Feed
from unspool.backends.protocol import OPTIONAL_FIELDS

STEERED_FROM = 3


@dataclass
class Wide:
    """One whole sequence, with the optional fields counted from its start."""

    tokens: list
    embeddings: dict = field(default_factory=dict)
    positions: np.ndarray | None = None
    spans: tuple = ()
    layers: tuple = ()
    steer: dict | None = None
    """It applies from `STEERED_FROM` on."""

    def feed(self, state, end=None, rows=None):
        start, end = state.length, end or len(self.tokens)
        return Feed(
            state,
            self.tokens[start:end],
            end - start if rows is None else rows,
            embeddings={index - start: row for index, row in self.embeddings.items() if start <= index < end},
            positions=None if self.positions is None else self.positions[..., start:end],
            spans=[(low - start, high - start) for low, high in self.spans if start <= low < end],
            layers=self.layers,
            steer=self.steer,
            steered=max(0, end - max(start, STEERED_FROM)),
        )


def draw(backend, length, names, seed=0, spans=None, axes=1):
    """A random sequence that sets the named fields."""
    random = np.random.default_rng(seed)
    values = {
        "embeddings": {
            int(index): random.normal(0, 0.5, backend.embedding_size).astype(np.float32)
            for index in random.choice(length, length // 3, replace=False)
        },
        "positions": random.integers(0, 100, length if axes == 1 else (axes, length)),
        "spans": spans or ((1, 4), (4, length // 2), (length - 3, length)),
        "layers": (0, 1, -2, -1),
        "steer": {0: np.random.default_rng(seed).normal(0, 1, backend.hidden_size).astype(np.float32)},
    }
    return Wide(random.integers(3, 90, length).tolist(), **{name: values[name] for name in names})


def masks(config, wide, device):
    """Additive masks [1, 1, tokens, tokens]. A window limits only how far back a token sees, as in Gemma 3."""
    size = len(wide.tokens)
    sees = torch.ones(size, size, dtype=torch.bool).tril()
    for start, end in wide.spans:
        sees[start:end, start:end] = True
    near = sees.triu(1 - (getattr(config, "sliding_window", None) or size))
    full, sliding = (torch.where(each, 0.0, -1e30)[None, None].to(device) for each in (sees, near))
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return {"full_attention": full, "sliding_attention": sliding}
    return sliding if config.model_type == "mistral" else full


@torch.no_grad()
def reference(model, wide):
    """The logits and all hidden states of one plain call."""
    ids = torch.tensor([wide.tokens], device=model.device)
    embeddings = model.get_input_embeddings()(ids)
    for index, row in wide.embeddings.items():
        embeddings[0, index] = torch.tensor(row)
    # Without a mask, transformers takes positions that do not count up for several packed sequences.
    inputs = {"inputs_embeds": embeddings, "attention_mask": torch.ones_like(ids)}
    if wide.spans:
        inputs["attention_mask"] = masks(model.config.get_text_config(), wide, model.device)
    if wide.positions is not None:
        inputs["position_ids"] = torch.tensor(wide.positions, device=model.device).unsqueeze(-2)
    if getattr(model.config, "hidden_size_per_layer_input", 0):
        inputs["per_layer_inputs"] = model.model.get_per_layer_inputs(ids, None)
    with ExitStack() as hooks:
        for layer, vector in (wide.steer or {}).items():

            def add(_, __, output, vector=vector):
                hidden = output if isinstance(output, torch.Tensor) else output[0]
                hidden[:, STEERED_FROM:] += torch.tensor(vector, device=model.device)

            blocks = next(each for each in model.get_decoder().modules() if isinstance(each, torch.nn.ModuleList))
            hooks.enter_context(blocks[layer].register_forward_hook(add, prepend=True))
        output = model(**inputs, use_cache=False, output_hidden_states=True)
    return output.logits[0].cpu().numpy(), [states[0].cpu().numpy() for states in output.hidden_states]


def assert_near(given, expected):
    given = torch.as_tensor(given).cpu().numpy()
    assert given.shape == expected.shape
    assert np.abs(given - expected).max(initial=0) <= 3e-4 * np.abs(expected).max(initial=0)


def assert_like_transformers(backend, model, sequences, cut=4):
    """Run each sequence alone and whole, then all together in two steps, of which the second wants one row."""
    expected = [reference(model, wide) for wide in sequences]

    def step(states, members, end=None, rows=None):
        feeds = [sequences[member].feed(state, end, rows) for member, state in zip(members, states, strict=True)]
        for member, feed, logits in zip(members, feeds, backend.forward(feeds), strict=True):
            all_logits, all_states = expected[member]
            stop = feed.state.length
            assert_near(logits, all_logits[stop - feed.rows : stop])
            assert set(feed.hidden_states) == set(feed.layers)
            for layer, rows_of_layer in feed.hidden_states.items():
                assert_near(rows_of_layer, all_states[layer][stop - len(feed.tokens) : stop])

    members = range(len(sequences))
    for member in members:
        step([backend.open(None)], [member])
    states = [backend.open(None) for _ in members]
    step(states, members, cut)
    step(states, members, rows=1)


def each_field_and_all(backend, length, **settings):
    """A plain sequence, one for each supported field, and one with all of them."""
    names = [name for name in OPTIONAL_FIELDS if backend.supports_field(name)]
    choices = [[], *([name] for name in names), names]
    return [draw(backend, length + seed % 2, chosen, seed, **settings) for seed, chosen in enumerate(choices)]


BAD_FIELDS = [
    {"embeddings": {3: np.zeros(32, np.float32)}},
    {"embeddings": {-1: np.zeros(32, np.float32)}},
    {"embeddings": {1.0: np.zeros(32, np.float32)}},
    {"embeddings": {0: np.zeros(31, np.float32)}},
    {"embeddings": {0: np.zeros((1, 32), np.float32)}},
    {"positions": [0, 1]},
    {"positions": [0, 1, -1]},
    {"positions": [0, 1, 2**40]},
    {"positions": [0, 1, 2.5]},
    {"positions": np.zeros((3, 3), int)},
    {"spans": [(0, 4)]},
    {"spans": [(-1, 2)]},
    {"spans": [(2, 2)]},
    {"spans": [(0, 2), (1, 3)]},
    {"spans": [(0, 3)], "tentative": 1},
    {"steer": {2: np.zeros(32, np.float32)}},
    {"steer": {0: np.zeros(31, np.float32)}},
    {"layers": [3]},
    {"layers": [-4]},
    {"layers": ["last"]},
]
"""For three tokens, in a model of width 32 with two blocks and no M-RoPE."""
