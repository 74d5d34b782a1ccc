"""The pinned llama.cpp's source, as a test kit: its chat templates, its model writer and its server.

Each part is fetched or compiled when it is first asked for, and kept beside the compiled libraries.
`python -m tools.upstream` prepares the server, and prints its path.
"""

import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from tools.upgrade import pin
from tools.upgrade.commands import output

ROOT = Path(__file__).parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "llama_actors", "upstream")

_SERVER_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=OFF",
    "-DLLAMA_USE_SYSTEM_GGML=ON",
    f"-DCMAKE_PROJECT_INCLUDE={Path(__file__).with_name('llama_server.cmake')}",
    "-DCMAKE_SKIP_RPATH=ON",
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in ("TESTS", "EXAMPLES", "APP", "UI")),
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
]


def source(version: str | None = None) -> Path:
    """The llama.cpp in a release of the source package. The default is the pin."""
    version = version or pin.read(ROOT)

    def download(folder: Path) -> Path:
        options = ["--quiet", "--no-deps", "--no-binary", pin.PACKAGE, "--dest", str(folder)]
        output(sys.executable, "-m", "pip", "download", *options, f"{pin.PACKAGE}=={version}")
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
        return next(folder.glob("*/vendor/llama.cpp"))

    return cached(f"source-{version}", download)


def libraries() -> Path:
    """Where the llama.cpp that the Makefile builds against is installed."""
    command = ["make", "--silent", "--no-print-directory", "llama-prefix"]
    return ROOT / subprocess.check_output(command, cwd=ROOT, text=True).strip()


def llama_server() -> Path:
    """The pinned llama-server, without llama.cpp's libraries. Run it in `server_environment()`."""

    def build(folder: Path) -> Path:
        print("Compiling llama-server. This happens once.", file=sys.stderr)
        cmake = [sys.executable, "-m", "cmake"]
        output(*cmake, "-S", source(), "-B", folder, f"-DCMAKE_PREFIX_PATH={libraries()}", *_SERVER_OPTIONS)
        output(*cmake, "--build", folder, "--target", "llama-server", "--parallel", str(os.cpu_count()))
        return folder / "bin"

    return cached(f"server-{pin.read(ROOT)}-{platform.machine()}", build) / "llama-server"


def server_environment() -> dict[str, str]:
    """In this, llama-server loads the libraries that we are built against, with their kernels and GPUs."""
    folder = next(libraries().glob("lib*/libllama.*")).parent
    name = "DYLD_LIBRARY_PATH" if sys.platform == "darwin" else "LD_LIBRARY_PATH"
    return os.environ | {name: os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))}


def cached(name: str, make: Callable[[Path], Path]) -> Path:
    """A folder of the cache. If it is missing, `make` works in an empty folder and returns what to keep."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"):
        if not (CACHE / name).exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as folder:
                shutil.move(make(Path(folder)), CACHE / name)
    return CACHE / name


if __name__ == "__main__":
    print(llama_server())
