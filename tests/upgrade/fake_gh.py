"""Answers as GitHub's `gh` would, from the file that FAKE_GH names, and notes there what it is to change."""

import json
import os
import sys
from pathlib import Path

file = Path(os.environ["FAKE_GH"])
state = json.loads(file.read_text())


def after(flag):
    return sys.argv[sys.argv.index(flag) + 1]


match sys.argv[1:]:
    case ["pr", "list", *_]:
        chosen = [request for request in state["requests"] if request["state"] == after("--state")]
        print(json.dumps([{field: each[field] for field in after("--json").split(",")} for each in chosen]))
    case ["api", "--paginate", route, "--jq", _]:
        number, listing = route.split("/")[-2:]
        [request] = [request for request in state["requests"] if request["number"] == int(number)]
        print(*request[listing], sep="\n")
    case ["pr", "create" | "edit" | "close", *_] | ["workflow", "run", *_]:
        state["changes"].append({"arguments": sys.argv[1:], "input": sys.stdin.read()})
        file.write_text(json.dumps(state))
    case _:
        sys.exit(f"unknown command {sys.argv[1:]}")
