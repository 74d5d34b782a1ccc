import re
import shutil

import pytest

from tests.upgrade.stand_ins import ROOT, write_prefix, write_project
from tools.upgrade import changes, snapshot
from tools.upgrade.prefix import Prefix, pinned_prefix
from tools.upgrade.uses import Uses


@pytest.fixture(scope="module")
def uses(tmp_path_factory):
    return Uses(write_project(tmp_path_factory.mktemp("project")))


@pytest.fixture(scope="module")
def original(tmp_path_factory, uses):
    return snapshot.take(Prefix(write_prefix(tmp_path_factory.mktemp("prefix"), library=True)), uses)


def brief(differences):
    return {
        change.name: (change.what, sorted(site.line for site in change.sites), change.silent)
        for change in differences
    }


def test_it_holds_what_the_source_uses_and_the_versions_of_formats(original):
    assert original.declarations == {
        "enum llama_mode": {"LLAMA_MODE_NONE": "-1", "LLAMA_MODE_FAST": "0", "LLAMA_MODE_SLOW": "8"},
        "function ggml_rpc_connect": "void ggml_rpc_connect(const char * endpoint)",
        "function llama_feed": "void llama_feed(struct llama_row row)",
        "function llama_load_default_params": "struct llama_load_params llama_load_default_params(void)",
        "function llama_penalize": "void llama_penalize(llama_count vocabulary, llama_count window)",
        "macro LLAMA_LIMIT": "512",
        "macro LLAMA_STATE_SEQ_VERSION": "4",
        "macro RPC_PROTO_MAJOR_VERSION": "10",
        "struct llama_limits": {"least": "int least", "shares": "float shares[2]"},
        "struct llama_load_params": {
            "mode": "enum llama_mode mode",
            "scale": "float scale",
            "watch": "bool (*watch)(struct llama_tensor * tensor, void * data)",
            "limits": "struct llama_limits limits",
            "verify": "bool verify",
        },
        "struct llama_row": {
            "data": "float * data",
            "whole": "union { int whole }",
            "part": "union { float part }",
        },
        "typedef llama_count": "int llama_count",
    }


def test_default_values_come_from_the_library(original):
    expected = {
        "mode": "LLAMA_MODE_FAST",
        "scale": "0.5",
        "watch": "null",
        "limits": "1 2 3",
        "verify": "false",
    }
    assert original.defaults == {"struct llama_load_params": expected}


def test_layout_comments_and_what_we_do_not_use_change_nothing(tmp_path, uses, original):
    edits = [("float scale;", "float\n\tscale ; /* new */"), ("llama_unused(int", "llama_unused(long")]
    new = snapshot.from_headers(Prefix(write_prefix(tmp_path, *edits, ("int rank", "long rank"))), uses)
    assert changes.compare(original, new, uses) == []


def test_changes_that_would_compile_are_flagged_with_their_call_sites(tmp_path, uses, original):
    edits = [
        ("llama_count vocabulary,", "llama_count window,"),
        ("llama_count window);", "llama_count vocabulary);"),
        ("bool verify;", "bool verify; bool load_head;"),
        (".scale = 0.5f", ".scale = 2"),
        ("{2, 3}", "{2, 4}"),
        ("LLAMA_LIMIT 512", "LLAMA_LIMIT 256"),
        ("LLAMA_MODE_FAST, LLAMA_MODE_SLOW", "LLAMA_MODE_NEW, LLAMA_MODE_FAST, LLAMA_MODE_SLOW"),
        (
            "float * data; union { int whole; float part; };",
            "union { int whole; float part; }; float * data;",
        ),
        ("typedef int", "typedef long"),
        (
            "LLAMA_API void llama_feed(struct llama_row row)",
            'DEPRECATED(void llama_feed(struct llama_row row), ";")',
        ),
        ("void ggml_rpc_connect(", "void ggml_rpc_dial("),
        ("SEQ_VERSION 4", "SEQ_VERSION 5"),
        ("MAJOR_VERSION 10", "MAJOR_VERSION 11"),
    ]
    new = snapshot.take(Prefix(write_prefix(tmp_path, *edits, library=True)), uses)
    rpc = "the RPC protocol changed, so workers and clients must move together"
    assert brief(changes.compare(original, new, uses)) == {
        "llama_penalize": ("signature changed: parameters reordered", [7], True),
        "llama_load_params.load_head": ("field added, and we never name it", [5], True),
        "llama_load_params.scale": ("default changed, and we never name it", [5], True),
        "llama_load_params.limits": ("default changed, and we never name it", [5], True),
        "LLAMA_LIMIT": ("macro changed", [7], True),
        "LLAMA_MODE_NEW": ("constant added", [6], True),
        "LLAMA_MODE_FAST": ("value changed", [6], True),
        "llama_row": ("fields reordered", [8], True),
        "llama_count": ("typedef changed", [7], True),
        "llama_feed": ("deprecated", [8], True),
        "ggml_rpc_connect": ("function removed", [9], True),
        "LLAMA_STATE_SEQ_VERSION": ("the format of saved state changed", [], True),
        "RPC_PROTO_MAJOR_VERSION": (rpc, [], True),
    }


def test_a_new_parameter_with_a_default_would_compile(tmp_path, uses, original):
    edit = ("llama_count window);", "llama_count window, bool strict = false);")
    new = snapshot.from_headers(Prefix(write_prefix(tmp_path, edit)), uses)
    expected = {"llama_penalize": ("signature changed: gained strict", [7], True)}
    assert brief(changes.compare(original, new, uses)) == expected


def test_changes_that_stop_the_build_are_told_apart(tmp_path, uses, original):
    edits = [
        ("llama_count vocabulary,", ""),
        ("enum llama_mode mode;", ""),
        ("LLAMA_API void llama_feed(struct llama_row row);", ""),
    ]
    new = snapshot.from_headers(Prefix(write_prefix(tmp_path, *edits)), uses, also=original.declarations)
    assert brief(changes.compare(original, new, uses)) == {
        "llama_penalize": ("signature changed: lost vocabulary", [7], False),
        "llama_load_params.mode": ("field removed", [6], False),
        "llama_feed": ("function removed", [8], False),
    }


def test_the_two_changes_that_broke_other_bindings_show_in_the_real_headers(tmp_path):
    shutil.copytree(pinned_prefix(ROOT).include, tmp_path / "include")
    header = tmp_path / "include/llama.h"
    swapped = re.sub(
        r"(?s)(_init_penalties\(.*?)(n_vocab)(.*?)(penalty_last_n)", r"\1\4\3\2", header.read_text()
    )
    header.write_text(swapped.replace("bool load_mtp;", ""))
    uses, recorded = Uses(ROOT), snapshot.load(ROOT / snapshot.FILE)
    new = snapshot.from_headers(Prefix(tmp_path), uses)
    found = {change.name: change for change in changes.compare(recorded, new, uses)}
    for name, what, text in [
        ("llama_sampler_init_penalties", "signature changed: parameters reordered", "_init_penalties("),
        ("llama_model_params.load_mtp", "field removed", ".load_mtp"),
    ]:
        assert found[name].what == what
        assert found[name].sites
        assert all(
            text in (ROOT / file).read_text().split("\n")[line - 1] for file, line in found[name].sites
        )
