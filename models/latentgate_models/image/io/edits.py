"""What an edit's uploads become: references to follow, a picture to noise, or both."""

from dataclasses import dataclass, replace

from PIL import Image

from latentgate_models.contract import RequestError
from latentgate_models.contract.image import ImageRequest, Size, format_size
from latentgate_models.image.families.base import Family, Reference
from latentgate_models.image.io import files
from latentgate_models.image.sampling.inpainting import Edit
from latentgate_models.uploads import over_white, read_upload

MAX_ASPECT = 8  # of a reference


@dataclass(frozen=True)
class Uploads:
    size: Size  # of the result
    references: tuple[Reference, ...] = ()
    edit: Edit | None = None


def read_uploads(request: ImageRequest, family: Family) -> Uploads:
    """Each upload is scaled down before the next is decoded."""
    _check_count(len(request.uploads), family)
    size = request.size and family.sizes.check(request.size)
    noised = not family.references[-1] or request.mask is not None or request.strength is not None
    references, edit = [], None
    for i, data in enumerate(request.uploads):
        image = over_white(read_upload(data, "image"))
        if family.references[-1]:
            references.append(_reference(family, image))
        if noised and i == 0:
            size, shape = size or family.sizes.fit(image.size), image.size
            image = files.cover(image, size)
            edit = _edit(family, image, shape, request.mask)
            references = [replace(each, image=image) for each in references]  # patch for patch
    if references and not size:
        size = family.sizes.fit(references[family.sizing_reference].image.size)
    return Uploads(size or family.sizes.check(family.sizes.native), tuple(references), edit)


def _check_count(count: int, family: Family) -> None:
    if count < family.references[0]:
        raise RequestError("This model only edits. Send an image to /v1/images/edits.", "image")
    if count > (most := max(family.references[-1], 1)):
        raise RequestError(f"This model takes {most} image at most, not {count}.", "image")


def _reference(family: Family, image: Image.Image) -> Reference:
    if max(image.size) > MAX_ASPECT * min(image.size):
        raise RequestError(
            f"image is {format_size(image.size)}. Crop it, so that it is at most {MAX_ASPECT} "
            "times as long as it is wide.",
            "image",
        )
    return family.reference(image)


def _edit(family: Family, image: Image.Image, shape: Size, mask: bytes | None) -> Edit:
    repaint = None
    if mask is not None:
        repaint = files.to_repaint(read_upload(mask, "mask"), shape, image.size).to(family.device)
    return Edit.of(family.autoencoder, files.to_pixels(image).to(family.device), repaint)
