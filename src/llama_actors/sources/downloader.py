"""The script that `hub.py` runs to talk to the hub. It imports nothing of this package.

Its standard input is a connection to the parent. It first sends the repository's listing. It then
answers each list of file names with readings of progress, and at last the folder that holds them.
A failure is an "error" with a message for the user, and the end of the conversation.
"""

import os
import queue
import sys
import threading
from collections.abc import Iterable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, model_info
from huggingface_hub.file_download import repo_folder_name
from tqdm import tqdm  # type: ignore[import-untyped]

_LISTING_TIMEOUT_SECONDS = 10
_PARENT = Connection(sys.stdin.fileno())


def send(**message: object) -> None:
    _PARENT.send(message)


def list_files(repository: str, revision: str) -> bool:
    """Send the hub's listing, or failing that the cache's. Return whether the hub gave it."""
    storage = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"))
    offline_reason = None
    try:
        siblings = model_info(repository, revision=revision, timeout=_LISTING_TIMEOUT_SECONDS).siblings
        names = [sibling.rfilename for sibling in siblings or []]
    except Exception as error:
        if not (names := cached_files(storage, revision)):
            raise
        offline_reason = why_offline(error)
    send(names=names, storage=str(storage.absolute()), offline_reason=offline_reason)
    return offline_reason is None


def serve(repository: str, revision: str, requests: Iterable[list[str]]) -> None:
    online = list_files(repository, revision)
    done = total = 0
    for names in requests:
        sizes = {name: bytes_due(repository, revision, name) if online else 0 for name in names}
        total += sum(sizes.values())
        snapshots = []
        for name, size in sizes.items():
            send(done=done, total=total)
            meter = meter_for(size, done, total)
            path = hf_hub_download(
                repository, name, revision=revision, local_files_only=not online, tqdm_class=meter
            )
            done += size
            snapshots.append(str(Path(path).absolute().parents[name.count("/")]))
        send(done=done, total=total)
        send(snapshots=snapshots)


def cached_files(storage: Path, revision: str) -> list[str]:
    reference = storage / "refs" / revision
    snapshot = storage / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]


def bytes_due(repository: str, revision: str, name: str) -> int:
    plan = hf_hub_download(repository, name, revision=revision, dry_run=True)
    return (plan.file_size or 0) if plan.will_download else 0


def meter_for(size: int, done: int, total: int) -> Any:
    class Meter(tqdm):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})

        def update(self, n: int = 1) -> None:
            self.n += n
            send(done=done + min(self.n, size), total=total)

        def update_transfer(self, n: int) -> None:
            """Having this method keeps a Xet download from opening a second meter."""

        def set_transfer_postfix_str(self, text: str, refresh: bool) -> None:
            """Xet calls this on a meter that has `update_transfer`."""

    return Meter


def why_offline(error: BaseException) -> str:
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, errors.HfHubHTTPError):
        return f"the hub at {constants.ENDPOINT} answered with status {error.response.status_code}"
    return f"the hub at {constants.ENDPOINT} is unreachable ({error})"


def explain(error: BaseException, name: str) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError | errors.DryRunError) and error.__cause__:
        error = error.__cause__
    log_in = "run `hf auth login` or set HF_TOKEN"
    match error:
        case errors.GatedRepoError():
            return f"{name} is gated; accept its terms at {constants.ENDPOINT}/{name}, then {log_in}"
        case errors.RevisionNotFoundError():
            return f"{name} has no such revision; give a branch, a tag or a commit after the @"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return f"the hub has no repository {name}; check the spelling, and if it is private, {log_in}"
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
            return f"{why_offline(error)} for {name}; check the spelling and your access ({log_in})"
        case errors.HfHubHTTPError():
            return f"{why_offline(error)} for {name}; try again later"
        case _ if constants.HF_HUB_OFFLINE:
            return f"{name} is not in the cache and HF_HUB_OFFLINE is set; unset it for the first download"
        # The HTTP library's errors are known by name, since huggingface_hub has changed that library.
        case _ if any(base.__name__ == "TransportError" for base in type(error).__mro__):
            return f"{name} is not in the cache and {why_offline(error)}; check the network and any proxy"
        case _:
            return f"cannot download {name} to {constants.HF_HUB_CACHE}: {error}; check free space and retry"


def listen(requests: "queue.SimpleQueue[list[str]]") -> None:
    try:
        while True:
            requests.put(_PARENT.recv())
    finally:
        os._exit(1)  # The parent has died, and nobody is waiting for the download.


def main(name: str, revision: str) -> None:
    requests: queue.SimpleQueue[list[str]] = queue.SimpleQueue()
    threading.Thread(target=listen, args=[requests], daemon=True).start()
    try:
        serve(name, revision, iter(requests.get, None))
    except Exception as error:
        send(error=explain(error, name))


if __name__ == "__main__":
    main(*sys.argv[1:])
