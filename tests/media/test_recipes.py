"""The recipes of examples/image_models.py on tiny checkpoints of transformers' classes, from a prompt to pixels."""

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import unspool
from examples import image_models
from tests.media.tiny import TEXT, VQ, tiny_janus
from unspool.errors import InputError
from unspool.media import Image

PROMPT, NEGATIVE = [1, 5, 6, 7], [1]
CODE_IDS = [30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 28, 29]


def checkpoint(kind, config, folder):
    torch.manual_seed(0)
    kind(config).save_pretrained(folder)
    return kind.from_pretrained(folder)


def as_bytes(pixels):
    return np.rint((pixels.detach().numpy() / 2 + 0.5).clip(0, 1) * 255)


def guided_codes(logits_after, opening, count, row_end=(), width=2):
    """A loop with no cache. Returns the ids and the codes."""
    tokens, codes = list(opening), []
    while len(codes) < count:
        wanted, unwanted = (logits_after(torch.tensor([start + tokens]))[0, -1] for start in (PROMPT, NEGATIVE))
        codes.append(int((unwanted + 3 * (wanted - unwanted))[CODE_IDS].argmax()))
        tokens += [CODE_IDS[codes[-1]], *(row_end if len(codes) % width == 0 else ())]
    return tokens, codes


def draw(model, vocab, negative=NEGATIVE):
    with unspool.load(model) as engine:
        return engine.generate(PROMPT, constraint=Image(vocab), negative_prompt=negative, guidance_scale=3)


@pytest.mark.slow
def test_emu3(tmp_path):
    tags = {"boi_token": "<boi>", "image_wrapper_token": "<wrap>", "eof_token": "<eof>", "eoi_token": "<eoi>"}
    words = {word: 10 + at for at, word in enumerate([*tags.values(), "<|extra_200|>", "<image>", "2", "3", "*"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "*"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=tags)
    names = words | {f"<|visual token {code:06}|>": token for code, token in enumerate(CODE_IDS)}
    vq = VQ | {"codebook_size": 12, "attn_resolutions": [], "hidden_size": 32}
    config = transformers.Emu3Config(text_config=TEXT, vq_config=vq, vocabulary_map=names)
    model = checkpoint(transformers.Emu3ForConditionalGeneration, config, tmp_path)

    vocab, decoder = image_models.emu3(model, tokenizer, height=3, width=2)
    result = draw(model, vocab)
    tokens, _ = guided_codes(lambda ids: model(ids).logits, [10, 17, 18, 16, 11], 6, row_end=[14])
    assert result.tokens == [*tokens, 12, 13]
    expected = model.decode_image_tokens(image_tokens=torch.tensor([[*tokens[5:], 12, 13, 2]]), height=3, width=2)
    assert np.array_equal(result.value[0].pixels(decoder=decoder), as_bytes(expected[0].permute(1, 2, 0)))


def test_chameleon(tmp_path):
    spelt = (str(code).translate(str.maketrans("0123456789", "ABCDEFGHIJ")) for code in range(12))
    names = {f"IMGIMG{name}Z": token for name, token in zip(spelt, CODE_IDS, strict=True)}
    names |= {"<image>": 9, "<racm3:break>": 10, "<eoss>": 11}
    vq = VQ | {"num_embeddings": 12, "latent_channels": 8, "resolution": 4}
    config = transformers.ChameleonConfig(**TEXT, vq_config=vq, vocabulary_map=names)
    kind = transformers.ChameleonForConditionalGeneration
    model, upsample = checkpoint(kind, config, tmp_path), torch.nn.ConvTranspose2d(8, 3, 4, stride=4)

    vocab, decoder = image_models.chameleon(model, upsample, side=2)
    with pytest.raises(InputError, match="lowest float to every legal token"):
        draw(tmp_path, vocab)
    (image,) = draw(model, vocab).value
    _, codes = guided_codes(lambda ids: model.lm_head(model.model(ids)[0]), [10], 4)
    assert image.codes.ravel().tolist() == codes
    vqgan = model.model.vqmodel
    expected = upsample(vqgan.post_quant_conv(vqgan.quantize.embedding.weight[codes].T.reshape(4, 2, 2)))
    assert np.array_equal(image.pixels(decoder=decoder), as_bytes(expected.permute(1, 2, 0)))


def test_janus():
    model = tiny_janus()
    ids = torch.tensor([[*PROMPT, 10]])
    options = {"generation_mode": "image", "do_sample": False, "guidance_scale": 3, "max_length": 20}
    codes = model.generate(ids, attention_mask=torch.ones_like(ids), **options)

    image_models.janus(model)
    vocab, decoder = image_models.janus(model)  # A notebook's cell may run twice.
    (image,) = draw(model, vocab, image_models.janus_negative(model, PROMPT)).value
    assert image.codes.ravel().tolist() == codes[0].tolist() and len(np.unique(image.codes)) > 2
    assert np.array_equal(image.pixels(decoder=decoder), as_bytes(model.decode_image_tokens(codes)[0]))
