"""Sizes for tiny image models of transformers."""

import torch
import transformers

TEXT = {
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VQ = {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1, "embed_dim": 4}


def tiny_janus():
    torch.manual_seed(0)
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "projection_dim": 32}
    vision |= {"image_size": 6, "patch_size": 2, "num_image_tokens": 9}
    vq = VQ | {"num_embeddings": 12, "latent_channels": 32, "projection_dim": 32, "image_token_embed_dim": 32}
    config = transformers.JanusConfig(text_config=TEXT, vision_config=vision, vq_config=vq, image_token_id=9)
    model = transformers.JanusForConditionalGeneration(config).eval()
    for part in (model.model.generation_embeddings, model.model.generation_aligner, model.model.generation_head):
        for weight in part.parameters():
            torch.nn.init.normal_(weight, std=0.3)
    model.generation_config.update(pad_token_id=0, bos_token_id=1)
    model.generation_config.generation_kwargs = {"boi_token_id": 10}
    return model
