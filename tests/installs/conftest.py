import asyncio
import shutil

import pytest

from tests.images.tiny_vision import Seeing, picture
from tests.installs import commands, extras, generate


@pytest.fixture(scope="session")
def pinned():
    return commands.compiled_llama()


@pytest.fixture(scope="session")
def release():
    return commands.compiled_llama("RELEASE=ON")


@pytest.fixture(scope="session")
def wheel(release, tmp_path_factory):
    """The release wheel. The llama.cpp that it was built from has gone."""
    folder = tmp_path_factory.mktemp("wheel")
    prefix = shutil.copytree(release, folder / "prefix")
    commands.run("make", "wheel", f"DIST={folder}", llama_ROOT=prefix)
    shutil.rmtree(prefix)
    [built] = folder.glob("*.whl")
    return built


@pytest.fixture(scope="session")
def image_question(tmp_path_factory):
    """A model with its projector beside it, and two images."""
    folder = tmp_path_factory.mktemp("seeing")
    images = [folder / "0.png", folder / "1.png"]
    for seed, path in enumerate(images):
        path.write_bytes(picture(seed))
    return Seeing.write("tiled", folder).path, *images


@pytest.fixture(scope="session")
def expected_answers(image_question):
    first, second = asyncio.run(extras.vision(*map(str, image_question)))
    assert first != second, "the answer must depend on the image"
    return [first, second]


@pytest.fixture(scope="session")
def expected_text(dense):
    text = asyncio.run(generate.complete(str(dense)))
    assert text
    return text
