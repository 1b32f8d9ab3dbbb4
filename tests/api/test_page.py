"""The status page, in headless Chromium. BRIM_SCREENSHOT names a file to save its picture in."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.servers import server

NAME = "<img src=x onerror=alert(1)>"
BROWSER = shutil.which("chromium")
ONLY_LOOPBACK = "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"

pytestmark = pytest.mark.skipif(not (BROWSER or os.environ.get("CI")), reason="needs chromium")


@pytest.fixture
def page():
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=BROWSER, args=ONLY_LOOPBACK)
        expect.set_options(timeout=30_000)
        yield browser.new_page(viewport={"width": 960, "height": 720})


def test_it_asks_for_the_key_shows_the_plan_and_keeps_output_as_text(parrot_model, page):
    flags = "--api-key", "sesame", "--served-model-name", NAME, "--memory-budget", "600MiB"
    flags += "--reasoning-parser", "qwen3", "--root-path", "/behind/a/proxy"
    asked, faults = [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))

    with server(parrot_model, *flags) as running:
        policy = page.goto(f"{running.url}/behind/a/proxy").headers["content-security-policy"]
        expect(page.locator("#state")).to_have_text("This server needs its API key")
        expect(page.locator("main")).to_be_hidden()
        for key, state in (("wrong", "That key is wrong"), ("sesame", "Serving on a CPU")):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.locator("#state")).to_have_text(state)

        expect(page.locator("#model")).to_have_text(NAME)
        expect(page.locator("#used")).to_contain_text("a budget of 600 MiB")
        expect(page.locator("#legend")).to_contain_text("KV cache free")

        page.get_by_label("Prompt").fill("<calls>")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#reasoning")).to_have_text("Two cities.")
        expect(page.locator("#answer")).to_contain_text('"Łódź", "a": {"b": 1}}} </tool_call>')
        expect(page.locator("#load div", has_text="Output")).to_contain_text(re.compile("[1-9]"))
        assert page.locator("img, #answer *").count() == 0
        if path := os.environ.get("BRIM_SCREENSHOT"):
            page.screenshot(path=path)

    expect(page.locator("#state")).to_have_text("The server does not answer")
    assert policy.startswith("default-src 'none'; script-src 'sha256-")
    assert all(url.startswith(f"{running.url}/behind/a/proxy") for url in asked)
    assert not faults
