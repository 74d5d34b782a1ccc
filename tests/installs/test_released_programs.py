"""What was written for version 0.1.0 runs unchanged against the release wheel. It needs git's history."""

import json
import re
import shutil
import signal

import httpx
import numpy as np
import pytest

from tests.installs.commands import ROOT, install, run, start

pytestmark = [pytest.mark.installs, pytest.mark.timeout(1200)]

RELEASE = "75f2ea9"
PROGRAMS = ["README.md", "CONTRIBUTING.md", "docs", "examples", "tests/docs", "tests/examples", "tests/cli"]
"""The manual and the examples, with the tests that ran them and the command."""
THEIR_NEEDS = ["fastapi", "httpx", "httpx2", "markdown-it-py", "openai", "trio"]
TEST_TOOLS = ["anthropic", "hypothesis", "pytest-asyncio", "pytest-timeout"]
CHAT, EMBEDDER = "HuggingFaceTB/SmolLM2-360M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("environment"), f"{wheel}[server]", *THEIR_NEEDS, *TEST_TOOLS)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The release's programs and no source. The tests' helpers use private names, so they are today's."""
    folder = tmp_path_factory.mktemp("released")
    for name in ("tests", "vendor"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("docs", "examples", "cli"))
    shutil.copy(ROOT / "pyproject.toml", folder)
    run("git", "archive", "--output", folder / "release.tar", RELEASE, *PROGRAMS)
    run("tar", "--extract", "--file", "release.tar", cwd=folder)
    return folder


@pytest.mark.parametrize(
    "tests",
    [
        "tests/examples",
        "tests/docs/test_code.py",
        "tests/cli/test_run.py",
        "tests/cli/test_chat.py",
        "tests/released",
    ],
)
def test_its_programs_pass_their_tests_and_its_files_open(tests, python, released):
    assert re.search(r"^\d+ passed in ", run(python, "-m", "pytest", "-q", tests, cwd=released), re.M)


@pytest.fixture
def shell(python, released, smollm, tmp_path):
    """Starts a line of the manual, and any `more` after it, in a folder with the files that it names."""
    manual = "".join(page.read_text() for page in [released / "README.md", *released.glob("docs/*.md")])
    (tmp_path / CHAT).parent.mkdir()
    (tmp_path / CHAT).symlink_to(smollm)  # A local path wins over a repository, and this model is smaller.
    (tmp_path / "model.gguf").symlink_to(smollm)
    (tmp_path / "mail.txt").write_text("Invoice A-17 from Andes Wool comes to 240 euros.\n")
    (tmp_path / "notes.txt").write_text("Llamas hum.\nA llama is humming.\nTaxes are due in May.\n")
    schema = {"type": "object", "properties": {"total": {"enum": [240]}}, "required": ["total"]}
    (tmp_path / "invoice.json").write_text(json.dumps(schema | {"additionalProperties": False}))
    variables = {"LLAMA_ACTORS_STORE": tmp_path / "sessions.db", "LLAMA_ACTORS_CACHE": tmp_path / "cache"}

    def shell(line, more=""):
        assert line in manual
        return start("bash", "-c", f"exec {python.parent}/{line} {more}", cwd=tmp_path, **variables)

    return shell


def output(process, stdin=""):
    stdout, stderr = process.communicate(stdin)
    assert process.returncode == 0, stderr
    return stdout.strip()


def test_its_run_commands_answer(shell):
    sky = shell(f'llama-actors run {CHAT} "Why is the sky blue?"', "--temperature 0 --max-tokens 12")
    assert "blue" in output(sky)
    spam = shell('llama-actors run model.gguf "Is this spam?" --choice yes --choice no < mail.txt')
    assert output(spam) in ("yes", "no")
    line = 'llama-actors run model.gguf "Give the invoice as JSON:" --json-schema invoice.json < mail.txt'
    assert json.loads(output(shell(line))) == {"total": 240}


def test_its_chat_command_resumes_a_conversation(shell):
    line, more = (
        'llama-actors chat --session trip --system "Answer briefly."',
        "--temperature 0 --max-tokens 24",
    )
    output(shell(line, more), "My name is Alice.\n")
    assert "Alice" in output(shell(line, more), "What is my name?\n")


def test_its_embed_command_writes_vectors(shell, tmp_path):
    output(shell(f"llama-actors embed {EMBEDDER} notes.txt -o notes.npy"))
    hum, humming, taxes = np.load(tmp_path / "notes.npy")
    assert hum @ humming > 0.5 > hum @ taxes


def test_its_serve_command_answers_and_stops(shell):
    server = shell(f"llama-actors serve chat={CHAT} embed={EMBEDDER}", "--port 0")
    with server:
        try:
            address = next(line.split()[-1] for line in server.stderr if line.startswith("Serving"))
            with httpx.Client(base_url=address, timeout=None, trust_env=False) as client:
                messages = [{"role": "user", "content": "What is the capital of France?"}]
                body = {"model": "chat", "messages": messages, "temperature": 0, "max_tokens": 12}
                reply = client.post("/chat/completions", json=body).json()
                vectors = client.post("/embeddings", json={"model": "embed", "input": "Hello"}).json()
        finally:
            server.send_signal(signal.SIGTERM)
            output(server)
    assert "Paris" in reply["choices"][0]["message"]["content"]
    assert len(vectors["data"][0]["embedding"]) == 384


def test_its_doctor_command_finds_the_backends(shell):
    assert {"CPU", "RPC"} <= set(re.findall(r"backend (\w+)", output(shell("llama-actors doctor"))))
