"""The Helm chart, rendered and held against Kubernetes' schemas and against the program."""

import base64
import json
import subprocess
import sys

import jsonschema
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
POD = {
    "env": [{"name": "HTTPS_PROXY", "value": "http://proxy"}, {"name": "HF_TOKEN", "value": "t"}],
    "envFrom": [{"configMapRef": {"name": "common"}}],
    "runtimeClassName": "nvidia",
    "volumes": [{"name": "ca", "secret": {"secretName": "ca"}}],
    "volumeMounts": [{"name": "ca", "mountPath": "/ca", "readOnly": True}],
}
RELEASES = {
    "least": [IMAGE, KEYS, PASSWORD],
    "example": [EXAMPLE],
    "external": [
        EXAMPLE,
        "--set=redis.external.host=redis.example,redis.external.tls=true",
        "--set=redis.external.username=a@b,redis.external.database=3",
        "--set=httpRoute.enabled=false,ingress.enabled=true,ingress.host=llm.example",
        "--set=ingress.className=nginx,ingress.tlsSecret=llm-tls",
    ],
    "extended": [EXAMPLE, f"--set-json=gateway={json.dumps(POD)},pool={json.dumps(POD)}"],
}
CUSTOM = ("keda.sh/", "monitoring.coreos.com/", "gateway.networking.k8s.io/")  # from CRDs
ROUTE_SCHEMA = """
const { HTTPRoute } = require("@kubernetes-models/gateway-api/gateway.networking.k8s.io/v1");
try {
  new HTTPRoute({ spec: 0 }).validate(); // only an error gives the schema away
} catch ({ errors }) {
  console.log(JSON.stringify(errors[0].parentSchema));
}
"""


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
        ([EXAMPLE, "--set=models[0].args={--served-model-name,x}"], "servedModelName"),
        ([EXAMPLE, "--set=ingress.enabled=true"], "ingress.host"),
        ([EXAMPLE, "--set-json=httpRoute.parentRefs=[]"], "httpRoute.parentRefs"),
        ([EXAMPLE, "--set=gateway.resources.limits.memory=1GB"], "memory"),
        ([EXAMPLE, "--set=gateway.resources.requests.memory=1.5Gi"], "above its limit of 1Gi"),
        ([EXAMPLE, "--set=pool.resources.limits.cpu=3999m"], "worker-text requests 4 of cpu"),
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


def test_the_route_fits_the_gateway_apis_schema_and_leads_to_the_gateway():
    def closed(node):  # the API server drops a field that it does not know
        return node | {"additionalProperties": False} if "properties" in node else node

    text = subprocess.check_output(["node", "-e", ROUTE_SCHEMA], cwd=f"{sys.prefix}/tools/schemas")
    schema, objects = json.loads(text, object_hook=closed), render(EXAMPLE)
    [route] = (each["spec"] for each in named(objects, "HTTPRoute").values())
    jsonschema.validate(route, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(route | {"rules": [{"timeout": {}}]}, schema)
    [rule] = route["rules"]
    [backend] = rule["backendRefs"]
    assert named(objects, "Service")[backend["name"]]["spec"]["ports"][0]["port"] == backend["port"]
    assert rule["timeouts"] == {"request": "0s"}
    env = container_of(named(objects, "Deployment")[backend["name"]])["env"]
    assert {"name": "FORWARDED_ALLOW_IPS", "value": "*"} in env


def test_gateways_and_workers_take_a_pods_values():
    deployments = named(render(*RELEASES["extended"]), "Deployment").values()
    assert len(deployments) == 4
    for each in deployments:
        spec = each["spec"]["template"]["spec"] | container_of(each)
        assert spec["runtimeClassName"] == "nvidia"
        for name in "env", "envFrom", "volumes", "volumeMounts":
            assert all(item in spec[name] for item in POD[name])
        assert len({item["name"] for item in spec["env"]}) == len(spec["env"])
        assert {v["name"] for v in spec["volumes"]} == {m["name"] for m in spec["volumeMounts"]}


@pytest.mark.parametrize(
    ("limits", "requests"),
    [
        ({}, {"cpu": 2, "memory": "4Gi"}),
        ({"cpu": 1, "memory": "2Gi"}, {"cpu": 1, "memory": "2Gi"}),
        ({"cpu": "1999m", "memory": "4.2G"}, {"cpu": "1999m", "memory": "4.2G"}),
        ({"cpu": "2500m", "memory": "4.3G"}, {"cpu": 2, "memory": "4Gi"}),
        ({"cpu": 0.5, "memory": 4_000_000_000}, {"cpu": 0.5, "memory": 4_000_000_000}),
        ({"memory": "4097Mi", "ephemeral-storage": "1Ti"}, {"cpu": 2, "memory": "4Gi"}),
    ],
)
def test_a_default_request_yields_to_a_lower_limit(limits, requests):
    objects = render(*RELEASES["least"], f"--set-json=pool.resources.limits={json.dumps(limits)}")
    worker = named(objects, "Deployment")["prod-latentgate-worker-text"]
    assert container_of(worker)["resources"] == {"limits": limits, "requests": requests}
    # A worker reads a limit from its cgroup.
    assert settings_in(worker).threads == (None if "cpu" in limits else 2)


def test_a_pool_of_several_gpus_is_tensor_parallel_and_has_shared_memory():
    pools = named(render(EXAMPLE, "--set=models[0].gpus=4"), "Deployment")
    several, one = (pools[f"prod-latentgate-worker-{name}"] for name in ("text", "image"))
    kubernetes_validate.validate(several, "1.27", strict=True)
    container = container_of(several)
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 4}
    assert "--tensor-parallel=4" in container["args"]
    [mount] = (each for each in container["volumeMounts"] if each["mountPath"] == "/dev/shm")
    volume = {"name": mount["name"], "emptyDir": {"medium": "Memory", "sizeLimit": "8Gi"}}
    assert volume in several["spec"]["template"]["spec"]["volumes"]
    assert "tensor-parallel" not in str(one)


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


def test_gateways_and_keda_queue_and_scale_by_the_served_name():
    objects = render(EXAMPLE, "--set=models[0].servedModelName=assistant")
    deployments = named(objects, "Deployment")
    worker = settings_in(deployments["prod-latentgate-worker-text"])
    assert worker.served_name(worker.model) == "assistant" != worker.model
    assert settings_in(deployments["prod-latentgate-gateway"]).model[0] == "assistant"
    [trigger] = named(objects, "ScaledObject")["prod-latentgate-worker-text"]["spec"]["triggers"]
    assert trigger["metadata"]["listName"] == "latentgate:v1:open:assistant"
