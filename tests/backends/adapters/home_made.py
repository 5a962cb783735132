"""A small transformer, with its cache kept in the ways that people keep one."""

from types import SimpleNamespace

import torch
from torch import nn

VOCAB, WIDTH, HEADS, LAYERS, ROOM = 20, 8, 2, 2, 48


class Preallocated:
    """As nanochat's: the batch is the second axis, and a number says how large it is."""

    def __init__(self, batch_size):
        self.batch_size, self.lengths = batch_size, torch.zeros(batch_size, dtype=torch.int32)
        self.stored = torch.zeros(LAYERS, batch_size, ROOM, 2 * WIDTH)

    def extend(self, layer, new):
        assert len(new) == self.batch_size
        start = int(self.lengths[0])
        self.stored[layer, :, start : start + new.shape[1]] = new
        self.lengths += new.shape[1] * (layer == LAYERS - 1)
        return self.stored[layer, :, : start + new.shape[1]]


class Growing:
    """It starts empty, has time as its first axis, and gains a tensor in every call."""

    __slots__ = ("pieces",)

    def __init__(self, batch_size):
        self.pieces = {}

    def extend(self, layer, new):
        self.pieces.setdefault(layer, []).append(new.transpose(0, 1))
        return torch.cat(self.pieces[layer]).transpose(0, 1)


class Folded:
    """The batch and the heads share an axis."""

    def __init__(self, batch_size):
        self.layers = [torch.zeros(batch_size * HEADS, WIDTH, 0)] * LAYERS

    def extend(self, layer, new):
        self.layers[layer] = torch.cat([self.layers[layer], new.mT.reshape(-1, WIDTH, new.shape[1])], 2)
        return self.layers[layer].reshape(len(new), 2 * WIDTH, -1).mT


class ListPerRow:
    def __init__(self, batch_size):
        self.rows = [[[] for _ in range(LAYERS)] for _ in range(batch_size)]

    def extend(self, layer, new):
        for row, vectors in zip(self.rows, new.tolist(), strict=True):
            row[layer] += vectors
        return torch.tensor([row[layer] for row in self.rows])


class LateArchive:
    """Its older positions move into a tensor that exists only after 12 tokens."""

    def __init__(self, batch_size):
        self.recent, self.archive = [torch.zeros(batch_size, 0, 2 * WIDTH)] * LAYERS, {}

    def extend(self, layer, new):
        old = [self.archive[f"layer {layer}"]] if f"layer {layer}" in self.archive else []
        whole = torch.cat([*old, self.recent[layer], new], 1)
        if whole.shape[1] >= 12:
            self.archive[f"layer {layer}"] = whole[:, :12]
        self.recent[layer] = whole[:, 12:] if whole.shape[1] >= 12 else whole
        return whole


class Hidden:
    """Nothing in it can be seen from outside, so it needs `select`."""

    def __init__(self, batch_size, layers=None):
        layers = layers or [torch.zeros(batch_size, 0, 2 * WIDTH)] * LAYERS
        self.layers = lambda: layers

    def extend(self, layer, new):
        self.layers()[layer] = torch.cat([self.layers()[layer], new], 1)
        return self.layers()[layer]

    def select(self, rows):
        return Hidden(len(rows), [layer[rows] for layer in self.layers()])


class Transformer(nn.Module):
    def __init__(self, masks_chunks=True):
        """Without `masks_chunks` it is causal only as many loops need: in a prompt, and for single tokens."""
        super().__init__()
        torch.manual_seed(0)
        self.masks_chunks, self.shapes = masks_chunks, []
        self.embed, self.position = nn.Embedding(VOCAB, WIDTH), nn.Embedding(ROOM, WIDTH)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(LAYERS))
        self.dropout, self.head = nn.Dropout(0.5), nn.Linear(WIDTH, VOCAB)

    def run(self, ids, extend, positions=None, visible=None):
        self.shapes.append(tuple(ids.shape))
        hidden, size = self.embed(ids), ids.shape[1]
        for layer, block in enumerate(self.blocks):
            projected = 2 * block(hidden)
            keys, values = extend(layer, projected[..., WIDTH:]).chunk(2, -1)
            length = keys.shape[1]
            sees = torch.ones(size, length, dtype=torch.bool).tril(
                length - size if self.masks_chunks or size == 1 else 0
            )
            sees = sees if visible is None else sees & visible[:, None].bool()
            weights = (projected[..., :WIDTH] @ keys.mT).masked_fill(~sees, -1e9).softmax(-1)
            places = torch.arange(length - size, length) if positions is None else positions
            hidden = hidden + self.dropout(weights @ values) + self.position(places)
        return self.head(hidden)

    def forward(self, ids, cache=None):
        return self.run(ids, (lambda layer, new: new) if cache is None else cache.extend)


class Usual(Transformer):
    """It has transformers' usual `forward`, and nothing else of transformers."""

    def __init__(self, style="object", reads_mask=True):
        super().__init__()
        self.style, self.reads_mask, self.config = style, reads_mask, SimpleNamespace(max_position_embeddings=ROOM)

    def forward(self, input_ids, attention_mask=None, position_ids=None, past_key_values=None):
        assert attention_mask.shape[1] <= ROOM
        present = []

        def extend(layer, new):
            if self.style == "fills a cache":
                return past_key_values.update(new[:, None], new[:, None], layer)[0][:, 0]
            present.append(new if past_key_values is None else torch.cat([past_key_values[layer], new], 1))
            return present[-1]

        logits = self.run(input_ids, extend, position_ids, attention_mask if self.reads_mask else None)
        whole = SimpleNamespace(logits=logits, past_key_values=tuple(present))
        return {"object": whole, "tuple": (logits, tuple(present)), "fills a cache": {"logits": logits}}[self.style]


_PLAIN = Transformer().eval()


@torch.no_grad()
def uncached(tokens):
    return _PLAIN(torch.tensor([tokens]))[0, -1].numpy()
