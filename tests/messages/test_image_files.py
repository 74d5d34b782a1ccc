"""Image files as people have them become the pixels that a viewer shows, or get a clear refusal."""

import io
import random
import struct
import subprocess
import sys
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFile, ImageOps

from llama_actors.images import pixels, size_to_read
from tests.support.pictures import noise, saved

FORMATS = ["JPEG", "PNG", "WEBP", "GIF"]
RED, GREEN, BLUE, WHITE, GREY = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255), (128, 128, 128)


def read(data, size=None):
    width, height = size or size_to_read(data)
    return np.frombuffer(pixels(data, width, height), np.uint8).reshape(height, width, 3).astype(int)


def corners(data, size=None):
    array = read(data, size)
    return np.array([array[1, 1], array[1, -2], array[-2, 1], array[-2, -2]])


def quarters(size=(64, 32)):
    picture = Image.new("RGB", (2, 2))
    picture.putdata([RED, GREEN, BLUE, WHITE])
    return picture.resize(size, Image.Resampling.NEAREST)


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def claiming(format, width, height, **options):
    """A small file whose header gives this size."""
    data = bytearray(saved(quarters(), format, **options))
    if format == "PNG":
        data[8:33] = chunk(b"IHDR", struct.pack(">II", width, height) + data[24:29])
    elif format == "GIF":
        struct.pack_into("<HH", data, 6, width, height)
    elif format == "WEBP":
        struct.pack_into("<HH", data, 26, width, height)
    else:
        frame = data.index(b"\xff\xc2" if options.get("progressive") else b"\xff\xc0")
        struct.pack_into(">HH", data, frame + 5, height, width)
    return bytes(data)


@pytest.mark.parametrize("format", FORMATS)
def test_a_picture_that_needs_no_scaling_has_exactly_its_own_pixels(format):
    data = noise(37, 21, format)
    assert size_to_read(data) == (37, 21)
    assert pixels(data, 37, 21) == Image.open(io.BytesIO(data)).convert("RGB").tobytes()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("size", [(160, 80), (51, 23), (7, 90), (700, 400)])
def test_a_picture_is_scaled_whole_to_the_size_that_is_asked_for(format, size):
    found = corners(saved(quarters((640, 320)), format), size)
    np.testing.assert_allclose(found, [RED, GREEN, BLUE, WHITE], atol=12)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("endian", "<>")
def test_a_picture_is_turned_as_its_exif_says(format, orientation, endian):
    exif = Image.Exif()
    exif.endian = endian
    exif.update({0x010F: "Maker", 0x0112: orientation})
    data = saved(quarters((128, 64)), format, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert size_to_read(data) == upright.size == ((64, 128) if orientation > 4 else (128, 64))
    assert pixels(data, *upright.size) == upright.tobytes()
    half = upright.width // 2, upright.height // 2
    np.testing.assert_allclose(corners(data, half), corners(data), atol=12)


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("CMYK", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "JPEG", {"keep_rgb": True}),
        ("RGB", "JPEG", {"restart_marker_blocks": 1}),
        ("RGB", "MPO", {"save_all": True, "append_images": [Image.new("RGB", (8, 8))]}),
        ("RGB", "GIF", {"interlace": True, "comment": "a, b!"}),
        ("RGB", "WEBP", {"lossless": True}),
        ("RGBA", "PNG", {}),
        ("P", "PNG", {}),
    ],
)
def test_colours_are_the_same_however_they_are_stored(mode, format, options):
    data = saved(quarters().convert(mode), format, **options)
    np.testing.assert_allclose(corners(data), [RED, GREEN, BLUE, WHITE], atol=4)


@pytest.mark.parametrize(
    ("mode", "format", "level", "expected"),
    [
        ("1", "PNG", 1, 255),
        ("L", "PNG", 90, 90),
        ("L", "JPEG", 90, 90),
        ("L", "GIF", 90, 90),
        ("LA", "PNG", (0, 51), 204),
        ("I;16", "PNG", 300, 1),
        ("I;16", "PNG", 32896, 128),
        ("I;16", "PNG", 65535, 255),
    ],
)
def test_grey_of_any_depth_is_scaled_to_8_bits(mode, format, level, expected):
    data = saved(Image.new(mode, (16, 16), level), format)
    assert set(pixels(data, 16, 16)) == set(pixels(data, 5, 5)) == {expected}


def test_16_bit_colour_is_scaled_to_8_bits():
    header = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    row = zlib.compress(b"\0" + struct.pack(">3H", 65535, 32896, 257))
    data = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", row) + chunk(b"IEND", b"")
    assert pixels(data, 1, 1) == bytes([255, 128, 1])


