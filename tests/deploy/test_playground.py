"""The playground in Chromium."""

import base64
import io
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.parrot import say

MARKUP = "<img src=x onerror=alert(1)> <b>bold</b> & 'é'"
MARKDOWN = """\
## Title
3. **bold** &copy;
4. `a<b`

```py
if a < b: pass
```

| x | y |
|---|--:|
| 1 | 2 |

[site](https://site.example/a) [run](javascript:alert(1)) ![pixel](https://site.example/?secret)
"""
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    assert path, "these tests need chromium: run `make tools`"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens a gateway's page, which must raise nothing and ask for nothing from elsewhere."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        faults = []

        def visit(gateway):
            own = gateway.url, "data:"
            context.on("request", lambda r: r.url.startswith(own) or faults.append(r.url))
            page = context.new_page()
            page.goto(gateway.url)
            return page

        context.on("weberror", lambda event: faults.append(event.error))
        context.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        yield visit
        assert faults == []


@pytest.fixture
def locked(visit, service):
    return visit(service.gateway)


@pytest.fixture
def page(locked, service):
    enter_key(locked, f" Bearer {service.key} ")
    expect(locked.locator("#pools li")).to_have_count(3)
    return locked


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def draw(page, **settings):
    for label, value in settings.items():
        page.locator("#image").get_by_label(label, exact=True).fill(str(value))
    page.get_by_label("Image prompt").press("Enter")


def saved(page):
    with page.expect_download() as download:
        page.get_by_role("link", name="Save").click()
    return Path(download.value.path()).read_bytes()


def png(side=32):
    file = io.BytesIO()
    Image.effect_noise((side, side), 64).convert("RGB").save(file, "png")
    return file.getvalue()


def attach(page, name, content, file_name="mine.png", media_type="image/png"):
    with page.expect_file_chooser() as chooser:
        button(page, name).click()
    chooser.value.set_files({"name": file_name, "mimeType": media_type, "buffer": content})


def run_as_curl(page, form, service, folder):
    """The events that the form's copied command prints."""
    page.locator(form).get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_text("Copied to the clipboard.")).to_be_visible()
    command = page.evaluate("navigator.clipboard.readText()")
    assert service.key not in command
    env = os.environ | {"LATENTGATE_API_KEY": service.key}
    output = subprocess.check_output("sh", input=command, cwd=folder, env=env, text=True)
    return [json.loads(line[6:]) for line in output.splitlines() if line.startswith("data: {")]


def send(page, model, text):
    page.get_by_label("Chat model").select_option(model)
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def test_the_right_key_clears_what_a_wrong_one_caused(page, service):
    page.evaluate("sessionStorage.setItem('key', 'revoked')")
    expect(page.get_by_text("That key was refused.")).to_be_visible()
    page.keyboard.press("Escape")
    send(page, "counter", "Count.")
    expect(page.locator("#chat .error")).to_contain_text("valid key")
    button(page, "Key").click()
    enter_key(page, service.key)
    expect(page.locator(":is(#notice, .error):not(:empty)")).to_have_count(0)


def test_an_empty_key_keeps_the_one_in_use(page, service):
    button(page, "Key").click()
    with page.expect_response("**/status") as answer:
        enter_key(page, "")
    assert answer.value.ok
    assert page.evaluate("sessionStorage.getItem('key')") == service.key


def test_draw_waits_for_an_image_model_and_no_menu_has_a_pooling_model(visit, cluster):
    url, scripted = cluster.redis().url, ["embedding", "rerank", "counter"]
    page = visit(cluster.gateway(url, *(f"--model={name}" for name in [*scripted, "demo"])))
    menus = [page.get_by_label(f"{name} model").locator("option") for name in ("Chat", "Image")]
    expect(menus[1]).to_have_count(5)
    draw(page, Steps=2)
    for name in scripted:
        cluster.worker(url, name, module="tests.scripted")
    expect(menus[1]).to_have_text(["the first to load", "demo"])
    cluster.worker(url, "demo")
    expect(page.locator("#caption")).to_contain_text("seed", timeout=200_000)
    assert [each.all_inner_texts() for each in menus] == [["counter"], ["demo"]]


