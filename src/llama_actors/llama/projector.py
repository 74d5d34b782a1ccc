"""A model's projector, which turns pictures into tiles. It is loaded when the first picture comes."""

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

from llama_actors import _native
from llama_actors.engine.protocol import Picture, ProjectorFile
from llama_actors.errors import LoadError
from llama_actors.images import pixels
from llama_actors.llama.weights import check_signature, header_values
from llama_actors.sources import resolve_projector

_OLD_TYPES = ("mlp", "mlp_norm", "ldp", "ldpv2", "resampler", "adapter")
"""Their `projection_dim` may be that of the CLIP model that they came from."""
_UNSUPPORTED_TYPES = ("deepseek4v",)
"""Their layout depends on where in the prompt a picture stands."""


def check_projector(path: bytes, model_metadata: Mapping[str, str]) -> None:
    """Raise `LoadError` for what the file's header shows. llama.cpp checks the rest when it loads it."""
    values, name = header_values(path), os.fsdecode(path)
    if not hasattr(_native, "Projector"):
        raise LoadError("this build takes no images; install llama_actors again, without -DLLAVA_BUILD=OFF")
    if values.get("clip.has_vision_encoder") != "true":
        raise LoadError(
            f"{name} is not a projector for images; give the mmproj file published with the model"
        )
    kind = values.get("clip.vision.projector_type") or values.get("clip.projector_type", "mlp")
    if kind in _UNSUPPORTED_TYPES:
        raise LoadError(f"{name} is a {kind} projector, which is not supported")
    width = int(model_metadata.get(f"{model_metadata['general.architecture']}.embedding_length", 0))
    made_for = int(values.get("clip.vision.projection_dim", 0))
    if width and made_for % width and kind not in _OLD_TYPES:
        raise LoadError(
            f"{name} is the projector of a model that is {made_for} wide, and this one is {width} wide; "
            "give the mmproj file published with the model"
        )


class LazyProjector:
    """`load` takes a path, and the name of a GPU or nothing. Any thread may use this."""

    def __init__(self, load: Callable[[bytes, str], _native.Projector], gpu: str) -> None:
        self._load = load
        self._gpu = gpu
        self._lock = threading.Lock()
        self._loaded: _native.Projector | None = None
        self._encoders: set[PictureEncoder] = set()

    @property
    def pulse(self) -> int | None:
        return self._loaded.pulse if self._loaded and self._encoders else None

    def get(self, file: ProjectorFile) -> _native.Projector:
        with self._lock:
            self._loaded = self._loaded or self._open(file)
            return self._loaded

    def lay_out(self, file: ProjectorFile, width: int, height: int) -> tuple[list[int], bool]:
        projector = self.get(file)
        try:
            return projector.lay_out(width, height), projector.causal
        except _native.NativeError as error:
            raise LoadError(f"cannot use the projector {os.fsdecode(file.path)}: {error}") from None

    def encode(
        self, file: ProjectorFile, encoder: "PictureEncoder", picture: _native.Picture, tile: int
    ) -> _native.Tile | None:
        self._encoders.add(encoder)
        try:
            return self.get(file).encode(picture, tile, encoder.monitor)
        finally:
            self._encoders.discard(encoder)
            _native.release_compute_threads()

    def _open(self, file: ProjectorFile) -> _native.Projector:
        path = file.path
        if file.source and not os.path.exists(path):  # noqa: PTH110 (pathlib takes no bytes)
            path = os.fsencode(
                resolve_projector(os.fsdecode(file.source), quantization=file.quantization) or path
            )
        check_signature(path, file.signature)
        try:
            if self._gpu:
                with suppress(_native.NativeError):  # The model may have filled it.
                    return self._load(path, self._gpu)
            return self._load(path, "")
        except _native.NativeError as error:
            raise LoadError(f"cannot use the projector {os.fsdecode(path)}: {error}") from None


class PictureEncoder:
    """One request's. It keeps the picture that it is in, scaled and cut into tiles."""

    def __init__(self, projector: LazyProjector, file: ProjectorFile) -> None:
        self.monitor = _native.LoadMonitor()
        self._projector = projector
        self._file = file
        self._prepared: tuple[Picture, _native.Picture] | None = None

    def encode(self, picture: Picture, tile: int) -> _native.Tile | None:
        if self.monitor.cancelled:
            return None
        if not (self._prepared and self._prepared[0] is picture):
            rgb = pixels(picture.data, picture.width, picture.height)
            self._prepared = (
                picture,
                self._projector.get(self._file).prepare(picture.width, picture.height, rgb),
            )
        return self._projector.encode(self._file, self, self._prepared[1], tile)

    def cancel(self) -> None:
        self.monitor.cancel()
