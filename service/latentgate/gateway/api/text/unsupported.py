"""Text fields of OpenAI, vLLM, SGLang and llama.cpp that get a 400, and what to use instead.

A field is absent if we honour it, if it cannot change a result (`user`, `cache_prompt`), or if it
only tunes one that is here (`mirostat_tau`).
"""

from latentgate.gateway.json import refuse

LEAVE_OUT = "leave it out"
USE_CONTINUE = "end with an assistant's message, and set `continue_final_message`"
USE_TOOLS = "use `tools` and `tool_choice`"

TEMPLATE = {
    **refuse("use `chat_template_kwargs`, or /v1/completions", "chat_template task"),
    **refuse("put their text in a message", "documents"),
    **refuse(USE_CONTINUE, "generation_prompt"),
    **refuse(USE_TOOLS, "functions", function_call=["none", "auto"]),
}

COMPLETION = {
    **TEMPLATE,
    **refuse(
        "use `response_format` or `structured_outputs`",
        "guided_regex guided_choice guided_grammar guided_whitespace_pattern structural_tag "
        "grammar regex ebnf",
        guided_json=[""],  # an empty schema still asks for JSON
        json_schema=[""],
    ),
    **refuse(
        "use `logit_bias`",
        "bad_words allowed_token_ids logits_processors custom_logit_processor custom_params",
    ),
    **refuse("use `n`", "use_beam_search", best_of=[1], length_penalty=[1]),
    **refuse(
        "use `temperature`, `top_p`, `top_k`, `min_p` and the penalties",
        "mirostat dynatemp_range dry_multiplier xtc_probability top_a no_repeat_ngram_size "
        "samplers",
        typical_p=[1],
        tfs_z=[1],
        top_n_sigma=[-1, 0],
        adaptive_target=[-1],
        min_keep=[0, 1],
    ),
    **refuse(
        "use `stop` and `max_tokens`",
        "stop_regex repetition_detection n_indent",
        t_max_predict_ms=[-1, 0],
    ),
    **refuse(
        "use `logprobs`, which lists every token, stop strings and special tokens included",
        "include_stop_str_in_output no_stop_trim preserved_tokens",
        skip_special_tokens=[True],
    ),
    **refuse("use `logprobs`", "n_probs post_sampling_probs logprob_token_ids"),
    **refuse(
        "use `return_token_ids`",
        "return_tokens return_tokens_as_token_ids return_prompt_token_ids "
        "return_input_ids_in_sglext return_output_ids_in_sglext",
    ),
    **refuse("use /tokenize", "return_prompt_text"),
    **refuse("only a prompt's start is ever cut", truncation_side=["left"]),
    **refuse(
        "use `reasoning_effort` and `max_tokens`",
        thinking_token_budget=[-1],
        thinking_budget_tokens=[-1],
        reasoning_budget_tokens=[-1],
    ),
    **refuse(
        "read `reasoning_content`, or turn reasoning off with `reasoning_effort`",
        include_reasoning=[True],
        separate_reasoning=[True],
        stream_reasoning=[True],
        reasoning_format=["auto", "deepseek"],
    ),
    **refuse("name the adapter in `model`", "lora lora_path"),
    **refuse(
        "send the whole prompt as text, or as token ids to /v1/completions",
        "input_ids prompt_embeds session_params",
    ),
    **refuse("keys take turns, so give urgent requests a key of their own", "priority"),
    **refuse(
        LEAVE_OUT,
        "audio image_data moderation watermark watermarking vllm_xargs response_fields "
        "return_hidden_states return_routed_experts return_meta_info return_sampling_mask",
        modalities=[[], ["text"]],
        verbosity=["medium"],
        web_search_options=[],
    ),
}

CHAT = COMPLETION | refuse("use /v1/completions", "echo suffix add_special_tokens")

TOKENIZE = {
    **TEMPLATE,
    **refuse("cut the list of tokens yourself", "truncate_prompt_tokens"),
    **refuse("send each token to /detokenize", "return_token_strs with_pieces"),
    **refuse("use `messages`, in which special tokens stay text", parse_special=[True]),
}

DETOKENIZE = refuse("leave the special tokens out of `tokens`", "skip_special_tokens")

MESSAGE = {
    **refuse("use `tool_calls`", "function_call"),
    **refuse("use the request's own `tools`", "tools"),
    **refuse(USE_CONTINUE, "prefix"),
    **refuse(LEAVE_OUT, "audio task"),
}

# vLLM takes these parts without a `type`.
PART = refuse(
    "parts are `text` or `image_url`, so remove this part",
    "image_embeds audio_url audio_embeds input_audio video_url file",
)

TOOL = refuse("send only the tools that the model should see", "defer_loading")

REASONING = refuse("use `effort` and the request's `max_tokens`", "max_tokens exclude")

STRUCTURED_OUTPUTS = {
    **refuse(USE_TOOLS, "structural_tag"),
    **refuse("JSON has one space after each comma and colon", "whitespace_pattern"),
    **refuse("set `additionalProperties` in the schema", "disable_additional_properties"),
}

# A schema that is written one level too high would constrain nothing.
NAMED_SCHEMA = refuse(
    "put the schema in `json_schema.schema`", "properties items enum anyOf oneOf allOf $ref"
)