def test_a_stopped_or_frozen_gateway_is_shown_until_it_is_back(visit, cluster, service):
    gateway = cluster.gateway(service.redis_url)
    page = visit(gateway)
    expect(page.get_by_label("Chat model")).not_to_have_value("")
    gateway.stop()
    send(page, "counter", "Count.")
    expect(page.locator("#chat .error")).to_have_text("The connection to the server failed.")
    gateway.start()
    expect(page.locator(":is(#notice, .error):not(:empty)")).to_have_count(0)
    expect(page.get_by_label("Message")).to_have_value("Count.")

    gateway.signal(signal.SIGSTOP)
    expect(page.locator("#notice")).to_have_text("The server does not answer.")
    expect(page.locator("#pools li")).to_have_count(0)
    gateway.signal(signal.SIGCONT)
    expect(page.locator("#pools li")).to_have_count(3)


def test_the_api_link_keeps_the_chat_and_needs_no_internet(page, service):
    send(page, service.parrot, say(service.tokenizer, "Kept."))
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="API").click()
    expect(opened.value.get_by_text("/v1/chat/completions").first).to_be_visible()
    expect(page.locator(".answer")).to_have_text("Kept.")


def test_a_reply_is_markdown_that_loads_and_runs_nothing(page, service):
    send(page, service.parrot, say(service.tokenizer, MARKDOWN))
    expect(page.locator("article")).to_have_attribute("aria-busy", "false")
    answer = page.locator(".answer")
    expect(answer.locator("h2, strong, code, th")).to_have_text(
        ["Title", "bold", "a<b", "if a < b: pass", "x", "y"]
    )
    expect(answer.locator("ol[start='3'] li").first).to_have_text("bold ©")
    expect(answer.locator("td").last).to_have_css("text-align", "right")
    expect(answer.locator("a[target=_blank]")).to_have_text(["site", "pixel"])
    expect(answer.locator("img")).to_have_count(0)
    assert send(page, service.parrot, "More.")["messages"][1]["content"] == MARKDOWN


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


def test_a_double_click_sends_once_and_escape_stops_from_anywhere(page):
    page.get_by_label("Max tokens").fill("99999")
    page.get_by_label("Chat model").select_option("counter")
    page.get_by_label("Message").fill("Count.")
    button(page, "Send").dblclick()
    expect(page.locator(".speed")).to_contain_text("tokens/s")
    pool = page.locator("#pools li", has_text="counter")
    expect(pool).to_contain_text("1 worker · 1 running · 0 waiting")
    page.locator("h1").click()
    page.keyboard.press("Escape")
    expect(pool).to_contain_text("0 running")
    expect(page.locator(".answer")).not_to_be_empty()
    expect(page.locator(".speed")).to_contain_text("· stopped")
    expect(page.locator("#chat .error")).to_be_empty()


def test_a_double_click_draws_once_and_a_stopped_picture_says_so(page):
    page.get_by_label("Steps", exact=True).fill("1000")
    page.get_by_label("Sampler").select_option("heun")
    button(page, "Draw").dblclick()
    expect(page.locator("#image .state")).to_contain_text("Step")
    button(page, "Stop").click()
    expect(page.locator("#image .state")).to_contain_text("Stopped at step")


def test_a_refused_message_comes_back_before_what_was_typed_meanwhile(page, service):
    held = []
    page.route("**/chat/completions", lambda route: held.append(route))
    send(page, service.parrot, long := "word " * 3000 + "end")
    page.keyboard.type("x")
    held[0].continue_()
    expect(page.locator("#chat .error")).to_contain_text("2048")
    expect(page.get_by_label("Message")).to_have_value(f"{long}\nx")


def test_a_refused_draw_leaves_the_last_picture_whole(page):
    draw(page, Steps=2, Seed=5)
    expect(page.locator("#caption")).to_contain_text("seed 5")
    before = saved(page)
    draw(page, Size="large")
    expect(page.locator("#image .error")).to_contain_text("WIDTHxHEIGHT")
    expect(page.locator("#caption")).to_contain_text("seed 5")
    assert saved(page) == before


def test_a_seed_that_is_no_number_is_pointed_out(page):
    draw(page, Seed="-")
    expect(page.locator("#image [name=seed]:invalid")).to_be_focused()
    expect(page.locator("#image .error")).to_be_empty()


