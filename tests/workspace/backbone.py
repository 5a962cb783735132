"""A toy back end with hidden states and a head, and a text for it."""

import numpy as np

from tests.support.models import ToyBackend

VOCAB, HIDDEN = 24, 32


def table(rows, salt):
    """Arbitrary numbers from integer arithmetic, so that the saved fixture fits in any NumPy version."""
    places = np.arange(rows * HIDDEN, dtype=np.int64) + 1000 * salt
    return ((places**2 * 7919 + places**3 * 31) % 1009 / 504.5 - 1).reshape(rows, HIDDEN).astype(np.float32)


class Backbone(ToyBackend):
    """The hidden state mixes the last three tokens' embeddings."""

    def __init__(self, salt=1, head_salt=9, vocab_size=VOCAB, **settings):
        super().__init__(vocab_size, **settings)
        self.embeddings, self.weights = table(vocab_size, salt), table(vocab_size, head_salt) / 3
        self.hidden_tokens = 0

    def states_of(self, tokens):
        own = np.concatenate([np.zeros((2, HIDDEN), np.float32), self.embeddings[list(tokens)]])
        return own[2:] + own[1:-1] / 2 + own[:-2] / 4

    def logits(self, tokens, context=None):
        return self.head(self.states_of(tokens)[-1:])[0]

    def hidden(self, feeds):
        self.forward(feeds)
        self.hidden_tokens += sum(len(feed.tokens) for feed in feeds)
        return [self.states_of(feed.state.tokens)[-len(feed.tokens) :] for feed in feeds]

    def head(self, hidden, vocab=None):
        return np.vecdot(hidden[:, None], self.weights if vocab is None else self.weights[vocab])

    def head_weights(self):
        return self.weights


def half_predictable(count, seed):
    """A low token fixes the next, which the backbone does not know; after a high one the backbone is right."""
    random, backbone, tokens = np.random.default_rng(seed), Backbone(), [0]
    while len(tokens) < count:
        if tokens[-1] < VOCAB // 3:
            tokens.append((5 * tokens[-1] + 7) % VOCAB)
        else:
            tokens.append(int(np.argmax(backbone.logits(tokens[-3:]) + random.gumbel(size=VOCAB))))
    return tokens
