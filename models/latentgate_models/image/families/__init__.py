"""Model families: each is a small adapter that encodes a prompt and asks its network."""

from collections.abc import Callable

from latentgate_models.contract import LoadError
from latentgate_models.image.families.base import Family
from latentgate_models.image.families.dit import ClassDit, PixArt
from latentgate_models.image.families.flux import Flux1, Flux2Klein
from latentgate_models.image.families.sd3 import Sd3
from latentgate_models.image.families.unet import PixelUnet, Sd1, Sdxl
from latentgate_models.image.parts import Parts

FAMILIES: dict[str, Callable[[Parts], Family]] = {
    "StableDiffusion3Pipeline": Sd3,
    "FluxPipeline": Flux1,
    "Flux2KleinPipeline": Flux2Klein,
    "PixArtAlphaPipeline": PixArt,
    "PixArtSigmaPipeline": PixArt,
    "DiTPipeline": ClassDit,
    "StableDiffusionPipeline": Sd1,
    "StableDiffusionXLPipeline": Sdxl,
    "DDPMPipeline": PixelUnet,
    "DDIMPipeline": PixelUnet,
    "ScoreSdeVePipeline": PixelUnet,
}


def load_family(parts: Parts) -> Family:
    if (name := str(parts.index.get("_class_name"))) not in FAMILIES:
        raise LoadError(f"{name} is not supported. These are: {', '.join(FAMILIES)}")
    return FAMILIES[name](parts)
