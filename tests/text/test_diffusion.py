"""Text diffusion against its definitions."""

import openai
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForMaskedLM, BertTokenizer

from latentgate_models.contract.text import Sampling
from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.text.load import load_text_engine
from tests.streams import text_of
from tests.text.checkpoints import (
    LIMITS,
    SMALL,
    deltas,
    job,
    random_tokens,
    run,
    save_byte_tokenizer,
    shake,
    tokens_of,
)

ROBERTA = "FacebookAI/roberta-base"


@pytest.fixture(scope="module")
def roberta(module_cluster):
    server = module_cluster.serve("--model", ROBERTA)
    return lambda **options: server.openai.completions.create(model=ROBERTA, **options)


def test_roberta_fills_the_middle(roberta):
    gap = {
        "prompt": "The capital of France is",
        "suffix": ", a city on the Seine.",
        "max_tokens": 1,
    }
    assert roberta(**gap).choices[0].text == " Paris"
    assert text_of(roberta(**gap, stream=True)) == " Paris"


def test_what_roberta_refuses(roberta):
    with pytest.raises(openai.BadRequestError, match="does not take `logprobs`"):
        roberta(prompt="a", logprobs=1)
    with pytest.raises(openai.BadRequestError, match=r"510 tokens.*`max_tokens` to 9 "):
        roberta(prompt="a", suffix=" a" * 500, max_tokens=10)
    full = roberta(
        prompt="a", suffix=" a" * 500, max_tokens=9, extra_body={"num_inference_steps": 1}
    )
    assert full.usage.completion_tokens == 9


def save_bert(folder):
    """A WordPiece model."""
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *"abcdefghijklm",
        *(f"##{c}" for c in "nopqrst"),
    ]
    tokenizer = BertTokenizer({word: i for i, word in enumerate(words)})
    tokenizer.save_pretrained(folder)
    torch.manual_seed(1)
    config = AutoConfig.for_model(
        "bert",
        **SMALL
        | {"vocab_size": len(words), "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None},
    )
    model = shake(AutoModelForMaskedLM.from_config(config))
    model.save_pretrained(folder)
    return model, tokenizer


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return *save_bert(folder), load_text_engine(folder, CpuOps(), LIMITS)


def unmask(model, before, count, after, steps):
    tokens = torch.tensor([2, *before, *[4] * count, *after, 3])
    for start in range(0, count, 32):
        block = torch.arange(start, min(start + 32, count)) + 1 + len(before)
        for left in range(steps, 0, -1):
            holes = block[tokens[block] == 4]
            confidence, best = model(tokens[None]).logits[0, holes, 5:].softmax(-1).max(-1)
            chosen = confidence.topk(-(-len(holes) // left)).indices
            tokens[holes[chosen]] = best[chosen] + 5
    return tokens[1 + len(before) : -1 - len(after)].tolist()


def test_a_batch_unmasks_by_confidence_block_by_block(bert):
    model, tokenizer, engine = bert
    asked = [([5, 6, 7], 40, 5), ([9] * 30, 7, 32), ([8], 33, 1), ([7] * 150, 9, 3)]
    jobs = [
        job(str(n), before, n, suffix="a b", num_inference_steps=steps)
        for before, n, steps in asked
    ]
    for (before, count, steps), log in zip(asked, run(engine, *jobs), strict=True):
        assert tokens_of(log) == unmask(model, before, count, [5, 6], steps)
        text = tokenizer.decode(before) + "".join(delta.text for delta in deltas(log))
        assert text == tokenizer.decode(before + tokens_of(log))


def test_blocks_stream_as_they_settle_and_a_log_continues_mid_block(bert):
    engine, ours = (
        bert[2],
        job("j", "a b", 70, Sampling(temperature=1), seed=3, num_inference_steps=2),
    )
    engine.add(engine.prepare(ours, []))
    steps = [[event for _, event in engine.step()] for _ in range(6)]
    assert list(map(len, steps)) == [0, 32, 0, 32, 0, 7]
    whole = [event for step in steps for event in step]
    for cut in 5, 32, 50:
        assert run(engine, ours, log=whole[:cut]) == [whole]


class Reseed:
    """Gives transformers, at the start of each block, the noise that our engine uses for it."""

    def __init__(self, sampler):
        self.sampler, self.block = sampler, 0

    def put(self, _):
        torch.manual_seed(self.sampler.bits(self.block))
        self.block += 1

    def end(self):
        pass


def by_inverse_cdf(probabilities, num_samples):
    running = probabilities.double().cumsum(-1)
    return torch.searchsorted(running, torch.rand(len(running), 1) * running[:, -1:], right=True)


def save_gemma(folder, **settings):
    layers = {"sliding_window": 21, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
    experts = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
    tower = {
        "model_type": "gemma4_vision",
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
    }
    text = SMALL | layers | experts | {"head_dim": 16, "global_head_dim": 32}
    config = transformers.DiffusionGemmaConfig(
        text_config=text, vision_config=tower, canvas_length=8
    )
    torch.manual_seed(0)
    model = shake(transformers.DiffusionGemmaForBlockDiffusion(config))
    model.generation_config.update(**settings, eos_token_id=None)
    model.save_pretrained(folder)
    save_byte_tokenizer(folder)
    return model


@pytest.mark.parametrize("settings", [{}, {"confidence_threshold": 4.8, "stability_threshold": 0}])
def test_diffusion_gemma_follows_transformers_algorithm(tmp_path, monkeypatch, settings):
    model = save_gemma(tmp_path, **settings)
    engine = load_text_engine(tmp_path, CpuOps(), LIMITS)
    # Few steps, since a random network multiplies rounding errors at each.
    asked = [(random_tokens(5), 4), (random_tokens(40), 3)]
    jobs = [
        job(str(n), prompt, 24, Sampling(), seed=n, num_inference_steps=n) for prompt, n in asked
    ]
    monkeypatch.setattr(torch, "multinomial", by_inverse_cdf)
    for (prompt, steps), each, log in zip(asked, jobs, run(engine, *jobs), strict=True):
        reseed = Reseed(engine.prepare(each, []).choices[0].sampler)
        theirs = model.generate(
            torch.tensor([prompt]), max_new_tokens=24, max_denoising_steps=steps, streamer=reseed
        )
        assert tokens_of(log) == theirs.sequences[0, len(prompt) :].tolist()
        assert (theirs.tokens_per_forward > 8 / steps) == bool(settings)  # it stopped early


def test_diffusion_gemma_never_settles_on_a_token_that_logit_bias_bars(tmp_path):
    save_gemma(tmp_path)
    engine = load_text_engine(tmp_path, CpuOps(), LIMITS)

    def written(bias):
        asked = job("j", [5, 6], 8, Sampling(logit_bias=bias), num_inference_steps=1)
        return set(tokens_of(*run(engine, asked)))

    usual = written({})
    assert usual.isdisjoint(written(dict.fromkeys(usual, -100)))
