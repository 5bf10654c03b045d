"""The Dockerfile and the compose file, as far as they can be checked with no container engine."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from redis import Redis

from deploy.requirements import WORKER_ONLY
from tests.deploy.containers import env_of, settings_of, stages
from tests.processes import ROOT

SECRETS = {"LATENTGATE_API_KEY": "a-key", "REDIS_PASSWORD": "p@ss/word"}


def config(env, *options):
    command = ["docker-compose", "--env-file", os.devnull, *options, "config", "--format", "json"]
    env = {"PATH": os.environ["PATH"], **env}
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def services():
    result = config(SECRETS, "--profile", "*")
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


@pytest.mark.parametrize("secret", SECRETS)
def test_no_secret_has_a_default(secret):
    result = config(SECRETS | {secret: ""})
    assert result.returncode != 0
    assert secret in result.stderr


def test_the_default_services_and_what_they_publish(services):
    default = json.loads(config(SECRETS).stdout)["services"]
    assert default.keys() == {"gateway", "redis", "text", "image"}
    published = {name: each["ports"] for name, each in services.items() if "ports" in each}
    assert published.keys() == {"gateway", "prometheus", "grafana"}
    assert {port["host_ip"] for ports in published.values() for port in ports} == {"127.0.0.1"}


def test_each_command_flag_variable_and_mounted_file_exists(services):
    settings = {}
    for name, each in services.items():
        if "build" in each:
            env = {key: value or "" for key, value in each["environment"].items()}
            settings[name] = settings_of(each["build"]["target"], each["command"], env)
            assert settings[name].redis_password.get_secret_value() == SECRETS["REDIS_PASSWORD"]
        for volume in each.get("volumes", []):
            assert volume["type"] == "volume" or Path(volume["source"]).is_file()
    assert settings["gateway"].model == [settings["text"].model, settings["image"].model]
    assert settings["gateway"].port == services["gateway"]["ports"][0]["target"]
    assert settings["text-gpu"].device == settings["image-gpu"].device == "cuda"


def test_a_misspelt_flag_or_variable_would_be_noticed():
    env = {"LATENTGATE_REDIS_URL": "redis://redis"}
    assert settings_of("worker-cpu", ["worker", "--model=demo"], env).model == "demo"
    with pytest.raises(Exception, match="No such option"):
        settings_of("worker-cpu", ["worker", "--model=demo", "--thread=2"], env)
    with pytest.raises(AssertionError):
        settings_of("worker-cpu", ["worker", "--model=demo"], env | {"LATENTGATE_THREAD": "2"})


def test_redis_takes_its_arguments(services, cluster):
    port = cluster.redis(*services["redis"]["command"][1:]).port
    client = Redis("127.0.0.1", port, password=SECRETS["REDIS_PASSWORD"], decode_responses=True)
    found = client.config_get("appendonly", "maxmemory", "maxmemory-policy")
    assert found == {"appendonly": "yes", "maxmemory": str(2**30), "maxmemory-policy": "noeviction"}


def test_the_cuda_image_finds_a_driver_that_is_mounted_as_on_gke(tmp_path):
    """There it is in no cache of the linker's. `tmp_path` stands for the container's root."""
    driver = tmp_path / "usr/local/nvidia/lib64/libcuda.so.1"
    driver.parent.mkdir(parents=True)
    source = b"int stand_in(void) { return 7; }"
    subprocess.run(["gcc", "-shared", "-xc", "-", "-o", driver], input=source, check=True)
    folders = env_of("worker-cuda")["LD_LIBRARY_PATH"].split(":")
    env = {"LD_LIBRARY_PATH": ":".join(f"{tmp_path}{folder}" for folder in folders)}
    program = "import ctypes; print(ctypes.CDLL('libcuda.so.1').stand_in())"
    assert subprocess.check_output([sys.executable, "-c", program], env=env) == b"7\n"


@pytest.mark.parametrize("target", ["gateway", "worker-cpu", "worker-cuda"])
def test_no_image_runs_as_root(target):
    assert dict(stages()[target])["USER"] == "10001"


def test_each_copied_path_exists_and_reaches_the_builder():
    allowed = (ROOT / ".dockerignore").read_text().splitlines()
    copies = [rest for steps in stages().values() for word, rest in steps if word == "COPY"]
    paths = {path for rest in copies if "--from" not in rest for path in rest.split()[:-1]}
    assert {f"!{path}" for path in paths} == {line for line in allowed if line.startswith("!")}
    assert all((ROOT / path).exists() for path in paths)


def test_a_gateway_runs_without_the_libraries_that_its_image_leaves_out(cluster, tmp_path):
    def wanted(role):
        command = [sys.executable, "deploy/requirements.py", role]
        return set(subprocess.check_output(command, cwd=ROOT, text=True).splitlines())

    assert len(wanted("worker") - wanted("gateway")) == len(WORKER_ONLY)
    (tmp_path / "slim.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({WORKER_ONLY}))\n"
        "from latentgate.cli import app\napp()"
    )
    env = {"PYTHONPATH": f"{tmp_path}:{ROOT}/service:{ROOT}/models"}
    gateway = cluster.gateway(cluster.redis().url, "--model", "demo", module="slim", env=env)
    body = {"model": "demo", "prompt": "a bag", "background": True}
    assert gateway.http.post("/v1/images/generations", json=body).status_code == 202