def test_an_upload_is_edited_as_the_api_edits_it(page, service, tmp_path):
    attach(page, "Upload", b"text", "notes.txt", "text/plain")
    expect(page.locator("#image .error")).to_contain_text("notes.txt is not")
    upload, name = png(), 'it\'s "a", b;.png'
    attach(page, "Upload", upload, name)
    draw(page, Strength=0.5, Steps=4, Seed=3)
    expect(page.locator("#caption")).to_contain_text("seed 3")
    extra = {"strength": 0.5, "steps": 4, "seed": 3, "embed_settings": True}
    [image] = service.gateway.openai.images.edit(
        image=("mine.png", upload), prompt="a red sneaker", extra_body=extra
    ).data
    assert saved(page) == base64.b64decode(image.b64_json)
    (tmp_path / name).write_bytes(upload)
    assert run_as_curl(page, "#image", service, tmp_path)[-1]["b64_json"] == image.b64_json

    button(page, "Close").click()
    button(page, f"Remove {name}").click()
    with page.expect_request("**/generations") as sent:
        draw(page)
    assert "strength" not in sent.value.post_data_json


def test_a_picture_is_attached_for_a_model_that_says_it_reads_them(page, service):
    def claim_pictures(route):
        body = route.fetch().json()
        for model in body["data"]:
            if model["id"] == service.parrot:
                model["input_modalities"] = ["text", "image"]
        route.fulfill(json=body)

    page.route("**/v1/models", claim_pictures)
    page.get_by_label("Chat model").select_option(service.parrot)
    attach(page, "Attach", picture := png())
    expect(button(page, "Remove mine.png")).to_be_visible()
    [message] = send(page, service.parrot, "What is it?")["messages"]
    url = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
    text = {"type": "text", "text": "What is it?"}
    assert message["content"] == [{"type": "image_url", "image_url": {"url": url}}, text]
    expect(page.locator("#chat .error")).not_to_be_empty()  # it does not, so both come back
    expect(button(page, "Remove mine.png")).to_be_visible()
    page.get_by_label("Chat model").select_option("counter")
    expect(button(page, "Attach")).to_be_hidden()
    page.unroute_all(behavior="wait")


def test_an_image_sharpens_and_is_the_one_that_its_settings_give(page, service):
    form, seed = page.locator("#image"), 2**60 + 1  # too long for a JavaScript number
    form.get_by_label("Sampler").select_option("heun")
    draw(page, Steps=8, Guidance=2.5, Seed=seed)
    expect(page.locator("#caption")).to_contain_text(f"seed {seed}")
    stages = [each.get_attribute("src") for each in page.locator("#stages img").all()]
    assert len(set(stages)) == 4
    assert page.locator("#picture").evaluate("img => img.naturalWidth") == 32

    extra = {"sampler": "heun", "steps": 8, "guidance_scale": 2.5, "seed": seed}
    extra["embed_settings"] = True
    [image] = service.gateway.openai.images.generate(prompt="a red sneaker", extra_body=extra).data
    assert saved(page) == base64.b64decode(image.b64_json)


def test_the_menu_has_every_sampler(page):
    from latentgate_models.image.sampling.samplers import SAMPLERS

    assert page.locator("[name=sampler] option").all_inner_texts() == ["auto", *SAMPLERS]


def test_the_curl_command_runs_in_a_shell_and_holds_no_key(page, service, tmp_path):
    page.get_by_label("Chat model").select_option(service.parrot)
    awkward = "it's $(touch made) `touch made` \\ !!\n"
    page.get_by_label("Message").fill(awkward + say(service.tokenizer, "Heard."))
    chunks = run_as_curl(page, "#chat", service, tmp_path)
    assert "".join(c["delta"].get("content", "") for e in chunks for c in e["choices"]) == "Heard."
    assert not list(tmp_path.iterdir())


def test_the_curl_command_carries_more_than_an_argument_may_hold(page, service, tmp_path):
    page.get_by_label("Chat model").select_option("counter")
    page.get_by_label("Max tokens").fill("2")
    page.get_by_label("Message").fill("$(touch made)\nEND\n" + "word " * 30_000)
    assert run_as_curl(page, "#chat", service, tmp_path)[-1]["usage"]["completion_tokens"] == 2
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
