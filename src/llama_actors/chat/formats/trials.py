"""Learns what a chat template supports by rendering small conversations, and how to adapt messages to it."""

import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeAlias

from llama_actors.chat.formats import history
from llama_actors.chat.formats.history import Instructions, Messages
from llama_actors.chat.template import ChatTemplate

Rewrite: TypeAlias = Callable[[Messages], Messages]

QUESTION, ANSWER, THOUGHT = "Trialquestion", "Trialanswer", "Trialthought"
NAMES = ("trial_tool", "other_trial_tool")
IDS = ("trialidaa", "trialidbb")
KEYS = ("trial_key_z", "trial_key_a")
"""Out of order, to show whether a template sorts them."""
THINKING = {"enable_thinking": True, "thinking": True}
"""The variables that templates use as a switch."""

_RESULTS = ("Trialresult", "Otherresult")
_UNQUOTED_THOUGHT = re.compile(f"{THOUGHT}(?!['\"])")
"""A template that is given a list of parts may only print the list."""
_LATER_QUESTION = {"role": "user", "content": "Laterquestion"}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A parameter."} for key in KEYS},
    "required": [KEYS[0]],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in NAMES
]
ASKED = {"role": "user", "content": QUESTION}
ANSWERED = {"role": "assistant", "content": ANSWER}


