"""Small random-weight pipelines of each family, saved in the real layout."""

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


def qwen_tokenizer():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return t.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<|endoftext|>", chat_template=CHAT
    )


def vae(kind=d.AutoencoderKL, **options):
    return kind(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=2,
        latent_channels=4,
        **options,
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


def flux(dev):
    transformer = d.FluxTransformer2DModel(
        **FLUX,
        joint_attention_dim=40,
        pooled_projection_dim=16,
        axes_dims_rope=(4, 6, 6),
        guidance_embeds=dev,
    )
    return d.FluxPipeline(
        d.FlowMatchEulerDiscreteScheduler(shift=3.0 if dev else 1.0, use_dynamic_shifting=dev),
        vae(scaling_factor=0.36, shift_factor=0.11),
        *(clip(t.CLIPTextModel), clip_tokenizer(), t5(), t5_tokenizer()),
        transformer,
    )


def klein(distilled):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 8, "vocab_size": 260}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    qwen = t.Qwen3Config(num_hidden_layers=28, initializer_range=0.5, **sizes, **heads)
    transformer = d.Flux2Transformer2DModel(
        **FLUX,
        joint_attention_dim=24,
        axes_dims_rope=(4, 4, 4, 4),
        guidance_embeds=False,
    )
    autoencoder = vae(d.AutoencoderKLFlux2)
    autoencoder.bn.running_mean.normal_()
    autoencoder.bn.running_var.uniform_(0.5, 2)
    return d.Flux2KleinPipeline(
        d.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        *(autoencoder, t.Qwen3ForCausalLM(qwen), qwen_tokenizer(), transformer, distilled),
    )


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
    "klein": lambda: klein(distilled=True),
    "klein-base": lambda: klein(distilled=False),
    "pixart-alpha": lambda: pixart(d.PixArtAlphaPipeline, 128),
    "pixart-sigma": lambda: pixart(d.PixArtSigmaPipeline, 16),
    "dit": dit,
    "sd1.5": sd1,
    "sdxl": sdxl,
    "ddim": lambda: d.DDIMPipeline(pixel_unet(), d.DDIMScheduler()),
}


def save(name, folder):
    """Returns the pipeline, ready to be an oracle."""
    torch.manual_seed(0)
    pipeline = BUILDERS[name]()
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
