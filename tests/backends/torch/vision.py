"""Tiny random vision-language models, and real processors for them."""

import functools
import string

import tokenizers
import torch
import transformers

from tests.backends.torch.tiny import VOCAB, randomise, tiny_config

IMAGE, OPENING = VOCAB - 1, VOCAB - 2
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role[0] }}:{{ '\\n' }}{% for part in message.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}<s>a:"
)


@functools.cache
def vision_model(kind):
    torch.manual_seed(0)
    if kind == "llava":
        vision = transformers.CLIPVisionConfig(**VISION)
        config = transformers.LlavaConfig(
            vision_config=vision, text_config=tiny_config("llama"), image_token_index=IMAGE
        )
    elif kind == "paligemma":
        vision = transformers.SiglipVisionConfig(**VISION, vision_use_head=False)
        config = transformers.PaliGemmaConfig(
            vision_config=vision, text_config=tiny_config("gemma"), image_token_index=IMAGE, projection_dim=32
        )
    elif kind == "gemma3":
        vision = transformers.SiglipVisionConfig(**VISION, vision_use_head=False)
        config = transformers.Gemma3Config(
            vision_config=vision, text_config=tiny_config("gemma3_text"), image_token_index=IMAGE, mm_tokens_per_image=4
        )
    elif kind == "idefics3":
        text = tiny_config("llama", max_position_embeddings=256)
        config = transformers.Idefics3Config(
            vision_config=VISION, text_config=text, image_token_id=IMAGE, pad_token_id=0
        )
    else:
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        config = transformers.Qwen2VLConfig(
            text_config=tiny_config("qwen2_vl_text", rope_parameters=rope).to_dict(),
            vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2},
            image_token_id=IMAGE,
            vision_start_token_id=OPENING,
        )
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config))
    model.generation_config.suppress_tokens = [IMAGE]
    return model


def vision_processor(kind):
    """Its tokenizer knows characters, and merges two line breaks, as real ones do across the edge of an image."""
    names = ["<pad>", "<s>", "</s>", "<close>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
    words = [*names, *string.ascii_letters, *string.digits, *" \n:?.<>_/§,!-", "\n\n"]
    words += [f"<{number}>" for number in range(len(words), OPENING)] + ["<open>", "<image>"]
    vocabulary = {word: token for token, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("\n", "\n")]))
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens([*names, "<open>", "<image>"])
    marks = {"image_token": "<image>", "boi_token": "<open>", "eoi_token": "<close>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", extra_special_tokens=marks
    )
    placeholder = {"llava": "<image>\n", "gemma3": "<open>", "qwen2_vl": "<open><image><close>"}.get(kind, "<image>")
    shared = {"tokenizer": tokenizer, "chat_template": TEMPLATE.replace("IMAGE", placeholder)}
    square = {"height": 8, "width": 8}
    if kind == "llava":
        images = transformers.CLIPImageProcessorPil(size=square, crop_size=square)
        return transformers.LlavaProcessor(images, patch_size=4, **shared)
    if kind == "gemma3":
        return transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessorPil(size=square), image_seq_length=4, **shared
        )
    if kind == "idefics3":
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 16}, max_image_size={"longest_edge": 8})
        return transformers.Idefics3Processor(images, image_seq_len=1, **shared)
    images = transformers.Qwen2VLImageProcessorPil(patch_size=2, size={"shortest_edge": 16, "longest_edge": 200})
    return QwenWithoutVideo(images, **shared)


class QwenWithoutVideo(transformers.Qwen2VLProcessor):
    """Its video processor would need torchvision."""

    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer"]
