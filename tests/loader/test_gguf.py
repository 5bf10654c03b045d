"""A GGUF file gives the weights that `gguf` reads from it, and the model that it came from."""

import io

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
from gguf import GGMLQuantizationType as Type
from transformers import PreTrainedTokenizerFast

from latentgate.settings import EngineSettings
from latentgate.worker.engines import load_engine
from latentgate_models.loader.checkpoint import read_generation_config, read_tensors, read_tokenizer
from latentgate_models.loader.gguf.blocks import FLOATS, PACKED
from latentgate_models.loader.hub import locate
from latentgate_models.loader.lazy import say_widened, stored
from latentgate_models.ops.formats import Quantized, dequantize
from latentgate_models.text.inputs.tokenizer import Vocabulary
from tests.loader.gguf_files import convert, tokenizer_keys, write
from tests.loader.serving import SIZES, refusal, serves_as
from tests.text.checkpoints import greedy, job, oracle, rope, run, save_random, tokens_of

EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
SCALED = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
LINEAR_WHERE_FULL = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
FACTORS = {"long_factor": [1.0 + i for i in range(8)], "short_factor": [1.5] * 8}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, **rope("linear", factor=2.0)},
    "llama 3": {
        "tie_word_embeddings": True,
        **rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0),
    },
    "mixtral": EXPERTS,
    "qwen2": rope("yarn", factor=8.0, beta_fast=4.0),
    "qwen3": {"head_dim": 32},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True},
    "granite": SCALED | {"attention_multiplier": 0.125},
    "granitemoe": SCALED | EXPERTS,
    "gemma2": GEMMA,
    "gemma3_text": GEMMA | {"num_hidden_layers": 6, "rope_parameters": LINEAR_WHERE_FULL},
    "phi3": {"original_max_position_embeddings": 64, **rope("longrope", **FACTORS)},
    "olmo2": {},
    "smollm3": {"num_hidden_layers": 4},
    "gpt_oss": EXPERTS | {"head_dim": 16, "sliding_window": 8},
}
TEXTS = [
    "Hello world, it's 2027!  1234567 x\n\n\tif (a):\r\n    return  42 ",
    " leading space, naïve café, 日本語, 🦙 and ½",
    "<|im_start|>user\nHi<|im_end|>\n",
]


def saved(folder, model="llama"):
    save_random(folder / "m", model.split()[0], **SIZES | MODELS[model])
    return folder / "m"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"))


def with_keys(path, keys, tensors=()):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, data, kind in tensors:
        writer.add_tensor(name, data, raw_dtype=kind)
    write(writer)
    return path


@pytest.mark.parametrize("kind", [*PACKED, *FLOATS, Type.IQ4_XS], ids=lambda kind: kind.name)
def test_unpacked_weights_equal_those_of_gguf(tmp_path, caplog, monkeypatch, kind):
    """The package cannot write K-quants, but any bytes are blocks of them."""
    say_widened.cache_clear()
    monkeypatch.setattr("latentgate_models.loader.gguf.blocks.SLICE", 5 * 512)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(
        256, size=(3, 8, 512 // weights * size), dtype=np.uint8
    )
    if kind == Type.MXFP4:
        data[..., ::size] //= 2  # so that no product overflows
    tensor = read_tensors(with_keys(tmp_path / "m.gguf", {}, [("w", data, kind)]))["w"]
    with np.errstate(invalid="ignore"):
        weight, expected = stored(tensor), torch.from_numpy(gguf.dequantize(data, kind))
    assert expected.isfinite().float().mean() > 0.8
    assert isinstance(weight, Quantized) == (kind in PACKED)
    assert ("widening the weights in IQ4_XS" in caplog.text) == (kind == Type.IQ4_XS)
    torch.testing.assert_close(dequantize(weight).float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("model", MODELS)
def test_text_is_that_of_the_original_with_the_same_weights(tmp_path, model):
    kind = {"gpt_oss": Type.MXFP4, "mixtral": Type.Q4_0, "qwen2": Type.Q5_0}.get(model, Type.Q8_0)
    assert len(serves_as(*convert(saved(tmp_path, model), kind))) >= 4 * SIZES["num_hidden_layers"]


def test_plain_experts_are_transposed_back(tmp_path):
    assert not serves_as(*convert(saved(tmp_path, "gpt_oss"), Type.F32))


def test_a_worker_serves_a_split_file_from_any_of_its_parts(tmp_path):
    first, plain = convert(saved(tmp_path), Type.F16, split_max_tensors=12)
    last = first.with_name("model-F16-00003-of-00003.gguf")
    engine = load_engine(str(last), EngineSettings(quantize="none", kv_cache_mb=8))
    assert tokens_of(run(engine, job("j", [5, 6]))[0]) == greedy(oracle(plain), [5, 6], 12)
    assert "split into 3 parts" in refusal(first.rename(tmp_path / "alone.gguf"))
    assert first.name in refusal(last)


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("llama.attention.max_alibi_bias", 8.0, "max_alibi_bias to 8.0"),
        ("llama.attention.causal", False, "causal to False"),
        ("llama.attention.head_count_kv", [2, 1], "head_count_kv to [2, 1]"),
        ("llama.rope.dimension_count", 8, "dimension_count to 8"),
        ("llama.rope.scaling.type", "other", "type to other"),
        ("llama.block_count", None, "lacks the key llama.block_count"),
        ("llama.block_count", 1, "model.layers.1."),
        ("llama.feed_forward_length", 64, "its config says [64, 64]"),
        ("general.type", "adapter", "GGUF adapter"),
        ("general.sampling.mirostat", 2, "mirostat"),
        ("tokenizer.ggml.pre", "new", "pre-tokenizer is new"),
        ("tokenizer.ggml.model", "rwkv", "tokenizer is rwkv"),
    ],
)
def test_a_key_that_is_not_used_is_refused(llama, key, value, named):
    assert named in refusal(convert(llama, metadata={key: value})[0])


