"""Loading a projector, and encoding with it beside other work."""

import shutil
import threading
from contextlib import contextmanager

import anyio
import pytest

from llama_actors import ContextOverflow, LoadError, Message, _native
from llama_actors.llama.projector import LazyProjector, PictureEncoder
from tests.images.tiny_vision import OPTIONS, picture, write_projector
from tests.support.driving import assert_same, open_tiny, outcome, until, until_idle
from tests.support.tiny import words

pytestmark = pytest.mark.anyio

QUESTION = Message("user", words(4), images=[picture()])


@contextmanager
def encoding_held():
    """Yields the encoders that have begun. Each waits until it is cancelled."""
    begun, original = [], PictureEncoder.encode

    def encode(self, picture, tile):
        begun.append(self)
        while not self.monitor.cancelled:
            threading.Event().wait(0.001)
        return original(self, picture, tile)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PictureEncoder, "encode", encode)
        yield begun


async def test_other_streams_go_on_during_an_encoding_and_a_cancel_stops_it(tiled):
    async with tiled.open() as model:
        with encoding_held() as begun:
            async with model.stream(QUESTION, **OPTIONS):
                await until(lambda: begun)
                assert_same(await model.generate(words(99), **OPTIONS), await tiled.fresh(words(99)))
            await until(lambda: begun[0].monitor.cancelled)
        await until_idle(model)
        assert_same(await model.generate(QUESTION, **OPTIONS), await tiled.fresh(QUESTION))


async def test_closing_the_model_stops_an_encoding(tiled):
    with encoding_held() as begun:
        async with anyio.create_task_group() as group, tiled.open() as model:
            group.start_soon(outcome, model.generate(QUESTION))
            await until(lambda: begun)
    assert begun[0].monitor.cancelled


def test_a_cancel_stops_llama_cpp_in_the_middle_of_a_tile(seeing_models):
    seeing = seeing_models["M-RoPE"]
    options = {"device": "", "threads": 1, "own_kernels": False, "monitor": _native.LoadMonitor()}
    projector = _native.Projector(_native.Model(bytes(seeing.path)), bytes(seeing.projector), **options)
    large, results = projector.prepare(400, 400, bytes(3 * 400 * 400)), []
    monitor = _native.LoadMonitor()
    (thread := threading.Thread(target=lambda: results.append(projector.encode(large, 0, monitor)))).start()
    while not projector.pulse:
        pass
    monitor.cancel()
    thread.join()
    cut_short = projector.pulse
    assert results == [None]
    assert projector.encode(large, 0, _native.LoadMonitor())
    assert cut_short < projector.pulse - cut_short


async def test_text_never_loads_the_projector(tiled, monkeypatch):
    monkeypatch.delattr(LazyProjector, "_open")
    async with tiled.open(projector=tiled.projector) as model:
        assert (await model.generate("hello", **OPTIONS)).text


async def test_a_model_without_a_projector_says_so(dense, tmp_path):
    async with open_tiny(shutil.copy(dense, tmp_path)) as model:
        with pytest.raises(ValueError, match="no projector was found"):
            await model.generate(QUESTION)


async def test_a_named_file_that_does_not_fit_is_refused_when_the_model_opens(tiled, tmp_path):
    wide = write_projector(tmp_path / "wide.gguf", "idefics3", model_width=192)
    for path, cause in [(wide, "192 wide, and this one is 128"), (tiled.path, "not a projector")]:
        with pytest.raises(LoadError, match=cause):
            await tiled.open(projector=path).__aenter__()


@pytest.mark.parametrize("fault", ["markers", "cut short"])
async def test_a_projector_that_llama_cpp_cannot_use_fails_only_images(tiled, dense, tmp_path, fault):
    projector = tmp_path / "mmproj.gguf"
    projector.write_bytes(tiled.projector.read_bytes()[: -9000 if fault == "cut short" else None])
    async with open_tiny(shutil.copy(dense if fault == "markers" else tiled.path, tmp_path)) as model:
        with pytest.raises(LoadError, match=r"mmproj\.gguf"):
            await model.generate(QUESTION)
        assert (await model.generate("hello", **OPTIONS)).text
        assert model.stats().restarts == 0


async def test_a_tile_whose_rows_see_each_other_needs_a_batch_that_holds_it(seeing_models):
    async with seeing_models["non-causal"].open(batch_size=32) as model:
        with pytest.raises(LoadError, match="36 tokens at once; raise batch_size"):
            await model.generate(QUESTION)


async def test_images_count_against_the_context_before_any_is_encoded(tiled):
    async with tiled.open(context_size=512) as model:
        count = await model.count_tokens(QUESTION)
        with pytest.raises(ContextOverflow):
            await model.generate(Message("user", "", images=[picture()] * 3))
        assert model.stats().encoded_tiles == 0
        assert (await model.generate(QUESTION, **OPTIONS)).usage.prompt_tokens == count


@pytest.mark.parametrize("text", ["<__media__>", "<image>", "<fake_token_around_image>", "1" * 28])
async def test_no_text_stands_for_an_image(tiled, text):
    async with tiled.open() as model:
        await model.generate(text, **OPTIONS)
        assert model.stats().encoded_tiles == 0
        await model.generate(Message("user", text, images=[picture()]), **OPTIONS)
        assert model.stats().encoded_tiles == tiled.tiles


async def test_a_damaged_image_fails_its_request_alone(tiled):
    async with tiled.open() as model:
        with pytest.raises(ValueError, match="damaged"):
            await model.generate("What?", images=[picture()[:-40]])
        assert_same(await model.generate(QUESTION, **OPTIONS), await tiled.fresh(QUESTION))
