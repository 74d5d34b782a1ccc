"""The images of a message: where they come from, their limits, and how their files become pixels."""

import binascii
import hashlib
import io
import math
import os
import re
import stat
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from llama_actors.validation import StrPath

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MOST_IMAGES = 64
MOST_BYTES = 64 << 20
"""Both are for one prompt."""
LARGEST_FILE_BYTES = 32 << 20
MOST_PIXELS = 1 << 26
MOST_BASELINE_PIXELS = 1 << 28
"""A baseline JPEG is scaled down as it is decoded, so it never takes the memory of its full size."""
LONGEST_SIDE = 65_535
_MOST_PIXELS_READ = 1 << 24
_LONGEST_SIDE_READ = 16_384
_MOST_SCANS = 100
"""Each scan of a JPEG is a pass over all of it. Encoders write about ten."""

_DATA_URL = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    # The rest are only for naming in a refusal.
    "AVIF": rb"....ftyp(....){0,6}avi[fs]",
    "HEIC": rb"....ftyp(he[iv][cxms]|m[is]f1)",
    "video": rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ",
    "TIFF or camera raw": rb"II[*+]\0|MM\0[*+]",
    "BMP": rb"BM....\0\0\0\0",
    "ICO": rb"\0\0\x01\0",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "Photoshop": rb"8BPS",
    "PDF": rb"%PDF-",
    "HTML": rb"(\xef\xbb\xbf)?\s*<(?i:!doctype html|html)",
    "SVG": rb"(\xef\xbb\xbf)?\s*(<.*)?<svg",
}


class RequestTooLarge(ValueError):
    """A request is past a limit on its size, its depth or its images."""


@dataclass(frozen=True)
class Image:
    """A JPEG, PNG, WebP or GIF file, and its place in a message's text.

    Paths and bytes will do for images that go before the text. This is for one that goes within it:

        Message("user", "Is this a cat?", images=[Image(photo, at=len("Is this"))])
    """

    data: bytes = field(repr=False)
    """The file's content."""
    at: int = 0
    """The offset in the message's `content` before which it stands."""

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes):
            raise TypeError(f"an Image takes a file's content as bytes, not {type(self.data).__name__}")
        if type(self.at) is not int:
            raise TypeError(f"an Image's `at` must be an int, not {type(self.at).__name__}")
        _check_file_size("an image", len(self.data))

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of `data`, in hex."""
        return hashlib.sha256(self.data).hexdigest()


ImageSource: TypeAlias = Image | StrPath | bytes | bytearray | memoryview
Images: TypeAlias = ImageSource | Iterable[ImageSource]
"""Paths, files' contents and `Image`s, or just one of them."""


def as_images(given: Images) -> Iterator[Image]:
    """Each file is read only when its turn comes, so that a caller can stop at a limit."""
    if isinstance(given, str | bytes | bytearray | memoryview) or not isinstance(given, Iterable):
        given = [given]
    for source in given:
        if isinstance(source, Image):
            yield source
        elif isinstance(source, bytes | bytearray | memoryview):
            yield Image(bytes(source))
        elif isinstance(source, str | os.PathLike):
            yield Image(_read(os.fsdecode(source)))
        else:
            raise TypeError(
                "an image must be a path, a file's content as bytes, or a llama_actors.Image, not "
                f"{type(source).__module__}.{type(source).__name__}"
            )


def moved(image: Image, at: int) -> Image:
    """Unlike `dataclasses.replace`, this keeps a digest that has been computed."""
    object.__setattr__(other := copy(image), "at", at)
    return other


def _read(name: str) -> bytes:
    if re.match(r"https?://|data:", name, re.IGNORECASE):
        raise ValueError(f"an image must be a path or a file's content as bytes, and {name[:60]!r} is a URL")
    try:
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises if "~cat.png" is no user.)
        if not stat.S_ISREG((status := path.stat()).st_mode):  # Opening a pipe or a device may never return.
            raise ValueError(f"cannot read the image {name!r}: it is not a regular file")
        _check_file_size(f"the image {name!r}", status.st_size)
        with path.open("rb") as file:
            return file.read(status.st_size)
    except OSError as error:
        raise ValueError(f"cannot read the image {name[:300]!r}: {error.strerror}") from error


