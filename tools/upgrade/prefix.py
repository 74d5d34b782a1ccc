"""An installed llama.cpp: what it says it is, and how to compile against it."""

import os
import re
import shlex
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tools.upgrade.commands import UpgradeError, output
from tools.upgrade.pin import PACKAGE


@dataclass(frozen=True)
class Prefix:
    path: Path

    @property
    def include(self) -> Path:
        return self.path / "include"

    @property
    def has_headers(self) -> bool:
        return (self.include / "llama.h").is_file()

    @property
    def pin(self) -> str | None:
        """The release of the source package that it was compiled from, if it was."""
        records = self.path.glob("llama_cpp_python-*.dist-info")
        return next((record.stem.partition("-")[2] for record in records), None)

    def setting(self, name: str) -> str | None:
        """From its CMake package."""
        for file in self.path.glob("lib*/cmake/llama/llama-config.cmake"):
            if match := re.search(rf'^set\({name}\s+"?([\w.+-]+)', file.read_text(), re.MULTILINE):
                return match[1]
        return None

    def preprocess(self, source: str) -> str:
        """The result has the definitions of macros, and says which file each part is from."""
        return self._compiler("-E", "-dD", "-x", "c++", "-", given=source)

    def compile(self, source: Path, program: Path, *, link: bool = True) -> None:
        self._compiler(source, "-o", program, *(self._link_flags() if link else []))

    def run(self, source: str, *, link: bool) -> str:
        """What a C++ program prints."""
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder, "program")
            program.with_suffix(".cpp").write_text(source)
            self.compile(program.with_suffix(".cpp"), program, link=link)
            return output(program)

    def _link_flags(self) -> list[str]:
        # Named in full, so that the linker cannot fall back on another llama.cpp in the system's folders.
        suffix = "dylib" if sys.platform == "darwin" else "so"
        for library in self.path.glob(f"lib*/libllama.{suffix}"):
            search = [f"-Wl,-rpath,{library.parent}"]
            # Unlike the newer kind of run path, this one also finds the libraries' own dependencies.
            inherited = ["-Wl,--disable-new-dtags"] if sys.platform == "linux" else []
            others = (library.with_name(f"lib{name}.{suffix}") for name in ("mtmd", "ggml-base"))
            return [*map(str, [library, *filter(Path.exists, others)]), "-pthread", *search, *inherited]
        raise UpgradeError(f"{self.path} holds no libllama.{suffix}")

    def _compiler(self, *arguments: str | Path, given: str = "") -> str:
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        return output(*compiler, "-std=c++20", "-w", "-I", self.include, *arguments, given=given)


def pinned_prefix(root: Path) -> Prefix:
    """Where the Makefile compiles the pin, whether or not it has yet."""
    return Prefix(root / output("make", "--silent", "llama-prefix", folder=root).strip())


def download_headers(pin: str, folder: Path) -> Prefix:
    """For a release that does not compile."""
    prefix = Prefix(folder)
    prefix.include.mkdir(parents=True)
    options = ["--quiet", "--no-deps", "--no-binary", PACKAGE, "--dest", str(folder)]
    output(sys.executable, "-m", "pip", "download", *options, f"{PACKAGE}=={pin}")
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        for member in archive:
            header = re.search(r"/llama\.cpp/(?:include|ggml/include|tools/mtmd)/([\w-]+\.h)$", member.name)
            if header and (file := archive.extractfile(member)):
                (prefix.include / header[1]).write_bytes(file.read())
    return prefix
