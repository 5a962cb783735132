"""Prediction heads as transformers computes them, and tiny models that are trained together with theirs."""

import numpy as np
import torch
from safetensors.numpy import load_file
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpLayer

from tests.backends.native.checkpoints import write
from tests.backends.native.configs import BASE, FULL, LINEAR

# The beginnings of names in a published checkpoint, and in transformers' MtpLayer.
MTP_NAMES = {
    "mtp.fc.": "eh_proj.",
    "mtp.pre_fc_norm_embedding.": "enorm.",
    "mtp.pre_fc_norm_hidden.": "hnorm.",
    "mtp.norm.": "post_norm.",
    "mtp.layers.0.": "mtp_block.",
}


def renamed(tensors, names):
    return {new + key.removeprefix(old): tensors[key] for key in tensors for old, new in names if key.startswith(old)}


def mtp_layer(model, folder=None):
    """transformers' generic head, made of this family's block and norm."""
    body = model.model
    layer = MtpLayer(model.config, type(body.layers[0]), type(body.norm), model.config.layer_types.index(FULL))
    if folder is not None:
        stored = renamed(load_file(folder / "model.safetensors"), MTP_NAMES.items())
        layer.load_state_dict({name: torch.tensor(values) for name, values in stored.items()})
    return layer


def run_mtp(model, layer, tokens, hidden):
    """`tokens` is [batch, length], and `hidden` has the state of the token before each."""
    batch, length = tokens.shape
    embeddings, positions = model.model.embed_tokens(tokens), torch.arange(length).expand(batch, -1)
    angles = model.model.rotary_emb(
        embeddings, positions if "next" in model.config.model_type else positions.expand(3, -1, -1)
    )
    mask = torch.full((length, length), -torch.inf).triu(1)[None, None]
    return layer(embeddings, hidden, angles, mask, positions, None)


@torch.no_grad()
def mtp_logits(model, layer, text, length):
    """The rows for the text after its first `length` tokens. Each runs the head over all before it, with no cache."""
    tokens = torch.tensor([text])
    hidden = model.model(tokens[:, :length], use_cache=False).last_hidden_state
    for end in range(length, len(text)):
        hidden = torch.cat([hidden, run_mtp(model, layer, tokens[:, 1 : end + 1], hidden)[:, -1:]], dim=1)
    return model.lm_head(hidden[0, length:]).numpy()


@torch.no_grad()
def assistant_logits(model, assistant, text, length):
    """Likewise, as transformers' SinglePositionMultiTokenCandidateGenerator calls an assistant."""
    tokens = torch.tensor([text])
    output = model.model(tokens[:, :length], use_cache=False, return_shared_kv_states=True)
    shared, hidden, rows = dict(output.shared_kv_states), output.last_hidden_state[:, -1:], []
    # A sliding cache keeps the positions that the next token will see, which are one fewer than the window.
    shared["sliding_attention"] = [
        each[:, :, 1 - model.config.sliding_window :] for each in shared["sliding_attention"]
    ]
    for token in tokens[0, length:]:
        inputs = torch.cat([model.get_input_embeddings()(token.view(1, 1)), hidden], dim=-1)
        step = assistant(inputs_embeds=inputs, position_ids=torch.tensor([[length]]), shared_kv_states=shared)
        hidden = step.last_hidden_state
        rows.append(step.logits[0, 0].numpy())
    return np.array(rows)


class Tours:
    """Texts that n-grams cannot guess. The first token chooses an order of all the places, and no place comes twice.

    A head is never given the first token, so it can know the order only from the model's hidden states or keys.
    """

    PLACES, ORDERS = 60, 4

    def __init__(self):
        self._random = np.random.RandomState(0)
        self._orders = [self._random.permutation(self.PLACES) for _ in range(self.ORDERS)]

    def text(self, order, start, length):
        return [self.PLACES + order, *np.roll(self._orders[order], -start)[: length - 1].tolist()]

    def batch(self, size, length):
        starts = self._random.randint(self.PLACES, size=size)
        return torch.tensor([self.text(row % self.ORDERS, start, length) for row, start in enumerate(starts)])


TRAINED = BASE | {
    "model_type": "qwen3_5_text",
    "vocab_size": Tours.PLACES + Tours.ORDERS,
    "hidden_size": 48,
    "intermediate_size": 128,
    "layer_types": [LINEAR, FULL],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "pad_token_id": None,
}


def train_with_head(folder, steps=200):
    """Train a Qwen3.5 and its head on tours, and save them as one checkpoint."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**TRAINED))
    layer, tours = mtp_layer(model), Tours()
    optimiser = torch.optim.Adam([*model.parameters(), *layer.parameters()], 8e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.1, steps)
    for _ in range(steps):
        tokens = tours.batch(12, 44)
        states = [model.model(tokens, use_cache=False).last_hidden_state]
        for depth in (1, 2):  # The second run teaches it to go on from its own result.
            states.append(run_mtp(model, layer, tokens[:, depth:], states[-1][:, :-1]))
        logits = [model.lm_head(hidden[:, :-1]).transpose(1, 2) for hidden in states]
        optimiser.zero_grad()
        sum(cross_entropy(rows, tokens[:, depth + 1 :]) for depth, rows in enumerate(logits)).backward()
        optimiser.step()
        schedule.step()
    tensors = model.state_dict() | renamed(layer.state_dict(), [(new, old) for old, new in MTP_NAMES.items()])
    return write(folder, TRAINED, {name: values.numpy() for name, values in tensors.items()})
