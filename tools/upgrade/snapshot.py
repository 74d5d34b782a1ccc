"""All that we depend on in one llama.cpp, as a file that is kept beside the pin."""

import json
import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from tools.upgrade import headers, values
from tools.upgrade.prefix import Prefix
from tools.upgrade.uses import Uses

FILE = Path("vendor/llama.cpp/api.json")
REGENERATE = "make upgrade ARGS=--snapshot"

FORMATS = {
    r"macro LLAMA_(SESSION|STATE_SEQ)_VERSION": "the format of saved state changed",
    r"macro RPC_PROTO_\w+_VERSION": "the RPC protocol changed, so workers and clients must move together",
    r"macro GGUF_VERSION": "the format of model files changed",
}
"""These bind us whether or not our source names them."""


@dataclass(frozen=True)
class Snapshot:
    pin: str | None
    version: str | None
    commit: str | None
    declarations: headers.Declarations
    defaults: values.Defaults | None = None
    """None when the library was not run."""


def from_headers(prefix: Prefix, uses: Uses, also: Collection[str] = ()) -> Snapshot:
    """`also` has keys to keep though unused, so that a type does not seem gone when only its user is."""
    declared = headers.read(prefix, _headers(prefix, uses))
    wanted = {*uses.sites(declared), *also}
    kept = {
        key: declared[key]
        for key in sorted(declared)
        if key in wanted or any(re.fullmatch(pattern, key) for pattern in FORMATS)
    }
    kept = values.with_enum_values(prefix, headers.includes(_headers(prefix, uses)), kept)
    return Snapshot(prefix.pin, prefix.setting("LLAMA_VERSION"), prefix.setting("LLAMA_BUILD_COMMIT"), kept)


def with_defaults(snapshot: Snapshot, prefix: Prefix, uses: Uses) -> Snapshot:
    includes = headers.includes(_headers(prefix, uses))
    return replace(snapshot, defaults=values.defaults(prefix, includes, snapshot.declarations))


def take(prefix: Prefix, uses: Uses) -> Snapshot:
    return with_defaults(from_headers(prefix, uses), prefix, uses)


def load(file: Path) -> Snapshot:
    return Snapshot(**json.loads(file.read_text()))


def save(snapshot: Snapshot, file: Path) -> None:
    file.write_text(json.dumps(asdict(snapshot), indent=2) + "\n")


def _headers(prefix: Prefix, uses: Uses) -> list[str]:
    # RPC's functions are looked up by name, so our source need not include their header.
    return sorted(
        name for name in {"llama.h", "ggml-rpc.h", *uses.headers} if (prefix.include / name).is_file()
    )
