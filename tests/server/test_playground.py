"""The playground in Chromium."""

import json
import shutil

import pytest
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


def generate(page):
    page.click("#generate")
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
    assert "age" in page.locator(".text .forced").all_text_contents()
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
