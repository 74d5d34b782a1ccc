"""Models from the Hugging Face hub.

huggingface_hub runs in a child process (`downloader.py`). In this one it could not be cancelled
while it waits for a lock, a retry or a stalled server, nor at all during a Xet transfer, and it
could be kept off stderr only by changing the application's logging.
"""

import re
import subprocess
import sys
from contextlib import closing, suppress
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import msgspec

from llama_actors.errors import LoadError
from llama_actors.progress import Progress, Report
from llama_actors.sources.cache import HEARTBEAT_SECONDS, cache_root, remove_abandoned
from llama_actors.sources.checkpoint import WEIGHTS, Checkpoint, choose_gguf, gguf_files, is_settings
from llama_actors.sources.files import first_part, part_names
from llama_actors.sources.heads import choose_head
from llama_actors.sources.projectors import choose_projector

_HOST = re.compile(r"^(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://)", re.IGNORECASE)
_NAME = r"(?P<name>\w[\w.-]*/\w[\w.-]*)"
_SHORT = re.compile(rf"{_NAME}(?:@(?P<revision>\w[\w.-]*(?:/\w[\w.-]*)*))?(?::(?P<tag>[\w.-]+))?", re.ASCII)
_LINK = re.compile(
    rf"{_NAME}(?:/(?:blob|resolve|tree)/(?P<revision>refs/pr/\d+|\w[\w.%-]*)(?:/(?P<file>[^?#]+))?)?/?(?:[?#].*)?",
    re.ASCII,
)


class Unavailable(LoadError):
    """The hub did not list the repository, so the source may never have been one."""


class _Receipt(msgspec.Struct):
    """A finished download. While its files last, the hub is not asked again."""

    snapshot: str
    files: list[str]
    listing: list[str] | None = None
    """All the GGUF files of the commit, if the hub has listed them. Release 0.1 did not keep this."""


class Address(NamedTuple):
    repository: str
    revision: str
    tag: str | None
    """A quantization, or a file's name or path."""


def parse_address(text: str) -> Address | None:
    """`org/repo@revision:tag` with any of its parts, or a link to the hub. A link's host is never contacted
    as such: downloads go wherever huggingface_hub is set to send them."""
    rest = _HOST.sub("", text)
    if rest != text and (link := _LINK.fullmatch(rest)):
        file = link["file"] and unquote(link["file"])
        is_model = file and file.lower().endswith(".gguf")  # Any other file stands for its checkpoint.
        revision = unquote(link["revision"] or "main")
        return None if ".." in revision else Address(link["name"], revision, file if is_model else None)
    if short := _SHORT.fullmatch(rest):
        return Address(short["name"], short["revision"] or "main", short["tag"])
    return None


class Download:
    """A model's files in huggingface_hub's cache. Making one fetches them, unless that has been done."""

    def __init__(self, address: Address, report: Report) -> None:
        self._repository, revision, tag = address
        self._report = report
        name = self._repository if revision == "main" else f"{self._repository}@{revision}"
        key = f"{name.replace('/', '--')}@{(tag or '').upper()}"
        self._record = cache_root() / "models" / "downloads" / quote(key, safe="@")
        if receipt := _recall(self._record):
            self._receipt = receipt
        else:
            with closing(_Downloader(self._repository, revision, report)) as downloader:
                self._receipt = _download(downloader, self._repository, tag)
            if downloader.offline_reason is None:
                self._keep_receipt()
        self._snapshot, first = Path(self._receipt.snapshot), self._receipt.files[0]
        self.model: Path | Checkpoint = (
            first_part(self._snapshot / first)
            if first.lower().endswith(".gguf")
            else Checkpoint(self._snapshot, name, commit=self._snapshot.name)
        )

    def projector(self) -> Path | None:
        """The projector of a GGUF model, from the model's own commit however far its branch has moved."""
        if self._receipt.listing is not None:
            parts = self._projector_among(self._receipt.listing, is_whole=True)
            if all((self._snapshot / part).exists() for part in parts):
                return first_part(self._snapshot / parts[0]) if parts else None

        with closing(_Downloader(self._repository, self._snapshot.name, self._report)) as downloader:
            names = downloader.list_files()
            if (reason := downloader.offline_reason) is None:
                self._receipt.listing = gguf_files(names)
                self._keep_receipt()
            listing = self._receipt.listing
            parts = self._projector_among(listing or names, is_whole=listing is not None)
            # Offline, the cache's lack of a projector does not show that the repository has none.
            if reason is not None and not (parts and set(parts) <= set(names)):
                raise LoadError(
                    f"{reason}, and the cached copy of {self._repository} has no projector for this model; "
                    "fetch it with `llama-actors pull --projector` while the hub can be reached"
                )
            return first_part(downloader.download(parts) / parts[0]) if parts else None

    def head_name(self) -> str | None:
        """That of a GGUF model's drafting head, among the files that the hub has already listed."""
        return choose_head(self._receipt.files[0], self._receipt.listing or [], is_published=True)

    def fetch(self, name: str) -> Path:
        """Another GGUF file from the model's commit, with all its parts."""
        if not all((self._snapshot / part).exists() for part in part_names(name)):
            with closing(_Downloader(self._repository, self._snapshot.name, self._report)) as downloader:
                downloader.list_files()
                if downloader.offline_reason is not None:
                    raise LoadError(f"{downloader.offline_reason}, and the cache lacks {name}")
                downloader.download(part_names(name))
        return self._snapshot / name

    def _projector_among(self, names: list[str], *, is_whole: bool) -> list[str]:
        name = choose_projector(self._receipt.files[0], names, where=self._repository, is_whole=is_whole)
        return part_names(name) if name else []

    def _keep_receipt(self) -> None:
        with suppress(OSError):  # A receipt that is torn or missing only costs a question to the hub.
            self._record.parent.mkdir(parents=True, exist_ok=True)
            self._record.write_bytes(msgspec.json.encode(self._receipt))


