"""Image models of transformers, with random weights: on the torch back end, and inside their own `generate`."""

import pytest
import torch
import transformers

import unspool
from tests.media.layouts import EOS, LAYOUTS, SIZE, VOCABS, obeys, parse, plain
from unspool.errors import InputError
from unspool.hf import LogitsProcessor
from unspool.media import Image, ImageBlock, Interleaved, MediaVocab, Video

IMAGE_GPT = {"codes": range(512), "height": 6, "width": 6, "image_start": 512}


@pytest.fixture(scope="module")
def image_gpt():
    torch.manual_seed(0)
    config = transformers.ImageGPTConfig(n_embd=32, n_layer=2, n_head=2, n_positions=37, initializer_range=0.3)
    return transformers.ImageGPTForCausalImageModeling(config).eval()


@pytest.fixture(scope="module")
def emu3():
    torch.manual_seed(0)
    config = transformers.Emu3TextConfig(
        vocab_size=SIZE,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.3,
        pad_token_id=EOS,
        bos_token_id=1,
        eos_token_id=EOS,
    )
    return transformers.Emu3ForCausalLM(config).eval()


@torch.no_grad()
def last_logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0, -1]


def test_image_gpt_draws_and_completes_images(image_gpt):
    constraint = Image(MediaVocab(**IMAGE_GPT))
    with unspool.load(image_gpt) as engine:
        for result in engine.generate([512], constraint=constraint, n=3, seed=0).candidates:
            assert plain(result.value) == parse(IMAGE_GPT, [512, *result.tokens]) == [("image", result.tokens)]
        half = [512, *range(18)]
        tokens = engine.generate(half, constraint=constraint).tokens
        assert tokens == [last_logits(image_gpt, half + tokens[:step]).argmax() for step in range(18)]
        with pytest.raises(InputError, match="belong to no open block"):
            engine.generate([7], constraint=constraint)


def test_emu3_draws_a_guided_image(emu3):
    prompt, negative = [1, 2, 3, 4, 5], [1]
    with unspool.load(emu3) as engine:
        options = {"constraint": Image(VOCABS["emu3"]), "negative_prompt": negative, "guidance_scale": 3}
        for result in engine.generate(prompt, n=4, seed=0, **options).candidates:
            assert plain(result.value) == parse(LAYOUTS["emu3"], result.tokens)
        tokens = engine.generate(prompt, **options).tokens
    for step in (5, 6, 8, 9):
        wanted, unwanted = (last_logits(emu3, start + tokens[:step]) for start in (prompt, negative))
        assert tokens[step] == 30 + (unwanted + 3 * (wanted - unwanted))[30:36].argmax()


@pytest.mark.sweep
@pytest.mark.parametrize("strategy", [{"do_sample": True, "temperature": 3.0}, {"num_beams": 3}])
@pytest.mark.parametrize(
    ("constraint", "settings", "begun"),
    [(Image, {}, [10, 31]), (Video, {"then": "text"}, []), (Interleaved, {"frames": 2}, [13, 15])],
)
def test_constraints_work_inside_generate(emu3, strategy, constraint, settings, begun):
    prompt = [1, 2, *begun]
    processor = LogitsProcessor(
        constraint(VOCABS["rows"], **settings), prompt_length=len(prompt), eos_token_id=EOS, max_new_tokens=30
    )
    torch.manual_seed(0)
    rows = emu3.generate(
        torch.tensor([prompt]), logits_processor=[processor], max_new_tokens=30, num_return_sequences=3, **strategy
    )
    for row in rows[:, 2:].tolist():
        blocks = parse(LAYOUTS["rows"], row[: row.index(EOS)] if EOS in row else row)
        assert blocks is not None and obeys(blocks, constraint.__name__, settings)


def test_a_decoder_may_return_a_tensor():
    codebook = torch.nn.Embedding.from_pretrained(torch.eye(3, dtype=torch.bfloat16), freeze=False)
    pixels = ImageBlock([[2, 0]]).pixels(decoder=lambda codes: codebook(torch.from_numpy(codes)))
    assert pixels.tolist() == [[[0, 0, 255], [255, 0, 0]]]
