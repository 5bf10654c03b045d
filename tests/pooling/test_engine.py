"""Embeddings and scores, beside sentence-transformers' own."""

import json
from contextlib import nullcontext
from itertools import islice

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

from latentgate.bench import prose
from latentgate_models.contract import Job, LoadError, RequestError
from latentgate_models.contract.pooling import EmbedRequest, Pooled, RerankRequest
from latentgate_models.loader.hub import locate
from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.ops.reference import ReferenceOps
from latentgate_models.text.limits import Limits
from latentgate_models.text.pooling import inputs
from latentgate_models.text.pooling.engine import PoolingEngine
from tests.text.checkpoints import SMALL, run, save_byte_tokenizer, shake

MINI = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = prose()
TEXTS = [" ".join(islice(WORDS, n)) for n in (1, 9, 40, 3, 3, 25)] + ["Ünï 你好 <pad> [SEP] 🙂"]
LONG = " ".join(islice(WORDS, 700))
QUERY = "What does the assert statement do?"


def load(folder, ops=None, **limits):
    return PoolingEngine(folder, ops or CpuOps(quantize="none"), Limits(**limits))


def job(request, name="j", tenant=""):
    return Job(name, "m", request, 0, tenant)


def vectors(log):
    rows = [row for event in log if isinstance(event, Pooled) for row in event.vectors]
    return np.stack([np.frombuffer(row, "<f4") for row in rows])


def compute(engine, request):
    return vectors(run(engine, job(request))[0])


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours.squeeze(), theirs.squeeze(), atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def mini():
    return load(locate(MINI), step_tokens=16)


@pytest.mark.parametrize(
    ("name", "packs"),
    [
        (MINI, True),
        ("intfloat/e5-small-v2", True),
        pytest.param("sentence-transformers/all-mpnet-base-v2", False, marks=pytest.mark.slow),
    ],
)
def test_real_embeddings(name, packs):
    engine, texts = load(folder := locate(name)), [*TEXTS, LONG]
    assert engine.network.packs == packs
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts)
    assert_close(compute(engine, EmbedRequest(texts, truncate=-1)), expected)


def test_the_default_precision_stays_close_to_float32(mini):
    request = EmbedRequest([*TEXTS, LONG], truncate=-1)
    errors = compute(load(locate(MINI), CpuOps(quantize="auto")), request) - compute(mini, request)
    assert 0 < np.abs(errors).max() < 1e-3


def test_real_scores():
    engine = load(folder := locate("cross-encoder/ms-marco-MiniLM-L6-v2"))
    assert (engine.info.kind, engine.network.packs) == ("rerank", True)
    documents = [*TEXTS, LONG]
    expected = CrossEncoder(str(folder), device="cpu").predict([(QUERY, d) for d in documents])
    assert_close(compute(engine, RerankRequest(QUERY, documents, truncate=-1)), expected)


def save_network(folder, kind, family, template=None, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL | options)
    shake(getattr(transformers, kind).from_config(config)).save_pretrained(folder)
    save_byte_tokenizer(folder, pad_token="<end>", model_max_length=400)
    (folder / "chat_template.jinja").unlink()
    if template:
        (folder / "chat_template.jinja").write_text(template)


def save_embedder(folder, family, modes, *more, options={}, **pooling):  # noqa: B006
    save_network(folder / "network", "AutoModel", family, **options)
    modules = [Transformer(str(folder / "network")), Pooling(48, modes, **pooling), *more]
    model = SentenceTransformer(modules=modules, prompts={"query": "Find: "}, device="cpu")
    model.save(str(folder), create_model_card=False)
    return model


EVERY_MODE = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
WINDOWS = {"local_attention": 8, "cls_token_id": 256, "sep_token_id": 256}


@pytest.mark.parametrize(
    ("family", "modes", "options", "packs"),
    [
        ("qwen3", "lasttoken", {"head_dim": 16}, True),
        ("xlm-roberta", EVERY_MODE, {"pad_token_id": 1}, True),
        ("distilbert", "cls", {"hidden_dim": 72}, True),
        ("modernbert", "mean", WINDOWS, False),
    ],
)
def test_other_families_and_modules(tmp_path, family, modes, options, packs):
    width = 48 * (1 if isinstance(modes, str) else len(modes))
    more = Dense(width, 24), Normalize()
    model = save_embedder(tmp_path, family, modes, *more, options=options, include_prompt=False)
    for ops in CpuOps(quantize="none"), ReferenceOps():
        engine = load(tmp_path, ops)
        assert engine.network.packs == packs
        assert_close(compute(engine, EmbedRequest(TEXTS)), model.encode(TEXTS))
        shortened = model.encode(TEXTS, "query", truncate_dim=8, normalize_embeddings=True)
        assert_close(compute(engine, EmbedRequest(TEXTS, "query", dimensions=8)), shortened)


ROLES = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}Relevant?"


