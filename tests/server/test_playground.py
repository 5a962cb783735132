"""The playground in Chromium."""

import base64
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("Chromium is not installed (apt-get install chromium)")
    with sync_playwright() as playwright:
        # No name resolves, so the browser can reach nothing but the test's own server.
        offline = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=path, args=offline)


@pytest.fixture
def page(browser, server):
    page = browser.new_page()
    faults = []
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    page.goto(server.url)
    yield page
    page.close()
    assert not faults


def generate(page, button="#generate"):
    page.click(button)
    expect(page.locator("#generate")).to_be_enabled()


@pytest.mark.parametrize("chat", [True, False])
def test_model_text_stays_text(page, server, chat):
    server.model.line = "<img src=x onerror=alert(1)><b>é🦉</b>\n&amp;"
    page.set_checked("#chat", chat)
    generate(page)
    assert page.locator(".text").text_content() == server.model.line + ("" if chat else "<|im_end|>")
    page.locator(".text .token").first.hover()
    expect(page.locator("#alternatives .chosen")).to_have_text("<100.0%")
    assert page.locator("img, b").count() == 0
    assert page.locator("#alternatives .alternative").count() == 5
    expect(page.locator("#figures")).to_contain_text("tokens a second")


def test_forced_tokens_are_marked_and_colours_follow_probability(page, server):
    server.model.line = '{"name": "Mara'
    page.select_option("#kind", "schema")
    page.fill("#max-tokens", "30")
    generate(page)
    assert json.loads(page.locator(".text").text_content()).keys() == {"name", "age", "city"}
    assert page.locator(".text .forced").all_text_contents() == ['"}']
    expect(page.locator(".candidate h2")).to_contain_text("closed early")
    colours = page.locator(".text .token").evaluate_all("all => all.map(t => getComputedStyle(t).backgroundColor)")
    assert colours[0] == colours[1] != colours[-1]


def test_beams_stand_side_by_side(page, server):
    page.check("[value=beams]")
    page.fill("#max-tokens", "5")
    generate(page)
    messages = [{"role": "user", "content": page.input_value("#prompt")}]
    expected = server.engine.generate(messages, beams=3, n=3, max_tokens=5).candidates
    assert page.locator(".text").all_text_contents() == [candidate.text for candidate in expected]
    boxes = [card.bounding_box() for card in page.locator(".candidate").all()]
    assert boxes[0]["y"] == boxes[2]["y"]
    assert boxes[0]["x"] < boxes[1]["x"] < boxes[2]["x"]


def test_drafted_tokens_are_marked(page, smol_server):
    page.goto(smol_server.url)
    page.uncheck("#chat")
    page.fill("#prompt", "one red fish, two blue fish, " * 4)
    page.fill("#max-tokens", "16")
    generate(page)
    assert page.locator(".text .drafted").count() > 0


def test_tokens_show_as_they_come_and_stop_cancels(page, server):
    server.model.step_seconds = 0.02
    page.fill("#max-tokens", "100000")
    page.click("#generate")
    expect(page.locator(".text .token").nth(2)).to_be_attached()
    page.click("#stop")
    server.wait_for(0)
    expect(page.locator("#error")).to_be_hidden()


def test_errors_and_the_api_key(page, start_server):
    page.goto(start_server(api_key="secret").url)
    page.fill("#max-tokens", "2")
    generate(page)
    expect(page.locator("#error")).to_contain_text("API key")
    page.fill("#key", "secret")
    page.select_option("#kind", "schema")
    generate(page)
    expect(page.locator("#error")).to_contain_text("would do")
    page.fill("#constraint", "{")
    generate(page)
    expect(page.locator("#error")).to_contain_text("The schema is not valid JSON")


def test_the_conversation_goes_on_from_the_chosen_candidate(page, server):
    page.check("[value=beams]")
    page.fill("#max-tokens", "3")
    page.fill("#prompt", "<b>One</b>")
    generate(page)
    second = page.locator(".text").nth(1)
    second.click()
    messages = [{"role": "user", "content": "<b>One</b>"}, {"role": "assistant", "content": second.text_content()}]
    messages.append({"role": "user", "content": "Two"})
    page.check("[value=greedy]")

    page.select_option("#kind", "schema")
    generate(page)  # Refused, and so no part of the conversation.
    page.select_option("#kind", "")
    page.fill("#prompt", "Two")
    for button in ("#generate", "#again"):
        server.model.prompt = []
        generate(page, button)
        assert server.model.prompt == server.engine.encode(messages)
    assert page.locator(".question").all_text_contents() == ["<b>One</b>", "Two"]
    assert (page.locator(".candidate:visible").count(), page.locator("b").count()) == (2, 0)

    page.click("#clear")
    generate(page)
    assert server.model.prompt == server.engine.encode(messages[-1:])


MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


