"""The tokenizer, chat templates, end tokens and sampling defaults that a GGUF file holds."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from latentgate_models.loader.gguf.file import GgufFile

# A file names its pre-tokenizer, and that name implies all of these.
PLAIN = "gpt-2 phi-2 mpt olmo jais trillion granite-docling".split()  # GPT-2's own split
SINGLE_DIGITS = "smollm starcoder refact command-r codeshell exaone minerva-7b".split()
COMPOSED = "qwen2 qwen35 deepseek-r1-qwen mpt olmo command-r".split()  # Unicode's NFC
# A word that is a token is not built from merges. Unless the file says otherwise, BOS comes first.
WHOLE_WORDS = "llama3 llama-v3 llama-bpe falcon3 falcon-h1 lfm2 tekken pixtral".split()
WHOLE_WORDS_NO_BOS = "gpt-4o", "llama4"

ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file has one `eos_token_id`, where the original generation config often had several of these.
ENDS = """<|eot_id|> <|eom_id|> <|end_of_text|> <|im_end|> <|endoftext|> <end_of_turn> <eos>
    <|end|> <|return|> <|call|>""".split()
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def read_tokenizer(file: GgufFile) -> PreTrainedTokenizerFast:
    stated = _section(file, "tokenizer.ggml.")
    kind, tokens = stated.get("model"), stated.get("tokens")
    if kind not in ("gpt2", "llama") or not tokens:
        raise ValueError(f"its tokenizer is {kind or 'missing'}; gpt2 and llama are supported")
    backend = _byte_level(stated) if kind == "gpt2" else _sentencepiece(file.architecture, stated)
    ids = {role: stated.get(f"{key}_token_id", len(tokens)) for role, key in ROLES.items()}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_templates(file),
        add_bos_token=stated.get("add_bos_token", kind == "llama" or stated["pre"] in WHOLE_WORDS),
        add_eos_token=stated.get("add_eos_token", False),
        **{f"{role}_token": tokens[i] for role, i in ids.items() if 0 <= i < len(tokens)},
    )


def read_generation_config(file: GgufFile) -> dict[str, Any]:
    sampling, stated = _section(file, "general.sampling."), _section(file, "tokenizer.ggml.")
    for key in "mirostat", "xtc_probability":
        if sampling.get(key):
            raise ValueError(f"it sets general.sampling.{key}, which is not supported")
    kinds = zip(stated.get("tokens", []), stated.get("token_type", []), strict=False)
    ends = {text: i for i, (text, kind) in enumerate(kinds) if kind == TokenType.CONTROL}
    if "<|return|>" in ends:  # in gpt-oss's format, a reply has several messages
        ends.pop("<|end|>", None)
    listed = [*map(ends.get, ENDS), *(stated.get(f"{end}_token_id") for end in ("eot", "eom"))]
    # Rounded, since 0.6 was stored as the nearest float32.
    defaults = {name: round(sampling[key], 6) for key, name in SAMPLING.items() if key in sampling}
    return defaults | {"eos_token_id": [token for token in listed if token is not None]}


def _section(file: GgufFile, prefix: str) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in file.metadata.items() if k.startswith(prefix)}


def _templates(file: GgufFile) -> str | dict[str, str] | None:
    default = file.metadata.get("tokenizer.chat_template")
    named = _section(file, "tokenizer.chat_template.")
    return named | ({"default": default} if default else {}) if named else default


def _byte_level(stated: dict[str, Any]) -> Tokenizer:
    """transformers' own converter guesses at unknown splits, and loses some control tokens."""
    name, tokens = stated.get("pre"), stated["tokens"]
    pre_tokenizer = _pre_tokenizer(name)
    vocabulary = {token: i for i, token in enumerate(tokens)}
    merges = [tuple(merge.split(" ")) for merge in stated.get("merges", [])]
    try:
        whole_words = name in (*WHOLE_WORDS, *WHOLE_WORDS_NO_BOS)
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=whole_words))
    except Exception as error:  # it raises nothing narrower
        raise ValueError(f"its tokenizer is damaged: {error}") from None
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoders.ByteLevel()
    if name in COMPOSED:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind == TokenType.CONTROL)
            for token, kind in zip(tokens, stated.get("token_type", []), strict=False)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    return tokenizer


def _pre_tokenizer(name: str | None) -> Any:
    as_gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if name in PLAIN:
        return as_gpt2
    if name in SINGLE_DIGITS:
        return pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), as_gpt2])
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    if not (pattern := GGUF_PRE_TOKENIZER_SPLITS.get(name)):
        raise ValueError(f"its pre-tokenizer is {name or 'unstated'}, which is not supported")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])


def _sentencepiece(architecture: str, stated: dict[str, Any]) -> Tokenizer:
    from transformers.integrations.gguf import convert_gguf_tokenizer

    if "scores" not in stated and "merges" not in stated:
        raise ValueError("its tokenizer has neither scores nor merges")
    tokenizer, _ = convert_gguf_tokenizer(architecture, stated | {"tokenizer_type": "llama"})
    if not stated.get("add_space_prefix", True):
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Replace(" ", "▁"), None
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
