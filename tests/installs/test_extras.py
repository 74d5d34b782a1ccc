"""The release wheel with no extra, and with each extra alone, in a new environment each."""

import json
import tomllib

import pytest

from tests.installs.commands import HERE, ROOT, attempt, generate, install, run, use
from tests.support.postgres import free_port, running_server

pytestmark = [pytest.mark.installs, pytest.mark.timeout(1200)]

IMPORT_ALL = """
import importlib, json, pathlib, llama_actors
package, failed = pathlib.Path(llama_actors.__file__).parent, set()
for path in package.rglob("*.py"):
    parts = path.relative_to(package).with_suffix("").parts
    try:
        if parts[-1] != "__main__":
            importlib.import_module(".".join(["llama_actors", *parts]).removesuffix(".__init__"))
    except ImportError:
        failed.add("server" if parts[0] == "server" else parts[-1])
print(json.dumps(sorted(failed)))
"""


@pytest.fixture(scope="module")
def bare(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("bare"), wheel)


@pytest.fixture
def only(wheel, tmp_path):
    return lambda extra: install(tmp_path, f"{wheel}[{extra}]")


def test_every_extra_has_a_test():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {name.split("_")[2] for name in globals() if name.startswith("test_with_")} == extras.keys()


def test_no_extra_is_needed_to_generate(bare, dense, expected_text):
    assert generate(bare, model=dense)["text"] == expected_text


def test_no_extra_is_needed_to_download_convert_and_constrain(bare, tmp_path):
    question = ["HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?", "--temperature", "0"]
    command = [bare.with_name("llama-actors"), "run", *question, "--choice", "Oslo", "--choice", "Paris"]
    assert run(*command, cwd=tmp_path, LLAMA_ACTORS_CACHE=tmp_path).strip() == "Paris"


def test_no_extra_is_needed_to_import_any_other_module(bare):
    failed = json.loads(run(bare, "-c", IMPORT_ALL, cwd=bare.parent))
    # Some versions of typer bring pydantic.
    assert set(failed) - {"pydantic_schemas"} == {"mcp", "metrics", "postgres", "server"}


@pytest.mark.parametrize("extra", ["mcp", "metrics", "postgres", "ray", "server", "vision"])
def test_a_feature_names_the_extra_that_it_lacks(extra, bare, dense, image_question):
    """Nothing asks for `otel`. An application that has no OpenTelemetry gets no spans."""
    url = f"postgresql://app@127.0.0.1:{free_port()}/chats"
    arguments = {"postgres": [url], "ray": [dense], "vision": image_question}.get(extra, [])
    result = attempt(bare, HERE / "extras.py", extra, *arguments, cwd=bare.parent)
    assert result.returncode == 1
    error = result.stderr.splitlines()[-1]
    assert f"{extra} extra" in error or f"extra `{extra}`" in error


def test_the_serve_command_names_the_extra_that_it_lacks(bare, dense):
    result = attempt(bare.with_name("llama-actors"), "serve", dense, cwd=bare.parent)
    [error] = result.stderr.splitlines()
    assert (result.returncode, "server extra" in error) == (1, True)


def test_with_mcp_a_model_calls_a_servers_tool(only):
    assert use("mcp", only("mcp")) == "rain in Oslo"


def test_with_metrics_a_registry_counts_tokens(only):
    assert use("metrics", only("metrics")) == 3


def test_with_otel_a_request_is_a_span(only):
    assert use("otel", only("otel")) == ["chat", 3]


def test_with_postgres_a_session_outlives_its_model(only):
    python = only("postgres")
    with running_server() as server:
        assert use("postgres", python, server.new_database()) == ["Rain?", "Yes."]


def test_with_ray_the_link_finds_it(only):
    """No more than that, since Ray looks up outside addresses by itself. `make test-ray` runs it."""
    python = only("ray")
    program = "from llama_actors.hosting.ray import import_ray; print(import_ray().__file__)"
    assert run(python, "-c", program, cwd=python.parent).startswith(str(python.parents[1]))


def test_with_server_a_chat_is_answered_and_counted(only):
    assert use("server", only("server")) == ["Yes.", True]


def test_with_vision_the_answer_follows_the_image(only, image_question, expected_answers):
    assert use("vision", only("vision"), *image_question) == expected_answers
