"""The playground in Chromium."""

import base64
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.parrot import say

MARKUP = "<img src=x onerror=alert(1)> <b>bold</b> &amp; 'é'"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    assert path, "these tests need chromium: run `make tools`"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def locked(browser, service):
    """The page, which must raise nothing and ask for nothing from elsewhere."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, faults, url = context.new_page(), [], service.gateway.url
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda r: r.url.startswith((url, "data:")) or faults.append(r.url))
        page.goto(url)
        yield page
        assert faults == []


@pytest.fixture
def page(locked, service):
    locked.get_by_label("API key").fill(f" Bearer {service.key} ")
    locked.keyboard.press("Enter")
    expect(locked.locator("#pools li")).to_have_count(3)
    return locked


def send(page, model, text):
    page.get_by_label("Chat model").select_option(model)
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def test_a_wrong_key_is_asked_for_again(locked):
    locked.get_by_label("API key").fill("guess")
    locked.keyboard.press("Enter")
    expect(locked.get_by_text("That key was refused.")).to_be_visible()


def test_a_chat_shows_markup_as_text_and_keeps_its_history(page, service):
    question = "<i>Say</i> " + say(service.tokenizer, MARKUP)
    send(page, service.parrot, question)
    expect(page.locator("article")).to_have_attribute("aria-busy", "false")
    expect(page.locator(".answer")).to_have_text(MARKUP)
    expect(page.locator(".question")).to_have_text(question)
    expect(page.locator("#turns :is(img, b, i)")).to_have_count(0)
    messages = send(page, service.parrot, "More.")["messages"]
    assert [each["content"] for each in messages] == [question, MARKUP, "More."]
    page.get_by_role("button", name="New chat").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    assert len(send(page, service.parrot, "Anew.")["messages"]) == 1


def test_a_reply_streams_with_its_speed_and_escape_cancels_it(page):
    page.get_by_label("Max tokens").fill("99999")
    send(page, "counter", "Count.")
    expect(page.locator(".speed")).to_contain_text("tokens/s")
    pool = page.locator("#pools li", has_text="counter")
    expect(pool).to_contain_text("1 worker · 1 running · 0 waiting")
    page.keyboard.press("Escape")
    expect(pool).to_contain_text("0 running")
    expect(page.locator(".answer")).not_to_be_empty()
    expect(page.locator("#chat .error")).to_be_empty()


def test_a_refusal_is_shown_and_gives_the_message_back(page, service):
    send(page, service.parrot, long := "word " * 3000 + "end")
    expect(page.locator("#chat .error")).to_contain_text("2048")
    expect(page.get_by_label("Message")).to_have_value(long)


def test_an_image_sharpens_and_is_the_one_that_its_settings_give(page, service):
    form, seed = page.locator("#image"), 2**60 + 1  # too long for a JavaScript number
    form.get_by_label("Sampler").select_option("heun")
    for label, value in ("Steps", 8), ("Guidance", 2.5), ("Seed", seed):
        form.get_by_label(label, exact=True).fill(str(value))
    page.keyboard.press("Enter")
    expect(page.locator("#caption")).to_contain_text(f"seed {seed}")
    stages = [each.get_attribute("src") for each in page.locator("#stages img").all()]
    assert len(set(stages)) == 4
    assert page.locator("#picture").evaluate("img => img.naturalWidth") == 32

    extra = {"sampler": "heun", "steps": 8, "guidance_scale": 2.5, "seed": seed}
    [image] = service.gateway.openai.images.generate(prompt="a red sneaker", extra_body=extra).data
    with page.expect_download() as saved:
        page.get_by_role("link", name="Save").click()
    assert Path(saved.value.path()).read_bytes() == base64.b64decode(image.b64_json)


def test_the_menu_has_every_sampler(page):
    from latentgate_models.image.sampling.samplers import SAMPLERS

    assert page.locator("[name=sampler] option").all_inner_texts() == ["auto", *SAMPLERS]


def test_the_curl_command_runs_in_a_shell_and_holds_no_key(page, service, tmp_path):
    page.get_by_label("Chat model").select_option(service.parrot)
    awkward = "it's $(touch made) `touch made` \\ !!\n"
    page.get_by_label("Message").fill(awkward + say(service.tokenizer, "Heard."))
    page.locator("#chat").get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_text("Copied to the clipboard.")).to_be_visible()
    command = page.evaluate("navigator.clipboard.readText()")
    assert service.key not in command
    env = os.environ | {"LATENTGATE_API_KEY": service.key}
    output = subprocess.check_output(command, shell=True, cwd=tmp_path, env=env, text=True)
    chunks = [json.loads(line[6:]) for line in output.splitlines() if line.startswith("data: {")]
    assert "".join(c["delta"].get("content", "") for e in chunks for c in e["choices"]) == "Heard."
    assert not list(tmp_path.iterdir())


def test_it_fits_a_phone_and_tab_reaches_every_control(page, service):
    page.set_viewport_size({"width": 320, "height": 640})
    send(page, service.parrot, say(service.tokenizer, "x" * 200))
    expect(page.locator("article")).to_have_attribute("aria-busy", "false")
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert page.locator("#turns").evaluate("log => log.scrollWidth === log.clientWidth")

    controls = page.locator(":is(a, button, input, select, textarea, #turns):visible").all()
    controls[0].focus()
    for control in controls:
        expect(control).to_be_focused()
        page.keyboard.press("Tab")
