"""A chat's images: decoded, processed and encoded while its job is prepared, and then cached."""

from collections.abc import Hashable, Sequence
from hashlib import sha256
from threading import Lock
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from latentgate_models import budget
from latentgate_models.byte_cache import ByteCache
from latentgate_models.contract import RequestError
from latentgate_models.contract.text import Json
from latentgate_models.text.core.sequence import image_keys
from latentgate_models.text.models.vision.prompt import PromptImages
from latentgate_models.uploads import over_white, read_upload

if TYPE_CHECKING:
    from latentgate_models.text.models.vision.reader import ImageReader, ProcessedImage

CACHE_BYTES = 256 << 20  # of features; a chat sends its images again with every turn
LOW_DETAIL = 512, 512  # as in OpenAI's API


class ChatImage(NamedTuple):
    digest: bytes
    key: Hashable  # in the cache
    processed: "ProcessedImage"


class ImageInputs:
    def __init__(self, reader: "ImageReader") -> None:
        self._reader, self.bidirectional = reader, reader.bidirectional
        self._cache: ByteCache[ProcessedImage] = ByteCache(CACHE_BYTES)
        self._encoder_lock = Lock()

    def process(self, part: Json, file: bytes, salt: Hashable) -> ChatImage:
        """Only requests with the same `salt` share cached images."""
        low = part.get("detail") == "low"
        digest = sha256(file).digest() + bytes([low])
        if not (processed := self._cache.get(key := (salt, digest))):
            image = _opaque(read_upload(file, "messages", "An image in the prompt"), low)
            try:
                processed = self._reader.process(image)
            except ValueError as error:  # as for one that is hundreds of times as wide as high
                message = f"The model's processor refused an image: {error}"
                raise RequestError(message, "messages") from None
        return ChatImage(digest, key, processed)

    def expand(self, text: str, images: list[ChatImage]) -> str:
        """The rendered chat, with each image's tokens in place of its placeholder."""
        if len(self._reader.placeholder.findall(text)) != len(images):
            raise not_shown()
        return self._reader.expand(text, [image.processed for image in images])

    def encode(
        self, tokens: list[int], images: Sequence[ChatImage]
    ) -> tuple[PromptImages, list[int]]:
        """For the model, and `Sequence.prompt_keys` for the prefix cache."""
        keys = [key for each in images for key in image_keys(each.digest, each.processed.count)]
        if tokens.count(self._reader.image_token) != len(keys):
            message = "The text of `messages` holds the model's image token. Remove it."
            raise RequestError(message, "messages")
        laid_out = self._reader.lay_out(tokens, list(map(self._encoded, images)))
        prompt_keys = tokens.copy()
        for place, key in zip(laid_out.places.tolist(), keys, strict=True):
            prompt_keys[place] = key
        return laid_out, prompt_keys

    def _encoded(self, image: ChatImage) -> "ProcessedImage":
        if image.processed.features:
            return image.processed
        while not self._encoder_lock.acquire(timeout=budget.CHECK_INTERVAL * 10):
            budget.check_cancelled()
        try:
            if not (encoded := self._cache.get(image.key)):  # another job may have brought it too
                output = self._reader.encoder.encode(image.processed.inputs)
                encoded = self._reader.with_features(image.processed, output)
                self._cache.put(image.key, encoded, encoded.nbytes)
            return encoded
        finally:
            self._encoder_lock.release()


def not_shown() -> RequestError:
    message = "The model's chat template does not show every image. Put each in a `user` message."
    return RequestError(message, "messages")


def _opaque(image: Image.Image, low_detail: bool) -> Image.Image:
    """On white, as transformers' processors put it."""
    if low_detail:
        image.thumbnail(LOW_DETAIL)
    return over_white(image)
