"""The service under a real Prometheus, and behind a real nginx."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import httpx2
import openai
import pytest
import yaml

from tests.parrot import say
from tests.processes import ROOT, Process, free_port
from tests.scripted import counted
from tests.streams import text_of

FILES = ROOT / "deploy/chart/files"
SELECTOR = re.compile(r"latentgate_\w+(?:\{[^}]*\})?")


def start(cluster, name, *arguments):
    cluster.processes.append(Process([name, *arguments], cluster.folder / f"{name}.log"))
    return cluster.processes[-1]


@pytest.fixture
def prometheus(cluster, service):
    """With the compose file's configuration, but quicker, and with addresses in place of DNS."""
    config = yaml.safe_load((ROOT / "deploy/compose/prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "300ms", "evaluation_interval": "1s"}
    config["rule_files"] = [str(FILES / name) for name in config["rule_files"]]
    [job] = config["scrape_configs"]
    del job["dns_sd_configs"]
    job["static_configs"] = [{"targets": [f"127.0.0.1:{port}" for port in service.metrics_ports]}]
    file, address = cluster.folder / "prometheus.yaml", f"127.0.0.1:{free_port()}"
    file.write_text(yaml.safe_dump(config))
    options = f"--config.file={file}", f"--storage.tsdb.path={cluster.folder}/data"
    process = start(cluster, "prometheus", *options, f"--web.listen-address={address}")
    http = httpx2.Client(base_url=f"http://{address}")
    process.wait_until(lambda: http.get("/-/ready").is_success and values(http, "sum(up) == 3"))
    return process, http


def values(http, query):
    response = http.get("/api/v1/query", params={"query": query})
    assert response.is_success, response.text
    return [float(each["value"][1]) for each in response.json()["data"]["result"]]


def load(service):
    """Chats that share a prefix, an image, and a refusal from a worker."""
    client = service.gateway.openai
    content = "Read this first. " * 20 + say(service.tokenizer, "la", then=" la")
    chat = {"model": service.parrot, "messages": [{"role": "user", "content": content}]}
    with ThreadPoolExecutor(5) as pool:
        calls = [pool.submit(client.chat.completions.create, **chat, max_tokens=60) for _ in "1234"]
        calls.append(pool.submit(client.images.generate, prompt="a bag", extra_body={"steps": 2}))
    for call in calls:
        call.result()
    with pytest.raises(openai.BadRequestError):
        client.completions.create(model="counter", prompt="refuse")


def test_every_panel_has_data_and_every_alert_reads_series_that_exist(prometheus, service):
    process, http = prometheus
    panels = json.loads((FILES / "dashboard.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$model", ".+").replace("$__rate_interval", "1m")
        for panel in panels
        for target in panel["targets"]
    ]

    def empty():
        return [query for query in queries if not any(x == x for x in values(http, query))]

    for _ in range(20):  # a rate needs a series to be scraped twice, and to grow between
        load(service)
        if not empty():
            break
    assert empty() == []
    assert values(http, 'latentgate_worker_tokens_total{kind="cached"} > 0')
    assert values(http, "latentgate_worker_images_total > 0")

    def rules():
        return http.get("/api/v1/rules").json()["data"]["groups"][0]["rules"]

    process.wait_until(lambda: {(r["health"], r["state"]) for r in rules()} == {("ok", "inactive")})
    selectors = {found for rule in rules() for found in SELECTOR.findall(rule["query"])}
    assert len(selectors) >= len(rules())
    for selector in selectors:
        assert values(http, selector.replace('"5.."', '"4.."')), selector  # nothing here gave a 5xx


def test_nginx_passes_tokens_on_as_they_come(cluster):
    gateway = cluster.serve("--model", "counter", module="tests.scripted")
    port, folder = free_port(), cluster.folder
    # Compression is where nginx holds a stream back, unless the response tells it not to.
    location = "gzip on; gzip_types *;\n" + (ROOT / "deploy/nginx.conf").read_text()
    scratch = (
        f"{use}_temp_path {folder};" for use in "client_body proxy fastcgi uwsgi scgi".split()
    )
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}}\n"
        f"http {{ access_log off; {''.join(scratch)} server {{ listen 127.0.0.1:{port};\n"
        f"{location.replace(':8000', f':{gateway.port}')}}} }}"
    )
    url = f"http://127.0.0.1:{port}"
    nginx = start(cluster, "nginx", "-e", "stderr", "-c", folder / "nginx.conf")
    nginx.wait_until(lambda: httpx2.get(f"{url}/ready").is_success)

    # The worker stalls after two tokens. A buffer would hold them until the job had ended.
    client = gateway.openai.with_options(base_url=f"{url}/v1")
    with client.completions.create(
        model="counter", prompt="stall", seed=7, max_tokens=3, stream=True
    ) as stream:
        assert text_of(islice(stream, 2)) == counted(7, 2)
        job = gateway.http.get(f"/v1/jobs/{stream.response.headers['x-request-id']}")
        assert job.json()["status"] == "running"
