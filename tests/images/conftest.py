import pytest

from tests.images.tiny_vision import KINDS, Seeing


@pytest.fixture(scope="session")
def seeing_models(tmp_path_factory):
    return {name: Seeing.write(name, tmp_path_factory.mktemp("seeing")) for name in KINDS}


@pytest.fixture(params=KINDS)
def seeing(request, seeing_models):
    return seeing_models[request.param]


@pytest.fixture
def tiled(seeing_models):
    return seeing_models["tiled"]