# Limits.


def check_images(images: Sequence[Image]) -> None:
    """Hold the images of one prompt to the limits on their number and their bytes."""
    check_file_sizes([len(image.data) for image in images])


def check_file_sizes(sizes: Sequence[int]) -> None:
    if len(sizes) > MOST_IMAGES:
        raise RequestTooLarge(f"the request has more images than the limit of {MOST_IMAGES}")
    if sum(sizes) > MOST_BYTES:
        raise RequestTooLarge(
            f"the request's images are larger than the limit of {MOST_BYTES:,} bytes in all"
        )


def _check_file_size(what: str, size: int) -> None:
    if size > LARGEST_FILE_BYTES:
        raise RequestTooLarge(f"{what} has {size:,} bytes, and the limit is {LARGEST_FILE_BYTES:,}")


# Data URLs.


def kind_of(data: bytes) -> str | None:
    """The name of a file's format, from its first bytes. Names and media types are often wrong."""
    start = data[:1024]
    return next((kind for kind, pattern in _SIGNATURES.items() if re.match(pattern, start, re.DOTALL)), None)


def media_type_of(data: bytes) -> str:
    kind = kind_of(data)
    return f"image/{kind.lower()}" if kind in _READERS else "application/octet-stream"


def inline_size(url: str) -> int | None:
    """How many bytes a data URL holds, without decoding it. `None` for any other URL."""
    header = _DATA_URL.match(url)
    return (len(url) - header.end() - url[-2:].count("=")) * 3 // 4 if header else None


def from_data_url(where: str, url: str) -> bytes:
    if not (header := _DATA_URL.match(url)):
        raise ValueError(
            f"{where} has an image_url that is not a base64 data URL. No URL is fetched and no file is read, "
            "so send the image itself, as data:image/png;base64,..."
        )
    _check_file_size(f"an image of {where}", inline_size(url) or 0)
    try:
        # Some encoders break lines, and some leave the padding out.
        encoded = url[header.end() :].encode("ascii").translate(None, b"\r\n")
        return binascii.a2b_base64(encoded + b"=" * (-len(encoded) % 4), strict_mode=True)
    except ValueError:
        raise ValueError(f"{where} has an image_url whose data is not valid base64") from None


# Pixels.

_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
"""What sets a picture of each EXIF orientation upright."""
_NEARLY_WHITE = 230


class _Opened(NamedTuple):
    """A picture whose header has been read, and whose pixels have not."""

    picture: "Picture"
    orientation: int = 1
    scales_as_decoded: bool = False

    def turned(self, width: int, height: int) -> tuple[int, int]:
        return (height, width) if self.orientation >= 5 else (width, height)


def size_to_read(data: bytes) -> tuple[int, int]:
    """Check a file by decoding it, and return its upright size, scaled down if it is very large. This blocks.

    Raises:
        ValueError: It is of another format, is damaged, or has too many pixels.
    """
    with _opened(data) as opened:
        width, height = opened.turned(*opened.picture.size)
        if opened.scales_as_decoded:
            opened.picture.draft(None, (1, 1))
        opened.picture.load()
        _opaque(opened.picture.crop((0, 0, 1, 1)))  # A damaged palette shows only when it is used.
    scale = min(1, math.sqrt(_MOST_PIXELS_READ / (width * height)), _LONGEST_SIDE_READ / max(width, height))
    return max(round(width * scale), 1), max(round(height * scale), 1)


