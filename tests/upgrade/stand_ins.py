"""A made-up llama.cpp of a few lines, and a made-up project that uses it."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

HEADER = """
#pragma once
#define LLAMA_API __attribute__((visibility("default")))
#define DEPRECATED(function, hint) function __attribute__((deprecated(hint)))
#define LLAMA_STATE_SEQ_VERSION 4
#define LLAMA_LIMIT 512
#ifdef __cplusplus
extern "C" {
#endif
typedef int llama_count;
enum llama_mode { LLAMA_MODE_NONE = -1, LLAMA_MODE_FAST, LLAMA_MODE_SLOW = 1 << 3, };
struct llama_tensor { int rank; };
struct llama_row { float * data; union { int whole; float part; }; };
struct llama_limits { int least; float shares[2]; };
typedef struct llama_load_params {
    enum llama_mode mode;  // A comment; with punctuation }
    float scale;
    bool (*watch)(struct llama_tensor * tensor, void * data);
    struct llama_limits limits;
    bool verify;
} llama_load_params;
LLAMA_API struct llama_load_params llama_load_default_params(void);
LLAMA_API void llama_penalize(llama_count vocabulary,
                              llama_count window);
LLAMA_API void llama_feed(struct llama_row row);
LLAMA_API enum llama_mode llama_mode(void);
static inline int llama_twice(int number) { return 2 * number; }
static const int LLAMA_TENSOR_SIZE = sizeof(struct llama_tensor);
LLAMA_API void llama_unused(int number);
#ifdef __cplusplus
}
#endif
"""
RPC_HEADER = """
#define RPC_PROTO_MAJOR_VERSION 10
void ggml_rpc_connect(const char * endpoint);
"""
LIBRARY = """
#include <llama.h>
llama_load_params llama_load_default_params() {
    return {.mode = LLAMA_MODE_FAST, .scale = 0.5f, .limits = {1, {2, 3}}};
}
"""
SOURCE = """#include <llama.h>
// llama_unused is only in a comment,
const char* text = "and llama_unused in a sentence // of ours";
void load() {
    llama_load_params parameters = llama_load_default_params();
    parameters.mode = LLAMA_MODE_FAST;
    llama_penalize(LLAMA_LIMIT, sizeof(int));
    llama_feed({nullptr});
    look_up("ggml_rpc_connect");
}
"""


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def write_program(path, text):
    write(path.parent, {path.name: text})
    path.chmod(0o755)


def write_prefix(folder, *replacements, library=False):
    """Each replacement is a pair of texts, and is made in whichever file has the first."""
    files = {
        "include/llama.h": HEADER,
        "include/ggml-rpc.h": RPC_HEADER,
        "library.cpp": LIBRARY,
        "lib/cmake/llama/llama-config.cmake": "set(LLAMA_VERSION 1.0.0)\nset(LLAMA_BUILD_COMMIT abc123)\n",
    }
    for old, new in replacements:
        [name] = [name for name, text in files.items() if old in text]
        files[name] = files[name].replace(old, new)
    write(folder, files)
    if library:
        target = folder / "lib" / f"libllama.{'dylib' if sys.platform == 'darwin' else 'so'}"
        command = ["c++", "-std=c++20", "-shared", "-fPIC", "-Iinclude", "library.cpp", "-o", target]
        subprocess.run(command, cwd=folder, check=True)
    return folder


def git(root, *arguments):
    command = ["git", "-c", "user.name=Someone", "-c", "user.email=someone@example.com", *arguments]
    return subprocess.run(command, cwd=root, check=True, capture_output=True, text=True).stdout.strip()


def write_project(root, files=None):
    own = {
        ".gitignore": "/build/\n/.venv/\n",
        "csrc/load.cpp": SOURCE,
        "pyproject.toml": '# requires = ["llama-cpp-python==1.9.0"]\n',
        "vendor/llama.cpp/pin": "1.9.0\n",
    }
    write(root, own | (files or {}))
    git(root, "init", "--initial-branch=main")
    return root