def test_a_damaged_or_unknown_file_is_refused(llama, tmp_path):
    whole, path = convert(llama)[0].read_bytes(), tmp_path / "m.gguf"
    for data, named in [
        (b"", "no GGUF file"),
        (b"version https://git-lfs", "no GGUF file"),
        (whole[:900], "cut short"),
        (whole[:-100], "cut short, within"),
        (whole[:4] + whole[4:8][::-1] + whole[8:], "little-endian"),
        (whole.replace(b"llama", b"alpac"), "architecture alpac"),
        (whole.replace(b"blk.1.ffn_up.bias", b"blk.1.ffn_xy.bias"), "up_proj.bias"),
    ]:
        path.write_bytes(data)
        assert named in refusal(path)


def test_a_byte_level_tokenizer_and_its_template_are_the_original_s(tmp_path):
    folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    original = PreTrainedTokenizerFast.from_pretrained(folder)  # tokenizer.json as it is written
    keys = tokenizer_keys(folder, len(original), "smollm")
    keys["tokenizer.ggml.tokens"][5] = "<｜Ｕser｜>"  # outside the alphabet of bytes, as DeepSeek's
    keys |= {"tokenizer.chat_template": original.chat_template, "general.sampling.temp": 0.6}
    path = with_keys(tmp_path / "m.gguf", keys)
    ours, chat = Vocabulary(path, len(original), []), [{"role": "user", "content": TEXTS[0]}]
    for text in TEXTS:
        assert ours.encode(text) == original.encode(text)
        assert ours.decode(ours.encode(text)) == text
    assert ours.tokenizer.apply_chat_template(chat) == original.apply_chat_template(chat)
    assert ours.encode("<｜Ｕser｜>") == [5]
    assert 5 in ours.special
    assert read_generation_config(path) == {"temperature": 0.6, "eos_token_id": [2, 0]}


@pytest.mark.parametrize("prefix", [True, False])
def test_a_sentencepiece_tokenizer_is_the_original_s(tmp_path, prefix):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXTS[0], __doc__, *MODELS] * 3),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=360,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=prefix,
        minloglevel=2,
    )
    original, ids = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()), range(360)
    keys = {
        "model": "llama",
        "tokens": list(map(original.id_to_piece, ids)),
        "scores": list(map(original.get_score, ids)),
        "token_type": [2, 3, 3, *(6 if original.is_byte(i) else 1 for i in ids[3:])],
        "bos_token_id": 1,
        "add_space_prefix": prefix,
    }
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    ours = read_tokenizer(with_keys(tmp_path / "m.gguf", keys))
    for text in TEXTS[0], TEXTS[1].strip(), __doc__:
        assert ours.encode(text) == original.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text
