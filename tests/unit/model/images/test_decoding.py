"""Images decode to the pixels that a viewer shows."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from sample_images import NOISE, ORANGE, decoded, encoded, exif, saved

from tensorkiln.data.formats import image_files
from tensorkiln.errors import DataError


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *[("JPEG", mode) for mode in ("RGB", "L", "CMYK")],
        *[("PNG", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")],
        *[("BMP", mode) for mode in ("RGB", "RGBA", "L", "P")],
        ("GIF", "P"),
        *[("WEBP", mode) for mode in ("RGB", "RGBA")],
    ],
)
def test_every_format_decodes_to_the_colours_that_pillow_sees(kind, mode):
    content = encoded((255, 255, 255) if mode == "1" else ORANGE, kind, mode)
    assert image_files.is_image(content)
    expected = Image.open(io.BytesIO(content)).convert("RGB")
    np.testing.assert_allclose(decoded(content), np.asarray(expected.resize((6, 4))), atol=4)
    grey = np.asarray(expected.convert("L").resize((6, 4)))
    np.testing.assert_allclose(decoded(content, (4, 6, 1))[..., 0], grey, atol=4)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(kind):
    later = [Image.new("RGB", (12, 10), "blue")]
    content = encoded(kind=kind, mode="P", save_all=True, append_images=later, lossless=True)
    assert tuple(decoded(content)[0, 0]) == ORANGE


def assert_as_shown(content, atol=1):
    shown = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGBA")
    expected = np.asarray(Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown))[..., :3]
    np.testing.assert_allclose(decoded(content, expected.shape).astype(int), expected, atol=atol)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("order", "<>")
def test_an_image_is_turned_as_pillow_turns_it(kind, order):
    for orientation in range(10):
        options = {"exif": exif(orientation, order), "lossless": True, "subsampling": 0}
        assert_as_shown(saved(Image.fromarray(NOISE[..., :3]), kind, **options), 8 if kind == "JPEG" else 0)


def chunk(name, content):
    return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))


def segment(marker, content):
    return bytes([255, marker]) + struct.pack(">H", len(content) + 2) + content


def test_exif_counts_only_in_its_own_place_and_if_it_is_whole():
    jpeg, png = (saved(Image.fromarray(NOISE[..., :3]), kind) for kind in ("JPEG", "PNG"))
    turning = segment(0xE1, exif(3))
    upright, turned = decoded(jpeg), decoded(jpeg)[::-1, ::-1]
    for front, expected in [
        (
            segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0")
            + segment(0xE2, bytes(60_000))
            + b"\xff"
            + turning,
            turned,
        ),
        (segment(0xED, turning), upright),  # a thumbnail's
        *[(segment(0xE1, exif(3)[:size]), upright) for size in (6, 9, 16, 30)],
        (segment(0xE1, b"Exif\0\0II*\0" + b"\xff" * 40), upright),
    ]:
        np.testing.assert_array_equal(decoded(jpeg[:2] + front + jpeg[2:]), expected)
    np.testing.assert_array_equal(decoded(jpeg + jpeg[:2] + turning + jpeg[2:]), upright)
    after_the_pixels = png[:-12] + chunk(b"eXIf", exif(3)[6:]) + png[-12:]
    np.testing.assert_array_equal(decoded(after_the_pixels), NOISE[::-1, ::-1, :3])
    bits = saved(Image.fromarray(NOISE[..., 0] > 127), "PNG")
    assert_as_shown(bits[:33] + chunk(b"tEXt", b"Comment\0no tRNS or eXIf here") + bits[33:])


def bitmap(masks):
    """A BMP of 32 bits a pixel, whose header says which byte holds red, green, blue and alpha."""
    pixels = sum(NOISE[::-1, :, n].astype("<u4") * (mask // 255) for n, mask in enumerate(masks))
    header = struct.pack("<IiiHHI20x4I52x", 108, 6, 4, 1, 32, 3, *masks)
    return b"BM" + struct.pack("<I4xI", 122 + pixels.nbytes, 122) + header + pixels.tobytes()


def test_transparency_is_on_white():
    image = Image.fromarray(NOISE)
    colours, indexed = image.convert("RGB"), image.convert("RGB").quantize(5)
    for content in [
        *[saved(each, "PNG") for each in (image, image.convert("LA"), image.quantize())],
        saved(colours, "PNG", transparency=colours.getpixel((1, 1))),
        saved(colours.convert("L"), "PNG", transparency=colours.convert("L").getpixel((1, 1))),
        saved(image, "WEBP", lossless=True),
        saved(image, "WEBP", lossless=True, exif=exif(6)),
        saved(indexed, "GIF", transparency=2),
        saved(indexed, "GIF", transparency=1, comment=b"!," * 300, loop=0, include_color_table=True),
        saved(image, "BMP"),
        bitmap([0xFF0000, 0xFF00, 0xFF, 0xFF000000]),
        bitmap([0xFF000000, 0xFF0000, 0xFF00, 0xFF]),
        bitmap([0xFF000000, 0xFF0000, 0xFF00, 0]),
    ]:
        assert_as_shown(content)


def claiming_size(side):
    png = encoded()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "not a JPEG"),
        (b"<html>", "not a JPEG"),
        (encoded(kind="JPEG", size=(300, 300))[:-400], "(?i:jpeg)"),
        (encoded()[:50], "PNG"),
        (claiming_size(20_000), "more than 100,000,000 pixels"),
        (encoded(kind="WEBP", lossless=True)[:21] + b"\xff\xff\xff\x0f", "more than 100,000,000 pixels"),
        (encoded(kind="TIFF"), "not a JPEG"),
    ],
    ids=range(7),
)
def test_a_corrupt_or_huge_image_is_named(content, reason):
    with pytest.raises(DataError, match=f"a.jpg cannot be decoded: .*{reason}"):
        decoded(content)