def drawing(colour):
    picture = Image.new("RGBA", (32, 32), (0, 0, 0, 0))
    ImageDraw.Draw(picture).rectangle((0, 0, 15, 15), colour)
    return picture


@pytest.mark.parametrize(
    "save",
    [
        saved,
        lambda picture: saved(picture.quantize(4)),
        lambda picture: saved(picture, "GIF"),
        lambda picture: saved(picture, "WEBP", lossless=True),
    ],
)
@pytest.mark.parametrize(("colour", "backdrop"), [(RED, WHITE), ((0, 0, 0), WHITE), (WHITE, GREY)])
def test_what_is_transparent_is_white_unless_that_would_hide_the_picture(save, colour, backdrop):
    assert corners(save(drawing(colour))).tolist() == [list(colour), *[list(backdrop)] * 3]


@pytest.mark.parametrize(
    ("mode", "key", "other"), [("RGB", RED, (9, 9, 9)), ("L", 7, 9), ("I;16", 2312, 2313)]
)
def test_one_colour_may_be_the_transparent_one(mode, key, other):
    picture = Image.new(mode, (2, 1), key)
    picture.putpixel((1, 0), other)
    assert pixels(saved(picture, transparency=key), 2, 1) == bytes([*WHITE, 9, 9, 9])


@pytest.mark.parametrize("format", ["PNG", "WEBP", "GIF"])
def test_an_animation_is_its_first_frame(format):
    first, *rest = (Image.new("RGB", (16, 16), colour) for colour in (RED, GREEN, BLUE))
    data = saved(first, format, save_all=True, append_images=rest, lossless=True)
    assert pixels(data, *size_to_read(data)) == first.tobytes()


