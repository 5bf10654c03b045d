"""Model families: each is a small adapter that encodes a prompt and runs its network."""

from latentgate_models.contract import LoadError
from latentgate_models.image.components import Components
from latentgate_models.image.families.base import Family
from latentgate_models.image.families.dit import ClassDit, PixArt
from latentgate_models.image.families.flux import Flux1, Flux2, Flux2Klein, FluxKontext
from latentgate_models.image.families.qwen_image import QwenImage, QwenImageEdit, QwenImageEditPlus
from latentgate_models.image.families.sd3 import Sd3
from latentgate_models.image.families.unet import PixelUnet, Sd1, Sdxl
from latentgate_models.image.families.z_image import ZImage

FAMILIES: dict[str, type[Family]] = {
    "StableDiffusion3Pipeline": Sd3,
    "FluxPipeline": Flux1,
    "FluxKontextPipeline": FluxKontext,
    "Flux2Pipeline": Flux2,
    "Flux2KleinPipeline": Flux2Klein,
    "QwenImagePipeline": QwenImage,
    "QwenImageEditPipeline": QwenImageEdit,
    "QwenImageEditPlusPipeline": QwenImageEditPlus,
    "ZImagePipeline": ZImage,
    "PixArtAlphaPipeline": PixArt,
    "PixArtSigmaPipeline": PixArt,
    "DiTPipeline": ClassDit,
    "StableDiffusionPipeline": Sd1,
    "LatentConsistencyModelPipeline": Sd1,
    "StableDiffusionXLPipeline": Sdxl,
    "DDPMPipeline": PixelUnet,
    "DDIMPipeline": PixelUnet,
    "ScoreSdeVePipeline": PixelUnet,
}


def find_family(components: Components) -> type[Family]:
    """The family that can run this checkpoint, as far as its configs tell."""
    if (name := str(components.index.get("_class_name"))) not in FAMILIES:
        raise LoadError("no family is written for it")
    FAMILIES[name].check(components)
    return FAMILIES[name]
