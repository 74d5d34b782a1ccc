"""Small image files."""

import io
import random

from PIL import Image


def saved(picture, format="PNG", **options):
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def noise(width, height, format="PNG", **options):
    """No part of it is like any other file, so it can be searched for."""
    data = random.Random(f"{width}x{height}").randbytes(width * height * 3)
    return saved(Image.frombytes("RGB", (width, height), data), format, **options)


CAT, DOG = noise(40, 30), noise(20, 10, "JPEG")
DAMAGED = CAT[: len(CAT) // 2]
