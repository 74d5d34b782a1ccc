"""Compares our rendering of real chat templates with that of transformers, and lists what we learn of each.

    python -m benchmarks.templates FOLDER...

Each folder holds .jinja files, such as llama.cpp's models/templates. It needs transformers, without torch.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from llama_actors.chat.formats.format import Format, choose_format
from llama_actors.messages import Message, as_dict
from tests.formats.test_upstream import QUESTION, ROUND, TOOLS

CHATS = [
    ([QUESTION], None),
    ([Message("system", "Be <brief>."), QUESTION, Message("assistant", "[Yes]"), QUESTION], None),
    ([QUESTION], TOOLS),
    ([QUESTION, *ROUND], TOOLS),
]
FIXED = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True}


def compared(source: str, format: Format) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    def theirs(messages: Any, **variables: Any) -> str:
        return render_jinja_template([messages], chat_template=source, **variables)[0][0]

    outcomes = set()
    for messages, tools in CHATS:
        variables = format.prepare(list(map(as_dict, messages)), tools, None) | FIXED
        ours, reference = (attempt(render, variables) for render in (format.adapted.template.render, theirs))
        outcomes.add(
            "the same" if ours == reference else "only ours renders" if reference is None else "differs"
        )
    return min(outcomes)


def attempt(render: Callable[..., str], variables: dict[str, Any]) -> str | None:
    with suppress(Exception):
        return render(**deepcopy(variables))
    return None


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    arguments.add_argument("folders", type=Path, nargs="+")
    counts = Counter[str]()
    for path in (
        path for folder in arguments.parse_args().folders for path in sorted(folder.glob("*.jinja"))
    ):
        source = path.read_text(encoding="utf-8")
        format = choose_format(source)
        row = [format.tools, compared(source, format)]
        counts.update(row)
        print(f"{path.stem:54}", *(f"{cell:10}" for cell in row))
    print(", ".join(f"{cell}: {count}" for cell, count in counts.most_common()))


if __name__ == "__main__":
    main()
