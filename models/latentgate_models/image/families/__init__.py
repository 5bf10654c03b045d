"""Model families: each is a small adapter that encodes a prompt and asks its network."""

from latentgate_models.contract import LoadError
from latentgate_models.image.defaults import Defaults, read_defaults
from latentgate_models.image.families.base import Family
from latentgate_models.image.families.dit import ClassDit, PixArt
from latentgate_models.image.families.flux import Flux1, Flux2Klein
from latentgate_models.image.families.sd3 import Sd3
from latentgate_models.image.families.unet import PixelUnet, Sd1, Sdxl
from latentgate_models.image.parts import Parts

FAMILIES: dict[str, type[Family]] = {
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


def find_family(parts: Parts) -> type[Family]:
    """The family that can run this checkpoint, as far as its configs tell."""
    if (name := str(parts.index.get("_class_name"))) not in FAMILIES:
        raise LoadError(f"{name} is not supported. These are: {', '.join(FAMILIES)}")
    parts.check_precision()
    FAMILIES[name].check(parts)
    read_defaults(parts, Defaults())
    return FAMILIES[name]
