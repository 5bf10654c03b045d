"""Real weights, through the `openai` client and Redis."""

import json
from enum import Enum
from itertools import islice

import openai
import pytest
import torch
from pydantic import BaseModel, Field
from transformers import AutoTokenizer

from tests.processes import SMOL, eventually
from tests.text.checkpoints import oracle

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def redis(module_cluster):
    return module_cluster.redis()


@pytest.fixture(scope="module")
def workers(module_cluster, redis):
    return [module_cluster.worker(redis.url, SMOL, "--quantize", "none")]


@pytest.fixture(scope="module")
def server(module_cluster, redis, workers):
    gateway = module_cluster.gateway(redis.url)
    gateway.wait_for_workers(SMOL)
    return gateway


@pytest.fixture
def chat(server):
    return lambda messages=QUESTION, **options: server.openai.chat.completions.create(
        model=SMOL, messages=messages, **{"max_completion_tokens": 24} | options
    )


def test_chat_whole_and_streamed(server, chat):
    whole = openai.types.chat.ChatCompletion.model_validate(chat(temperature=0).model_dump())
    assert "Paris" in whole.choices[0].message.content
    streamed = "".join(c.choices[0].delta.content or "" for c in chat(temperature=0, stream=True))
    assert streamed == whole.choices[0].message.content
    assert chat().usage.prompt_tokens_details.cached_tokens >= 32
    assert server.metric("latentgate_tokens_total", kind="output") >= whole.usage.completion_tokens


def test_seeds_and_choices(chat):
    def texts(**options):
        return [choice.message.content for choice in chat(temperature=1.5, **options).choices]

    assert texts(seed=1, n=3) == texts(seed=1, n=3)
    assert len({*texts(seed=1, n=3), *texts(seed=2), *texts(), *texts()}) == 6
    assert texts(seed=1) == texts(seed=1, n=3)[:1]
    greedy = [chat(temperature=0).choices[0].message.content]
    assert (
        texts(top_p=0) == texts(extra_body={"top_k": 1}) == texts(extra_body={"min_p": 1}) == greedy
    )


def test_logprobs_are_taken_before_filtering(chat):
    [choice] = chat(logprobs=True, top_logprobs=3, extra_body={"top_k": 1}).choices
    content = choice.logprobs.content
    assert (
        bytes(byte for each in content[:-1] for byte in each.bytes).decode()
        == choice.message.content
    )
    for each in content:
        values = [other.logprob for other in each.top_logprobs]
        assert 0 > each.logprob == values[0] > values[1] > values[2] > -50


def test_echo_scores_every_prompt_token_on_a_warm_cache(server):
    tokenizer, model = AutoTokenizer.from_pretrained(SMOL), oracle(SMOL)
    prompts = tokenizer(["A stitch in time saves nine. " * 45, "Hello 龘"])["input_ids"]
    server.openai.completions.create(model=SMOL, prompt=prompts, max_tokens=1)
    reply = server.openai.completions.create(
        model=SMOL, prompt=prompts, max_tokens=1, echo=True, logprobs=1
    )
    assert reply.usage.prompt_tokens == sum(map(len, prompts))
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        first, *ours, _ = choice.logprobs.token_logprobs
        expected = (
            model(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(len(ours)), prompt[1:]]
        )
        assert first is choice.logprobs.top_logprobs[0] is None
        assert ours == pytest.approx(expected.tolist(), abs=1e-3)
        assert choice.text.startswith(tokenizer.decode(prompt))
    text, logprobs = reply.choices[0].text, reply.choices[0].logprobs
    assert all(map(text.startswith, logprobs.tokens, logprobs.text_offset))


def test_prompt_logprobs_rank_every_prompt_token(server, chat):
    more = {"extra_body": {"prompt_logprobs": 2, "return_token_ids": True}, "max_tokens": 1}
    chat()  # warms the prefix cache
    reply = chat(**more)
    prompt, (first, *scores) = reply.prompt_token_ids, reply.prompt_logprobs
    expected = oracle(SMOL)(torch.tensor([prompt[:-1]])).logits[0].log_softmax(-1)
    assert first is None
    for token, ours, theirs in zip(prompt[1:], scores, expected, strict=True):
        ranks = {token: None} | dict(zip(theirs.topk(2).indices.tolist(), (1, 2), strict=True))
        assert {int(each): it["rank"] for each, it in ours.items()} == ranks
        for each, it in ours.items():
            assert it["logprob"] == pytest.approx(theirs[int(each)].item(), abs=1e-3)
    assert next(iter(chat(**more, stream=True))).prompt_logprobs == reply.prompt_logprobs
    [choice] = server.openai.completions.create(model=SMOL, prompt=prompt, **more).choices
    assert (choice.prompt_logprobs, choice.logprobs) == (reply.prompt_logprobs, None)


