"""The Helm chart, rendered and held against Kubernetes' schemas and against the program."""

import base64
import subprocess

import kubernetes_validate
import pytest
import yaml
from redis import Redis

from tests.deploy.containers import settings_of
from tests.processes import ROOT, eventually

CHART = ROOT / "deploy/chart"
IMAGE = "--set=image.repository=registry.example/latentgate"
KEYS, PASSWORD = "--set=secrets.apiKeys={first,second}", "--set=secrets.redisPassword=p@ss/word"
EXAMPLE = f"--values={ROOT}/deploy/example-values.yaml"
RELEASES = {
    "least": [IMAGE, KEYS, PASSWORD],
    "example": [EXAMPLE],
    "external": [
        EXAMPLE,
        "--set=redis.external.host=redis.example,redis.external.tls=true",
        "--set=redis.external.username=a@b,redis.external.database=3",
    ],
}
CUSTOM = ("keda.sh/", "monitoring.coreos.com/")  # their schemas come with their operators


def helm(*arguments):
    return subprocess.run(["helm", *map(str, arguments)], capture_output=True, text=True)


def render(*options, release="prod"):
    result = helm("template", release, CHART, "--namespace=models", *options)
    assert result.returncode == 0, result.stderr
    return list(filter(None, yaml.safe_load_all(result.stdout)))


def named(objects, kind):
    return {each["metadata"]["name"]: each for each in objects if each["kind"] == kind}


def container_of(workload):
    [container] = workload["spec"]["template"]["spec"]["containers"]
    return container


def settings_in(deployment):
    container = container_of(deployment)
    env = {each["name"]: each.get("value", "2") for each in container["env"]}
    target = container["image"].removeprefix("registry.example/latentgate-").partition(":")[0]
    return settings_of(target, container["args"], env)


@pytest.fixture(scope="module", params=RELEASES)
def options(request):
    return RELEASES[request.param]


@pytest.fixture(scope="module")
def objects(options):
    return render(*options)


def test_it_lints(options):
    result = helm("lint", "--strict", CHART, *options)
    assert result.returncode == 0, result.stdout


def test_it_fits_kubernetes_schemas(objects):
    native = [each for each in objects if not each["apiVersion"].startswith(CUSTOM)]
    assert len(native) > 10
    for each in native:
        kubernetes_validate.validate(each, "1.27", strict=True)  # the oldest that it allows


def test_each_command_flag_variable_and_probed_port_exists(objects):
    settings = {}
    for name, deployment in named(objects, "Deployment").items():
        found = settings[name] = settings_in(deployment)
        container = container_of(deployment)
        for port in container["ports"]:
            field = {"http": "port", "metrics": "metrics_port"}[port["name"]]
            assert port["containerPort"] == getattr(found, field)
        for probe in "startupProbe", "readinessProbe", "livenessProbe":
            assert container[probe]["httpGet"]["port"] == "metrics"
            assert container[probe]["httpGet"]["path"] in ("/health", "/ready")
    gateway = settings.pop("prod-latentgate-gateway")
    assert gateway.api_key
    assert gateway.model == [worker.model for worker in settings.values()]
    assert {worker.threads for worker in settings.values()} == {2}


def test_every_selector_finds_a_pod(objects):
    pods = [
        each["spec"]["template"]["metadata"]["labels"]
        for each in objects
        if each["kind"] in ("Deployment", "StatefulSet")
    ]
    selectors = [
        *(each["spec"]["selector"] for each in named(objects, "Service").values()),
        *(
            e["spec"]["selector"]["matchLabels"]
            for e in named(objects, "PodDisruptionBudget").values()
        ),
        *(
            e["spec"]["podSelector"]["matchLabels"]
            for e in named(objects, "NetworkPolicy").values()
        ),
    ]
    assert selectors
    for selector in selectors:
        assert any(selector.items() <= pod.items() for pod in pods), selector


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([KEYS, PASSWORD], "image.repository"),
        ([IMAGE, KEYS], "secrets.redisPassword"),
        ([IMAGE, PASSWORD], "secrets.apiKeys"),
        ([EXAMPLE, "--set=pool.gpu=1"], "gpu"),
        ([EXAMPLE, "--set=models[1].name=text"], "two entries"),
        ([EXAMPLE, "--set=ingress.host="], "ingress.host"),
    ],
)
def test_a_missing_or_misspelt_value_is_refused_by_name(options, cause):
    result = helm("template", CHART, *options)
    assert result.returncode != 0
    assert cause in result.stderr


def test_secrets_appear_only_in_the_secret():
    objects = render(*RELEASES["least"])
    [secret] = named(objects, "Secret").values()
    data = {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
    assert data == {"api-keys": "first,second", "redis-password": "p@ss/word"}
    assert "p@ss" not in str(objects)


def test_a_pool_overrides_the_defaults_even_with_zero():
    objects = render(EXAMPLE, "--set=pool.gpus=2,models[2].gpus=0")
    pools = {name.rpartition("-")[2]: each for name, each in named(objects, "Deployment").items()}
    assert container_of(pools["text"])["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert container_of(pools["demo"])["resources"]["limits"] == {"cpu": 2}
    assert (settings_in(pools["text"]).device, settings_in(pools["demo"]).device) == (
        "cuda",
        "auto",
    )
    assert "replicas" not in pools["text"]["spec"]  # an upgrade would undo KEDA's choice
    scalers = named(objects, "ScaledObject").values()
    assert [each["spec"]["minReplicaCount"] for each in scalers] == [1, 0, 0]


def test_an_external_redis_replaces_the_bundled_one():
    objects = render(*RELEASES["external"])
    assert not named(objects, "StatefulSet")
    urls = {
        settings_in(e).redis_url.get_secret_value() for e in named(objects, "Deployment").values()
    }
    assert urls == {"rediss://a%40b@redis.example:6379/3"}


def test_the_longest_names_fit():
    objects = render(EXAMPLE, f"--set=models[0].name={'m' * 20}", release="r" * 53)
    assert max(len(each["metadata"]["name"]) for each in objects) == 63


def test_the_key_that_keda_reads_holds_waiting_and_running_jobs(cluster):
    objects = render(EXAMPLE, "--set=models[0].model=counter")
    scaler = named(objects, "ScaledObject")["prod-latentgate-worker-text"]["spec"]
    assert scaler["scaleTargetRef"]["name"] in named(objects, "Deployment")
    [trigger] = scaler["triggers"]
    assert trigger["authenticationRef"]["name"] in named(objects, "TriggerAuthentication")

    [bundled] = named(objects, "StatefulSet").values()
    arguments = [word.replace("$(REDISCLI_AUTH)", "pw") for word in container_of(bundled)["args"]]
    redis, env = cluster.redis(*arguments[1:]), {"LATENTGATE_REDIS_PASSWORD": "pw"}
    client, key = Redis("127.0.0.1", redis.port, password="pw"), trigger["metadata"]["listName"]
    gateway = cluster.gateway(redis.url, "--model", "counter", env=env)
    body = {"model": "counter", "prompt": "go", "max_tokens": 99_999, "background": True}
    jobs = [gateway.http.post("/v1/completions", json=body).headers["location"] for _ in range(3)]
    assert client.scard(key) == 3
    cluster.worker(redis.url, "counter", "--max-sequences", 1, module="tests.scripted", env=env)
    eventually(lambda: gateway.metric("latentgate_jobs", state="running") == 1)
    assert client.scard(key) == 3
    for job in jobs:
        gateway.http.delete(job)
    assert client.scard(key) == 0
