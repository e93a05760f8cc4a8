"""The images in a request."""

import base64
import re

from PIL.Image import Image

from saliq.core.errors import SaliqError
from saliq.serving import limits
from saliq.serving.errors import ApiError
from saliq.serving.schemas import ImageUrl
from saliq.vision.images import read_image

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_LOW_DETAIL = (512, 512)


class Images:
    """Decodes one request's images, within the limits on all of them together."""

    def __init__(self, are_welcome: bool) -> None:
        self._are_welcome = are_welcome
        self._count = self._pixels = 0

    def read(self, given: ImageUrl, param: str) -> Image:
        url = given.url
        start = _DATA_URL.match(url)
        if start is None:
            message = "Send an image as a base64 `data:` URL. Other URLs and paths are not opened."
            raise ApiError(400, message, param, "invalid_image_url")
        if not self._are_welcome:
            raise ApiError(400, "This model reads only text, not images.", param)
        self._count += 1
        if self._count > limits.IMAGES:
            raise ApiError(400, f"A request may hold at most {limits.IMAGES} images.", param)
        try:
            image = read_image(_from_base64(url[start.end() :], param))
        except SaliqError as error:
            raise ApiError(400, str(error), param, "invalid_image") from None
        self._pixels += image.width * image.height
        if self._pixels > limits.PIXELS:
            raise ApiError(400, f"The images have over {limits.PIXELS:,} pixels in all.", param)
        if given.detail == "low":
            image.thumbnail(_LOW_DETAIL)
        return image


def _from_base64(text: str, param: str) -> bytes:
    """Tools wrap lines, drop the padding or use the alphabet for URLs."""
    letters = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(letters + "=" * (-len(letters) % 4), b"-_", validate=True)
    except ValueError:
        raise ApiError(400, "The image is not valid base64.", param) from None
