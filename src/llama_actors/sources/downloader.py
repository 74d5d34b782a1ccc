"""The script that `hub.py` runs to talk to the hub. It imports nothing of this package.

Each line in either direction is JSON. The script first writes the repository's listing. It then
answers each list of file names with readings of progress, and at last the folder that holds them.
A failure is an "error" with a message for the user, and the end of the conversation.
"""

import json
import os
import queue
import sys
import threading
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, model_info
from huggingface_hub.file_download import repo_folder_name
from tqdm import tqdm  # type: ignore[import-untyped]

_LISTING_TIMEOUT_SECONDS = 10


def send(**message: object) -> None:
    sys.stdout.write(json.dumps(message) + "\n")
    sys.stdout.flush()


class Repository:
    def __init__(self, name: str) -> None:
        self._name = name
        self._storage = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
        self._offline = False
        self._done_bytes = 0
        self._total_bytes = 0

    def list_files(self) -> None:
        offline_reason = None
        try:
            siblings = model_info(self._name, timeout=_LISTING_TIMEOUT_SECONDS).siblings
            names = [sibling.rfilename for sibling in siblings or []]
        except Exception as error:
            names = self._cached_files()
            if not names:
                raise
            self._offline = True
            offline_reason = why_offline(error)
        send(names=names, storage=str(self._storage.absolute()), offline_reason=offline_reason)

    def download(self, names: list[str]) -> None:
        sizes = dict.fromkeys(names, 0) if self._offline else {name: self._bytes_due(name) for name in names}
        self._total_bytes += sum(sizes.values())
        snapshots = []
        for name, size in sizes.items():
            self._advance(0)
            path = hf_hub_download(
                self._name, name, local_files_only=self._offline, tqdm_class=self._meter(size)
            )
            self._advance(size)
            self._done_bytes += size
            snapshots.append(str(Path(path).absolute().parents[name.count("/")]))
        send(snapshots=snapshots)

    def _cached_files(self) -> list[str]:
        reference = self._storage / "refs" / "main"
        if not reference.exists():
            return []
        snapshot = self._storage / "snapshots" / reference.read_text().strip()
        return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]

    def _bytes_due(self, name: str) -> int:
        plan = hf_hub_download(self._name, name, dry_run=True)
        return (plan.file_size or 0) if plan.will_download else 0

    def _advance(self, file_bytes: int) -> None:
        send(done=self._done_bytes + file_bytes, total=self._total_bytes)

    def _meter(self, size: int) -> Any:
        advance = self._advance

        class Meter(tqdm):  # type: ignore[misc]
            def __init__(self, **options: Any) -> None:
                super().__init__(**options | {"disable": True})

            def update(self, n: int = 1) -> None:
                self.n += n
                advance(min(self.n, size))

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
    for line in sys.stdin:
        requests.put(json.loads(line))
    os._exit(1)  # The parent has died, and nobody is waiting for the download.


def main(name: str) -> None:
    requests: queue.SimpleQueue[list[str]] = queue.SimpleQueue()
    threading.Thread(target=listen, args=[requests], daemon=True).start()
    try:
        repository = Repository(name)
        repository.list_files()
        while True:
            repository.download(requests.get())
    except Exception as error:
        send(error=explain(error, name))
        os._exit(1)  # An orderly exit would abort on the listener's hold of stdin.


if __name__ == "__main__":
    main(sys.argv[1])
