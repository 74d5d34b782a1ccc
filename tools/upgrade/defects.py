"""The faults in llama.cpp that we work around, and whether a build of it still has them."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tools.upgrade.commands import UpgradeError, output
from tools.upgrade.prefix import Prefix

_PROBES = Path(__file__).parent / "probes"
_PROBE_SECONDS = 120


@dataclass(frozen=True)
class Defect:
    summary: str
    workaround: str
    """The file that can be simplified once the defect is gone."""
    probe: str
    """The name of a program in probes/."""
    models: tuple[str, ...]
    """Its arguments, which tests/upgrade/probe_models.py writes."""


@dataclass(frozen=True)
class Finding:
    defect: Defect
    verdict: str
    evidence: str


DEFECTS = [
    Defect(
        "On recurrent models, drafts of unequal lengths, or beside a prompt, roll back to a wrong state",
        "csrc/core/context_step.cpp",
        "unequal_drafts",
        ("hybrid",),
    ),
    Defect(
        "On recurrent models, `seq_cp` after a roll-back copies the state from before it",
        "csrc/core/context_state.cpp",
        "copy_after_rollback",
        ("hybrid",),
    ),
    Defect(
        "Pre-tokenizers that use `std::regex` overflow the stack on a long match",
        "csrc/core/model.cpp",
        "regex_overflow",
        ("gpt-4o", "tekken", "deepseek-v3"),
    ),
    Defect(
        "BERT's accent stripping drops the vowels of Hangul and Indic text",
        "src/llama_actors/embeddings/inputs.py",
        "accent_stripping",
        ("bert",),
    ),
    Defect(
        "A cross-encoder's document is not put in BERT's second segment",
        "src/llama_actors/sources/conversion/bert.py",
        "second_segment",
        ("bert", "bert-other-first-segment", "bert-other-second-segment"),
    ),
    Defect(
        "An idle context keeps its OpenMP threads, which slows other streams down",
        "csrc/core/library.cpp",
        "idle_threads",
        ("hybrid",),
    ),
    Defect(
        "Only the eval callback, which is meant for watching, can put another kernel in a node's place",
        "csrc/core/own_kernels.cpp",
        "replaced_kernel",
        ("hybrid",),
    ),
]


def examine(prefix: Prefix, root: Path, python: Path, folder: Path) -> list[Finding]:
    """`python` must have the gguf package, to write the models with."""
    output(python, "-m", "tests.upgrade.probe_models", folder, folder=root)
    return [probe(defect, prefix, folder) for defect in DEFECTS]


def probe(defect: Defect, prefix: Prefix, folder: Path) -> Finding:
    try:
        prefix.compile(_PROBES / f"{defect.probe}.cpp", folder / defect.probe)
    except UpgradeError as error:
        reason = re.search(r"error: .*", str(error))
        return Finding(defect, "unknown", f"the probe did not build: {reason[0] if reason else error}")
    return run(defect, prefix, folder)


def run(defect: Defect, prefix: Prefix, folder: Path) -> Finding:
    """In a process of its own, which a defect is free to end."""
    command = [folder / defect.probe, *(folder / f"{model}.gguf" for model in defect.models)]
    # ggml looks in the current folder for backends that were built to be loaded at run time.
    start = next((module.parent for module in prefix.path.glob("*/libggml-cpu*")), folder)
    try:
        result = subprocess.run(
            command, cwd=start, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Finding(defect, "unknown", f"the probe did not end in {_PROBE_SECONDS} s")
    if said := re.search(r"^(stands|gone|unknown): (.*)", result.stdout, re.MULTILINE):
        return Finding(defect, said[1], said[2])
    return Finding(defect, "unknown", f"the probe ended with status {result.returncode} and no verdict")