def test_a_continued_message_goes_on_where_it_ends(chat):
    begun = {"role": "assistant", "content": "The capital of France is"}
    reply = chat([*QUESTION, begun], temperature=0, extra_body={"continue_final_message": True})
    assert reply.choices[0].message.content.startswith(" Paris")


def test_a_special_token_stops_a_completion_or_else_takes_no_room(server):
    prompt = "<|im_start|>user\nSay hi.<|im_end|>\n"
    options = {"model": SMOL, "prompt": prompt, "temperature": 0, "max_tokens": 6}
    [stopped] = server.openai.completions.create(**options, stop=["<|im_start|>"]).choices
    assert (stopped.text, stopped.finish_reason) == ("", "stop")
    [choice] = server.openai.completions.create(**options, logprobs=0).choices
    (hidden, *tokens), offsets = choice.logprobs.tokens, choice.logprobs.text_offset
    assert (hidden, offsets[0]) == ("<|im_start|>", 0)
    assert all(map(choice.text.startswith, tokens, offsets[1:]))


def test_penalties_and_bias_match_their_definitions(server):
    tokenizer, model = AutoTokenizer.from_pretrained(SMOL), oracle(SMOL)
    tokens = tokenizer("one two one two one")["input_ids"]
    prompt, [three] = tokens.copy(), tokenizer(" three")["input_ids"]
    for _ in range(12):
        logits = model(torch.tensor([tokens])).logits[0, -1].detach()
        seen = logits[tokens]
        logits[tokens] = torch.where(seen > 0, seen / 1.1, seen * 1.1)
        counts = torch.tensor(tokens[len(prompt) :], dtype=int).bincount(minlength=len(logits))
        logits -= 0.9 * counts + 0.7 * (counts > 0)
        logits[three] += 3
        tokens.append(int(logits.argmax()))
    reply = server.openai.completions.create(
        model=SMOL,
        prompt=prompt,
        max_tokens=12,
        temperature=0,
        frequency_penalty=0.9,
        presence_penalty=0.7,
        logit_bias={three: 3},
        extra_body={"repetition_penalty": 1.1},
    )
    assert reply.choices[0].text == tokenizer.decode(tokens[len(prompt) :])


class Kind(Enum):
    CAT = "cat"
    DOG = "dog"


class Pet(BaseModel):
    name: str
    kind: Kind


class Person(BaseModel):
    name: str
    age: int
    pets: list[Pet] = Field(max_length=5)
    best_friend: Pet | None


def test_parse_gives_a_valid_object_fifty_times_of_fifty(server):
    messages = [{"role": "user", "content": "Invent a person who has a pet. Answer in JSON."}]
    reply = server.openai.chat.completions.parse(
        model=SMOL, messages=messages, response_format=Person, temperature=1, n=50, seed=0
    )
    assert [type(choice.message.parsed) for choice in reply.choices] == [Person] * 50


def test_models_and_tokens(server):
    [listed] = server.openai.models.list().data
    assert listed == server.openai.models.retrieve(SMOL)
    assert (listed.id, listed.max_model_len) == (SMOL, 8192)
    tokens = server.http.post("/tokenize", json={"prompt": "Héllo  there"}).json()["tokens"]
    assert tokens == AutoTokenizer.from_pretrained(SMOL)("Héllo  there")["input_ids"]
    assert (
        server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == "Héllo  there"
    )
    with pytest.raises(openai.BadRequestError, match="is for image models"):
        server.openai.images.generate(model=SMOL, prompt="a cat")


def test_the_worker_dies_inside_a_document(module_cluster, redis, server, workers, chat):
    schema = {
        "type": "array",
        "items": {"enum": ["red", "green", "blue"]},
        "minItems": 60,
        "maxItems": 60,
    }
    options = {
        "response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}},
        "max_completion_tokens": 999,
        "n": 2,
        "seed": 4,
        "frequency_penalty": 0.3,
        "stop": '"never',
    }
    expected = [choice.message.content for choice in chat(**options).choices]
    stream = chat(**options, stream=True)
    chunks = list(islice(stream, 12))
    workers[0].kill()
    eventually(lambda: server.metric("latentgate_jobs", state="running") == 1)
    module_cluster.worker(redis.url, SMOL, "--quantize", "none")
    choices = [chunk.choices[0] for chunk in [*chunks, *stream]]
    texts = ["".join(c.delta.content or "" for c in choices if c.index == i) for i in (0, 1)]
    assert texts == expected
    assert [len(json.loads(text)) for text in texts] == [60, 60]
