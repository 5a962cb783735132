"""A model with its own cache, bank and controller (here untrained), decoded by hand and then by unspool.

Before each token, the controller takes up to `budget` actions on the hidden state. A caller may force the first ones.
"""

import string

import torch
from torch import nn

import unspool
from unspool.backends import from_cached

STOP, READ, WRITE, THINK = range(4)
WIDTH, SLOTS = 32, 4


class Characters:
    alphabet = string.ascii_lowercase + string.digits + " -"
    vocab_size = len(alphabet)

    def encode(self, text):
        return [self.alphabet.index(character) for character in text]

    def decode(self, tokens):
        return "".join(self.alphabet[token] for token in tokens)


class Cache:
    def __init__(self, batch_size):
        self.keys = self.values = torch.zeros(batch_size, 0, WIDTH)
        self.bank = torch.zeros(batch_size, SLOTS, WIDTH)
        self.length = 0


class WorkspaceModel(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.embed, self.position = nn.Embedding(vocab_size, WIDTH), nn.Embedding(256, WIDTH)
        self.attention, self.think = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.controller, self.head = nn.Linear(WIDTH, 4), nn.Linear(WIDTH, vocab_size)

    def step(self, ids, cache, budget, forced):
        """From ids [B, T] to the next token's logits [B, V], the actions [B, budget] and the counts of edits [B]."""
        inputs = self.embed(ids) + self.position(cache.length + torch.arange(ids.shape[1]))
        queries, keys, values = self.attention(inputs).chunk(3, -1)
        cache.keys, cache.values = torch.cat([cache.keys, keys], 1), torch.cat([cache.values, values], 1)
        cache.length += ids.shape[1]
        hidden = inputs[:, -1:] + attend(queries[:, -1:], cache.keys, cache.values)

        actions = torch.full((len(ids), budget), STOP)
        for turn in range(budget):
            action = forced[turn] if turn < len(forced) else self.controller(hidden[:, 0]).argmax(-1)
            actions[:, turn] = torch.where((actions[:, :turn] == STOP).any(1), STOP, action)
            chosen = actions[:, turn, None, None]
            cache.bank = torch.where(chosen == WRITE, torch.cat([cache.bank[:, 1:], hidden], 1), cache.bank)
            hidden = hidden + (chosen == READ) * attend(hidden, cache.bank, cache.bank)
            hidden = hidden + (chosen == THINK) * self.think(hidden).tanh()
        return self.head(hidden[:, 0]), actions, (actions != STOP).sum(1)


attend = nn.functional.scaled_dot_product_attention


@torch.no_grad()
def by_hand(model, prompts, count, budget, forced=()):
    """The loop that unspool replaces. For each prompt: its tokens, and each one's actions and edits."""
    ids, cache, steps = torch.tensor(prompts), Cache(len(prompts)), []
    for _ in range(count):
        logits, actions, edits = model.step(ids, cache, budget, forced)
        ids = logits.argmax(-1, keepdim=True)
        steps.append((ids[:, 0], actions, edits))
    columns = (torch.stack(column, 1).tolist() for column in zip(*steps, strict=True))
    return list(zip(*columns, strict=True))


def adapt(model):
    def step(ids, cache, budget=3, forced=()):  # A request's context fills in the last two.
        logits, actions, edits = model.step(ids, cache, budget, forced)
        return logits, {"actions": actions, "edits": edits}

    backend = from_cached(step, Cache, Characters.vocab_size, context_length=256)
    return unspool.load(backend, tokenizer=Characters())


def as_by_hand(result):
    return result.tokens, [entry.actions.tolist() for entry in result.trace], [entry.edits for entry in result.trace]


def main():
    torch.manual_seed(0)
    model = WorkspaceModel(Characters.vocab_size)
    prompts, settings = ["room 12 ", "room 47 ", "gate 03 "], {"budget": 4, "forced": [WRITE]}
    with adapt(model) as engine:
        results = engine.generate_batch(prompts, max_tokens=12, context=settings)
        expected = by_hand(model, [engine.encode(prompt) for prompt in prompts], 12, **settings)
        print("the tokens and traces of the loop by hand:", [as_by_hand(result) for result in results] == expected)

        code = unspool.Regex(r"[a-z]{3}-[0-9]{2}")
        for candidate in engine.generate(prompts[0], beams=3, n=3, constraint=code, context=settings).candidates:
            print(candidate.text, "edits:", [entry.edits for entry in candidate.trace])


if __name__ == "__main__":
    main()
