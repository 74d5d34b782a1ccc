"""Builds and tests a copy of the working tree, in an environment of its own."""

import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tools.upgrade import results
from tools.upgrade.commands import environment, output, project_files

OWN_TESTS = "tests/upgrade"
"""They hold the library to the pin, which is what a trial departs from."""


class Trial:
    def __init__(self, root: Path, folder: Path) -> None:
        """All that an earlier trial left in the folder goes, but for its virtual environment."""
        self.folder = folder
        self.tree = folder / "tree"
        self.python = self.tree / ".venv/bin/python"
        self.tree.mkdir(parents=True, exist_ok=True)
        for path in {*folder.iterdir(), *self.tree.iterdir()} - {self.tree, self.tree / ".venv"}:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
        for path in project_files(root):
            (self.tree / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / path, self.tree / path)  # With a new time, so that make builds again.
        # Otherwise git would take the copy for an ignored folder of the maintainer's repository.
        output("git", "init", "--quiet", folder=self.tree)
        output("git", "add", "--all", folder=self.tree)

    def build(self, variable: str) -> tuple[bool, str]:
        return self._logged("build", "make", "install", variable)

    def test(self, prefix: Path, arguments: Sequence[str]) -> results.Results:
        journal = self.folder / "journal.jsonl"
        options = ["-q", "-p", "tools.upgrade.kinds", f"--journal={journal}", f"--ignore={OWN_TESTS}"]
        options += ["-m", "not ray and not installs and not gpu"]  # So every architecture is run too.
        # In workers, so that an abort inside llama.cpp fails one test instead of ending the run.
        options += ["--numprocesses=2", "--max-worker-restart=100", *arguments]
        variables = {"llama_ROOT": str(prefix), "OMP_WAIT_POLICY": "passive"}
        return results.read(
            journal, *self._logged("tests", self.python, "-m", "pytest", *options, **variables)
        )

    def _logged(self, name: str, *command: str | Path, **variables: str) -> tuple[bool, str]:
        log = self.folder / f"{name}.log"
        print(f"Running the {name}: see {log}", flush=True)
        variables = environment() | variables
        with log.open("w") as file:
            status = subprocess.call(
                command, cwd=self.tree, env=variables, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
        return status == 0, log.read_text(errors="replace")
