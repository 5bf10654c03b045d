"""Small models as their authors name and fuse them, which single files and LoRA trainers follow."""

import re
from collections import defaultdict

import gguf
import torch

# (diffusers' name, the original), applied in order. Layers that get one name are concatenated.
FLUX_BLOCKS = [
    (r"^transformer_blocks", "double_blocks"),
    (r"^single_transformer_blocks", "single_blocks"),
    (r"(single_blocks\.\d+)\.(attn\.to_([qkv]|qkv_mlp_proj)|proj_mlp)\.", r"\1.linear1."),
    (r"(single_blocks\.\d+)\.(attn\.to_out|proj_out)\.", r"\1.linear2."),
    (r"(single_blocks\.\d+)\.attn\.norm_", r"\1.norm.norm_"),
    (r"\.norm\.linear", ".modulation.lin"),
    (r"\.attn\.to_[qkv]\.", ".img_attn.qkv."),
    (r"\.attn\.add_[qkv]_proj", ".txt_attn.qkv"),
    (r"\.attn\.to_out\.0", ".img_attn.proj"),
    (r"\.attn\.to_add_out", ".txt_attn.proj"),
    (r"\.attn\.norm_added_", ".txt_attn.norm.norm_"),
    (r"\.attn\.norm_", ".img_attn.norm.norm_"),
    (r"norm_q\.weight", "query_norm.scale"),
    (r"norm_k\.weight", "key_norm.scale"),
    (r"\.ff\.", ".img_mlp."),
    (r"\.ff_context\.", ".txt_mlp."),
    (r"(?<=_mlp\.)(linear_in|net\.0\.proj)", "0"),
    (r"(?<=_mlp\.)(linear_out|net\.2)", "2"),
    (r"\.norm1\.linear", ".img_mod.lin"),
    (r"\.norm1_context\.linear", ".txt_mod.lin"),
    (r"^(\w+_modulation\w*)\.linear", r"\1.lin"),
    (r"^x_embedder", "img_in"),
    (r"^context_embedder", "txt_in"),
    (r"^\w+\.timestep_embedder", "time_in"),
    (r"^\w+\.guidance_embedder", "guidance_in"),
    (r"^\w+\.text_embedder", "vector_in"),
    (r"(?<=_in\.)linear_1", "in_layer"),
    (r"(?<=_in\.)linear_2", "out_layer"),
]
FINAL = [
    (r"^norm_out\.linear", "final_layer.adaLN_modulation.1"),
    (r"^proj_out", "final_layer.linear"),
]
SD3 = [
    (r"^transformer_blocks", "joint_blocks"),
    (r"\.(attn2?)\.to_[qkv]\.", r".x_block.\1.qkv."),
    (r"\.(attn2?)\.to_out\.0", r".x_block.\1.proj"),
    (r"\.(attn2?)\.norm_([qk])\.", r".x_block.\1.ln_\2."),
    (r"\.attn\.add_[qkv]_proj", ".context_block.attn.qkv"),
    (r"\.attn\.to_add_out", ".context_block.attn.proj"),
    (r"\.attn\.norm_added_", ".context_block.attn.ln_"),
    (r"\.ff\.", ".x_block.mlp."),
    (r"\.ff_context\.", ".context_block.mlp."),
    (r"net\.0\.proj", "fc1"),
    (r"net\.2", "fc2"),
    (r"\.norm1\.linear", ".x_block.adaLN_modulation.1"),
    (r"\.norm1_context\.linear", ".context_block.adaLN_modulation.1"),
    (r"^pos_embed\.pos_embed", "pos_embed"),
    (r"^pos_embed\.proj", "x_embedder.proj"),
    (r"^\w+\.timestep_embedder", "t_embedder.mlp"),
    (r"^\w+\.text_embedder", "y_embedder.mlp"),
    (r"mlp\.linear_1", "mlp.0"),
    (r"mlp\.linear_2", "mlp.2"),
]
Z_IMAGE = [
    (r"^all_(\w+)\.2-1", r"\1"),
    (r"\.to_[qkv]\.", ".qkv."),
    (r"\.to_out\.0", ".out"),
    (r"\.norm_([qk])\.", r".\1_norm."),
]
UNET = [  # of two levels with one layer each
    (r"^conv_in", "input_blocks.0.0"),
    (r"^conv_norm_out", "out.0"),
    (r"^conv_out", "out.2"),
    (r"^time_embedding\.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
    (r"^add_embedding\.linear_(\d)", lambda m: f"label_emb.0.{2 * int(m[1]) - 2}"),
    (r"(?<=resnets\.\d\.)norm1", "in_layers.0"),
    (r"(?<=resnets\.\d\.)norm2", "out_layers.0"),
    (r"conv1", "in_layers.2"),
    (r"conv2", "out_layers.3"),
    (r"time_emb_proj", "emb_layers.1"),
    (r"conv_shortcut", "skip_connection"),
    (r"^down_blocks\.0\.downsamplers\.0\.conv", "input_blocks.2.0.op"),
    (r"^up_blocks\.0\.upsamplers\.0", "output_blocks.1.2"),
    (r"^mid_block\.resnets\.(\d)", lambda m: f"middle_block.{2 * int(m[1])}"),
    (r"^mid_block\.attentions\.0", "middle_block.1"),
    (r"(resnets|attentions)\.(\d)", lambda m: f"{m[2]}.{int(m[1] == 'attentions')}"),
    (r"^down_blocks\.(\d)\.0", lambda m: f"input_blocks.{2 * int(m[1]) + 1}"),
    (r"^up_blocks\.(\d)\.(\d)", lambda m: f"output_blocks.{2 * int(m[1]) + int(m[2])}"),
]
VAE = [
    (r"conv_norm_out", "norm_out"),
    (r"conv_shortcut", "nin_shortcut"),
    (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
    (r"mid_block\.attentions\.0", "mid.attn_1"),
    (r"to_out\.0", "proj_out"),
    (r"\.(to_|group_)", "."),
    (r"down_blocks", "down"),
    (r"up_blocks\.(\d)", lambda m: f"up.{1 - int(m[1])}"),
    (r"resnets", "block"),
    (r"samplers\.0", "sample"),
]
OPEN_CLIP = [
    (r"^(text_model\.)?(embeddings\.)?", ""),
    (r"position_embedding\.weight", "positional_embedding"),
    (r"final_layer_norm", "ln_final"),
    (r"encoder\.layers", "transformer.resblocks"),
    (r"layer_norm", "ln_"),
    (r"fc1", "c_fc"),
    (r"fc2", "c_proj"),
    (r"self_attn\.[qkv]_proj\.", "attn.in_proj_"),
    (r"self_attn", "attn"),
    (r"text_projection\.weight", "text_projection"),
]
RULES = {
    "FluxTransformer2DModel": FLUX_BLOCKS + FINAL,
    "Flux2Transformer2DModel": FLUX_BLOCKS + FINAL,
    "SD3Transformer2DModel": SD3 + FINAL,
    "ZImageTransformer2DModel": Z_IMAGE,
    "UNet2DConditionModel": UNET,
    "AutoencoderKL": VAE,
}
SWAPPED = "final_layer.adaLN_modulation.1", "joint_blocks.1.context_block.adaLN_modulation.1"


def original(network, rules=None):
    """Its state dict in the original layout."""
    rules = RULES.get(type(network).__name__, ()) if rules is None else rules
    fused = defaultdict(list)
    order = {"q": 0, "k": 1, "v": 2}

    def place(item):
        found = re.search(r"\.(?:to_|add_)?([qkv])(_proj)?\.", item[0])
        return order[found[1]] if found else 3

    for name, tensor in sorted(network.state_dict().items(), key=place):
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name, count=1)
        if name.startswith(SWAPPED) and rules is not Z_IMAGE:  # the shift comes before the scale
            tensor = tensor.roll(len(tensor) // 2, 0)
        elif name == "text_projection":
            tensor = tensor.T
        elif "mid.attn_1" in name and tensor.ndim == 2:
            tensor = tensor[..., None, None]
        fused[name].append(tensor)
    return {name: torch.cat(parts).contiguous() for name, parts in fused.items()}


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def clip(network):
    """As transformers 4 named it."""
    return original(network, [(r"^(?!text_)", "text_model.")])


def whole_checkpoint(pipeline):
    """All components of SD 1, SDXL or SD3, as one file holds them."""
    denoiser = getattr(pipeline, "unet", None) or pipeline.transformer
    tensors = prefixed("model.diffusion_model.", original(denoiser))
    tensors |= prefixed("first_stage_model.", original(pipeline.vae))
    first = clip(pipeline.text_encoder)
    if hasattr(pipeline, "text_encoder_3"):
        tensors |= prefixed("text_encoders.clip_l.transformer.", first)
        tensors |= prefixed("text_encoders.clip_g.transformer.", clip(pipeline.text_encoder_2))
        return tensors | prefixed(
            "text_encoders.t5xxl.transformer.", original(pipeline.text_encoder_3)
        )
    tensors["alphas_cumprod"] = pipeline.scheduler.alphas_cumprod
    if not hasattr(pipeline, "text_encoder_2"):
        return tensors | prefixed("cond_stage_model.transformer.", first)
    second = original(pipeline.text_encoder_2, OPEN_CLIP) | {"logit_scale": torch.tensor(4.6)}
    tensors |= prefixed("conditioner.embedders.0.transformer.", first)
    return tensors | prefixed("conditioner.embedders.1.model.", second)


def to_fp8(tensors, scaled):
    """As ComfyUI stores them, and the values that this stands for."""
    stored, values = {}, {}
    for name, tensor in tensors.items():
        scale = tensor.abs().max() / 448 if scaled and tensor.ndim == 2 else torch.tensor(1.0)
        stored[name] = (tensor / scale).to(torch.float8_e4m3fn)
        values[name] = stored[name].float() * scale
        if scaled and tensor.ndim == 2:
            stored[name.removesuffix("weight") + "scale_weight"] = scale
            stored["scaled_fp8"] = torch.zeros(2, dtype=torch.float8_e4m3fn)
    return stored, values


def write_gguf(file, tensors, kind):
    """Returns the values that the file stands for."""
    writer, values = gguf.GGUFWriter(file, "flux"), {}
    for name, tensor in tensors.items():
        whole_blocks = tensor.ndim == 2 and len(tensor) > 1 and not tensor.shape[1] % 32
        own = kind if whole_blocks else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(tensor.numpy(), own)
        writer.add_tensor(name, data, raw_dtype=own)
        values[name] = torch.from_numpy(gguf.dequantize(data, own))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values
