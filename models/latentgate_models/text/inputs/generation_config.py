"""A text model's defaults: its generation_config.json, under the operator's overrides."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from latentgate_models.contract import LoadError
from latentgate_models.contract.text import Json


class _Used(msgspec.Struct):
    do_sample: bool | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    eos_token_id: int | list[int] | None = None
    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None


# What else transformers' `generate` chooses tokens by, and the value at which each does nothing.
NOT_APPLIED: Json = dict.fromkeys(
    "num_beams num_beam_groups typical_p encoder_repetition_penalty guidance_scale".split(), 1
) | dict.fromkeys(
    """min_length min_new_tokens stop_strings top_h epsilon_cutoff eta_cutoff penalty_alpha
    no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids force_words_ids constraints
    forced_bos_token_id forced_eos_token_id suppress_tokens begin_suppress_tokens sequence_bias
    exponential_decay_length_penalty token_healing watermarking_config dola_layers""".split(),
    0,
)
DIFFUSION_GEMMA = set(
    "max_denoising_steps t_min t_max stability_threshold confidence_threshold".split()
)
KEYS = {*_Used.__struct_fields__, *NOT_APPLIED, *DIFFUSION_GEMMA}


def merge_defaults(stored: Json, overrides: Mapping[str, Any], model_type: str) -> Json:
    """An override of `None` unsets a key. `do_sample` comes back as a temperature."""
    stored = dict(stored)
    stored.pop("max_new_tokens", None)  # the API has its own default length
    own = DIFFUSION_GEMMA if model_type == "diffusion_gemma" else set()
    if unknown := overrides.keys() - (KEYS - DIFFUSION_GEMMA) - own:
        known = ", ".join([*_Used.__struct_fields__, *sorted(own)])
        raise LoadError(f"--generation-config has {min(unknown)}, but this model takes {known}")
    if overrides.get("temperature") is not None:
        stored.pop("do_sample", None)
    merged = stored | dict(overrides)
    for key, neutral in NOT_APPLIED.items():
        if merged.get(key) and merged[key] != neutral:
            raise not_applied(key)
    try:
        used = msgspec.convert(merged, _Used)
    except msgspec.ValidationError as error:
        raise LoadError(f"the generation config is invalid: {error}") from None
    if used.do_sample is False:
        used.temperature = 0.0
    elif used.do_sample and used.temperature is None:
        used.temperature = 1.0
    if used.top_k == -1:  # vLLM's way to keep every token
        used.top_k = 0
    values = msgspec.structs.asdict(used) | {key: merged.get(key) for key in own}
    return {key: value for key, value in values.items() if value is not None}


def not_applied(key: str) -> LoadError:
    return LoadError(
        f"the generation config sets {key}, which is not supported for this model: "
        f"--generation-config '{{\"{key}\": null}}' serves it without"
    )