def test_a_thought_is_folded_and_stays_text(page, thinker):
    page.goto(thinker.url)
    thinker.model.line = f"<think>\n{MARKUP}\n</think>\n\nthink <b>twice</b>"
    generate(page)
    expect(page.locator(".thought")).to_be_hidden()
    page.click("summary")
    expect(page.locator(".thought .token").first).to_be_visible()
    assert page.locator(".thought, .text").all_text_contents() == [MARKUP, "think <b>twice</b>"]
    assert "".join(page.locator(".text .token").all_text_contents()) == "think <b>twice</b>"
    assert page.locator("img, b").count() == 0

    thinker.model.line = "No thought."
    page.select_option("#reasoning", "false")
    generate(page, "#again")
    expect(page.locator("summary")).to_be_hidden()
    assert thinker.engine.decode(thinker.model.prompt).endswith("</think>\n\n")


def test_a_call_streams_as_text_and_takes_its_result(page, server):
    arguments = json.dumps({"city": MARKUP})
    server.model.line = f'Wait.\n<tool_call>\n{{"name": "get_weather", "arguments": {arguments}}}\n</tool_call>'
    server.model.cues = {"Sleet": "Stay in."}
    server.model.pause_before = "bold"
    page.select_option("#tool-choice", "auto")
    page.click("#generate")
    expect(page.locator(".arguments")).to_contain_text("alert(1)")
    assert "bold" not in page.locator(".arguments").text_content()
    server.model.resume.set()
    expect(page.locator("#results")).to_be_visible()
    assert page.locator(".text, .call h3, .arguments").all_text_contents() == ["Wait.", "get_weather", arguments]
    assert page.locator("img, b").count() == 0

    page.fill(".result", "Sleet")
    generate(page, "#results")
    assert page.locator(".text").last.text_content() == "Stay in."
    assert MARKUP in server.engine.decode(server.model.prompt)


def test_tokens_are_marked_where_the_constraint_fights_the_model(page, server):
    server.model.line = "Paris"
    page.select_option("#kind", "regex")
    page.fill("#constraint", "Paris [0-9]")
    generate(page)
    tokens = page.locator(".text .token")
    marks = tokens.evaluate_all("all => all.map(token => getComputedStyle(token).boxShadow)")
    assert marks[0] != marks[1]
    for position, share in ((0, "100.0%"), (1, "0.0%")):
        tokens.nth(position).hover()
        expect(page.locator("#alternatives .legal")).to_have_text(f"Legal tokens held {share}")


def test_a_picture_is_shrunk_and_sent_with_its_turn(page, server, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(800, 3072, 3), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "large.png")
    (tmp_path / "broken.png").write_text("not a picture")
    page.set_input_files("#picture", tmp_path / "broken.png")
    expect(page.locator("#error")).to_contain_text("broken.png is not a picture")
    page.set_input_files("#picture", tmp_path / "large.png")
    expect(page.locator("#preview img")).to_be_visible()
    with page.expect_request("**/chat/completions") as sent:
        generate(page)
    picture, _ = sent.value.post_data_json["messages"][0]["content"]
    assert Image.open(io.BytesIO(base64.b64decode(picture["image_url"]["url"].partition(",")[2]))).size == (1536, 400)
    expect(page.locator("#error")).to_be_visible()  # This model sees no pictures.
    page.click("#detach")
    page.fill("#max-tokens", "2")
    generate(page)
    expect(page.locator("#error")).to_be_hidden()


def test_a_page_of_another_origin_gets_an_answer_only_if_allowed(page, server, serve):
    script = """url => fetch(url + "/v1/completions", {
        method: "POST", headers: {"content-type": "application/json"}, body: '{"prompt": "a", "max_tokens": 1}',
    }).then(response => response.status, () => "blocked")"""
    page.goto(server.url + "/health")  # The playground's own policy allows no other server.
    assert page.evaluate(script, serve("--allow-origin", server.url).url) == 200
    closed = serve()
    assert page.evaluate(script, closed.url) == "blocked"
    page.goto(closed.url)
    page.fill("#max-tokens", "2")
    generate(page)
    expect(page.locator(".candidate h2")).to_contain_text("cut off")


def test_the_models_that_write_text_can_be_chosen(page, serve_several):
    expect(page.locator("#model")).to_contain_text("puppet")
    expect(page.locator("#models")).to_be_hidden()
    several = serve_several("embed a b base")
    page.goto(several.url)
    expect(page.locator("#models option")).to_have_text(["a", "b", "base"])
    page.fill("#max-tokens", "3")
    page.select_option("#models", "b")
    generate(page)
    expect(page.locator("#model")).to_have_text("b · native · int8")
    assert [card.id for card in several.client.models.list() if card.status == "loaded"] == ["b"]
    page.select_option("#models", "base")
    generate(page)
    expect(page.locator("#chat")).to_be_disabled()
    page.select_option("#models", "b")
    expect(page.locator("#chat")).to_be_checked()
