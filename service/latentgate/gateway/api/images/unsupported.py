"""Image fields of other servers that get a 400, and what to use instead.

They are those of OpenAI, vLLM-Omni, SGLang, stable-diffusion.cpp, the WebUI and diffusers. A field
is absent if we honour it, if it cannot change a picture (`user`, `vae_use_slicing`), or if it only
tunes one that is here (`upscaling_scale`, `control_strength`). A form's values are strings.
"""

import re

from latentgate.gateway.json import refuse

LEAVE_OUT = "leave it out"
OFF: tuple[object, ...] = (False, "", [], {}, "false", "False", "0", "0.0", "[]", "{}")
ONE = (1, "1", "1.0")
NEVER = ()

# stable-diffusion.cpp and the WebUI read settings out of the prompt.
PROMPT_TAG = re.compile(r"<sd_cpp_extra_args>|<lora:(?=[^<>]{1,256}>)")


def _unless(neutral: tuple[object, ...], names: str) -> dict[str, tuple[object, ...]]:
    return dict.fromkeys(names.split(), neutral)


EDIT = {
    **refuse(
        "use `lora`, a list of `name` and `scale`",
        **_unless(OFF, "loras lora_name lora_path lora_weights cross_attention_kwargs"),
        lora_scale=ONE,
    ),
    **refuse(
        "use `guidance_scale`",
        **_unless(NEVER, "cfg_scale cfg guidance distilled_cfg_scale embedded_guidance_scale"),
        **_unless(NEVER, "guidance_scale_2 img_cfg_scale image_guidance_scale"),
        true_cfg_scale=ONE,
    ),
    **refuse(
        "use `sampler` and `schedule`",
        **_unless(OFF, "scheduler sampler_name sampler_index sample_method eta"),
        **_unless(OFF, "use_karras_sigmas sigmas custom_sigmas timesteps"),
    ),
    **refuse("use `num_inference_steps`", **_unless(NEVER, "step sample_steps num_steps")),
    **refuse(
        "use `n`",
        **_unless(
            ONE, "batch_size batch_count n_iter num_images_per_prompt num_outputs_per_prompt"
        ),
    ),
    **refuse("use `size`", **_unless(OFF, "aspect_ratio resolution")),
    **refuse("use `flow_shift`", shift=NEVER),
    **refuse("use `output_compression`", output_quality=["default"]),
    **refuse("use `strength`, or a `mask`", input_fidelity=["low"], denoising_strength=NEVER),
    **refuse(
        "put everything in `prompt` and `negative_prompt`",
        **_unless(OFF, "prompt_2 prompt_3 negative_prompt_2 negative_prompt_3 system_prompt"),
        **_unless(OFF, "enhance_prompt bot_task"),
        use_system_prompt=(*OFF, "None"),
    ),
    **refuse(
        "send each setting as a field of its own",
        **_unless(OFF, "extra_params extra_args extra_body diffusers_kwargs sample_params"),
        override_settings=OFF,
    ),
    **refuse(
        "send `image`, and perhaps a `mask`, to /v1/images/edits",
        **_unless(OFF, "image_url url init_image init_images ref_images"),
        **_unless(
            OFF, "reference_image mask_image markup encrypted_edit_state previous_request_id"
        ),
    ),
    **refuse("leave it out; a seed's noise is that of a CPU generator", generator_device=["cpu"]),
    **refuse(
        "leave it out; the operator sets it with --generation-config", max_sequence_length=NEVER
    ),
    **refuse(
        LEAVE_OUT,
        **_unless(OFF, "control_image controlnet ip_adapter_image guidance_rescale pag_scale"),
        **_unless(OFF, "enable_teacache enable_upscaling enable_hr restore_faces tiling"),
        **_unless(OFF, "subseed_strength layers progressive_mode task_type svg complexity"),
        **_unless(ONE, "frame_count num_frames"),
        clip_skip=(*OFF, -1, "-1"),
    ),
}
GENERATION = EDIT | refuse("send it to /v1/images/edits", "image images mask", strength=NEVER)
