"""Prompts with images on small random checkpoints, against transformers."""

import numpy as np
import pytest
import torch
from msgspec import structs
from PIL import Image, ImageOps

from latentgate_models import budget
from latentgate_models.contract import Job, RequestError
from latentgate_models.contract.text import TokenizeRequest
from latentgate_models.loader import torchvision_free
from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.ops.reference import ReferenceOps
from latentgate_models.text.limits import Limits
from latentgate_models.text.load import load_text_engine
from latentgate_models.text.models.networks import check
from latentgate_models.text.models.networks import load as network_load
from latentgate_models.text.models.vision import prompt as image_prompt
from latentgate_models.text.models.vision.encoder import ImageEncoder
from tests.text.checkpoints import (
    LIMITS,
    deltas,
    greedy,
    job,
    random_tokens,
    run,
    save_random,
    tokens_of,
)
from tests.vision.checkpoints import FAMILIES, chat, generate, noise, save_family, user

CAT, DOG, TALL = noise(0), noise(1), noise(2, (70, 190))
CHATS = [
    [user(CAT, "What is this?")],
    [user(DOG, "What is this?")],
    [
        user("A long question, so that windows have passed before the first image: ", TALL, CAT),
        user("Two animals.", role="assistant"),
        user("And this one?", DOG),
    ],
]


def load(folder, limits=LIMITS):
    return load_text_engine(folder, CpuOps(quantize="none"), limits)


def assert_reads_images(engine, model, processor):
    """Beside a text prompt that holds the image token."""
    text = [*random_tokens(30), model.config.image_token_id]
    jobs = [job(str(i), chat(*messages), logprobs=0) for i, messages in enumerate(CHATS)]
    beside, *logs = run(engine, job("text", text, cache_salt="beside"), *jobs)
    assert tokens_of(beside) == tokens_of(*run(engine, job("alone", text)))
    for messages, log in zip(CHATS, logs, strict=True):
        prompt, tokens, logprobs = generate(model, processor, messages, 12)
        assert (log[-1].input_tokens, tokens_of(log)) == (len(prompt), tokens)
        ours = torch.tensor([delta.logprob.value for delta in deltas(log)])
        torch.testing.assert_close(ours, logprobs, atol=3e-4, rtol=0)
    assert deltas(logs[0]) != deltas(logs[1])
    return jobs, logs


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in ("qwen3_vl", "gemma3") else pytest.mark.slow)
        for name in FAMILIES
    ],
)
def test_chunked_and_batched_then_cached_then_resumed(tmp_path, family):
    model, processor = save_family(tmp_path, family)
    engine = load(tmp_path)
    assert not engine.info.image_refusal
    jobs, logs = assert_reads_images(engine, model, processor)
    [again] = run(engine, jobs[2])
    assert again[-1].cached_tokens > again[-1].input_tokens - 48
    assert deltas(again) == deltas(logs[2])
    elsewhere = structs.replace(jobs[2], tenant="with nothing cached")
    assert deltas(*run(engine, elsewhere, log=deltas(logs[2])[:5])) == deltas(logs[2])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_the_per_sequence_path_and_a_tower_in_plain_torch(tmp_path, monkeypatch, family):
    monkeypatch.setattr(network_load, "choose_path", lambda _: check.Verdict("per-sequence", ""))
    model, processor = save_family(tmp_path, family)
    assert_reads_images(load_text_engine(tmp_path, ReferenceOps(), LIMITS), model, processor)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return folder, *save_family(folder, "qwen3_vl")


@pytest.fixture(scope="module")
def engine(qwen):
    return load(qwen[0])


@pytest.mark.slow
def test_a_preempted_prompt_is_computed_again_with_its_images(qwen, engine):
    small = load(qwen[0], Limits(cache_bytes=300 << 10, step_tokens=50))
    jobs = [job(str(i), chat(user(noise(i), "?")), 100) for i in range(4)]
    assert list(map(tokens_of, run(small, *jobs))) == list(map(tokens_of, run(engine, *jobs)))
    assert small.scheduler.preemptions


@pytest.mark.slow
def test_the_cache_has_room_for_as_many_image_tokens_as_the_processor_gives(tmp_path, monkeypatch):
    family, tokens = FAMILIES["gemma3"], 26 * 26
    large = family._replace(
        vision=family.vision | {"image_size": 208},
        image_processor=family.image_processor | {"size": {"height": 208, "width": 208}},
        processor=family.processor | {"image_seq_length": tokens},
        config={"mm_tokens_per_image": tokens},
    )
    monkeypatch.setitem(FAMILIES, "gemma3", large)
    model, processor = save_family(tmp_path, "gemma3", max_position_embeddings=2048)
    engine = load(tmp_path, Limits(cache_bytes=8 << 20, max_sequences=1, step_tokens=50))
    messages = [user("Look. " * 40, CAT, "What is it?")]
    [log] = run(engine, job("1", chat(*messages), 3))
    assert tokens_of(log) == generate(model, processor, messages, 3)[1]