def pixels(data: bytes, width: int, height: int) -> bytes:
    """The upright picture at exactly this size, as 8-bit RGB. This blocks."""
    with _opened(data) as opened:
        from PIL.Image import Resampling, Transpose

        size = opened.turned(width, height)
        drafted = opened.picture.draft(None, size) if opened.scales_as_decoded else None
        picture = _opaque(opened.picture)
        if picture.size != size:
            picture = picture.resize(
                size, Resampling.BICUBIC, drafted[1] if drafted else None, reducing_gap=3
            )
        if opened.orientation in _TURNS:
            picture = picture.transpose(Transpose[_TURNS[opened.orientation]])
        return (picture if picture.mode == "RGB" else picture.convert("RGB")).tobytes()


def _opaque(picture: "Picture") -> "Picture":
    """As 8-bit grey or RGB. What is transparent is white, or grey if white would hide much of the picture."""
    from PIL.Image import merge, new

    if picture.mode.startswith("I"):  # Pillow's own conversion of 16-bit grey clips it.
        levels, transparent = picture.convert("I"), picture.info.get("transparency")
        picture = levels.point([round(level / 257) for level in range(1 << 16)], "L")
        if transparent is not None:
            alpha = levels.point([255 * (level != transparent) for level in range(1 << 16)], "L")
            picture = merge("LA", (picture, alpha))
    if not picture.has_transparency_data:
        return picture if picture.mode in ("L", "RGB") else picture.convert("RGB")
    picture = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    visible = picture.convert("L").histogram(mask=picture.getchannel("A"))
    backdrop = new(
        "RGB", picture.size, "grey" if sum(visible[_NEARLY_WHITE:]) > sum(visible) / 4 else "white"
    )
    backdrop.paste(picture, mask=picture)
    return backdrop


@contextmanager
def _opened(data: bytes) -> Iterator[_Opened]:
    """Whatever goes wrong with the file, here or in the block, is a `ValueError`."""
    if (kind := kind_of(data)) not in _READERS:
        found = f"is in {kind} format" if kind else "is in no known format" if data else "is empty"
        raise ValueError(f"the image {found}, and only JPEG, PNG, WebP and GIF are supported")
    try:
        from PIL.Image import DecompressionBombError
    except ImportError as error:
        raise ValueError(
            f"images need Pillow; install llama_actors with its vision extra ({error})"
        ) from None
    try:
        opened = _READERS[kind](data)
        _check_pixels(*opened.picture.size, MOST_BASELINE_PIXELS if opened.scales_as_decoded else MOST_PIXELS)
        yield opened
    except (_TooManyPixels, DecompressionBombError) as error:
        raise ValueError(f"the {kind} image is too large: {error}") from None
    except (IndexError, struct.error):
        raise ValueError(f"the {kind} image is damaged: it is cut short") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise ValueError(f"the {kind} image is damaged: {error}") from None


class _TooManyPixels(Exception):
    pass


def _check_pixels(width: int, height: int, limit: int) -> None:
    if width * height > limit or max(width, height) > LONGEST_SIDE:
        raise _TooManyPixels(
            f"it has {width:,} by {height:,} pixels, and the limit is {limit:,} in all and "
            f"{LONGEST_SIDE:,} on a side"
        )


# Pillow warns of damaged metadata and of large sizes, and an application may have told it to accept files
# that are cut short. Both settings belong to the whole process, so no thread can change them safely. Instead
# each reader finds the picture's end, and gives the format's own decoder only what the pixels need.

_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
_JPEG_SEGMENTS_NEEDED = {*range(0xC0, 0xD0), 0xDB, 0xDD, 0xE0, 0xEE} - {0xC8}
"""Frames, tables, the restart interval, and JFIF's and Adobe's segments, which give the colour space."""
_PNG_CHUNKS_NEEDED = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")


