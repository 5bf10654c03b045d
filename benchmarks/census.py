"""Which of transformers' causal families batch: `python -m benchmarks.census RESULTS [SECONDS]`.

Each family's default config is shrunk, saved with random weights, served, and compared with
transformers. Results are added to the file RESULTS, and a run goes on from where the last stopped.
"""

import json
import logging
import random
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from latentgate_models.contract import LoadError, first_line
from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.text.limits import Limits
from latentgate_models.text.load import load_text_engine
from latentgate_models.text.models.decoder import Decoder
from latentgate_models.text.models.networks.check import choose_path
from latentgate_models.text.models.networks.twin import build_twin, randomize, twin_configs
from tests.text.checkpoints import (
    TOWER,
    deltas,
    job,
    run,
    save_byte_tokenizer,
    tokens_of,
)

LAYERS = 6
LIMITS = Limits(cache_bytes=128 << 20, max_sequences=4, step_tokens=50)
MOST_PARAMETERS = 60e6
# A token that came twice would tie with itself in a layer that keeps only the best keys.
PROMPTS = [random.Random(n).sample(range(8, 200), n) for n in (2, 37, 90)]
TOLERANCE = 1e-3  # of a logprob
# Fields whose defaults leave out a family's own kind of layer, or are not valid.
HEAD = {"head_dim": 128}
INDEXER = {
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
FIELDS: dict[str, dict[str, Any]] = {
    "lfm2": {"layer_types": ["conv", "full_attention"] * 3},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 3},
    "bamba": {"attn_layer_indices": [1, 4]},
    "bailing_hybrid": {"n_group": 1, "topk_group": 1},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n_text": {"num_hidden_layers": 10, "num_kv_shared_layers": 5},
    "hunyuan_v1_dense": HEAD,
    "hunyuan_v1_moe": HEAD | {"num_experts": 4, "moe_topk": 2},
    "ministral": HEAD,
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": INDEXER,
    "qwen4_exp_text": INDEXER,
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 9, "attn_layer_period": 3, "attn_layer_offset": 2},
}


def small_config(family: str) -> Any:
    config = AutoConfig.for_model(family)
    text = config.get_text_config()
    wanted = {"num_hidden_layers": LAYERS, "decoder_layers": LAYERS, "is_decoder": True}
    options = {name: value for name, value in wanted.items() if hasattr(text, name)}
    options |= FIELDS.get(family, {})
    if text is not config:
        options = {"text_config": options}
        if tower := getattr(config, "vision_config", None):
            options["vision_config"] = {key: n for key, n in TOWER.items() if hasattr(tower, key)}
    with suppress(Exception):  # then it keeps all its layers
        config = type(config)(**options)
    return config


def small_model(family: str) -> Any:
    config, failure = small_config(family), Exception("too large")
    for fields in twin_configs(config):
        try:
            model = build_twin(type(config), fields)
            if model.num_parameters() <= MOST_PARAMETERS:
                for parameter in model.parameters():  # those of towers too
                    parameter.zero_()
                randomize(model, seed=7)(input_ids=torch.tensor(PROMPTS[1:2]), use_cache=False)
                return model
        except Exception as error:
            failure = error
    raise failure


def largest_error(engine: Any, model: Any) -> float:
    """Of the logprobs of tokens that were generated side by side, from chunked prompts."""
    jobs = [job(str(i), prompt, 6, logprobs=0) for i, prompt in enumerate(PROMPTS)]
    errors = []
    for prompt, log in zip(PROMPTS, run(engine, *jobs), strict=True):
        tokens = torch.tensor(prompt + tokens_of(log))
        logits = model(input_ids=tokens[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
        ours = torch.tensor([delta.logprob.value for delta in deltas(log)])
        errors.append(ours - logits.log_softmax(-1).gather(1, tokens[len(prompt) :, None])[:, 0])
    return float(torch.cat(errors).abs().max())


def survey(family: str, folder: Path) -> tuple[str, str]:
    """The outcome, and a remark."""
    try:
        model = small_model(family)
        model.save_pretrained(folder)
    except Exception as error:
        return "not built", first_line(error)
    save_byte_tokenizer(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)  # some force or suppress tokens
    try:
        engine: Any = load_text_engine(folder, CpuOps(quantize="none"), LIMITS)
        error = largest_error(engine, model)
    except LoadError as refusal:
        return "refused", str(refusal).replace(str(folder), "it")
    except Exception as failure:
        return "FAILED", f"{type(failure).__name__}: {first_line(failure)}"
    if not error < TOLERANCE:
        return "WRONG", f"by {error:.1e}"
    if isinstance(engine.runner.model, Decoder):
        return "native", ""
    path, reason = choose_path(AutoConfig.from_pretrained(folder))
    return str(path), reason


def main(file: Path, seconds: float) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    results, end = json.loads(file.read_text()) if file.exists() else {}, time.monotonic() + seconds
    for family in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - results.keys()):
        if (start := time.monotonic()) > end:
            break
        with TemporaryDirectory() as folder, torch.no_grad():
            results[family] = survey(family, Path(folder))
        print(f"{family} ({time.monotonic() - start:.1f} s):", *results[family], flush=True)
        file.write_text(json.dumps(results, indent=0))
    outcomes = defaultdict(list)
    for family, (outcome, _) in sorted(results.items()):
        outcomes[outcome].append(family)
    for outcome, families in sorted(outcomes.items()):
        print(f"\n{outcome}: {len(families)}\n ", *families)
    print(f"\n{len(results)} of {len(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)} families")


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]) if sys.argv[2:] else float("inf"))