def calling(*arguments: dict[str, Any], **fields: Any) -> dict[str, Any]:
    """An assistant's message with a call for each set of arguments."""
    calls = [
        {"id": identifier, "type": "function", "function": {"name": name, "arguments": values}}
        for identifier, name, values in zip(IDS, NAMES, arguments, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls} | fields


def _round(calls: int = 1, **fields: Any) -> Messages:
    results = [{"role": "tool", "content": result} for result in _RESULTS[:calls]]
    return history.linked([ASKED, calling(*[{KEYS[0]: "Trialvalue"}] * calls, **fields), *results])


@dataclass(frozen=True)
class Adapted:
    """A template, with the rewrites that it has been found to need."""

    template: ChatTemplate
    rewrites: tuple[Rewrite, ...] = ()
    no_tools: list[Any] | None = None
    """What `tools` is when there are none. Some templates loop over it regardless."""

    def variables(self, messages: Messages, tools: list[dict[str, Any]] | None) -> dict[str, Any]:
        for rewrite in self.rewrites:
            messages = rewrite(messages)
        return {"messages": messages, "tools": tools or self.no_tools}

    def render(self, messages: Messages, tools: list[dict[str, Any]] | None = None, **variables: Any) -> str:
        """Empty if the template fails. A real request will meet that error, and report it."""
        usual = {"add_generation_prompt": True, "bos_token": "", "eos_token": ""}
        try:
            return self.template.render(**usual | deepcopy(self.variables(messages, tools)) | variables)
        except ValueError:
            return ""

    def shows(self, messages: Messages, tools: list[dict[str, Any]] | None = None) -> bool:
        """Whether the text of every message reaches the prompt."""
        prompt = self.render(messages, tools)
        return all(message["content"] in prompt for message in messages)

    def adding(self, rewrite: Rewrite) -> Self:
        """It goes first, since those that were learned earlier are closer to the template's own shapes."""
        return replace(self, rewrites=(rewrite, *self.rewrites))

    def needing(self, passes: Callable[[Self], object], *rewrites: Rewrite) -> Self:
        """Add the first rewrite that makes a trial pass, unless it passes already."""
        return next(filter(passes, [self, *map(self.adding, rewrites)]), self)


def adapt_to_chat(template: ChatTemplate) -> Adapted:
    adapted = Adapted(template)
    if not adapted.render([ASKED]) and (with_list := replace(adapted, no_tools=[])).render([ASKED]):
        adapted = with_list
    chat = [ASKED, ANSWERED, _LATER_QUESTION]
    for role, messages in [
        ("user", [ASKED]),
        ("assistant", chat),
        ("system", [_instruction("system"), ASKED]),
    ]:
        shows = partial(Adapted.shows, messages=messages)
        adapted = adapted.needing(shows, partial(history.content_as_parts, role))
    adapted = adapted.needing(lambda each: each.shows(chat), history.with_reasoning_field)

    def shows_reasoning(each: Adapted) -> bool:
        replies = ([ASKED, ANSWERED | {"reasoning_content": THOUGHT}], _round(reasoning_content=THOUGHT))
        return any(
            _UNQUOTED_THOUGHT.search(each.render(messages, TOOLS, add_generation_prompt=False, **THINKING))
            for messages in replies
        )

    other_keys = (partial(history.reasoning_under, key) for key in ("thinking", "reasoning"))
    return adapted.needing(shows_reasoning, *other_keys, history.reasoning_in_content)


def adapt_to_calls(adapted: Adapted) -> Adapted | None:
    """For a template that writes calls. None if their results would not reach the prompt."""

    def shows_calls(each: Adapted, text: str = "") -> bool:
        after_question = each.render(_round(2, content=text), TOOLS).partition(QUESTION)[2]
        return after_question.count("Trialvalue") == 2 and each.shows(_round(2), TOOLS)

    def keeps_order(each: Adapted) -> bool:
        prompt = each.render(_round(content=ANSWER, reasoning_content=THOUGHT), TOOLS, **THINKING)
        return ANSWER in prompt.rpartition(_RESULTS[0])[0]

    long_id = [ASKED, *({**message, **_with_long_id(message)} for message in _round()[1:])]
    adapted = adapted.needing(
        lambda each: each.shows(_round(), TOOLS), partial(history.content_as_parts, "tool")
    )
    adapted = adapted.needing(lambda each: each.shows(long_id, TOOLS), history.with_short_ids)
    adapted = adapted.needing(shows_calls, history.one_call_each)
    adapted = adapted.needing(keeps_order, history.preambles_as_reasoning)
    adapted = adapted.needing(partial(shows_calls, text=ANSWER), history.preambles_as_reasoning)
    return adapted if shows_calls(adapted) else None


def shows_tools(adapted: Adapted) -> bool:
    prompt = adapted.render([ASKED], TOOLS)
    return all(word in prompt for word in (*NAMES, *KEYS))


def place_of_instructions(adapted: Adapted, role: str, tools: list[dict[str, Any]] | None) -> Instructions:
    """Where messages of this role reach the prompt. With tools, a template may take other paths."""
    first, second, third, last = (_instruction(role, letter) for letter in "abcd")
    chats = [[ASKED], [ASKED, ANSWERED, _LATER_QUESTION], *([_round()] if tools else [])]
    if not all(adapted.shows([first, *chat], tools) for chat in chats):
        return "nowhere"
    scattered = [[first, second, ASKED, ANSWERED, third, _LATER_QUESTION], *([*chat, last] for chat in chats)]
    still_opens_reply = adapted.render([ASKED, last], tools).endswith(adapted.render([ASKED], tools)[-4:])
    return (
        "anywhere" if still_opens_reply and all(adapted.shows(chat, tools) for chat in scattered) else "first"
    )


def tells_developer_apart(adapted: Adapted, source: str) -> bool:
    """A template that writes out any role would show this one too, but its model has never seen it."""
    system, developer = (adapted.render([_instruction(role), ASKED]) for role in ("system", "developer"))
    return (
        bool(re.search("['\"]developer['\"]", source))
        and system != developer
        and all(place_of_instructions(adapted, "developer", tools) == "anywhere" for tools in (None, TOOLS))
    )


def _instruction(role: str, letter: str = "a") -> dict[str, Any]:
    return {"role": role, "content": f"Trialinstruction{letter}"}


def _with_long_id(message: dict[str, Any]) -> dict[str, Any]:
    identifier = "call_of_any_length"
    if "tool_calls" in message:
        return {"tool_calls": [call | {"id": identifier} for call in message["tool_calls"]]}
    return {"tool_call_id": identifier}
