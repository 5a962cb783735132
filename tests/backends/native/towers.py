"""Tiny vision models in folders, with transformers' own processors for them."""

import json

import numpy as np
import PIL.Image
import torch
import transformers
from safetensors.numpy import load_file, save_file

from tests.backends.native.configs import GEMMA3, LLAMA, QWEN3_5, QWEN3_VL
from tests.backends.torch.vision import IMAGE, OPENING, VOCAB, vision_processor

SIGLIP = {"hidden_size": 40, "intermediate_size": 70, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 2}
QWEN = {"depth": 3, "hidden_size": 40, "intermediate_size": 70, "num_heads": 2, "out_hidden_size": 72, "patch_size": 2}
QWEN |= {"num_position_embeddings": 25}
AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}
TEXT = {"vocab_size": VOCAB, "max_position_embeddings": 2000}
IDEFICS = {"text_config": LLAMA | TEXT, "vision_config": SIGLIP | {"image_size": 8}, "pad_token_id": 0}
CONFIGS = {
    "idefics3": IDEFICS,
    "gemma3": {"text_config": GEMMA3 | TEXT, "vision_config": SIGLIP | {"image_size": 8}, "mm_tokens_per_image": 4},
    "qwen3_vl": {
        "text_config": QWEN3_VL | TEXT | {"rope_parameters": AXES},
        "vision_config": QWEN | {"deepstack_visual_indexes": [1, 2]},
    },
    "qwen3_5": {"text_config": QWEN3_5 | TEXT, "vision_config": QWEN},
    "smolvlm": IDEFICS,
}


def save(folder, kind, **how):
    """The model and its processor."""
    torch.manual_seed(0)
    tokens = {"image_token_index" if kind == "gemma3" else "image_token_id": IMAGE, "vision_start_token_id": OPENING}
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(CONFIGS[kind])), **tokens)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.2).add_(parameter.ndim == 1)
    model.save_pretrained(folder, **how)
    if kind == "gemma3" and how.get("save_original_format", True):  # The published files have one more level.
        tensors = load_file(folder / "model.safetensors")
        renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in tensors.items()}
        save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    processor = vision_processor(
        {"gemma3": "gemma3", "idefics3": "idefics3", "smolvlm": "idefics3"}.get(kind, "qwen2_vl")
    )
    if kind in ("idefics3", "smolvlm"):
        processor.image_seq_len = 4
    processor.save_pretrained(folder)
    return model, processor


def picture(width, height, seed=0):
    return PIL.Image.fromarray(np.random.RandomState(seed).randint(0, 256, (height, width, 3), np.uint8))


def turn(*parts, role="user"):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part} for part in parts
    ]
    return {"role": role, "content": content}


@torch.no_grad()
def reference(model, processor, chat, output):
    """The prompt's tokens, and transformers' log-probabilities for the tokens that follow it."""
    inputs = dict(
        processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
    )
    prompt = inputs["input_ids"][0].tolist()
    for name, more in [("input_ids", output), ("attention_mask", 1), ("token_type_ids", 0), ("mm_token_type_ids", 0)]:
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], torch.tensor(more).expand(1, len(output))], 1)
    logprobs = model(**inputs, use_cache=False).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return prompt, logprobs.numpy()
