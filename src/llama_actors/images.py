"""The images of a message: where they come from, their limits, and how their files become pixels."""

import binascii
import hashlib
import io
import math
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from llama_actors.validation import RequestTooLarge, StrPath

if TYPE_CHECKING:
    from PIL.Image import Image as Picture
    from PIL.ImageFile import ImageFile
    from PIL.JpegImagePlugin import JpegImageFile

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
_JPEG_SCAN, _JPEG_END = b"\xff\xda", b"\xff\xd9"

_DATA_URL = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
_SUPPORTED = ("JPEG", "PNG", "WebP", "GIF")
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
    return f"image/{kind.lower()}" if kind in _SUPPORTED else "application/octet-stream"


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
    picture: "Picture"
    orientation: int
    scales_as_decoded: bool
    """If so it has not been decoded yet, and `draft` can choose its scale."""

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
    if (kind := kind_of(data)) not in _SUPPORTED:
        found = f"is in {kind} format" if kind else "is in no known format" if data else "is empty"
        raise ValueError(f"the image {found}, and only JPEG, PNG, WebP and GIF are supported")
    try:
        from PIL.GifImagePlugin import GifImageFile
        from PIL.Image import DecompressionBombError, DecompressionBombWarning
        from PIL.JpegImagePlugin import JpegImageFile
        from PIL.PngImagePlugin import PngImageFile
        from PIL.WebPImagePlugin import WebPImageFile
    except ImportError as error:
        raise ValueError(
            f"images need Pillow; install llama_actors with its vision extra ({error})"
        ) from None
    # Pillow's `open` has one limit on pixels for the whole process, which a phone's photo can exceed.
    readers: dict[str | None, type[ImageFile]]
    readers = {"JPEG": JpegImageFile, "PNG": PngImageFile, "WebP": WebPImageFile, "GIF": GifImageFile}
    try:
        picture = readers[kind](file := io.BytesIO(data))
        is_baseline = isinstance(picture, JpegImageFile) and _is_baseline(picture, data[: file.tell()])
        _check_pixels(*picture.size, MOST_BASELINE_PIXELS if is_baseline else MOST_PIXELS)
        if kind == "JPEG":
            _check_scans(data, file.tell())
        elif kind == "PNG":
            PngImageFile(io.BytesIO(data)).verify()  # Decoding does not look at the checksums.
        if not is_baseline:
            picture.load()  # A PNG's EXIF data may come after its pixels.
        yield _Opened(picture, _orientation(picture), is_baseline)
    except (_TooLarge, DecompressionBombError, DecompressionBombWarning) as error:
        raise ValueError(f"the {kind} image is too large: {error}") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow has no one type for a bad file.
        raise ValueError(f"the {kind} image is damaged: {error}") from None


class _TooLarge(Exception):
    pass


def _check_pixels(width: int, height: int, limit: int) -> None:
    if width * height > limit or max(width, height) > LONGEST_SIDE:
        raise _TooLarge(
            f"it has {width:,} by {height:,} pixels, and the limit is {limit:,} in all and "
            f"{LONGEST_SIDE:,} on a side"
        )


def _check_scans(jpeg: bytes, header_end: int) -> None:
    """Phones put a video or further pictures after the end of the first, and those do not count."""
    if (end := jpeg.find(_JPEG_END, header_end)) < 0:
        raise ValueError("it is cut short")
    if 1 + jpeg.count(_JPEG_SCAN, header_end, end) > _MOST_SCANS:
        raise _TooLarge(f"it has more scans than the limit of {_MOST_SCANS}")


def _is_baseline(picture: "JpegImageFile", header: bytes) -> bool:
    """Whether it has every channel in one lossy scan. The decoder holds any other JPEG at its full size."""
    channels = header[header.rindex(_JPEG_SCAN) + 4]
    return channels == picture.layers and bool(picture.quantization) and "progressive" not in picture.info


def _orientation(picture: "Picture") -> int:
    """As viewers do, this takes a picture with damaged EXIF data to be upright."""
    from PIL.ExifTags import Base
    from PIL.Image import Exif

    exif = Exif()  # `getexif` would also take an orientation from XMP, which browsers ignore.
    with suppress(Exception):
        exif.load(picture.info.get("exif", b""))
        if (orientation := exif.get(Base.Orientation)) in _TURNS:
            return int(orientation)
    return 1
