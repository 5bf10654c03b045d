"""Small random-weight checkpoints in real layouts, and transformers' own answers for them."""

import json
import random

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from latentgate_models.contract import Done, Failed, Job
from latentgate_models.contract.text import Delta, Echo, Sampling, TextRequest
from latentgate_models.text.limits import Limits

VOCABULARY = 261
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 256,
    "bos_token_id": 256,
    "eos_token_id": 256,
}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "depth": 1,
    "num_attention_heads": 2,
    "num_heads": 2,
    "out_hidden_size": SMALL["hidden_size"],
    "projector_input_dim": 32,
    "projector_output_dim": 32,
    "vision_output_dim": 32,
}
GREEDY = Sampling(temperature=0)


def save_byte_tokenizer(folder, **special):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", **special)
    wrapped.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    wrapped.save_pretrained(folder)


def shake(model):
    """Fresh norms are ones and fresh biases zeros, which would hide their being ignored."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.15
    return model.eval()


def save_random(folder, family, dtype=torch.float32, **options):
    """Returns transformers' float32 model of the saved weights."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SMALL | options)
    shake(AutoModelForCausalLM.from_config(config)).to(dtype).save_pretrained(folder)
    save_byte_tokenizer(folder)
    return oracle(folder)


def save_multimodal(folder, family, **options):
    """With a small image tower, in the layout of the family's downloads."""
    torch.manual_seed(0)
    tower = AutoConfig.for_model(family).vision_config
    small = tower and {name: size for name, size in TOWER.items() if hasattr(tower, name)}
    config = AutoConfig.for_model(family, text_config=SMALL | options, vision_config=small)
    shake(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    save_byte_tokenizer(folder)
    return oracle(folder, AutoModelForImageTextToText)


def save_adapter(base, folder, **options):
    torch.manual_seed(len(options))
    config = LoraConfig(init_lora_weights=False, **options)
    get_peft_model(oracle(base), config).save_pretrained(folder)
    return PeftModel.from_pretrained(oracle(base), folder)


def update_tensors(folder, tensors, name="model.safetensors"):
    """`None` takes a tensor out."""
    merged = load_file(folder / name) | tensors
    kept = {key: tensor.clone() for key, tensor in merged.items() if tensor is not None}
    save_file(kept, folder / name, {"format": "pt"})


def update_json(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def oracle(folder, kind=AutoModelForCausalLM):
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def random_tokens(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def greedy(model, prompt, count):
    inputs = torch.tensor([prompt])
    options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None}
    output = model.generate(inputs, attention_mask=torch.ones_like(inputs), **options)
    return output[0, len(prompt) :].tolist()


def job(name, prompt, tokens=12, sampling=GREEDY, model="m", seed=0, tenant="", **options):
    request = TextRequest(
        [prompt], sampling=sampling, max_tokens=tokens, **{"ignore_eos": True} | options
    )
    return Job(name, model, request, seed, tenant)


def run(engine, *jobs, log=()):
    """Each job's events, when all are added at once."""
    logs = {each.id: list(log) for each in jobs}
    for each in jobs:
        engine.add(engine.prepare(each, log))
    while not all(own and isinstance(own[-1], Done | Failed) for own in logs.values()):
        for job_id, event in engine.step():
            logs[job_id].append(event)
    return list(logs.values())


def deltas(log, choice=0):
    return [event for event in log if isinstance(event, Delta) and event.choice == choice]


def tokens_of(log, choice=0):
    return [delta.token for delta in deltas(log, choice)]


LIMITS = Limits(cache_bytes=8 << 20, step_tokens=50)
PROMPTS = [random_tokens(length, seed=length) for length in (1, 37, 140)]


def assert_matches(engine, model, name="m"):
    """Greedy tokens among neighbours, and the logprob of every token of a long prompt."""
    jobs = [job(str(i), prompt, model=name) for i, prompt in enumerate(PROMPTS)]
    *logs, scored = run(
        engine, *jobs, job("echo", PROMPTS[-1], 0, model=name, echo=True, logprobs=0)
    )
    assert list(map(tokens_of, logs)) == [greedy(model, prompt, 12) for prompt in PROMPTS]
    [echo] = [event for event in scored if isinstance(event, Echo)]
    tokens = torch.tensor(PROMPTS[-1])
    expected = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
    ours = torch.tensor([[each.value] for each in echo.logprobs[1:]])
    torch.testing.assert_close(ours, expected, atol=3e-4, rtol=0)


def rope(kind, **more):
    return {
        "rope_parameters": {
            "rope_type": kind,
            "rope_theta": 1e4,
            "original_max_position_embeddings": 64,
            **more,
        }
    }


def count_steps(engine, *jobs):
    steps, step = [], engine.step
    engine.step = lambda: steps.append(1) or step()
    return run(engine, *jobs), len(steps)
