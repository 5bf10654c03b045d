"""Small random-weight pipelines of each family, saved in the real layout."""

import inspect
import string

import diffusers as d
import torch
import transformers as t
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CLIP_LENGTH = 77
CHAT = (
    "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)
FLUX = {"in_channels": 16, "num_layers": 1, "num_single_layers": 1}
FLUX |= {"attention_head_dim": 16, "num_attention_heads": 2}
SD_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


def clip_tokenizer():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [*letters, *(f"{c}</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    return t.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=CLIP_LENGTH)


def clip(kind):
    ids = {"vocab_size": 514, "bos_token_id": 512, "eos_token_id": 513, "pad_token_id": 513}
    sizes = {"hidden_size": 16, "intermediate_size": 32, "projection_dim": 16}
    return kind(t.CLIPTextConfig(num_hidden_layers=2, num_attention_heads=2, **sizes, **ids))


def t5_tokenizer():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *(f"▁{c}" for c in "abc")]
    return t.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)


def t5():
    config = t.T5Config(vocab_size=64, d_model=40, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    return t.T5EncoderModel(config)


def qwen_tokenizer(chat_template=CHAT, **options):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    core.add_special_tokens(["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"])
    return t.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<|endoftext|>", chat_template=chat_template, **options
    )


def decoder(layers, width=8, heads=1):
    """The sizes of a language model over `qwen_tokenizer`."""
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": width,
        "head_dim": width // heads,
        "num_attention_heads": heads,
        "num_key_value_heads": 1,
        "vocab_size": 264,
        "initializer_range": (2 / width) ** 0.5,
    }


def vae(kind=d.AutoencoderKL, levels=2, **options):
    return kind(
        down_block_types=("DownEncoderBlock2D",) * levels,
        up_block_types=("UpDecoderBlock2D",) * levels,
        block_out_channels=(8,) * levels,
        layers_per_block=1,
        norm_num_groups=2,
        **{"latent_channels": 4} | options,
    )


def sd3(version=3.5):
    """3.5 with T5 and its newer blocks, or 3 without."""
    newer = version == 3.5
    transformer = d.SD3Transformer2DModel(
        sample_size=16,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=4,
        joint_attention_dim=40,
        caption_projection_dim=32,
        pooled_projection_dim=32,
        pos_embed_max_size=24,
        **({"qk_norm": "rms_norm", "dual_attention_layers": (0,)} if newer else {}),
    )
    return d.StableDiffusion3Pipeline(
        transformer,
        d.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae(scaling_factor=1.5, shift_factor=0.06),
        *(clip(t.CLIPTextModelWithProjection), clip_tokenizer()),
        *(clip(t.CLIPTextModelWithProjection), clip_tokenizer()),
        *((t5(), t5_tokenizer()) if newer else (None, None)),
    )


def flux(dev, kind=d.FluxPipeline, levels=2):
    transformer = d.FluxTransformer2DModel(
        **FLUX,
        joint_attention_dim=40,
        pooled_projection_dim=16,
        axes_dims_rope=(4, 6, 6),
        guidance_embeds=dev,
    )
    return kind(
        d.FlowMatchEulerDiscreteScheduler(shift=3.0 if dev else 1.0, use_dynamic_shifting=dev),
        vae(levels=levels, scaling_factor=0.36, shift_factor=0.11),
        *(clip(t.CLIPTextModel), clip_tokenizer(), t5(), t5_tokenizer()),
        transformer,
    )


def flux2_parts(guidance_embeds):
    autoencoder = vae(d.AutoencoderKLFlux2)
    autoencoder.bn.running_mean.normal_()
    autoencoder.bn.running_var.uniform_(0.5, 2)
    return {
        "scheduler": d.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        "vae": autoencoder,
        "transformer": d.Flux2Transformer2DModel(
            **FLUX,
            joint_attention_dim=24,
            axes_dims_rope=(4, 4, 4, 4),
            guidance_embeds=guidance_embeds,
        ),
    }


def klein(distilled):
    return d.Flux2KleinPipeline(
        **flux2_parts(guidance_embeds=False),
        text_encoder=t.Qwen3ForCausalLM(t.Qwen3Config(**decoder(28))),
        tokenizer=qwen_tokenizer(),
        is_distilled=distilled,
    )


