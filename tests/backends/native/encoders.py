"""Tiny encoders, saved as sentence-transformers saves them."""

import json

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[", "]", "SEP", *"abcdefghijklmnopqrstuvwxyz"]
SHAPE = {
    "vocab_size": len(WORDS),
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 302,
    "pad_token_id": 1,
}
KINDS = {
    "bert": ({}, "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"),
    "xlm-roberta": ({"type_vocab_size": 1}, "[CLS] $A [SEP]", "[CLS] $A [SEP] [SEP] $B [SEP]"),
    "qwen3": ({"num_key_value_heads": 1, "head_dim": 16}, "$A [SEP]", "$A $B"),
}


def save(folder, kind="bert", auto=transformers.AutoModel, **config):
    """The model and its tokenizer."""
    own, single, pair = KINDS[kind]
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **SHAPE | own | config)).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(0, 0.15).add_(parameter.ndim == 1 and name.endswith("weight"))
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(WORDS[:4])
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, [("[CLS]", 0), ("[SEP]", 2)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return model, tokenizer


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def add_modules(folder, pooling, *later):
    kinds = ["Transformer", "Pooling", *later]
    paths = ["", *(f"{number}_{kind}" for number, kind in enumerate(kinds) if number)]
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in zip(paths, kinds, strict=True)
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling" / "config.json", pooling)


@torch.no_grad()
def states(model, ids):
    return model(torch.tensor([ids])).last_hidden_state[0].numpy()