def _read_jpeg(data: bytes) -> _Opened:
    from PIL.JpegImagePlugin import JpegImageFile

    kept, markers, exif, end = bytearray(data[:2]), set[int](), b"", 2
    while (found := _JPEG_MARKER.search(data, end)) and (marker := found[0][1]) != 0xDA:
        end = found.end() + int.from_bytes(data[found.end() : found.end() + 2])
        if marker in _JPEG_SEGMENTS_NEEDED:
            kept += data[found.start() : end]
            markers.add(marker)
        elif marker == 0xE1 and data.startswith(b"Exif\0\0", found.end() + 2):
            exif = exif or data[found.end() + 2 : end]
    # Phones put a video or further pictures after the end of the first.
    if not found or (end := data.find(b"\xff\xd9", found.start())) < 0:
        raise ValueError("it is cut short")
    if data.count(b"\xff\xda", found.start(), end) > _MOST_SCANS:
        raise ValueError(f"it has more than {_MOST_SCANS} scans")
    picture = JpegImageFile(io.BytesIO(kept + data[found.start() : end + 2]))
    # Unless its first scan is sequential and has every channel, the decoder holds all of it in memory.
    is_baseline = bool(markers & {0xC0, 0xC1}) and data[found.end() + 2] == len(picture.getbands())
    return _Opened(picture, _orientation(exif), is_baseline)


def _read_png(data: bytes) -> _Opened:
    from PIL.PngImagePlugin import PngImageFile

    kept, exif, name, end = bytearray(data[:8]), b"", b"", 8
    while name != b"IEND":
        length, name = struct.unpack_from(">I4s", data, start := end)
        [checksum] = struct.unpack_from(">I", data, (end := start + length + 12) - 4)
        if name in _PNG_CHUNKS_NEEDED:
            if zlib.crc32(data[start + 4 : end - 4]) != checksum:
                raise ValueError(f"the checksum of its {name.decode()} chunk is wrong")
            kept += data[start:end]
        elif name == b"eXIf":
            exif = data[start + 8 : end - 4]
    return _Opened(PngImageFile(io.BytesIO(kept)), _orientation(exif))


def _read_webp(data: bytes) -> _Opened:
    from PIL.WebPImagePlugin import WebPImageFile

    picture = WebPImageFile(io.BytesIO(data))
    return _Opened(picture, _orientation(picture.info.get("exif", b"")))


def _read_gif(data: bytes) -> _Opened:
    from PIL.GifImagePlugin import GifImageFile

    def palette_bytes(flags: int) -> int:
        return 6 << (flags & 7) if flags & 128 else 0

    def after_blocks(at: int) -> int:
        while data[at]:
            at += data[at] + 1
        return at + 1

    width, height, flags = struct.unpack_from("<HHB", data, 6)
    at = 13 + palette_bytes(flags)
    kept, control = data[:at], b""
    while data[at] != ord(","):
        start, at = at, after_blocks(at + 2) if data[at] == ord("!") else at + 1
        if data.startswith(b"!\xf9\x04", start):  # It says which colour is transparent.
            control = data[start : start + 7] + b"\0"
    left, top, frame_width, frame_height, flags = struct.unpack_from("<4HB", data, at + 1)
    # Pillow makes room for the first frame as it opens the file.
    _check_pixels(max(width, left + frame_width), max(height, top + frame_height), MOST_PIXELS)
    frame = data[at : after_blocks(at + 11 + palette_bytes(flags))]
    return _Opened(GifImageFile(io.BytesIO(kept + control + frame + b";")))


_READERS = {"JPEG": _read_jpeg, "PNG": _read_png, "WebP": _read_webp, "GIF": _read_gif}


def _orientation(exif: bytes) -> int:
    """As viewers do, this takes a picture with damaged EXIF data to be upright."""
    tiff = exif.removeprefix(b"Exif\0\0")
    order = "<" if tiff.startswith(b"II") else ">"
    with suppress(struct.error):
        [directory] = struct.unpack_from(f"{order}I", tiff, 4)
        for entry in range(struct.unpack_from(f"{order}H", tiff, directory)[0]):
            tag, kind, _, value = struct.unpack_from(f"{order}HHI4s", tiff, directory + 2 + 12 * entry)
            if tag == 0x0112:
                [orientation] = struct.unpack_from(order + ("I" if kind == 4 else "H"), value)
                return int(orientation) if orientation in _TURNS else 1
    return 1
