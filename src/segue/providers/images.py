"""Conversion of images to the limits of a request. The stored originals are not modified."""

import binascii
import contextlib
import functools
import io
import warnings
from collections.abc import Iterable, Sequence

from segue.core.entries import CompactionEntry, Entry, MessageEntry
from segue.core.handoff import Grade
from segue.core.messages import (
    ImagePart,
    Part,
    TextPart,
    ToolResult,
    create_image_part,
    detect_image_type,
)
from segue.providers.request_view import IMAGE_TYPES

# The strictest limits among providers. Applying them to every request ensures that a later image
# never changes the encoding of an earlier one.
MAX_SIDE_PIXELS = 2000
MAX_BASE64_LENGTH = 4 * 2**20
MAX_IMAGES_PER_REQUEST = 90
MAX_BASE64_PER_REQUEST = 16 * 2**20


def collect_images(parts: Iterable[Part]) -> list[ImagePart]:
    images: list[ImagePart] = []
    for part in parts:
        if isinstance(part, ImagePart):
            images.append(part)
        elif isinstance(part, ToolResult):
            images += part.images
    return images


def is_readable_image(image: ImagePart) -> bool:
    return _normalize_image(image, IMAGE_TYPES) is not None


class ImageBudget:
    """Enforces the per-request image limits. Call `project_image` for each image in log order."""

    def __init__(
        self, entries: Sequence[Entry], supports_images: bool, media_types: tuple[str, ...]
    ) -> None:
        self._supports_images, self._media_types = supports_images, media_types
        self._image_count = self._base64_length = 0
        images = [image for entry in entries for image in collect_images(_get_entry_parts(entry))]
        # The newest images have priority.
        while images and self._reserve_image(images[-1]):
            images.pop()
        self._omitted_count = len(images)

    def reserve_images(self, message: MessageEntry) -> bool:
        return all(self._reserve_image(image) for image in collect_images(message.parts))

    def project_image(self, image: ImagePart) -> tuple[ImagePart | TextPart, Grade, str]:
        self._omitted_count -= 1
        if not self._supports_images:
            return _create_placeholder("this model takes text only")
        if self._omitted_count >= 0:
            return _create_placeholder("the request has no room for it")
        if (normalized_image := _normalize_image(image, self._media_types)) is None:
            return _create_placeholder("it is damaged or too large to open")
        if normalized_image.data == image.data:
            return normalized_image, "exact", ""
        return normalized_image, "degraded", "shrunk, converted or mended"

    def _reserve_image(self, image: ImagePart) -> bool:
        self._image_count += 1
        self._base64_length += min(len(image.data), MAX_BASE64_LENGTH)
        return (
            self._image_count <= MAX_IMAGES_PER_REQUEST
            and self._base64_length <= MAX_BASE64_PER_REQUEST
        )


def _get_entry_parts(entry: Entry) -> Sequence[Part]:
    if isinstance(entry, CompactionEntry):
        return entry.request
    return entry.parts if isinstance(entry, MessageEntry) else ()


def _create_placeholder(reason: str) -> tuple[TextPart, Grade, str]:
    return (
        TextPart(f"[An image is left out here: {reason}.]"),
        "degraded",
        f"replaced by a note: {reason}",
    )


@functools.lru_cache(maxsize=16)
def _normalize_image(image: ImagePart, media_types: tuple[str, ...]) -> ImagePart | None:
    """Convert `image` to one of `media_types`, within `MAX_SIDE_PIXELS` and `MAX_BASE64_LENGTH`.

    Return None if the conversion fails.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            return _convert_image(binascii.a2b_base64(image.data), media_types)
    except Exception:  # Pillow's decoders raise almost any type for malformed input
        return None


def _convert_image(content: bytes, media_types: tuple[str, ...]) -> ImagePart | None:
    from PIL import Image as Pillow
    from PIL import ImageOps

    # The stored media type may be wrong, and providers validate it.
    media_type = detect_image_type(content)
    if media_type is None:
        return None
    if media_type == "image/png":
        content = _strip_corrupt_ancillary_chunks(content)
    original_part = create_image_part(media_type, content)
    image: Pillow.Image = Pillow.open(io.BytesIO(content), formats=("PNG", "JPEG", "WEBP", "GIF"))
    # Pillow also counts the preview in a camera's JPEG as a frame.
    is_animated = media_type != "image/jpeg" and getattr(image, "is_animated", False)
    is_within_limits = (
        max(image.size) <= MAX_SIDE_PIXELS and len(original_part.data) <= MAX_BASE64_LENGTH
    )
    if is_within_limits and media_type in media_types and not is_animated:
        image.load()
        return original_part
    if image.mode.startswith("I"):  # 16-bit gray, which `convert` would clip to white
        image = image.convert("I").point(lambda value: value / 256).convert("L")
    if min(image.size) * MAX_SIDE_PIXELS < max(image.size):
        # Pillow 13.1's `thumbnail` would round the short side down to 0 pixels.
        image = image.resize(
            (MAX_SIDE_PIXELS, 1) if image.width > image.height else (1, MAX_SIDE_PIXELS)
        )
    image.thumbnail((MAX_SIDE_PIXELS, MAX_SIDE_PIXELS))
    image.load()
    with contextlib.suppress(Exception):  # malformed EXIF must not discard the image
        # In place: the pixels are rotated before the EXIF is rewritten, which is what can fail.
        ImageOps.exif_transpose(image, in_place=True)
    for image_format, mode in (("png", "RGBA"), ("jpeg", "RGB"))[media_type == "image/jpeg" :]:
        image.convert(mode).save(buffer := io.BytesIO(), image_format)
        normalized_image = create_image_part(f"image/{image_format}", buffer.getvalue())
        if len(normalized_image.data) <= MAX_BASE64_LENGTH:
            return normalized_image
    return None


def _strip_corrupt_ancillary_chunks(png: bytes) -> bytes:
    """Remove the ancillary chunks of `png` that have a wrong CRC.

    Image viewers ignore such chunks, so these files occur in practice.
    """
    retained_chunks, start = [png[:8]], 8
    while start < len(png):
        end = start + 12 + int.from_bytes(png[start : start + 4])
        chunk, start = png[start:end], end
        if not chunk[4:5].islower() or binascii.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:]):
            retained_chunks.append(chunk)
        if chunk[4:8] == b"IEND" or not chunk[4:8].isalpha():
            break
    return b"".join([*retained_chunks, png[start:]])
