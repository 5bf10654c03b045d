"""Reads a diffusers scheduler's config. It names any option that no schedule here applies."""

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
    *("base_image_seq_len", "max_image_seq_len", "shift_terminal", "use_karras_sigmas"),
)
DIFFUSION_OPTIONS = (
    *BETAS,
    *("steps_offset", "use_karras_sigmas", "set_alpha_to_one", "clip_sample", "clip_sample_range"),
    # These act only beside an option that is refused.
    *("dynamic_thresholding_ratio", "sample_max_value", "flow_shift", "time_shift_type"),
    *("lower_order_final", "euler_at_final"),
)
CHOICES = {
    "prediction_type": ("epsilon", "v_prediction", "sample"),
    "timestep_spacing": ("leading", "linspace", "trailing"),
    "algorithm_type": ("dpmsolver++", "sde-dpmsolver++"),
    "variance_type": ("fixed_small", "fixed_small_log", "fixed_large"),
}


def build_scheduler(config: Config) -> Any:
    kind: Any = getattr(diffusers.schedulers, name := str(config.get("_class_name")), None)
    if not isinstance(kind, type):
        raise LoadError(f"diffusers has no scheduler {name}")
    taken = inspect.signature(kind).parameters
    try:
        return kind(**{key: value for key, value in config.items() if key in taken})
    except (ValueError, NotImplementedError) as error:
        raise LoadError(f"the config of {name} is not valid: {first_line(error)}") from None


def read_options(config: Config, names: Collection[str], free: Collection[str]) -> dict[str, Any]:
    """The options of the scheduler in `config`, one of `names`, as diffusers resolves them.

    A file often keeps keys of the scheduler that it was converted from. They are left out, as
    they change nothing in diffusers.
    """
    if (name := str(config.get("_class_name"))) not in names:
        raise LoadError(f"its scheduler is {name}")
    resolved = build_scheduler(config)
    defaults = {
        key: each.default for key, each in inspect.signature(type(resolved)).parameters.items()
    }
    options = {key: resolved.config[key] for key in defaults}
    if name != "DDPMScheduler":  # the others only use it to drop a predicted variance
        options.pop("variance_type", None)
    for key, value in options.items():
        if key not in free and value not in (defaults[key], *CHOICES.get(key, ())):
            raise LoadError(f"its scheduler has {key}: {value}")
    return options
