import os
from dataclasses import dataclass

import pytest

from tests.processes import Cluster, Server, free_port

KEY = "open-sesame"


@dataclass
class Service:
    gateway: Server
    key: str
    metrics_ports: list[int]
    parrot: str  # the name of a text model that says what `say` dictates
    tokenizer: object
    redis_url: str


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """A cluster as the compose file lays it out: a gateway, Redis, and text and image workers."""
    from tests.parrot import save_tokenizer

    with Cluster(tmp_path_factory.mktemp("service")) as cluster:
        ports, parrot = [free_port() for _ in range(3)], os.fspath(cluster.folder / "parrot")
        url = cluster.redis().url
        cluster.worker(url, "demo", "--metrics-port", ports[0])
        tokenizer = save_tokenizer(parrot, "plain")
        cluster.worker(url, parrot, "--metrics-port", ports[1], module="tests.scripted")
        cluster.worker(url, "counter", module="tests.scripted")
        gateway = cluster.gateway(url, "--metrics-port", ports[2], "--api-key", KEY, key=KEY)
        for model in "demo", parrot, "counter":
            gateway.wait_for_workers(model)
        yield Service(gateway, KEY, ports, parrot, tokenizer, url)
