"""Agent and RAG frameworks, unmodified, against a model that says what its prompt dictates."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.parrot import save_tokenizer, say
from tests.processes import ROOT

CLIENTS = Path(os.environ.get("CLIENTS", ROOT / ".venv/clients"))  # `make test-clients` fills it
PROGRAMS = Path(__file__).parent / "programs"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
ARGUMENTS = '{"name": "weather", "arguments": {"city": "Paris"}}'
CALL = f"<think>Hm.</think><tool_call>\n{ARGUMENTS}\n</tool_call>"
ANSWER = "It is sunny in Paris."
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "DO_NOT_TRACK": "1",
}


@pytest.fixture(scope="module")
def environment(module_cluster):
    url, model = module_cluster.redis().url, str(module_cluster.folder / "parrot")
    tokenizer = save_tokenizer(model, "qwen")
    module_cluster.worker(url, model, "--served-model-name", "parrot", module="tests.scripted")
    for name in EMBEDDER, RERANKER:
        module_cluster.worker(url, name)
    gateway = module_cluster.gateway(url, "--api-key", "key", key="key")
    for name in "parrot", EMBEDDER, RERANKER:
        gateway.wait_for_workers(name)
    return NO_TELEMETRY | {
        "PATH": os.environ["PATH"],
        "URL": gateway.url,
        "OPENAI_BASE_URL": f"{gateway.url}/v1",
        "ANTHROPIC_BASE_URL": gateway.url,
        "OPENAI_API_KEY": "key",
        "ANTHROPIC_API_KEY": "key",
        "MODEL": "parrot",
        "EMBEDDER": EMBEDDER,
        "RERANKER": RERANKER,
        "QUESTION": say(tokenizer, CALL),
        "RESULT": say(tokenizer, ANSWER),
    }


def assert_streams_the_answer(command, environment, **options):
    done = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    pieces = json.loads(done.stdout.splitlines()[-1])
    assert "".join(pieces) == ANSWER and len(pieces) > 1, done.stderr


@pytest.mark.parametrize(
    "client",
    "openai_agents pydantic_ai anthropic langchain langchain_responses llama_index litellm "
    "retrieval".split(),
)
def test_python_clients(environment, client):
    command = [CLIENTS / "bin/python", PROGRAMS / "round_trip.py", client]
    assert_streams_the_answer(command, environment)


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_vercel_ai_sdk(environment, provider):
    own = {"PROVIDER": provider, "ANTHROPIC_BASE_URL": environment["OPENAI_BASE_URL"]}
    program = (PROGRAMS / "round_trip.mjs").read_text()
    command = ["node", "--input-type=module"]
    assert_streams_the_answer(command, environment | own, input=program, cwd=CLIENTS)
