"""The transport's whole contract, on Valkey."""

import os
import shutil

import pytest

from latentgate.broker.redis import RedisTransport
from tests.broker.test_transports import *  # noqa: F403


@pytest.fixture(scope="module")
def redis(module_cluster):
    (module_cluster.folder / "redis-server").symlink_to(shutil.which("valkey-server"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(module_cluster.folder), prepend=os.pathsep)
        valkey = module_cluster.redis("--maxmemory", "1gb")
    assert valkey.client.info()["server_name"] == "valkey"
    return valkey


@pytest.fixture
def transport(redis):
    redis.client.flushall()
    return RedisTransport(redis.url)


def test_its_memory_and_eviction_policy_are_read(transport):
    assert (transport.memory().limit, transport.eviction_policy()) == (1 << 30, None)
