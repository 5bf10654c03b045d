"""Model families: each is a small adapter that encodes a prompt and runs its network."""

from latentgate_models.contract import LoadError
from latentgate_models.image.components import Components
from latentgate_models.image.families.base import Family
from latentgate_models.image.families.defaults import Defaults, read_defaults
from latentgate_models.image.families.dit import ClassDit, PixArt
from latentgate_models.image.families.flux import Flux1, Flux2Klein
from latentgate_models.image.families.sd3 import Sd3
from latentgate_models.image.families.unet import PixelUnet, Sd1, Sdxl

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


def find_family(components: Components) -> type[Family]:
    """The family that can run this checkpoint, as far as its configs tell."""
    if (name := str(components.index.get("_class_name"))) not in FAMILIES:
        raise LoadError(f"{name} is not supported. These are: {', '.join(FAMILIES)}")
    components.check_precision()
    FAMILIES[name].check(components)
    read_defaults(components, Defaults())
    return FAMILIES[name]
