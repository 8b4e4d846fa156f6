"""Projection converts every image to the request limits or replaces it with a placeholder."""

import base64
import io
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image as Pillow

from segue.core.messages import ImagePart, create_image_part
from segue.providers.images import MAX_BASE64_LENGTH, MAX_SIDE_PIXELS, collect_images
from support.wire import build_body, build_view, create_target, create_user_message

MODES = {
    "png": ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"),
    "jpeg": ("L", "RGB", "CMYK"),
    "gif": ("L", "P"),
    "webp": ("RGB", "RGBA"),
}
SIZES = ((1, 1), (9, 7), (4096, 1), (1, 4096), (2001, 3), (2, 16_000), (16_000, 5))
TARGETS = ("anthropic", "openai", "google", "openrouter")
ORIENTATION = struct.pack("<HHII", 0x0112, 3, 1, 6)  # rotated by 90 degrees
TEXT_RESOLUTION = struct.pack("<HHI4s", 0x011A, 2, 4, b"abc\0")  # must be a rational
BAD_EXIF = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + ORIENTATION + TEXT_RESOLUTION + bytes(4)


def encode_image(image_format, size, mode="RGB", color=0, frame_count=1, **options):
    frames = [Pillow.new(mode, size, color + 90 * index) for index in range(frame_count)]
    if frame_count > 1:
        options |= {"save_all": True, "append_images": frames[1:]}
    frames[0].save(output := io.BytesIO(), image_format, **options)
    return output.getvalue()


def project_image(image, target_name="anthropic"):
    """Project `image` for `target_name`; return the decoded result, or None if omitted."""
    entries, destination = [create_user_message(image)], create_target(target_name)
    request_text = str(build_body(entries, destination))
    projected_images = collect_images(build_view(entries, destination).messages[0].parts)
    assert bool(projected_images) != ("An image is left out here" in request_text)
    if not projected_images:
        return None
    decoded_image = Pillow.open(
        io.BytesIO(base64.b64decode(projected_images[0].data, validate=True))
    )
    decoded_image.load()
    assert projected_images[0].media_type == decoded_image.get_format_mimetype()
    assert max(decoded_image.size) <= MAX_SIDE_PIXELS
    assert len(projected_images[0].data) <= MAX_BASE64_LENGTH
    assert not getattr(decoded_image, "is_animated", False)
    return decoded_image


@st.composite
def generate_valid_images(draw):
    image_format = draw(st.sampled_from(list(MODES)))
    mode = draw(st.sampled_from(MODES[image_format]))
    is_animated = image_format != "jpeg" and mode in ("L", "RGB") and draw(st.booleans())
    exif = draw(st.sampled_from([b"", BAD_EXIF, BAD_EXIF[:19], b"Exif\0\0junk"]))
    size = draw(st.sampled_from(SIZES))
    return encode_image(image_format, size, mode, frame_count=1 + is_animated, exif=exif)


@pytest.mark.slow
@settings(max_examples=60)
@given(generate_valid_images(), st.sampled_from(list(MODES)), st.sampled_from(TARGETS))
def test_valid_image_is_sent_within_limits_for_any_media_type(
    content, declared_format, target_name
):
    assert project_image(create_image_part(f"image/{declared_format}", content), target_name)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=80)
@given(generate_valid_images(), st.randoms(use_true_random=True), st.booleans())
def test_corrupt_or_truncated_image_does_not_fail_projection(content, random, should_truncate):
    corrupted_bytes = bytearray(
        content[: random.randrange(1, len(content))] if should_truncate else content
    )
    for _ in range(0 if should_truncate else 3):
        corrupted_bytes[random.randrange(min(len(corrupted_bytes), 200))] = random.randrange(256)

    project_image(create_image_part("image/png", bytes(corrupted_bytes)))


@pytest.mark.parametrize("data", ["", "=", "not base64 é", "AAAA"])
def test_invalid_image_data_is_replaced_by_placeholder(data):
    assert project_image(ImagePart("image/png", data)) is None


@pytest.mark.parametrize(("size", "expected"), [((4096, 1), (2000, 1)), ((1, 4096), (1, 2000))])
def test_downscaled_image_retains_at_least_one_pixel(size, expected):
    assert project_image(create_image_part("image/png", encode_image("png", size))).size == expected


def test_jpeg_with_malformed_exif_is_rotated():
    jpeg_bytes = encode_image("jpeg", (4000, 300), exif=BAD_EXIF)

    assert project_image(create_image_part("image/jpeg", jpeg_bytes)).size == (150, 2000)


def test_sixteen_bit_gray_is_scaled_and_not_clipped():
    grayscale_png = encode_image("png", (2400, 4), "I;16", color=0x8000)

    assert project_image(create_image_part("image/png", grayscale_png)).getpixel((0, 0))[0] == 128


def test_decompression_bomb_is_replaced_by_placeholder():
    content = encode_image("gif", (1, 1), "P")
    oversized_gif = content[:6] + struct.pack("<HH", 65_535, 65_535) + content[10:]

    assert project_image(create_image_part("image/gif", oversized_gif)) is None
