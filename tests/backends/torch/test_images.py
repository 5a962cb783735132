"""Images in messages, against each model's own processor and `generate()`."""

import base64
import copy
import io
import json

import numpy as np
import PIL.Image
import pytest

import unspool
from tests.backends.torch.compare import assert_same, generated
from tests.backends.torch.tiny import tiny
from tests.backends.torch.vision import IMAGE, vision_model, vision_processor
from unspool.backends.native import vision as native_vision
from unspool.cli import main

KINDS = ["llava", "idefics3", "qwen2_vl", "gemma3"]


def picture(seed, height=20, width=30):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def says(role, *parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": role, "content": content}


def user(*parts):
    return says("user", *parts)


def reference(kind, messages, max_tokens=5, **options):
    """The prompt and the output of transformers."""
    inputs = vision_processor(kind).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    prompt = inputs["input_ids"][0].tolist()
    return prompt, generated(vision_model(kind), prompt, max_tokens, inputs, **options)


def load(kind):
    """A copy, since Qwen's `generate()` changes the model, which would empty the prefix cache."""
    return unspool.load(copy.deepcopy(vision_model(kind)), tokenizer=vision_processor(kind))


def ask(engine, kind, messages, **options):
    result = engine.generate(messages, max_tokens=5, logprobs=0, **options)
    prompt, expected = reference(kind, messages)
    assert engine.encode(messages) == prompt
    assert_same(result, expected)
    return result


@pytest.fixture
def llava():
    with load("llava") as engine:
        yield engine


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    for kind in ("idefics3", "gemma3"):
        vision_model(kind).save_pretrained(root / kind)
        vision_processor(kind).save_pretrained(root / kind)
    return root


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_of_chats_equals_generate(kind):
    chats = [
        [user(picture(0), "What is it?")],
        [user(picture(1), "What is it?")],
        [user("Is", picture(0), "like", picture(2, 40, 16))],
        [user(picture(1), "One"), says("assistant", "Yes"), user(picture(0), "Two")],
        [user("No image")],
    ]
    with load(kind) as engine:
        engine.backend.step_tokens = 3  # Fewer than the images' tokens, which must go in together all the same.
        greedy = engine.generate_batch(chats, max_tokens=5, logprobs=0)
        searched = engine.generate_batch(chats, max_tokens=5, beams=2, n=2)
        for chat, result, search in zip(chats, greedy, searched, strict=True):
            prompt, expected = reference(kind, chat)
            assert engine.encode(chat) == prompt
            assert_same(result, expected)
            assert_same(search, reference(kind, chat, num_beams=2, num_return_sequences=2)[1])
        engine.clear_cache()
        assert engine.backend.used_bytes() == 0


def assert_reuses_the_image(engine, kind):
    first = [user(picture(0), "What is it?")]
    ask(engine, kind, first)
    image_tokens = max(place for place, token in enumerate(engine.encode(first), 1) if token == IMAGE)
    assert ask(engine, kind, [user(picture(0), "And?")]).stats.cached_tokens >= image_tokens
    assert ask(engine, kind, [*first, says("assistant", "Noise"), user("Why?")]).stats.cached_tokens >= image_tokens
    assert ask(engine, kind, [user(picture(1), "What is it?")]).stats.cached_tokens == 0
    assert ask(engine, kind, [says("system", "Look"), *first]).stats.cached_tokens == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_second_question_reuses_the_image(kind):
    with load(kind) as engine:
        assert_reuses_the_image(engine, kind)


@pytest.mark.slow
def test_a_native_model_hands_images_to_torch_if_it_lacks_their_tower(folders, monkeypatch):
    monkeypatch.delitem(native_vision._TOWERS, "gemma3")
    with unspool.load(folders / "gemma3", precision="exact") as engine:
        assert engine.info.backend == "native"
        assert_reuses_the_image(engine, "gemma3")
    with pytest.raises(unspool.InputError, match="native back end cannot show images"):
        unspool.load(folders / "gemma3", backend="native").generate([user(picture(0), "What?")])


def test_a_file_and_a_data_url_are_processed_once(tmp_path, monkeypatch):
    picture(0).save(tmp_path / "noise.png")
    url = "data:image/png;base64," + base64.b64encode((tmp_path / "noise.png").read_bytes()).decode()
    text = {"type": "text", "text": "What?"}
    parts = [
        {"type": "image", "image": tmp_path / "noise.png"},
        {"type": "image", "image": str(tmp_path / "noise.png")},
        {"type": "image_url", "image_url": {"url": url}},
    ]
    _, expected = reference("llava", [user(picture(0), "What?")])
    decoded, real_open = [], PIL.Image.open
    monkeypatch.setattr(PIL.Image, "open", lambda file, **more: decoded.append(file) or real_open(file, **more))
    with load("llava") as engine:
        for part in parts:
            assert_same(
                engine.generate([{"role": "user", "content": [part, text]}], max_tokens=5, logprobs=0), expected
            )
    assert len(decoded) == 1


def test_an_image_that_changes_in_place_is_read_again(llava):
    image = picture(0)
    ask(llava, "llava", [user(image, "What?")])
    image.paste(picture(1))
    ask(llava, "llava", [user(image, "What?")])


def test_scores_and_logits_follow_each_prompts_own_image(llava):
    chats = [[user(picture(seed), "What?")] for seed in (0, 1)]
    outputs = [reference("llava", chat)[1][0] for chat in chats]
    scores = llava.score_batch([(chat, tokens) for chat, (tokens, _, _) in zip(chats, outputs, strict=True)])
    for score, row, (tokens, logprobs, _) in zip(scores, llava.logits(chats), outputs, strict=True):
        assert score.logprobs == pytest.approx(logprobs, abs=2e-3)
        assert row[tokens[0]] - np.logaddexp.reduce(row) == pytest.approx(logprobs[0], abs=2e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["qwen2_vl", "gemma3"])
@pytest.mark.parametrize(
    "options",
    [
        {"n": 3, "temperature": 1.0, "seed": 1},
        {"speculate": 3, "logit_bias": {20: 20.0}},
        {"constraint": unspool.Regex("[a-f]{3}[0-9]{2}"), "particles": 3, "seed": 1},
        {"prefix": "It"},
        {"ban": ["a", "b"], "stop": "zz"},
        {"guidance_scale": 2.0, "negative_prompt": [user("What?")]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_give_what_they_give_with_the_processors_output_as_context(kind, options):
    chat = [user(picture(0), "What?")]
    inputs = vision_processor(kind).apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
    apart = {"negative_context": {}} if "negative_prompt" in options else {}
    with load(kind) as engine:
        expected = engine.generate(inputs["input_ids"][0], context=inputs, max_tokens=6, logprobs=0, **options, **apart)
        for _ in ("cold", "cached"):
            result = engine.generate(chat, max_tokens=6, logprobs=0, **options)
            assert_same(result, [(each.tokens, each.logprobs, None) for each in expected.candidates])


def test_text_that_spells_the_placeholder_stays_text(llava):
    tokens = llava.encode([user(picture(0), "Is <image> a tag?")])
    assert tokens.count(IMAGE) == 4
    assert "Is <image> a tag?" in llava.decode(tokens)


def test_truncation_drops_an_image_with_its_turn_and_never_cuts_one(llava):
    last = user(picture(1), "Two")
    chat = [*[user(picture(0), "One"), says("assistant", "Yes")] * 40, last]
    result = llava.generate(chat, truncate="keep_end", max_prompt_tokens=20, max_tokens=5, logprobs=0)
    assert_same(result, reference("llava", [last])[1])
    for parts in ([picture(0), "a" * 200], ["a" * 200, picture(0)]):
        for keep in ("keep_start", "keep_end"):
            tokens = llava.encode([user(*parts)], truncate=keep, max_prompt_tokens=30)
            assert (len(tokens), tokens.count(IMAGE)) == (30, 4)
    with pytest.raises(unspool.InputError, match="an image cannot be cut"):
        llava.generate([user("a" * 99, picture(0), "b" * 99)], truncate="keep_start", max_prompt_tokens=30)


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        ([picture(0)] * 40, {}, "the prompt has 208 tokens"),
        ([picture(0)] * 101, {}, "101 images, and the most is 100"),
        ([picture(0)], {"window": 8}, "cannot have a context or a window"),
        ([picture(0)], {"context": {"pixel_values": np.zeros(1)}}, "cannot have a context or a window"),
    ],
)
def test_refusals(llava, parts, options, message):
    with pytest.raises(unspool.InputError, match=message):
        llava.generate([user(*parts)], **options)


def test_a_broken_image_fails_alone(llava, tmp_path):
    (tmp_path / "cut.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    chats = [[user(picture(0), tmp_path / "cut.png", "What?")], [user(picture(0), "What?")]]
    bad, good = llava.generate_batch(chats, max_tokens=5, logprobs=0)
    assert "image 2" in str(bad.error)
    assert "cut.png" in str(bad.error)
    assert_same(good, reference("llava", chats[1])[1])


def test_an_image_is_never_dropped_silently():
    chat, processor = [user(picture(0), "What?")], vision_processor("llava")
    with pytest.raises(unspool.InputError, match="this model takes no images"):
        unspool.load(tiny("llama"), tokenizer=processor).generate(chat)
    processor.tokenizer.chat_template = processor.chat_template
    with pytest.raises(unspool.InputError, match="no image processor"):
        unspool.load(vision_model("llava"), tokenizer=processor.tokenizer).generate(chat)
    processor.chat_template = processor.chat_template.replace("<image>", "")
    with pytest.raises(unspool.InputError, match="shows 0 of the 1 images"):
        unspool.load(vision_model("llava"), tokenizer=processor).generate(chat)


def test_the_command_line(folders, tmp_path, capsys, monkeypatch):
    path = tmp_path / "my noise.png"
    picture(0).save(path)
    flags = ["--model", str(folders / "idefics3"), "--precision", "exact", "--max-tokens", "5"]
    ((tokens, _, _),) = reference("idefics3", [user(picture(0), "What?")])[1]
    with pytest.raises(SystemExit, match="0"):
        main(["generate", "What?", "--image", str(path), "--json", *flags])
    result = json.loads(capsys.readouterr().out)
    assert result["tokens"] == tokens

    monkeypatch.setattr("sys.stdin", io.StringIO(f"What?\n/reset\n/image '{path}'\nWhat?\n"))
    with pytest.raises(SystemExit, match="0"):
        main(["chat", "--image", str(path), *flags])
    assert capsys.readouterr().out == f"{result['text']}\n" * 2


def test_a_chat_keeps_an_image_whose_file_is_gone(folders, tmp_path, monkeypatch):
    path = tmp_path / "screen.png"
    picture(0).save(path)

    def typed():
        yield "What?"
        path.unlink()
        yield from ("Why?", "/exit")

    lines = typed()
    monkeypatch.setattr("builtins.input", lambda _: next(lines))
    with pytest.raises(SystemExit, match="0"):
        main(["chat", "--image", str(path), "--model", str(folders / "idefics3"), "--max-tokens", "2"])


def test_a_thought_and_a_constraint_follow_an_image(folders):
    chat = [user(picture(0), "What?")]
    with unspool.load(folders / "idefics3", precision="exact") as engine:
        result = engine.generate(chat, reasoning=4, constraint=unspool.Choice(["cat", "dog"]), max_tokens=100)
    assert result.reasoning
    ((tokens, _, _),) = reference("idefics3", chat, 2)[1]
    assert result.tokens[:2] == tokens
    assert result.value in ("cat", "dog")