@pytest.mark.parametrize(
    ("kind", "family", "template", "options"),
    [
        ("AutoModelForSequenceClassification", "xlm-roberta", None, {"pad_token_id": 1}),
        ("AutoModelForSequenceClassification", "qwen3", None, {"head_dim": 16}),
        ("AutoModelForCausalLM", "qwen3", ROLES, {"head_dim": 16}),
        ("AutoModelForCausalLM", "mistral", ROLES, {"sliding_window": 8}),
    ],
)
def test_other_rerankers(tmp_path, kind, family, template, options):
    save_network(tmp_path / "network", kind, family, template, num_labels=1, **options)
    if template:
        from sentence_transformers.cross_encoder.modules import LogitScore

        network = Transformer(str(tmp_path / "network"), transformer_task="text-generation")
        model = CrossEncoder(modules=[network, LogitScore(5, 9)], device="cpu")
    else:
        model = CrossEncoder(str(tmp_path / "network"), device="cpu")
    model.save(str(tmp_path), create_model_card=False)
    engine = load(tmp_path)
    assert engine.network.packs == ("sliding_window" not in options)
    [logits] = engine.network.forward([inputs.Input([7] * 50)])
    assert logits.untyped_storage().nbytes() == logits.nbytes  # no other token has any
    texts = TEXTS if template else [*TEXTS, "It ends in the padding token.<end>"]
    expected = model.predict([(QUERY, text) for text in texts], batch_size=1)
    assert_close(compute(engine, RerankRequest(QUERY, texts)), expected)
    [log] = run(engine, job(RerankRequest(QUERY, [LONG], truncate=100)))
    assert log[-1].input_tokens == 100
    scores = compute(engine, RerankRequest(LONG[:300], [LONG[400:], LONG[900:]], truncate=100))
    assert scores[0] != scores[1]  # some of each document is left beside a long query


def test_a_vector_has_the_same_bits_alone_among_others_and_after_a_failover(mini):
    ours = job(EmbedRequest(TEXTS * 3))
    [whole] = run(mini, ours)
    alone = np.concatenate([compute(mini, EmbedRequest([text])) for text in TEXTS * 3])
    among, _ = run(mini, ours, job(EmbedRequest(TEXTS[::-1]), "other"))
    [resumed] = run(mini, ours, log=whole[:2])
    assert len(whole) > 3 and whole[-1] == resumed[-1]
    for log in whole, among, resumed:
        assert np.array_equal(vectors(log), alone)


@pytest.mark.parametrize("tenant", ["A", "B"])
def test_a_short_request_joins_the_next_step(mini, tenant):
    for each in (
        job(EmbedRequest(TEXTS * 50), "many", "A"),
        job(EmbedRequest(["hi"]), "one", tenant),
    ):
        mini.add(mini.prepare(each, []))
        events = mini.step()
    assert [name for name, _ in events].count("one") == 2
    assert mini.room() == 0
    mini.cancel("many")
    assert (mini.step(), mini.room()) == ([], mini.info.capacity)


def test_token_ids_are_the_models_own_or_refused(mini):
    tokenizer = transformers.AutoTokenizer.from_pretrained(locate(MINI))
    for cut in None, 12:
        ids, text = (
            EmbedRequest([each], truncate=cut) for each in (tokenizer.encode(TEXTS[2]), TEXTS[2])
        )
        assert np.array_equal(compute(mini, ids), compute(mini, text))
    for foreign in [9906, 1917], [101, 99_999, 102]:
        with pytest.raises(RequestError, match="check_embedding_ctx_length"):
            compute(mini, EmbedRequest([foreign]))


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (EmbedRequest(["a", "a " * 255]), r"256 tokens, but `input\[1\]` has 257"),
        (EmbedRequest(["a" * 10**6]), "1000000 characters"),
        (EmbedRequest(["a"], dimensions=385), "384 dimensions"),
        (EmbedRequest(["a"], prompt_name="query"), "prompts are"),
        (EmbedRequest(["a"], truncate=300), "from 5 to 256"),
        (RerankRequest("a", ["b"]), "for embedding"),
    ],
)
def test_refusals(mini, request_, message):
    with pytest.raises(RequestError, match=message):
        compute(mini, request_)


@pytest.mark.parametrize(("count", "fits"), [(10, True), (11, False), (100, False)])
def test_the_tokens_of_a_request_are_bounded(mini, monkeypatch, count, fits):
    monkeypatch.setattr(inputs, "MAX_TOKENS", 30)
    with nullcontext() if fits else pytest.raises(RequestError, match="30 tokens in all"):
        mini.prepare(job(EmbedRequest(["a"] * count)), [])


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("2_Dense/config.json", {"activation_function": "os.system"}, "os.system"),
        ("2_Dense/config.json", {"bias": False}, "linear.bias"),
    ],
)
def test_what_is_not_applied_stops_the_start(tmp_path, file, change, message):
    save_embedder(tmp_path, "bert", "mean", Dense(48, 8))
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | change))
    with pytest.raises(LoadError, match=message):
        load(tmp_path)


def test_pickled_weights_and_an_adapter_beside_the_weights_stop_the_start(tmp_path):
    save_embedder(tmp_path, "bert", "mean")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(LoadError, match="merge the adapter"):
        load(tmp_path)
    (tmp_path / "adapter_config.json").unlink()
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(LoadError, match="pickles are never loaded"):
        load(tmp_path)
