"""Who may call, what is refused, and what never reaches a log."""

import subprocess
import sys

import httpx2
import pytest
from pydantic import ValidationError

from latentgate.settings import ServeSettings
from tests.processes import ROOT, free_port

BODY = {"model": "counter", "prompt": "go"}
JSON = b'{"model": "counter", "prompt": "caf\xc3\xa9"}'


@pytest.fixture(scope="module")
def keyless(module_cluster):
    arguments = "--model counter --max-body-mb 1 --allowed-host gpu.test".split()
    return module_cluster.serve(*arguments, module="tests.scripted")


@pytest.fixture(scope="module")
def keyed(module_cluster):
    env = {"LATENTGATE_API_KEY": "first, second", "LATENTGATE_MODEL": "counter"}
    return module_cluster.serve(module="tests.scripted", env=env, key="second")


def refusal(*arguments):
    command = [sys.executable, "-m", "latentgate", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=120)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer third", "Basic first"])
def test_a_wrong_key_is_refused(keyed, header):
    for path in "/v1/models", "/metrics", "/v1/jobs/x":
        response = httpx2.get(keyed.url + path, headers={"authorization": header})
        assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")


def test_an_images_url_needs_no_key(keyed):
    assert httpx2.get(f"{keyed.url}/v1/images/files/img-1/secret/0.png").status_code == 404


def test_a_key_works_from_any_page_and_probes_need_none(keyed):
    headers = {"origin": "https://app.test", "host": "api.test", "authorization": "bearer first"}
    response = keyed.http.post("/v1/completions", json=BODY, headers=headers)
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "*")
    assert httpx2.get(f"{keyed.url}/ready").status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1", "origin": "http://localhost:1"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "GPU.test"}, 200),
        ({"host": "rebound.test"}, 403),
        ({"host": "localhost.rebound.test"}, 403),
        ({"origin": "https://other.test"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "localhost:1", "origin": "http://localhost:2"}, 403),
    ],
)
def test_with_no_key_only_our_own_pages_may_call(keyless, headers, status):
    assert keyless.http.post("/v1/completions", json=BODY, headers=headers).status_code == status


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_gets_413(keyless, chunked):
    body = b" " * 2**20 + JSON
    response = keyless.http.post("/v1/completions", content=iter([body]) if chunked else body)
    assert response.status_code == 413
    assert "1 MB" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [b"[" * 100_000, b'{"prompt": "\\ud83d"}', b'{"top_p": NaN}', b"\xff\xfe", b"{", b"", b"[]"],
)
def test_a_body_that_is_no_json_object_gets_400(keyless, body):
    response = keyless.http.post("/v1/completions", content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (
        400,
        "invalid_request_error",
    )


@pytest.mark.parametrize(
    "kind", ["application/x-www-form-urlencoded", "text/plain", "application/json; charset=utf-8"]
)
def test_json_is_read_however_it_is_labelled(keyless, kind):
    content = b"\xef\xbb\xbf" + JSON
    response = keyless.http.post("/v1/completions", content=content, headers={"content-type": kind})
    assert response.status_code == 200


def test_unknown_routes_get_the_error_body(keyless):
    assert "/docs" in keyless.http.get("/v1/embeddings").json()["error"]["message"]


def test_start_up_problems_take_one_line(keyless, tmp_path):
    assert "--api-key" in refusal("serve", "--host", "0.0.0.0")
    assert "in use" in refusal("serve", "--port", keyless.port)
    assert "--port" in refusal("serve", "--port", "many")
    assert "--redis-url" in refusal("gateway")
    assert "config.json" in refusal("serve", "--port", 0, "--model", tmp_path)
    for url in f"redis://:hunter2@127.0.0.1:{free_port()}", "redis://user:hunter2/x@127.0.0.1":
        message = refusal("gateway", "--redis-url", url)
        assert "--redis-url" in message
        assert "hunter2" not in message


def test_redis_with_tls_and_a_password_and_quiet_logs(cluster, tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "cert.pem", free_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test".split()
    names = "-addext", "subjectAltName=IP:127.0.0.1"
    subprocess.run([*request, *names, "-keyout", key, "-out", certificate], check=True)
    redis = cluster.redis(
        *("--requirepass", "hunter2", "--tls-port", port, "--tls-auth-clients", "no"),
        *("--tls-cert-file", certificate, "--tls-key-file", key),
    )
    url = f"rediss://:hunter2@127.0.0.1:{port}?ssl_ca_certs={certificate}"
    server = cluster.serve("--redis-url", url, "--model", "counter", module="tests.scripted")
    assert server.http.post("/v1/completions", json=BODY | {"prompt": "my diary"}).is_success
    redis.kill()
    server.wait_until(lambda: "Redis did not answer" in server.output())
    assert "hunter2" not in server.output()
    assert "diary" not in server.output()


def test_a_keys_flag_is_trimmed_and_may_not_be_blank():
    [key] = ServeSettings(api_key=["first\r"]).api_key
    assert key.get_secret_value() == "first"
    with pytest.raises(ValidationError, match="blank"):  # as from `--api-key "$UNSET"`
        ServeSettings(api_key=[""], host="0.0.0.0")