def _recall(record: Path) -> _Receipt | None:
    try:
        receipt = msgspec.json.decode(record.read_bytes(), type=_Receipt)
    except (OSError, msgspec.DecodeError):
        return None
    return receipt if all(Path(receipt.snapshot, name).exists() for name in receipt.files) else None


def _download(downloader: "_Downloader", repository: str, tag: str | None) -> _Receipt:
    names = downloader.list_files()
    where = repository
    if downloader.offline_reason is not None:
        where = f"{downloader.offline_reason}, and the cached copy of {repository}"
    if parts := choose_gguf(names, tag, where=where):
        listing = gguf_files(names) if downloader.offline_reason is None else None
        return _Receipt(str(downloader.download(parts)), parts, listing)

    from llama_actors.sources.conversion import describe

    if "config.json" not in names:
        raise LoadError(f"{where} has weights but no config.json; use a GGUF version of the model")
    settings = [name for name in names if is_settings(name)]
    checkpoint = Checkpoint(downloader.download(settings), repository)
    # A refusal should come before gigabytes of weights do.
    checkpoint.conversion_type(tag)
    describe(checkpoint)
    shards = [WEIGHTS] if WEIGHTS in names else checkpoint.shard_names()
    return _Receipt(str(downloader.download(shards)), settings + shards)


class _Downloader:
    """This end of the conversation with the child."""

    def __init__(self, repository: str, revision: str, report: Report) -> None:
        self.offline_reason: str | None = None
        self._repository = repository
        self._report = report
        self._progress = Progress("download", 0, 0)
        self._storage: Path | None = None
        self._snapshots: set[str] = set()
        self._connection, childs_end = Pipe()
        with childs_end:
            self._child = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("downloader.py"), repository, revision],
                stdin=childs_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # This keeps Ctrl-C from the child: the caller decides what it means.
            )

    def list_files(self) -> list[str]:
        listing = self._answer(failure=Unavailable)
        self.offline_reason = listing["offline_reason"]
        self._storage = Path(listing["storage"])
        self._sweep()
        return list(listing["names"])

    def download(self, names: list[str]) -> Path:
        """Fetch the files, and return the snapshot folder that they are in."""
        with suppress(ConnectionError):  # Waiting for the answer finds out that the child has gone.
            self._connection.send(names)
        self._snapshots.update(self._answer(failure=LoadError)["snapshots"])
        if len(self._snapshots) > 1:
            raise LoadError(f"{self._repository} was updated during the download; try again")
        return Path(*self._snapshots)

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
        self._connection.close()
        self._sweep()

    def _answer(self, failure: type[LoadError]) -> dict[str, Any]:
        while True:
            self._report(self._progress)
            if not self._connection.poll(HEARTBEAT_SECONDS):
                continue
            try:
                message = self._connection.recv()
            except (EOFError, OSError):
                raise LoadError(
                    f"the download of {self._repository} ended with status {self._child.wait()}; "
                    f"try again, or run `hf download {self._repository}` to see why"
                ) from None
            match message:
                case {"done": done, "total": total}:
                    self._progress = Progress("download", done, total)
                case {"error": explanation}:
                    raise failure(explanation)
                case _:
                    return dict(message)

    def _sweep(self) -> None:
        """huggingface_hub neither resumes nor removes the temporary file of a process that was killed."""
        if self._storage is None:
            return
        locks = self._storage.parent / ".locks" / self._storage.name
        for partial in self._storage.glob("blobs/*.*.incomplete"):
            remove_abandoned(partial, lock=locks / f"{partial.name.partition('.')[0]}.lock")
