"""The limits on connections and bodies: just under, just over and ten times over."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from latentgate.gateway import json_limits
from latentgate_models.contract import RequestError
from tests.scripted import counted
from tests.streams import text_of

ONE_TOKEN = {"model": "counter", "max_tokens": 1}
BODY = ONE_TOKEN | {"prompt": "go"}
KEYLESS = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\n"
POST = KEYLESS + b"authorization: Bearer a\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nhost: x\r\n"


def serve(cluster):
    env = {"LATENTGATE_API_KEY": "a,b", "LATENTGATE_CLIENT_TIMEOUT": "2"}
    return cluster.serve("--model", "counter", module="tests.scripted", env=env, key="a")


@pytest.fixture(scope="module")
def server(module_cluster):
    return serve(module_cluster)


def connect(server, data=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=20)
    with suppress(ConnectionError):
        connection.sendall(data)
    return connection


def read_until_closed(connection):
    received = b""
    with connection, suppress(ConnectionError):
        while data := connection.recv(1 << 16):
            received += data
    return received


def post(fields):
    body = json.dumps(BODY | fields).encode()
    return POST + b"content-length: %d\r\n\r\n" % len(body) + body


@pytest.mark.parametrize(("size", "status"), [(65536, b"200"), (65537, b"431"), (655360, b"431")])
def test_the_size_of_headers(server, size, status):
    headers = (HEALTH + b"connection: close\r\nx: ").ljust(size - 4, b"x") + b"\r\n\r\n"
    assert read_until_closed(connect(server, headers)).split()[1] == status


def test_trailers_and_pipelined_requests_are_bounded_too(server):
    trailer = POST + b"transfer-encoding: chunked\r\n\r\n1\r\n{\r\n0\r\nx: " + b"x" * 200_000
    assert b"limit of 64 kB" in read_until_closed(connect(server, trailer))
    last = HEALTH + b"connection: close\r\n\r\n"
    for count, answered in (32, 33), (33, 0), (320, 0):
        connection = connect(server, (HEALTH + b"\r\n") * count + last)
        assert read_until_closed(connection).count(b"200 OK") == answered


def test_clients_that_keep_us_waiting_are_closed(server):
    silent = [connect(server) for _ in range(300)]
    idle = connect(server, HEALTH + b"\r\n")
    idle.recv(1000)
    idle.sendall(b"\r\n")  # uvicorn takes any byte for the end of idleness
    headers = connect(server, HEALTH + b"x: ")
    body = connect(server, POST + b"content-length: 9000\r\n\r\n{")
    keyless = connect(server, KEYLESS + b"content-length: 9000\r\n\r\n{")
    with pytest.raises(ConnectionError):
        for _ in range(100):  # a trickle earns no time
            body.sendall(b" ")
            time.sleep(0.1)
    assert b"headers took over the limit of 2 s" in read_until_closed(headers)
    assert b"401" in read_until_closed(keyless)
    assert not any(map(read_until_closed, silent))
    assert b"HTTP/1.1" not in read_until_closed(idle)


def test_a_slow_upload_and_a_slow_answer_outlast_the_timeout(server):
    def slowly():
        for _ in range(40):
            yield b" " * 8192
            time.sleep(0.1)
        yield json.dumps(BODY).encode()

    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.http.post, "/v1/completions", json=BODY | {"max_tokens": 400})
        assert server.http.post("/v1/completions", content=slowly()).status_code == 200
        assert answer.result().status_code == 200


def test_sigterm_waits_for_a_reader_but_not_for_stalled_clients(cluster):
    server = serve(cluster)
    upload = connect(server, POST + b"content-length: 9000\r\n\r\n{")
    deaf = connect(server, post({"prompt": "wide", "max_tokens": 90_000, "stream": True}))
    deaf.recv(1)
    stream = server.openai.completions.create(**BODY | {"max_tokens": 400}, seed=7, stream=True)
    server.signal(signal.SIGTERM)
    assert text_of(stream) == counted(7, 400)
    assert server.popen.wait(30) == 0
    assert b"408" in read_until_closed(upload)
    assert "Traceback" not in server.output()
    deaf.close()


def with_unknown(item, count):
    return b'{"model": "counter", "prompt": "go", "x": [%s]}' % ((item + b",") * count)[:-1]


@pytest.mark.parametrize(
    ("item", "most", "limit"), [(b"0", 1_999_998, "2000000"), (b"[]", 399_993, "400000")]
)
def test_the_number_of_values(server, item, most, limit):
    def send(count):
        return server.http.post("/v1/completions", content=with_unknown(item, count))

    assert send(most).status_code == 200
    for count in most + 1, min(10 * most, 16_000_000):
        response = send(count)
        assert response.status_code == 400
        assert f"limit of {limit} JSON" in response.json()["error"]["message"]


def test_values_within_a_calls_arguments_count(server):
    call = {"function": {"name": "f", "arguments": with_unknown(b"[]", 100_000).decode()}}
    body = {"model": "counter", "messages": [{"role": "assistant", "tool_calls": [call] * 5}]}
    assert "limit of 400000 JSON" in server.http.post("/v1/chat/completions", json=body).text


TEXT = st.text('"\\,[{a', max_size=6)
VALUES = st.recursive(
    TEXT | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=9
)


def count_objects(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(count_objects, value.values()))
    return 1 + sum(map(count_objects, value)) if isinstance(value, list) else isinstance(value, str)


@given(value=VALUES, piece=st.integers(1, 9))
def test_values_are_counted_exactly_wherever_the_text_is_cut(value, piece):
    def feed(limit):
        text, counter = json.dumps(value).encode(), json_limits.ValueCounter()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(json_limits, "MAX_OBJECTS", limit)
            for start in range(0, len(text), piece):
                counter.feed(text[start : start + piece])

    feed(count_objects(value))
    with pytest.raises(RequestError):
        feed(count_objects(value) - 1)


def test_a_keys_large_bodies_take_turns_and_hold_up_no_other_key(cluster):
    server = cluster.serve(
        *"--model counter --max-body-mb 1 --api-key a --api-key b".split(), module="tests.scripted"
    )
    request = post({"x": "x" * 1_000_000})
    stalled = [connect(server, request[:-1]) for _ in range(2)]
    headers = {"authorization": "Bearer b"}
    large = BODY | {"x": "x" * 1_000_000, "max_tokens": 50}
    assert server.http.post("/v1/completions", json=large, headers=headers).is_success
    with ThreadPoolExecutor() as pool:
        third = pool.submit(lambda: connect(server, request).recv(12))
        assert server.http.post("/v1/completions", json=large, headers=headers).is_success
        assert connect(server, post({})).recv(12) == b"HTTP/1.1 200"
        assert not third.done()
        stalled[0].close()
        assert third.result() == b"HTTP/1.1 200"
    stalled[1].close()


def nested(levels):
    return b'{"model": "counter", "prompt": "go", "x": %s}' % (
        b"[" * (levels - 1) + b"0" + b"]" * (levels - 1)
    )


def chat(**fields):
    return {"messages": [{"role": "user", "content": "go"}]} | fields


def schema_of(size):
    return {"response_format": {"type": "json_object", "schema": {"title": "x" * (size - 12)}}}


LIMITS = {
    "body": (32 << 20, lambda n: json.dumps(BODY).encode().ljust(n)),
    "nesting": (200, nested),
    "choices": (128, lambda n: {"prompt": ["go"] * n}),
    "schema": (256 << 10, schema_of),
    "tools": (128, lambda n: chat(tools=[{"function": {"name": f"f{i}"}} for i in range(n)])),
    "messages": (20_000, lambda n: chat(messages=[{"role": "user"}] * n)),
    "logit_bias": (10_000, lambda n: {"logit_bias": dict.fromkeys(range(n), 1)}),
    "stops": (64, lambda n: {"stop": ["x"] * n}),
    "stop": (1000, lambda n: {"stop": "x" * n}),
    "stop_token_ids": (1024, lambda n: {"stop_token_ids": [0] * n}),
    "top_logprobs": (20, lambda n: chat(logprobs=True, top_logprobs=n)),
    "num_inference_steps": (1024, lambda n: {"num_inference_steps": n}),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_fields_limit(server, name):
    most, make = LIMITS[name]

    def send(size):
        if isinstance(body := make(size), bytes):
            return server.http.post("/v1/completions", content=body)
        if "messages" in body:
            return server.http.post("/v1/chat/completions", json=body | ONE_TOKEN)
        return server.http.post("/v1/completions", json=BODY | body)

    assert send(most).status_code == 200
    for size in most + 1, 10 * most:
        assert send(size).status_code == (413 if name == "body" else 400)


UPGRADE = b"upgrade: h2c\r\nhttp2-settings: AAMAAABk\r\nconnection: Upgrade, HTTP2-Settings"


def test_an_offer_of_http2_is_declined_and_the_body_is_read(server):
    """Java's HttpClient makes the offer by default."""
    body = json.dumps(BODY | {"seed": 7, "x": "x" * 100_000}).encode()
    sized = b"\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)
    chunked = b"\r\ntransfer-encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    requests = [POST + UPGRADE + sized, HEALTH + UPGRADE + b"\r\n\r\n"]
    requests += [POST + UPGRADE + b", close" + chunked]
    answers = read_until_closed(connect(server, b"".join(requests)))
    assert (answers.count(b"200 OK"), answers.count(b'"text":"7 "')) == (3, 2)


@pytest.mark.parametrize("data", [b"CONNECT x:1 HTTP/1.1\r\nhost: x\r\n\r\n", b"\x16\x03\x01"])
def test_what_is_no_http_request_gets_400(server, data):
    assert read_until_closed(connect(server, data)).split()[1] == b"400"
