"""The two endpoints, through Redis, on real checkpoints."""

import numpy as np
import openai
import pytest

from tests.processes import eventually

MINI, RANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
DOCUMENTS = ["Berlin is in Germany.", "Paris is the capital of France.", "I like tea."]
QUERY = "What is the capital of France?"


@pytest.fixture(scope="module")
def server(module_cluster):
    url = module_cluster.redis().url
    return module_cluster.serve("--model", MINI, "--model", RANKER, "--redis-url", url)


def test_embeddings_as_floats_and_as_base64(server):
    create = server.openai.embeddings.create
    reply = create(model=MINI, input=[QUERY, *DOCUMENTS])  # the client asks for base64
    plain = create(model=MINI, input=QUERY, encoding_format="float")
    query, *documents = (np.array(each.embedding) for each in reply.data)
    assert plain.data[0].embedding == query.tolist()
    assert (plain.usage.prompt_tokens, len(query), np.argmax(documents @ query)) == (9, 384, 1)
    short = create(model=MINI, input=[101, 7592, 102], dimensions=64).data[0].embedding
    assert (len(short), np.linalg.norm(short)) == (64, pytest.approx(1))


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_rerank(server, path):
    documents = [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]]
    reply = server.http.post(path, json={"query": QUERY, "documents": documents, "top_n": 2})
    best, second = reply.json()["results"]
    assert (best["index"], best["document"], second["index"]) == (1, {"text": DOCUMENTS[1]}, 0)
    assert best["relevance_score"] > second["relevance_score"]


def test_a_background_ranking_keeps_its_documents(server):
    body = {"query": QUERY, "documents": DOCUMENTS}
    location = server.http.post("/v1/rerank", json=body | {"background": True}).headers["location"]
    result = eventually(lambda: server.http.get(location).json().get("result"))
    assert result["results"] == server.http.post("/v1/rerank", json=body).json()["results"]


def test_each_model_is_for_its_own_endpoint(server):
    kinds = {each.id: each.kind for each in server.openai.models.list()}
    assert kinds == {MINI: "embedding", RANKER: "rerank"}
    with pytest.raises(openai.BadRequestError, match="is for rerank"):
        server.openai.embeddings.create(model=RANKER, input="a")
    with pytest.raises(openai.BadRequestError, match="is for embedding"):
        server.openai.completions.create(model=MINI, prompt="a")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input": ["a"] * 2049}, "2048"),
        ({"input": []}, "input"),
        ({"input": "a " * 300}, "truncate_prompt_tokens"),
        ({"input": "a", "normalize": False}, "normalize"),
        ({"input": "a", "stream": True}, "stream"),
    ],
)
def test_refusals(server, fields, message):
    reply = server.http.post("/v1/embeddings", json=fields)
    assert reply.status_code == 400 and message in reply.text