@pytest.mark.parametrize("format", FORMATS)
def test_whatever_follows_the_picture_is_ignored(format):
    data = noise(16, 16, format)
    assert (read(data + b"\xff\xda a video" * 500) == read(data)).all()


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_damaged_metadata_does_not_cost_the_picture():
    png = saved(quarters())
    for data in (
        saved(quarters(), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\xff\xff"),
        saved(quarters(), "WEBP", exif=b"Exif\0\0MM"),
        png[:33] + chunk(b"acTL", bytes(8)) + png[33:],
        png[:33] + chunk(b"eXIf", b"not TIFF") + png[33:],
    ):
        np.testing.assert_allclose(corners(data), [RED, GREEN, BLUE, WHITE], atol=8)


def test_a_pngs_exif_may_follow_its_pixels():
    (exif := Image.Exif())[0x0112] = 6
    png = saved(quarters())
    data = png[:-12] + chunk(b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0")) + png[-12:]
    assert (size_to_read(data), corners(data).tolist()) == ((32, 64), [*map(list, (BLUE, RED, WHITE, GREEN))])


def test_a_lossless_jpeg_is_read_though_it_cannot_be_scaled_as_it_is_decoded():
    frame = b"\xff\xc3" + struct.pack(">HBHHB", 11, 8, 64, 64, 1) + b"\1\x11\0"
    table, scan = b"\xff\xc4\0\x14\0\1" + bytes(16), b"\xff\xda\0\x08\1\1\0\1\0\0" + bytes(512)
    data = b"\xff\xd8" + frame + table + scan + b"\xff\xd9"
    assert (size_to_read(data), set(pixels(data, 8, 8))) == ((64, 64), {128})


@pytest.mark.parametrize(
    ("format", "options"), [*((each, {}) for each in FORMATS), ("JPEG", {"progressive": True})]
)
def test_a_file_that_is_cut_short_is_refused(format, options):
    data = noise(64, 64, format, **options)
    for length in (12, 30, len(data) // 2, len(data) - 20):
        with pytest.raises(ValueError, match=f"(?i)the {format} image is damaged"):
            size_to_read(data[:length])


def test_a_damaged_palette_is_found_before_the_pixels_are_asked_for():
    data = saved(quarters().convert("P"))
    at = data.index(b"IDAT") - 4
    with pytest.raises(ValueError, match="damaged"):
        size_to_read(data[:at] + chunk(b"tRNS", b"\x80" * 300) + data[at:])


def test_a_png_with_a_changed_byte_is_refused():
    data = bytearray(noise(16, 16))
    data[200] ^= 1
    with pytest.raises(ValueError, match=r"damaged.*checksum.*IDAT"):
        size_to_read(bytes(data))


@pytest.mark.parametrize("format", FORMATS)
def test_a_file_with_random_damage_is_either_refused_or_can_be_read(format):
    sound, generator, refused = (
        saved(drawing(RED) if format != "JPEG" else quarters(), format),
        random.Random(1),
        0,
    )
    for _ in range(300):
        data = bytearray(sound)
        for _ in range(generator.randint(1, 3)):
            data[generator.randrange(len(data))] = generator.randrange(256)
        try:
            size_to_read(bytes(data))
        except ValueError:
            refused += 1
        else:
            assert len(pixels(bytes(data), 5, 4)) == 60
    assert refused


@pytest.mark.parametrize(
    ("data", "found"),
    [
        *((saved(quarters(), format), f"is in {format}") for format in ("TIFF", "BMP", "PDF", "ICO")),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is in HEIC"),
        (b"\0\0\0\x1cftypavif\0\0\0\0avifmif1", "is in AVIF"),
        (b"\0\0\0\x1cftypmif1\0\0\0\0mif1avif", "is in AVIF"),
        (b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom", "is in video"),
        (b'<?xml version="1.0"?>\n<svg/>', "is in SVG"),
        (b"<!DOCTYPE html><svg/>", "is in HTML"),
        (b"cat.png", "is in no known format"),
        (b"", "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_format_is_refused_by_its_name(data, found):
    with pytest.raises(ValueError, match=f"{found}.*only JPEG, PNG, WebP and GIF"):
        size_to_read(data)


@pytest.mark.parametrize(
    ("format", "size", "options"),
    [
        ("PNG", (10_000, 10_000), {}),
        ("PNG", (1, 1_000_000), {}),
        ("PNG", (2**31 - 1, 2**31 - 1), {}),
        ("GIF", (10_000, 10_000), {}),
        ("WEBP", (10_000, 10_000), {}),
        ("WEBP", (16_000, 16_000), {}),
        ("JPEG", (20_000, 20_000), {}),
        ("JPEG", (10_000, 10_000), {"progressive": True}),
    ],
)
def test_a_decompression_bomb_is_refused_from_its_header(monkeypatch, format, size, options):
    data = claiming(format, *size, **options)
    monkeypatch.delattr(ImageFile.ImageFile, "load_prepare")
    with pytest.raises(ValueError, match=r"too large.*limit"):
        size_to_read(data)


def test_a_jpeg_with_a_scan_for_each_channel_has_the_lower_limit(monkeypatch):
    data = claiming("JPEG", 10_000, 10_000)
    scan = data.index(b"\xff\xda")
    monkeypatch.delattr(ImageFile.ImageFile, "load_prepare")
    with pytest.raises(ValueError, match=r"too large.*67,108,864"):
        size_to_read(data[:scan] + b"\xff\xda\0\x08\1\1\0\0\x3f\0" + data[scan + 14 :])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_gif_whose_frame_is_larger_than_its_header_says_is_refused():
    frame = b"!\xf9\x04\x08\0\0\0\0," + struct.pack("<4HB", 0, 0, 10_000, 10_000, 0) + b"\2\1\0\0;"
    with pytest.raises(ValueError, match="10,000 by 10,000"):
        size_to_read(b"GIF89a\1\0\1\0\0\0\0" + frame)


def test_a_jpeg_of_endless_scans_is_refused():
    data = saved(quarters(), "JPEG", progressive=True)
    with pytest.raises(ValueError, match="scans"):
        size_to_read(data[:-2] + data[data.rindex(b"\xff\xda") : -2] * 200 + data[-2:])


def test_a_phones_200_megapixels_are_read_as_about_16():
    data = claiming("JPEG", 16_320, 12_240)
    assert size_to_read(data) == (4730, 3547)
    assert len(pixels(data, 400, 300)) == 400 * 300 * 3


def test_a_long_strip_is_scaled_to_the_longest_side_and_keeps_a_pixel():
    assert size_to_read(saved(Image.new("L", (1, 50_000)))) == (1, 16_384)


def test_reading_changes_no_setting_of_the_process():
    def settings():
        return Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, list(warnings.filters)

    before = settings()
    for format in FORMATS:
        read(noise(8, 8, format))
    assert settings() == before


def test_pillow_is_needed_only_to_read_an_image_and_its_absence_names_the_extra():
    program = """
import sys
sys.modules["PIL"] = None
from llama_actors import Message, images
images.size_to_read(Message("user", images=[b"GIF89a"]).images[0].data)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ValueError: images need Pillow; install llama_actors with its vision extra" in result.stderr
