"""The image sizes that a model can make."""

import math
from dataclasses import dataclass

from latentgate_models.contract import RequestError
from latentgate_models.contract.image import Size, format_size
from latentgate_models.contract.image_limits import MAX_PIXELS, MAX_SIDE


@dataclass(frozen=True)
class Sizes:
    native: Size
    multiple: int = 0  # of each side; 0 where the native size is the only one
    longest: int = MAX_SIDE

    @property
    def smallest(self) -> Size:
        return (self.multiple, self.multiple) if self.multiple else self.native

    def check(self, size: Size) -> Size:
        if size in (nearest := self.nearest(size)):
            return size
        rule = "it makes one size only"
        if self.multiple:
            rule = f"each side must be a multiple of {self.multiple}, up to {self._longest}"
            if self._longest**2 > MAX_PIXELS:
                rule += f", with at most {MAX_PIXELS} pixels in all"
        raise RequestError(
            f"This model cannot make size {format_size(size)}: {rule}. "
            f"Set size to {' or '.join(map(format_size, nearest))}.",
            "size",
        )

    def fit(self, upload: Size) -> Size:
        """`upload` if it is valid, or the nearest size in its shape, of at most the native area."""
        if upload in self.nearest(upload):
            return upload
        shrink = min(1, math.sqrt(math.prod(self.native) / math.prod(upload)))
        shrink, step = min(shrink, self.longest / max(upload)), self.multiple or 1
        width, height = (round(side * shrink / step) * step for side in upload)
        return self.nearest((width, height))[0]

    def nearest(self, size: Size) -> list[Size]:
        """The valid sizes just below and above `size`, of about the same shape."""
        if not self.multiple:
            return [self.native]
        width, height = (max(side, 1) for side in size)
        shrink = min(1, self._longest / max(width, height), math.sqrt(MAX_PIXELS / width / height))
        width, height = round(width * shrink), round(height * shrink)
        step = self.multiple
        below = (max(width // step, 1) * step, max(height // step, 1) * step)
        above = (max(-(-width // step), 1) * step, max(-(-height // step), 1) * step)
        return sorted({s for s in (below, above) if s == below or math.prod(s) <= MAX_PIXELS})

    @property
    def _longest(self) -> int:
        return min(self.longest, MAX_SIDE) // self.multiple * self.multiple
