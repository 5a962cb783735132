"""Native pictures together with the other features of a request."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import unspool
from tests.backends.native.test_pictures import FAMILIES, FIRST, SECOND, SETTINGS
from tests.backends.native.towers import CONFIGS, picture, save, turn
from tests.conversation.support import assert_chunks_join, calls_of, tokenizer_for, tool
from unspool.backends.native.vision import NativeVision
from unspool.errors import PromptTooLongError

TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}{% for m in messages %}<|turn|>{{ m.role }}:"
    "{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content or [] %}"
    "{{ '<|open|><|image_pad|><|close|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)
LABEL = tool("label", animal={"type": "string", "enum": ["cat", "dog"]})
LABEL["function"]["parameters"]["required"] = ["animal"]


@torch.no_grad()
def logprobs_of(model, processor, pictures, prompt, output):
    ids = torch.tensor([prompt + output])
    types = (ids == model.config.image_token_id).long()
    inputs = processor.image_processor(pictures, return_tensors="pt")
    rows = model(ids, mm_token_type_ids=types, **inputs, use_cache=False).logits[0, len(prompt) - 1 : -1]
    return rows.log_softmax(-1)[range(len(output)), output]


def test_a_thought_and_a_call_about_a_picture_and_a_picture_as_its_result(tmp_path, monkeypatch):
    tokenizer, config = tokenizer_for(TEMPLATE), CONFIGS["qwen3_vl"]
    text_config = config["text_config"] | {"vocab_size": len(tokenizer)}
    monkeypatch.setitem(CONFIGS, "qwen3_vl", config | {"text_config": text_config})
    model, processor = save(tmp_path, "qwen3_vl")
    model.config.image_token_id = tokenizer.convert_tokens_to_ids("<|image_pad|>")
    asked = {"tools": [LABEL], "tool_choice": LABEL, "reasoning": 6}
    pictures = [picture(31, 20), picture(9, 40, 1)]
    chat = [turn(pictures[0], "What is it?")]
    with unspool.load(tmp_path, precision="exact", backend="native", tokenizer=tokenizer, eos_tokens=0) as engine:
        for shown in (1, 2):
            chunks = list(engine.stream(chat, **asked, max_tokens=200, logprobs=0))
            assert_chunks_join(chunks)
            result = chunks[-1].result
            assert result.reasoning
            assert calls_of(result) in ([("label", {"animal": animal})] for animal in ("cat", "dog"))
            expected = logprobs_of(model, processor, pictures[:shown], engine.encode(chat, **asked), result.tokens)
            assert_allclose(result.logprobs, expected, atol=1e-3)
            answer = turn(pictures[1], role="tool") | {"tool_call_id": result.tool_calls[0]["id"]}
            chat += [{"role": "assistant", "content": "", "tool_calls": result.tool_calls}, answer]


@pytest.mark.sweep
@pytest.mark.parametrize("kind", FAMILIES)
def test_samples_keep_their_bits_when_memory_is_short(tmp_path, kind):
    save(tmp_path, kind)
    chats = [[turn("Look.", picture(31, 20, seed), "What?")] for seed in range(4)]
    settings = SETTINGS | {"max_tokens": 70, "n": 2, "temperature": 1, "seed": 0}

    def logprobs(results):
        return [[candidate.logprobs for candidate in result.candidates] for result in results]

    with unspool.load(tmp_path, precision="exact") as engine:
        roomy = engine.generate_batch(chats, **settings)
        length, needed = roomy[0].stats.prompt_tokens, engine.backend.bytes_needed
        one_request = needed(length) + 2 * needed(length + 70, length)
    with unspool.load(tmp_path, precision="exact", cache_bytes=one_request * 3 // 2) as engine:
        tight = engine.generate_batch(chats, **settings)
    assert any(result.stats.preemptions for result in tight)
    assert logprobs(tight) == logprobs(roomy)


def test_truncation_drops_a_picture_with_its_turn_and_never_cuts_one(tmp_path):
    save(tmp_path, "qwen3_vl")
    with unspool.load(tmp_path, precision="exact") as engine:
        last = engine.generate(SECOND[-1:], **SETTINGS, cache_salt="apart")
        cut = engine.generate(SECOND, **SETTINGS, truncate="keep_end", max_prompt_tokens=last.stats.prompt_tokens)
        assert cut.logprobs == last.logprobs
        with pytest.raises(PromptTooLongError):
            engine.generate(FIRST, **SETTINGS, truncate="keep_end", max_prompt_tokens=12)


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl"])
def test_pictures_of_odd_shapes_are_cut_as_in_transformers(tmp_path, kind):
    _, processor = save(tmp_path, kind)
    with unspool.load(tmp_path, precision="exact") as engine:
        vision = NativeVision(engine.backend, engine.tokenizer, None)
        for size in [(1, 1), (200, 1), (1, 200), (2, 399), (6, 10), (16, 16), (17, 16), (49, 7), (300, 301)]:
            tiles = np.array(vision.cut(picture(*size))[1])
            theirs = processor.image_processor([picture(*size)], do_rescale=False, do_normalize=False)
            if kind == "idefics3":
                assert_allclose(tiles, np.moveaxis(theirs["pixel_values"][0], 1, -1), err_msg=str(size))
            else:
                assert tiles.shape[1:3] == tuple(2 * np.array(theirs["image_grid_thw"][0][1:])), size


def test_a_picture_is_prepared_once_for_each_salt(tmp_path, monkeypatch):
    save(tmp_path, "gemma3")
    seen, cut = [], NativeVision.cut
    monkeypatch.setattr(NativeVision, "cut", lambda vision, image: seen.append(image) or cut(vision, image))
    with unspool.load(tmp_path, precision="exact") as engine:
        for salt, count in [("a", 1), ("a", 1), ("b", 2), (None, 3), ("b", 3)]:
            engine.generate(FIRST, max_tokens=1, cache_salt=salt)
            assert len(seen) == count