def test_an_image_is_encoded_once_for_each_key_and_salt(engine, monkeypatch):
    calls, encode = [], ImageEncoder.encode
    monkeypatch.setattr(ImageEncoder, "encode", lambda *a: calls.append(1) or encode(*a))
    image, counts = noise(50), []
    for text, options in ("a", {}), ("b", {}), ("a", {"tenant": "B"}), ("a", {"cache_salt": "s"}):
        run(engine, job("1", chat(user(image, text, image)), 1, **options))
        counts.append(len(calls))
    assert counts == [1, 1, 2, 3]


def test_tokenize_counts_an_image_without_encoding_it(qwen, engine, monkeypatch):
    expected = generate(*qwen[1:], messages := [user(noise(51), "Hi")], 1)[0]
    monkeypatch.delattr(ImageEncoder, "encode")
    [tokenized] = engine.prepare(Job("1", "m", TokenizeRequest(chat(*messages)), 0), []).ready
    assert tokenized.tokens == expected


def test_transparency_is_white_and_a_spelled_out_image_token_stays_text(engine):
    clear, white = Image.new("RGBA", (99, 99), (9, 9, 9, 0)), Image.new("RGB", (99, 99), "white")
    jobs = [job(x.mode, chat(user(x, "<|image_pad|>")), logprobs=0) for x in (clear, white)]
    first, second, plain = run(engine, *jobs, job("plain", chat(user(white, "x" * 13))))
    assert deltas(first) == deltas(second)
    assert first[-1].input_tokens == plain[-1].input_tokens


def test_encoding_stops_when_its_job_is_cancelled(engine, monkeypatch):
    began, encode = [], ImageEncoder.encode
    monkeypatch.setattr(
        ImageEncoder, "encode", lambda *a: began.append(1) or (encode(*a) and 1 / 0)
    )
    with pytest.raises(budget.Cancelled), budget.preparing(lambda: bool(began), accepted=False):
        engine.prepare(job("1", chat(user(noise(52)))), [])


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([user(*[noise(0, (256, 256))] * 9)], {}, "the images take 576 or more"),
        ([user(noise(0, (999, 2)))], {}, "processor refused an image: .*aspect ratio"),
        ([user(CAT)], {"truncate_prompt_tokens": 9}, "never truncated"),
    ],
)
def test_refusals_name_their_cause(engine, messages, options, cause):
    with pytest.raises(RequestError, match=cause):
        engine.prepare(job("1", chat(*messages), **options), [])


def test_images_follow_a_template_that_reorders_and_none_is_dropped(qwen):
    folder, model, processor = qwen
    template = processor.chat_template.replace("messages", "messages|reverse if m.role != 'system'")
    engine = load_text_engine(folder, CpuOps(quantize="none"), LIMITS, chat_template=template)
    [log] = run(engine, job("1", chat(user(CAT), user(TALL))))
    assert tokens_of(log) == generate(model, processor, [user(TALL), user(CAT)], 12)[1]
    with pytest.raises(RequestError, match="does not show every image"):
        engine.prepare(job("1", chat(user(CAT, role="system"), user("Hi"))), [])


def test_a_text_model_refuses_images(tmp_path):
    save_random(tmp_path, "llama")
    with pytest.raises(RequestError, match="takes no images: it reads only text"):
        load(tmp_path).prepare(job("1", chat(user(CAT))), [])


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["no processor", "wrong positions"])
def test_a_checkpoint_whose_images_would_be_wrong_serves_only_text(tmp_path, monkeypatch, fault):
    model, _ = save_family(tmp_path, "qwen3_vl")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # where verdicts are kept
    if fault == "no processor":
        for file in tmp_path.glob("*processor_config.json"):
            file.unlink()
    else:
        monkeypatch.setattr(image_prompt, "rotary_positions", lambda _: None)
    engine, text = load(tmp_path), random_tokens(20)
    cause = "no preprocessor_config.json" if fault == "no processor" else "logits differed"
    with pytest.raises(RequestError, match=cause):
        engine.prepare(job("1", chat(user(CAT))), [])
    assert tokens_of(*run(engine, job("1", text))) == greedy(model, text, 12)


@pytest.mark.parametrize("resample", torchvision_free.MODES)
def test_what_stands_for_torchvision_agrees_with_pillow(resample):
    def levels(image):
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]

    ours = torchvision_free.resize(levels(CAT), (31, 200), torchvision_free.MODES[resample], True)
    torch.testing.assert_close(ours, levels(CAT.resize((200, 31), resample)), atol=2, rtol=0)
    padded = ImageOps.expand(CAT, (1, 2, 3, 4), (200, 0, 7))
    assert torchvision_free.pad(levels(CAT), (1, 2, 3, 4), [200, 0, 7]).equal(levels(padded))
