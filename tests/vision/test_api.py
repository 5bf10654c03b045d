"""Images through the `openai` and `anthropic` clients, Redis and a worker."""

import base64
import io
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
from PIL import Image

from tests.vision.checkpoints import data_url, generate, noise, png, save_family, shown, user

IMAGE = noise(0)
FILE = png(IMAGE)
GREEDY = {"model": "seeing", "temperature": 0}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, *save_family(folder, "mistral3")


@pytest.fixture(scope="module")
def redis(module_cluster):
    return module_cluster.redis()


@pytest.fixture(scope="module")
def server(module_cluster, redis, checkpoint):
    module_cluster.worker(redis.url, checkpoint[0], "--served-model-name", "seeing")
    module_cluster.worker(redis.url, "counter", module="tests.scripted")
    gateway = module_cluster.gateway(redis.url)
    gateway.wait_for_workers("seeing")
    gateway.wait_for_workers("counter")
    return gateway


def ask(server, messages):
    """The prompt's length, and the reply's logprobs."""
    reply = server.openai.chat.completions.create(
        messages=messages, max_tokens=6, logprobs=True, **GREEDY
    )
    return reply.usage.prompt_tokens, [each.logprob for each in reply.choices[0].logprobs.content]


def test_the_three_apis_give_transformers_answer(server, checkpoint):
    _, model, processor = checkpoint
    prompt, tokens, logprobs = generate(model, processor, [user(IMAGE, "What?")], 6)
    text = processor.tokenizer.decode(tokens)
    assert ask(server, shown(FILE, "What?")) == (
        len(prompt),
        pytest.approx(logprobs.tolist(), abs=3e-3),
    )
    parts = [
        {"type": "input_image", "image_url": data_url(FILE), "detail": "auto"},
        {"type": "input_text", "text": "What?"},
    ]
    create = server.openai.responses.create
    first = create(input=[{"role": "user", "content": parts}], max_output_tokens=6, **GREEDY)
    assert (first.output_text, first.usage.input_tokens) == (text, len(prompt))
    second = create(input="And?", previous_response_id=first.id, max_output_tokens=1, **GREEDY)
    assert second.usage.input_tokens_details.cached_tokens >= len(prompt) // 16 * 16
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(FILE).decode()}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
    messages = anthropic.Anthropic(base_url=server.url, api_key="none").messages
    body = {"model": "seeing", "messages": [{"role": "user", "content": blocks}]}
    reply = messages.create(max_tokens=6, extra_body={"temperature": 0}, **body)
    assert (reply.content[0].text, messages.count_tokens(**body).input_tokens) == (
        text,
        len(prompt),
    )


def test_a_tool_s_result_can_be_an_image(server):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    turns = [{"role": "user", "content": "Look."}, {"role": "assistant", "tool_calls": [call]}]
    result = {"role": "tool", "tool_call_id": "1"}
    first, second = (ask(server, [*turns, shown(png(noise(i)), "")[0] | result]) for i in (1, 2))
    assert first[0] == second[0] and first[1] != second[1]


def test_files_are_read_as_a_viewer_shows_them_and_low_detail_scales_down(server):
    (exif := Image.Exif())[0x0112] = 6  # the camera was on its side
    IMAGE.rotate(90, expand=True).save(turned := io.BytesIO(), "WEBP", lossless=True, exif=exif)
    assert ask(server, shown(turned.getvalue(), "?")) == ask(server, shown(FILE, "?"))
    (small := (large := noise(3, (1024, 768))).copy()).thumbnail((512, 512))
    low = ask(server, shown(png(large), "?", detail="low"))
    assert low == ask(server, shown(png(small), "?")) != ask(server, shown(png(large), "?"))


def test_a_url_is_refused_and_never_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        url = f"http://127.0.0.1:{ours.getsockname()[1]}/cat.png"
        body = {"model": "seeing", "messages": shown(b"", "?", url=url)}
        error = server.http.post("/v1/chat/completions", json=body).json()["error"]
        assert (error["param"], "never fetched" in error["message"]) == (
            "messages[0].content[0].image_url",
            True,
        )
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()


def jpeg_cut_short():
    IMAGE.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()[:-600]


@pytest.mark.parametrize(
    ("model", "messages", "status", "cause"),
    [
        ("counter", shown(FILE, "?"), 400, "takes no images: it reads only text"),
        ("seeing", shown(b"%PDF-1.7", "?"), 400, "Image 1 of the prompt is damaged"),
        ("seeing", shown(jpeg_cut_short(), "?"), 400, "in the prompt is damaged"),
        ("seeing", shown(png(Image.new("1", (8000, 8000))), "?"), 413, "Scale it down"),
        ("seeing", shown(FILE, "?") * 65, 400, "64 images at most"),
        ("seeing", shown(FILE, "?") * 64, 400, "maximum context length"),
        ("seeing", [{"role": "user", "content": [{"type": "image_url"}]}], 400, "needs an"),
    ],
    ids=["text model", "no image", "cut short", "pixels", "too many", "context", "no URL"],
)
def test_refusals(server, model, messages, status, cause):
    response = server.http.post("/v1/chat/completions", json={"model": model, "messages": messages})
    assert response.status_code == status and cause in response.json()["error"]["message"]


def test_models_say_whether_they_read_images(server):
    expected = {"seeing": ["text", "image"], "counter": ["text"]}
    assert {each.id: each.input_modalities for each in server.openai.models.list()} == expected
    pools = server.http.get("/v1/status").json()["pools"]
    assert {each["model"]: each["input_modalities"] for each in pools} == expected


@pytest.mark.slow
def test_images_reach_only_the_workers_that_read_them(
    module_cluster, redis, server, checkpoint, tmp_path
):
    blind = shutil.copytree(
        checkpoint[0], tmp_path / "blind", ignore=shutil.ignore_patterns("*processor*")
    )
    worker = module_cluster.worker(redis.url, blind, "--served-model-name", "seeing")
    server.wait_for_workers("seeing", 2)
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda i: ask(server, shown(png(noise(i)), "?")), range(24)))
    assert "refuses images" in worker.output()
    assert len({tuple(logprobs) for _, logprobs in replies}) == 24
