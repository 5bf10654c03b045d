"""Small random multimodal checkpoints with their families' processors, and chats about images."""

import base64
import io
from hashlib import sha256
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from latentgate_models.contract.text import Chat
from latentgate_models.loader.processor import read_processor
from tests.text.checkpoints import SMALL, TOWER, oracle, save_byte_tokenizer, shake, update_json
from tests.text.families import M_ROPE, MULTIMODAL

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ 'IMAGE' if p.type == 'image' else p.text }}{% endfor %}"
    "{% endif %}<end>{% endfor %}assistant:"
)


class Family(NamedTuple):
    text: dict
    vision: dict
    placeholder: str  # in its template
    tokens: dict  # by their names in the config or the tokenizer
    image_processor: dict
    processor: dict
    config: dict = {}


QWEN = Family(
    MULTIMODAL["qwen3_vl"],
    {"depth": 2, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
    "<|vision_start|><|image_pad|><|vision_end|>",
    {name: f"<|{name}|>" for name in ("vision_start", "vision_end")}
    | {name: f"<|{name}_pad|>" for name in ("image", "video")},
    {
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "patch_size": 16,
        "size": {"shortest_edge": 4096, "longest_edge": 65536},
    },
    {"processor_class": "Qwen3VLProcessor"},
)
QWEN_3_5 = {
    "head_dim": 16,
    "rope_parameters": M_ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5},
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GEMMA_TOKENS = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
FAMILIES = {
    "qwen3_vl": QWEN,
    "qwen3_5": QWEN._replace(text=QWEN_3_5, vision={"num_position_embeddings": 16}),
    "gemma3": Family(
        MULTIMODAL["gemma3"],
        {"image_size": 64, "patch_size": 8},
        "<start_of_image>",
        GEMMA_TOKENS,
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 64, "width": 64}},
        {"processor_class": "Gemma3Processor", "image_seq_length": 64},
        {"mm_tokens_per_image": 64},
    ),
    "gemma4": Family(
        MULTIMODAL["gemma4"]
        | {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": 272},
        {"head_dim": 16, "num_key_value_heads": 2, "position_embedding_size": 64},
        "<|image|>",
        {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>", "video": "<|video|>"}
        | {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"},
        {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70},
        {"processor_class": "Gemma4Processor"},
    ),
    "mistral3": Family(
        MULTIMODAL["mistral3"],
        {"head_dim": 16, "image_size": 224, "patch_size": 14},
        "[IMG]",
        {"image": "[IMG]", "image_break": "[IMG_BREAK]", "image_end": "[IMG_END]"},
        {
            "image_processor_type": "PixtralImageProcessorFast",
            "patch_size": 14,
            "size": {"longest_edge": 224},
        },
        {"processor_class": "PixtralProcessor", "patch_size": 14, "spatial_merge_size": 2},
    ),
    "llama4": Family(
        MULTIMODAL["llama4"],
        {"image_size": 56, "intermediate_size": 128},
        "<|image|>",
        {name: f"<|{name}|>" for name in ("image_start", "image_end", "tile_x_separator")}
        | {"tile_y": "<|tile_y_separator|>", "fake": "<|image|>", "image": "<|patch|>"},
        {
            "image_processor_type": "Llama4ImageProcessorFast",
            "size": {"height": 56, "width": 56},
            "max_patches": 6,
        },
        {"processor_class": "Llama4Processor"},
    ),
    "kimi_k25": Family(
        MULTIMODAL["kimi_k25"],
        {},
        "<|media_pad|>",
        {"image": "<|media_pad|>", "video": "<|kimi_k25_video_placeholder|>"},
        {"image_processor_type": "Kimi_K25ImageProcessor", "max_patches": 200},
        {"processor_class": "Kimi_K25Processor"},
        {"projection_hidden_size": 32},
    ),
}


def save_family(folder, name, **text):
    """Returns transformers' model and the checkpoint's processor."""
    family, config = FAMILIES[name], AutoConfig.for_model(name)
    save_byte_tokenizer(
        folder,
        pad_token="<end>",
        extra_special_tokens={f"{k}_token": v for k, v in family.tokens.items()},
    )
    (folder / "chat_template.jinja").unlink()
    update_json(
        folder / "chat_template.json", chat_template=TEMPLATE.replace("IMAGE", family.placeholder)
    )
    update_json(folder / "preprocessor_config.json", **family.image_processor)
    update_json(folder / "processor_config.json", **family.processor)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = {
        field: tokenizer.convert_tokens_to_ids(token)
        for key, token in family.tokens.items()
        for field in (f"{key}_token_id", f"{key}_token_index")
        if field in vars(config)
    }
    tower = config.vision_config or config.sub_configs["vision_config"]()
    vision = {key: size for key, size in TOWER.items() if hasattr(tower, key)} | family.vision
    text = SMALL | {"vocab_size": 272} | family.text | text
    config = AutoConfig.for_model(
        name, text_config=text, vision_config=vision, **ids | family.config
    )
    torch.manual_seed(0)
    shake(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    return oracle(folder, AutoModelForImageTextToText), read_processor(folder, config)


def noise(seed, size=(150, 100)):
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize(size)


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def user(*pieces, role="user"):
    """A message as transformers takes it, of texts and Pillow's images."""
    kinds = ["text" if isinstance(piece, str) else "image" for piece in pieces]
    return {
        "role": role,
        "content": [{"type": k, k: p} for k, p in zip(kinds, pieces, strict=True)],
    }


def chat(*messages):
    """The same as a job holds it."""
    files = {}

    def stored(part):
        if part["type"] == "text":
            return part
        file = png(part["image"])
        files[name := sha256(file).hexdigest()] = file
        return part | {"image": name}

    return Chat([m | {"content": list(map(stored, m["content"]))} for m in messages], images=files)


def generate(model, processor, messages, count, **options):
    """transformers' prompt, greedy tokens and their logprobs."""
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    output = model.generate(
        **inputs.to(model.dtype),
        **{"do_sample": False, "max_new_tokens": count, "eos_token_id": None} | options,
        output_logits=True,
        return_dict_in_generate=True,
    )
    prompt = inputs["input_ids"][0].tolist()
    logprobs = torch.cat(output.logits).log_softmax(-1).amax(-1)
    return prompt, output.sequences[0, len(prompt) :].tolist(), logprobs


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def shown(file, text, **options):
    """Messages as the `openai` client takes them."""
    image = {"type": "image_url", "image_url": {"url": data_url(file), **options}}
    return [{"role": "user", "content": [image, {"type": "text", "text": text}]}]
