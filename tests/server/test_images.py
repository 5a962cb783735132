"""An image reaches a vision model through each API."""

import base64
import io

import PIL.Image
import pytest

import unspool
from tests.backends.torch.vision import vision_model, vision_processor
from tests.server.conftest import served


@pytest.fixture
def server():
    with unspool.load(vision_model("llava"), tokenizer=vision_processor("llava")) as engine, served(engine) as server:
        yield server


@pytest.mark.slow
def test_each_api_gives_the_librarys_answer(server):
    image = PIL.Image.radial_gradient("L")
    image.save(file := io.BytesIO(), "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    url, text = f"data:image/png;base64,{data}", {"type": "text", "text": "What?"}

    def chat(*parts):
        return [{"role": "user", "content": list(parts)}]

    expected = server.engine.generate(chat({"type": "image", "image": image}, text), max_tokens=16)
    shared = {"model": "any", "temperature": 0}

    messages = chat({"type": "image_url", "image_url": {"url": url}}, text)
    completion = server.client.chat.completions.create(messages=messages, max_tokens=16, **shared)
    assert completion.choices[0].message.content == expected.text
    assert completion.usage.prompt_tokens == expected.stats.prompt_tokens

    items = chat({"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"})
    assert server.client.responses.create(input=items, max_output_tokens=16, **shared).output_text == expected.text

    blocks = chat({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}, text)
    status, message = server.post("/v1/messages", {"messages": blocks, "max_tokens": 16, **shared})
    assert (status, message["content"][0]["text"]) == (200, expected.text)

    broken = chat({"type": "image_url", "image_url": {"url": url[:150]}}, text)
    status, answer = server.post("/v1/chat/completions", {"messages": broken, **shared})
    assert status == 400
    assert "image 1 is broken" in answer["error"]["message"]
