"""Checks rendering and reply formats against real chat templates.

    python benchmarks/templates.py FOLDER...

Each folder holds .jinja files, such as llama.cpp's models/templates or TRL's trl/chat_templates.
Rendering is compared with that of transformers where it can be imported. The exit status is 1 if
any check fails.
"""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from llama_actors.chat.formats.format import Format, choose_format
from llama_actors.chat.template import ChatTemplate
from llama_actors.messages import Message, ToolCall, as_dict
from llama_actors.replies import Reasoning
from tests.formats.families import merged

try:
    from transformers.utils.chat_template_utils import render_jinja_template
except ImportError:
    render_jinja_template = None

PARAMETERS = {
    "city": {"type": "string", "description": "A <place>."},
    "code": {"type": "string", "description": "Its [postal] code."},
    "days": {"type": "integer", "description": "How many."},
    "exact": {"type": "boolean", "description": "Or rounded."},
    "hours": {"type": "array", "items": {"type": "number"}, "description": "Which."},
    "options": {"type": "object", "description": "Anything else."},
}
SCHEMA = {"type": "object", "properties": PARAMETERS, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Rain.", "parameters": SCHEMA}}]
ARGUMENTS = {
    "city": 'Tromsø "</tool_call>" [TOOL_CALLS] <|end|>\n\\ }',
    "code": "9008",
    "days": 3,
    "exact": True,
    "hours": [1, 2.5],
    "options": {"units": ["mm"]},
}
CALL = ToolCall("forecast", arguments=ARGUMENTS, id="call_1")
THOUGHT = "Is 1 < [2]?\nI should look."
QUESTION = Message("user", "Rain in <b>Tromsø</b> [today]?")
ROUND = [
    QUESTION,
    Message("assistant", "I will look.", reasoning=THOUGHT, tool_calls=(CALL, replace(CALL, id="call_2"))),
    Message("tool", "<wet>", tool_call_id="call_1"),
    Message("tool", "[dry]", tool_call_id="call_2"),
]
CHATS = [
    ([QUESTION], None),
    ([Message("system", "Be <brief>."), QUESTION, Message("assistant", "[Yes]"), QUESTION], None),
    ([QUESTION], TOOLS),
    (ROUND, TOOLS),
]
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
MASKS = {"<": "9182736455463728190000060", "[": "9182736455463728190000091"}


class Checks:
    """Each check gives True, False, or None where it does not apply."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.format = choose_format(source)
        self.template = ChatTemplate(source)
        self.chats = [
            self.variables(messages, tools, thinking)
            for messages, tools in CHATS
            for thinking in (None, *self.format.thinking)
            if not tools or self.format.name != "unknown"
        ]

    def variables(self, messages: list[Message], tools: Any, thinking: bool | None) -> dict[str, Any]:
        prepared = self.format.prepare([as_dict(message) for message in messages], tools, thinking)
        return prepared | SPECIAL | {"add_generation_prompt": True}

    def render(self, variables: dict[str, Any]) -> str | None:
        with suppress(ValueError):
            return self.template.render(**variables)
        return None

    def transformers(self) -> bool | None:
        def theirs(messages: Any, **variables: Any) -> str | None:
            with suppress(Exception):
                return render_jinja_template([messages], chat_template=self.source, **variables)[0][0]
            return None

        return render_jinja_template and all(self.render(chat) == theirs(**chat) for chat in self.chats)

    def masking(self) -> bool:
        def through_masks(chat: dict[str, Any]) -> str | None:
            text = self.render(chat | {key: masked(chat[key]) for key in ("messages", "tools")})
            for character, mask in MASKS.items():
                text = text and text.replace(mask, character)
            return text

        return all(through_masks(chat) == self.render(chat) for chat in self.chats)

    def calls(self) -> bool | None:
        """It does not apply to templates for speech or pictures, which show no plain text."""
        if self.format.name == "unknown":
            return None
        if QUESTION.content not in (self.render(self.variables([QUESTION], TOOLS, None)) or ""):
            return None if self.format.name == "generic" else False
        prompt = self.render(self.variables(ROUND, TOOLS, None)) or ""
        parts = self.read_back(Message("assistant", tool_calls=(CALL,)), TOOLS)
        return "<wet>" in prompt and "[dry]" in prompt and parts == [replace(CALL, id="")]

    def reasoning(self) -> bool | None:
        """It applies where the markers are known and the template writes earlier reasoning at all."""
        if not {"</think>", "[/THINK]", "<channel|>", "<|channel|>"} & set(self.format.markers):
            return None
        tools = None if self.format.name in ("unknown", "generic") else TOOLS
        reply = Message(
            "assistant", "" if tools else "Yes.", reasoning=THOUGHT, tool_calls=(CALL,) if tools else ()
        )
        if THOUGHT not in self.written(reply, tools)[1]:
            return None
        return self.read_back(reply, tools)[:1] == [Reasoning(THOUGHT)]

    def written(self, reply: Message, tools: Any) -> tuple[str, str]:
        """The prompt, and what a model would have to add for this reply."""
        thinking = True if True in self.format.thinking else None
        prompt = self.render(self.variables([QUESTION], tools, thinking)) or ""
        whole = self.render(
            self.variables([QUESTION, reply], tools, thinking) | {"add_generation_prompt": False}
        )
        # History may lack the block that the prompt opens or closes, or space it differently.
        before_block = re.sub(r"(<think>\s*)?(</think>\s*)?\Z", "", prompt)
        shared = next(
            (
                text
                for text in (prompt, before_block, before_block.rstrip())
                if (whole or "").startswith(text)
            ),
            None,
        )
        if shared is None:
            header = before_block.rpartition(QUESTION.content)[2].rstrip()
            shared = "".join((whole or "").partition(QUESTION.content + header)[:2])
        return shared, UNSEEN.sub("", (whole or "")[len(shared) :])

    def read_back(self, reply: Message, tools: Any) -> list[Any]:
        prompt, text = self.written(reply, tools)
        splits = [list(text), *([text[:at], text[at:]] for at in range(len(text)))]
        first, *others = (parsed(self.format, prompt, tools, pieces) for pieces in splits)
        return first if all(other == first for other in others) else []


# Control tokens that are no format's markers never reach a parser, nor does one that ends generation.
UNSEEN = re.compile(
    r"<\|(START|END)_RESPONSE\|>|"
    r"(<\|(im_end|eot_id|call|end|end_of_text|endoftext|END_OF_TURN_TOKEN)\|>|<\|tool_response>|</s>|<sep>"
    r"|<end_of_(turn|utterance)>|<\Wend▁of▁sentence\W>|\s)+\Z"
)


def masked(value: Any) -> Any:
    if isinstance(value, dict):
        return {masked(key): masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item) for item in value]
    return value.translate(str.maketrans(MASKS)) if isinstance(value, str) else value


def parsed(format: Format, prompt: str, tools: Any, pieces: list[str]) -> list[Any]:
    parser = format.parser(prompt, tools)
    return merged([part for piece in pieces for part in parser.feed(piece)] + parser.finish())


def main() -> int:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    arguments.add_argument("folders", type=Path, nargs="+")
    paths = [path for folder in arguments.parse_args().folders for path in sorted(folder.glob("*.jinja"))]
    columns: list[Callable[[Checks], bool | None]] = [
        Checks.transformers,
        Checks.masking,
        Checks.calls,
        Checks.reasoning,
    ]
    counts: dict[str, Counter[str]] = {
        name: Counter() for name in ("format", *(check.__name__ for check in columns))
    }
    print(f"{'template':54}", *(f"{name:13}" for name in counts))
    for path in paths:
        try:
            checks = Checks(path.read_text(encoding="utf-8"))
        except ValueError as error:
            print(f"{path.stem:54} {error}")
            counts["format"]["malformed"] += 1
            continue
        row = [
            checks.format.name,
            *({True: "ok", False: "FAILED", None: "-"}[check(checks)] for check in columns),
        ]
        print(f"{path.stem:54}", *(f"{cell:13}" for cell in row))
        for counter, cell in zip(counts.values(), row, strict=True):
            counter[cell] += 1
    print(f"\n{len(paths)} templates")
    for name, counter in counts.items():
        print(f"{name}:", ", ".join(f"{count} {cell}" for cell, count in counter.most_common()))
    return any("FAILED" in counter for counter in counts.values())


if __name__ == "__main__":
    sys.exit(main())
