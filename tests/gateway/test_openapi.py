"""Generated requests, valid and not, against real engines."""

from collections import Counter
from contextlib import suppress

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis.errors import Unsatisfiable
from schemathesis.checks import not_a_server_error

from tests.text.checkpoints import save_random


@pytest.fixture(scope="module")
def server(module_cluster):
    folder = module_cluster.folder / "model"
    save_random(folder, "llama", max_position_embeddings=64)
    return module_cluster.serve("--model", folder, "--model", "demo")


@pytest.mark.parametrize("examples", [8, pytest.param(30, marks=pytest.mark.slow)])
def test_no_request_gets_a_5xx(server, examples):
    document, statuses = schemathesis.openapi.from_url(f"{server.url}/openapi.json"), Counter()

    def send(case):
        if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
            del case.body["model"]  # so that it reaches an engine
        statuses[case.call_and_validate(checks=[not_a_server_error], timeout=60).status_code] += 1

    configured = settings(max_examples=examples, suppress_health_check=list(HealthCheck))
    for operation in document.get_all_operations():
        for mode in schemathesis.GenerationMode:
            with suppress(Unsatisfiable):  # an operation with no input has no invalid input
                configured(given(operation.ok().as_strategy(mode))(lambda case: send(case)))()
    assert min(statuses[200], statuses[400], statuses[404]) > examples * 2 / 3


def test_every_documented_example_works(server):
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    paths = {
        "ChatBody": "/v1/chat/completions",
        "CompletionBody": "/v1/completions",
        "TokenizeBody": "/tokenize",
    }
    for name, path in paths.items():
        [example] = schemas[name]["examples"]
        short = {"model": None, "max_completion_tokens": 4}
        assert server.http.post(path, json=example | short).status_code == 200
