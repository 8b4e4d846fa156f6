"""Parses the media type and dimensions of the images in a request."""

import re
import struct
from typing import NamedTuple

from segue.testing.errors import FakeApiError, reject_unless
from segue.testing.script import Request
from segue.testing.signatures import decode_base64

NON_FRAME_JPEG_MARKERS = (0xC4, 0xC8, 0xCC)


class ImageHeader(NamedTuple):
    media_type: str
    width: int
    height: int


def check_vision_support(request: Request, field_path: str, part_type: str) -> None:
    reject_unless(
        request.dialect != "deepseek" or request.model == "deepseek-flash",
        "Failed to deserialize the JSON body into the target type: "
        f"{field_path}: unknown variant `{part_type}`, expected `text`",
    )


def check_image_url(url: str, field_path: str) -> None:
    if not url.startswith(("http://", "https://")):
        match = re.fullmatch(r"data:image/[a-z]+;base64,(.*)", url)
        read_image(match[1] if match else "", field_path)


def read_image(base64_data: str, field_path: str) -> ImageHeader:
    try:
        return _parse_header(decode_base64(base64_data))
    except (ValueError, IndexError, struct.error):
        raise FakeApiError(f"{field_path}: Could not process image", code="invalid_image") from None


def _parse_header(data: bytes) -> ImageHeader:
    if data.startswith(b"\x89PNG\r\n\x1a\n"):
        return ImageHeader("image/png", *struct.unpack_from(">II", data, 16))
    if data.startswith(b"GIF8"):
        return ImageHeader("image/gif", *struct.unpack_from("<HH", data, 6))
    if data.startswith(b"\xff\xd8"):
        return ImageHeader("image/jpeg", *_parse_jpeg_size(data))
    if data[8:12] == b"WEBP":
        return ImageHeader("image/webp", *_parse_webp_size(data))
    raise ValueError("`data` has no PNG, GIF, JPEG or WebP header")


def _parse_jpeg_size(data: bytes) -> tuple[int, int]:
    offset = 2
    while not 0xC0 <= data[offset + 1] <= 0xCF or data[offset + 1] in NON_FRAME_JPEG_MARKERS:
        offset += 2 + struct.unpack_from(">H", data, offset + 2)[0]
    height, width = struct.unpack_from(">HH", data, offset + 5)
    return width, height


def _parse_webp_size(data: bytes) -> tuple[int, int]:
    if data[12:16] == b"VP8X":
        return int.from_bytes(data[24:27], "little") + 1, int.from_bytes(data[27:30], "little") + 1
    if data[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", data, 26)
    return width & 0x3FFF, height & 0x3FFF
