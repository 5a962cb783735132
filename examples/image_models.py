"""Text to image with transformers' Emu3, Chameleon and Janus.

Each recipe takes a model before `unspool.load` does, and returns its `MediaVocab` and a decoder for `block.save`.
"""

import torch

from unspool.media import MediaVocab


def emu3(model, tokenizer, height=90, width=90):
    """For `Emu3ForConditionalGeneration`. The picture is 8 times as high and wide as its grid of codes."""
    mapping, id_of = model.vocabulary_mapping, tokenizer.convert_tokens_to_ids
    size = tokenizer.encode(f"{height}*{width}", add_special_tokens=False)
    vocab = MediaVocab(
        height=height,
        width=width,
        codes=_in_code_order(mapping),
        image_start=[id_of(tokenizer.boi_token), *size, id_of(tokenizer.image_wrapper_token)],
        row_end=mapping.eol_token_id,
        image_end=id_of([tokenizer.eof_token, tokenizer.eoi_token]),
    )
    return vocab, _decoder(model, model.model.vqmodel.decode)


def chameleon(model, vqgan_decoder, side=32):
    """For `ChameleonForConditionalGeneration`, which it changes so that `forward` no longer blanks the codes' logits.

    transformers has no decoder for it. `vqgan_decoder` is that of the original release, from latents to pixels.
    """
    mapping, vqgan = model.model.vocabulary_mapping, model.model.vqmodel
    tags = {"image_start": mapping.vocab_map["<racm3:break>"], "image_end": mapping.vocab_map["<eoss>"]}
    vocab = MediaVocab(height=side, width=side, codes=_in_code_order(mapping), **tags)
    mapping.image_tokens = []

    def decode(codes):
        latents = vqgan.quantize.embedding(codes).permute(0, 3, 1, 2)
        return vqgan_decoder(vqgan.post_quant_conv(latents))

    return vocab, _decoder(model, decode)


def janus(model):
    """For `JanusForConditionalGeneration`, which it changes: the codes become ids after those of the text."""
    first, codebook = model.config.text_config.vocab_size, model.config.vq_config
    if not isinstance(model.lm_head, _BothHeads):
        with torch.no_grad():
            codes = torch.arange(codebook.num_embeddings, device=model.device)
            table = torch.cat(
                [model.get_input_embeddings().weight, model.prepare_embeddings_for_image_generation(codes)]
            )
        model.set_input_embeddings(torch.nn.Embedding.from_pretrained(table))
        model.lm_head = _BothHeads(model.lm_head, model.model.generation_head)
    vocab = MediaVocab(
        height=codebook.num_patches,
        width=codebook.num_patches,
        codes=range(first, first + codebook.num_embeddings),
        image_start=model.generation_config.generation_kwargs["boi_token_id"],
    )
    return vocab, _decoder(model, lambda codes: model.decode_image_tokens(codes.flatten(1)))


def janus_negative(model, prompt):
    """The `negative_prompt` for the ids of a prompt that has no image tag yet: padding after the start token."""
    return [prompt[0], *[model.generation_config.pad_token_id] * (len(prompt) - 1)]


class _BothHeads(torch.nn.Module):
    def __init__(self, text, image):
        super().__init__()
        self.text, self.image = text, image

    def forward(self, hidden):
        return torch.cat([self.text(hidden), self.image(hidden)], dim=-1)


def _in_code_order(mapping):
    return [token for _, token in sorted(mapping.img2bpe.items())]


def _decoder(model, decode):
    """The models take a batch of grids, and give pixels from -1 to 1."""

    @torch.no_grad()
    def decoder(codes):
        return (decode(torch.as_tensor(codes, device=model.device)[None]) / 2 + 0.5).clamp(0, 1)

    return decoder
