"""The example service on a script. Each worker spells its reply in the letter that it is given."""

import os
import runpy
from pathlib import Path

from llama_actors import ToolCall
from llama_actors.testing import Script


def reply(prompt):
    last = prompt.messages[-1]
    if "Refund" in last.content:
        return ToolCall("refund", arguments={"order": 7})
    return last.content if last.role == "tool" else os.environ["LETTER"] * 200


script = Script(reply, tokens_per_second=float(os.environ["PACE"]))
os.environ["MODEL"] = str(script)
app = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "chat_fleet.py"))["app"]
