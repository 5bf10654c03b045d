"""`latentgate chat`, `image` and `status`, through pipes and on a terminal."""

import base64
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
from PIL import Image
from typer.testing import CliRunner

from latentgate.cli import app
from latentgate.client.terminal import printable
from tests.processes import free_port
from tests.scripted import counted

COUNT = "--seed", "7", "--max-tokens", "3"


@pytest.fixture(scope="module")
def server(module_cluster):
    redis = module_cluster.redis()
    module_cluster.worker(redis.url, "demo")
    module_cluster.worker(redis.url, "counter", module="tests.scripted")
    gateway = module_cluster.gateway(redis.url, "--api-key", "ann", "--model", "idle", key="ann")
    for model in "counter", "demo":
        gateway.wait_for_workers(model)
    return gateway


@pytest.fixture
def env(server):
    return {"LATENTGATE_URL": server.url, "LATENTGATE_API_KEY": "ann, bob", "TERM": "xterm"}


@pytest.fixture
def run(env):
    return lambda *words, **options: CliRunner(env=env).invoke(
        app, list(map(str, words)), **options
    )


def on_a_terminal(env, *arguments, answers=()):
    """All that the command shows. Each answer is typed at its next prompt."""
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "latentgate", *map(str, arguments)]
    process = subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | env
    )
    os.close(theirs)
    shown, answers = b"", iter(answers)
    with suppress(OSError), os.fdopen(ours, "r+b", 0) as terminal:  # Linux ends it with EIO
        while piece := terminal.read(9999):
            shown += piece
            if shown.endswith(b"> "):
                terminal.write(next(answers).encode())
    assert process.wait() == 0, shown
    return shown.decode()


def test_chat_takes_words_or_a_pipe(run, server):
    assert run("chat", "count", "up", *COUNT).stdout == counted(7, 3) + "\n"
    bare = f"127.0.0.1:{server.port}/v1/"
    piped = run("chat", *COUNT, "--url", bare, input=b"\xef\xbb\xbfcaf\xe9\r\n")
    assert piped.stdout == counted(7, 3) + "\n"


def test_a_conversation_on_a_terminal(env):
    shown = on_a_terminal(env, "chat", *COUNT, answers=["hello\n", "\n", "again\n", "\x04"])
    assert shown.count(counted(7, 3)) == shown.count("tokens/s") == 2


def test_a_reply_cannot_drive_the_terminal():
    assert printable("a\x1b]0;title\x07\x9b2J\r\n\té") == "a\\x1b]0;title\\x07\\x9b2J\n\té"


def test_an_image_is_the_apis_own_and_shows_its_progress(env, server, tmp_path):
    file = tmp_path / "a shoe.png"
    shown = on_a_terminal(env, "image", "a red sneaker", "-o", file, "--seed", 5, "--steps", 4)
    assert "4/4" in shown
    assert f"{file}: 32x32, seed 5" in shown
    extra = {"seed": 5, "steps": 4, "embed_settings": True}
    [image] = server.openai.images.generate(prompt="a red sneaker", extra_body=extra).data
    assert file.read_bytes() == base64.b64decode(image.b64_json)


def test_the_files_name_decides_its_format(run, tmp_path):
    assert run("image", "a", "bag", "-o", tmp_path / "BAG.JPG", "--steps", 1).exit_code == 0
    assert Image.open(tmp_path / "BAG.JPG").format == "JPEG"


def test_status_lists_queues_and_workers(run, server):
    server.http.post("/v1/completions", json={"model": "idle", "prompt": "", "background": True})
    rows = [line.split() for line in run("status").stdout.splitlines()]
    assert rows[0] == "model kind waiting running capacity workers".split()
    assert "idle ? 1 0 0 0".split() in rows
    assert "counter text 0 0 64 1".split() in rows


def test_each_problem_takes_one_line(run, server, tmp_path):
    file = tmp_path / "a.png"
    for words, cause in [
        (["chat", "hi", "--model", "lama"], "no model 'lama'. This server has"),
        (["chat", "hi", "--model", "demo"], "is for text models"),
        (["chat"], "the prompt is empty"),
        (["chat", "caf\udce9"], "not valid UTF-8"),
        (["status", "--api-key", "eve"], "wants a valid key"),
        (["status", "--api-key", "e\nve"], "a character that HTTP cannot carry"),
        (["status", "--url", f"127.0.0.1:{free_port()}"], "Start `latentgate serve`"),
        (["status", "--url", "http://127.0.0.1:port"], "set --url"),
        (["image", "a bag", "-o", file, "--sampler", "oiler"], "Choose from euler"),
        (["image", "a bag", "-o", tmp_path / "a.gif"], "must end in one of .png"),
        (["image", "a bag", "-o", tmp_path / "new" / "a.png"], "there is no folder"),
    ]:
        result = run(*words)
        assert result.exit_code == 1
        [line] = result.output.splitlines()
        assert line.startswith("latentgate: ") and cause in line
    assert not file.exists()
