"""Key A sends what is costly, and key B is served all the same. Real models, in real processes."""

from pathlib import Path

import psutil
import pytest

from tests import floods
from tests.processes import SMOL, eventually

pytestmark = pytest.mark.slow

AS_B = {"headers": {"authorization": "Bearer b"}, "timeout": 30}


@pytest.fixture(scope="module")
def server(module_cluster):
    env = {"LATENTGATE_API_KEY": "a,b"}
    return module_cluster.serve("--model", SMOL, "--model", "demo", env=env, key="a")


@pytest.fixture
def start(server):
    """Starts a background job of A's, and gives a function that returns its status."""
    paths = []

    def start(request):
        paths.append(path := server.http.post(**request).headers["location"])
        return lambda: server.http.get(path).json()["status"]

    yield start
    for path in paths:
        server.http.delete(path)


@pytest.mark.parametrize(
    ("flood", "count", "short"),
    [
        (floods.wide_chat, 1, floods.chat()),
        (floods.long_prompt, 1, floods.chat()),
        (floods.long_images, 2, floods.image(num_inference_steps=4)),
    ],
    ids=["n", "prompt", "images"],
)
def test_a_short_request_ends_before_another_keys_long_ones(server, start, flood, count, short):
    statuses = [start(flood(background=True)) for _ in range(count)]
    eventually(lambda: all(status() == "running" for status in statuses))
    assert server.http.post(**short, **AS_B).status_code == 200
    assert all(status() == "running" for status in statuses)


@pytest.mark.parametrize("upload", [floods.grey_png, floods.photo])
def test_a_large_upload_works_in_little_memory(server, upload):
    def kilobytes(field):
        texts = (Path(f"/proc/{worker.pid}/status").read_text() for worker in workers)
        return sum(int(text.partition(field)[2].split()[0]) for text in texts)

    workers = psutil.Process(server.popen.pid).children()
    for worker in workers:
        Path(f"/proc/{worker.pid}/clear_refs").write_text("5")  # forgets the peak
    before = kilobytes("VmRSS:")
    assert server.http.post(**upload()).status_code == 200
    assert kilobytes("VmHWM:") - before < 600_000


@pytest.mark.parametrize(
    ("schema", "limit"),
    [(floods.ALL_OF, "1024 ways"), (floods.SLOW_REGEXES, "CPU time"), (floods.PATTERNS, "have 6")],
    ids=["allOf", "regexes", "patternProperties"],
)
def test_a_costly_schema_is_refused_and_holds_up_nobody(server, start, schema, limit):
    start(floods.with_schema(schema, background=True))
    assert server.http.post(**floods.chat(), **AS_B).status_code == 200
    refusal = server.http.post(**floods.with_schema(schema), timeout=30)
    assert refusal.status_code == 400
    assert limit in refusal.json()["error"]["message"]
