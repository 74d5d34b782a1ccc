"""Runs every Python block in the manual. CONTRIBUTING.md says what a page can count on."""

import ast
import inspect
import re

import pytest

import llama_actors
from tests.docs.pages import PAGES, ROOT, blocks

STAND_INS = {
    r"cross-encoder/\S+": "ranker_source",
    r"sentence-transformers/\S+|\S*embed\S*\.gguf": "embedder_source",
    r"\S+\.gguf|[\w-]+/\S+-(Instruct|GGUF)\S*": "chat_source",
    r"http://127\.0\.0\.1:8000/v1": "server_address",
    r"weather-server": "mcp_command",
}
"""A string that matches a pattern becomes the value of that fixture."""

NEEDS_OTHER_MACHINES = re.compile(r"\bRay\(|\bimport ray\b|\brpc_servers=")
OPTIONS = {
    "open_model": llama_actors.ModelOptions,
    "ModelSpec": llama_actors.ModelOptions,
    "open_embedder": llama_actors.EmbedderOptions,
    "EmbedderSpec": llama_actors.EmbedderOptions,
}

each_page_with_code = pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)


def with_stand_ins(tree, fixture):
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(text := node.value, str):
            names = (name for pattern, name in STAND_INS.items() if re.fullmatch(pattern, text))
            node.value = next((str(fixture(name)) for name in names), text)
    return tree


@each_page_with_code
def test_the_blocks_run_in_order(page, request, portal, model, tmp_path, monkeypatch):
    def finish(result):
        if inspect.iscoroutine(result):
            portal.call(lambda: result)

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    fixture = request.getfixturevalue
    names = {name: getattr(llama_actors, name) for name in llama_actors.__all__}
    names |= {"__name__": "__main__", "model": model}

    for block in blocks(page, "python"):
        if not NEEDS_OTHER_MACHINES.search(block):
            tree = with_stand_ins(ast.parse(block, page), fixture)
            finish(eval(compile(tree, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names))
    for test in [value for name, value in names.items() if name.startswith("test_")]:
        finish(test(*map(fixture, inspect.signature(test).parameters)))

    assert model.stats().restarts == 0


@each_page_with_code
def test_options_are_real_even_in_blocks_that_cannot_run_here(page):
    for block in blocks(page, "python"):
        for node in ast.walk(ast.parse(block, page)):
            if isinstance(node, ast.Call) and (options := OPTIONS.get(ast.unparse(node.func))):
                assert {keyword.arg for keyword in node.keywords} <= {None, *options.__annotations__}


def test_the_tutorial_is_its_example():
    *steps, _its_test = blocks(ROOT / "docs" / "tutorial.md", "python")
    _docstring, *example = ast.parse((ROOT / "examples" / "help_desk.py").read_text()).body
    assert [*map(ast.unparse, ast.parse("".join(steps)).body)] == [*map(ast.unparse, example)]