def flux2_dev():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    config = t.Mistral3Config(
        text_config=t.MistralConfig(**decoder(31), sliding_window=None),
        vision_config=t.PixtralVisionConfig(**vision, num_attention_heads=1),
        tie_word_embeddings=False,
    )
    template = "{% for m in messages %}<|im_start|>{{ m.content[0].text }}<|im_end|>{% endfor %}"
    return d.Flux2Pipeline(
        **flux2_parts(guidance_embeds=True),
        text_encoder=t.Mistral3ForConditionalGeneration(config),
        tokenizer=qwen_tokenizer(template, padding_side="left"),
    )


def z_image(layers=2, heads=2, head_dim=16, encoder=(3, 16), autoencoder=None):
    autoencoder = autoencoder or vae(scaling_factor=0.3611, shift_factor=0.1159)
    transformer = d.ZImageTransformer2DModel(
        in_channels=autoencoder.config.latent_channels,
        dim=heads * head_dim,
        n_layers=layers,
        n_refiner_layers=1,
        n_heads=heads,
        n_kv_heads=heads,
        cap_feat_dim=encoder[1],
        axes_dims=[head_dim // 4, head_dim * 3 // 8, head_dim * 3 // 8],
        axes_lens=[1536, 512, 512],
    )
    for token in transformer.x_pad_token, transformer.cap_pad_token:
        token.data.normal_()
    qwen = t.Qwen3ForCausalLM(t.Qwen3Config(**decoder(*encoder), tie_word_embeddings=True))
    scheduler = d.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return d.ZImagePipeline(scheduler, autoencoder, qwen, qwen_tokenizer(), transformer)


class ImagesOnlyProcessor(t.Qwen2VLProcessor):
    """The real one needs torchvision, for videos."""

    def __init__(self, image_processor, tokenizer):
        self.image_token, self.video_token = "<|image_pad|>", "<|video_pad|>"
        self.image_token_id, self.video_token_id = 261, 262
        t.ProcessorMixin.__init__(self, image_processor, tokenizer)


def qwen_image(
    kind=d.QwenImagePipeline,
    layers=2,
    heads=2,
    head_dim=16,
    encoder=(2, 16),
    vae_width=2,
    **options,
):
    text = decoder(*encoder) | {"bos_token_id": 256, "eos_token_id": 258}
    quarter = text["head_dim"] // 8
    text["rope_scaling"] = {"type": "mrope", "mrope_section": [2 * quarter, quarter, quarter]}
    vision = {"depth": 2, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    vision |= {"out_hidden_size": encoder[1], "fullatt_block_indexes": [1]}
    config = t.Qwen2_5_VLConfig(
        text_config=text,
        vision_config=vision | {"initializer_range": 0.5},
        vision_start_token_id=259,
        vision_end_token_id=260,
        image_token_id=261,
        video_token_id=262,
    )
    parts = {
        "scheduler": d.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02
        ),
        "vae": d.AutoencoderKLQwenImage(base_dim=vae_width, num_res_blocks=1),
        "text_encoder": t.Qwen2_5_VLForConditionalGeneration(config),
        "tokenizer": qwen_tokenizer(),
        "transformer": d.QwenImageTransformer2DModel(
            num_layers=layers,
            attention_head_dim=head_dim,
            num_attention_heads=heads,
            joint_attention_dim=encoder[1],
            axes_dims_rope=(head_dim // 4, head_dim * 3 // 8, head_dim * 3 // 8),
            **options,
        ),
    }
    if "processor" in inspect.signature(kind).parameters:
        parts["processor"] = ImagesOnlyProcessor(t.Qwen2VLImageProcessorPil(), qwen_tokenizer())
    return kind(**parts)


def pixart(kind, sample_size):
    """Alpha's largest checkpoint, of sample size 128, is also told the image's shape."""
    transformer = d.PixArtTransformer2DModel(
        num_attention_heads=3,
        attention_head_dim=8,
        num_layers=2,
        cross_attention_dim=24,
        sample_size=sample_size,
        caption_channels=40,
        norm_num_groups=2,
    )
    return kind(t5_tokenizer(), t5(), vae(), transformer, d.DPMSolverMultistepScheduler())


def dit():
    transformer = d.DiTTransformer2DModel(2, 8, out_channels=8, num_layers=2, sample_size=16)
    labels = {0: "tench, Tinca tinca", 207: "golden retriever"}
    pipeline = d.DiTPipeline(transformer, vae(), d.DDIMScheduler(clip_sample=False), labels)
    pipeline.register_to_config(id2label=labels)
    return pipeline


def unet(**options):
    return d.UNet2DConditionModel(
        sample_size=16,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
        **options,
    )


def sd1():
    scheduler = d.PNDMScheduler(**SD_BETAS, skip_prk_steps=True, steps_offset=1)
    return d.StableDiffusionPipeline(
        *(vae(), clip(t.CLIPTextModel), clip_tokenizer(), unet(cross_attention_dim=16), scheduler),
        *(None, None),
        requires_safety_checker=False,
    )


def sdxl():
    network = unet(
        cross_attention_dim=32,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + 16,
    )
    return d.StableDiffusionXLPipeline(
        *(vae(scaling_factor=0.13), clip(t.CLIPTextModel), clip(t.CLIPTextModelWithProjection)),
        *(clip_tokenizer(), clip_tokenizer(), network),
        d.EulerDiscreteScheduler(**SD_BETAS, timestep_spacing="leading", steps_offset=1),
    )


def pixel_unet(**options):
    return d.UNet2DModel(
        sample_size=16,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=2,
        **options,
    )


BUILDERS = {
    "sd3": lambda: sd3(3),
    "sd3.5": sd3,
    "flux-dev": lambda: flux(dev=True),
    "flux-schnell": lambda: flux(dev=False),
    "klein": lambda: attentive(klein(distilled=True)),
    "klein-base": lambda: attentive(klein(distilled=False)),
    "flux2-dev": lambda: attentive(flux2_dev()),
    "kontext": lambda: attentive(flux(True, d.FluxKontextPipeline, levels=4)),
    "z-image": lambda: attentive(z_image()),
    "qwen-image": lambda: attentive(qwen_image(vae_width=4)),
    "qwen-image-edit": lambda: attentive(qwen_image(d.QwenImageEditPipeline)),
    "qwen-image-edit-2511": lambda: attentive(
        qwen_image(d.QwenImageEditPlusPipeline, zero_cond_t=True)
    ),
    "pixart-alpha": lambda: pixart(d.PixArtAlphaPipeline, 128),
    "pixart-sigma": lambda: pixart(d.PixArtSigmaPipeline, 16),
    "dit": dit,
    "sd1.5": sd1,
    "sdxl": sdxl,
    "ddim": lambda: d.DDIMPipeline(pixel_unet(), d.DDIMScheduler()),
}


def attentive(pipeline):
    """As they are initialised, norms have no weights to get wrong, and conditions hardly show."""
    for name, weight in pipeline.transformer.named_parameters():
        if "norm" in name and name.endswith("weight") and weight.ndim == 1:
            weight.data.uniform_(*(2, 4) if "norm_q" in name else (0.5, 2))
        elif name.endswith(("to_v.weight", "add_v_proj.weight", "to_out.0.weight")):
            weight.data *= 3
    pipeline.vae.encoder.conv_out.weight.data *= 8
    return pipeline


def save(name, folder):
    """Returns the pipeline, ready to be an oracle. `name` may be a builder itself."""
    torch.manual_seed(0)
    pipeline = BUILDERS.get(name, name)()
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval().requires_grad_(False)
    pipeline.save_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def save_lora(file, network, seed=0, scale=1.0):
    """A rank-2 adapter of the queries and values of an SD3 transformer, under diffusers' names."""
    torch.manual_seed(seed)
    tensors = {}
    for name, layer in network.named_modules():
        if name.endswith(("to_q", "to_v")):
            tensors[f"transformer.{name}.lora_A.weight"] = torch.randn(2, layer.in_features)
            tensors[f"transformer.{name}.lora_B.weight"] = torch.randn(layer.out_features, 2)
    save_file({key: scale * tensor for key, tensor in tensors.items()}, file)
    return file
