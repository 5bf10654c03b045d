"""Reads a diffusers scheduler's config. An option that no schedule here applies is refused."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import diffusers

from latentgate_models.contract import LoadError, first_line

Config = Mapping[str, Any]

BETAS = (
    *("num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas"),
    "rescale_betas_zero_snr",
)
# The options that may have any value. Every other must have its default, or one of `CHOICES`.
FLOW_OPTIONS = (
    *("shift", "use_dynamic_shifting", "base_shift", "max_shift"),
    *("base_image_seq_len", "max_image_seq_len"),
)
DIFFUSION_OPTIONS = (
    *BETAS,
    *("steps_offset", "use_karras_sigmas", "set_alpha_to_one", "clip_sample", "clip_sample_range"),
    # These act only beside an option that is refused.
    *("dynamic_thresholding_ratio", "sample_max_value", "flow_shift", "time_shift_type"),
    *("lower_order_final", "euler_at_final"),
    "skip_prk_steps",  # how PNDM starts, for which DPM-Solver++ stands in
)
CHOICES = {
    "prediction_type": ("epsilon", "v_prediction", "sample"),
    "timestep_spacing": ("leading", "linspace", "trailing"),
    "algorithm_type": ("dpmsolver++", "sde-dpmsolver++"),
    "variance_type": ("fixed_small", "fixed_small_log", "fixed_large"),
}


def read_options(config: Config, names: Collection[str], free: Collection[str]) -> dict[str, Any]:
    """The options of the scheduler in `config`, one of `names`, as diffusers resolves them.

    A file often keeps keys of the scheduler that it was converted from. They are left out, as
    they change nothing in diffusers.
    """
    if (name := str(config.get("_class_name"))) not in names:
        raise LoadError(
            f"the scheduler {name} is not supported here. These are: {', '.join(names)}"
        )
    # LMS needs SciPy. Euler takes all of its options, with the same defaults.
    kind = getattr(diffusers, name.replace("LMS", "Euler"))
    defaults = {key: each.default for key, each in inspect.signature(kind).parameters.items()}
    try:
        resolved = kind(**{key: config[key] for key in defaults if key in config}).config
    except (ValueError, NotImplementedError) as error:
        raise LoadError(f"the config of {name} is not valid: {first_line(error)}") from None
    options = {key: resolved[key] for key in defaults}
    if name != "DDPMScheduler":  # the others only use it to drop a predicted variance
        options.pop("variance_type", None)
    for key, value in options.items():
        if key not in free and value not in (defaults[key], *CHOICES.get(key, ())):
            raise LoadError(f"the scheduler's option {key}: {value} is not supported")
    return options
