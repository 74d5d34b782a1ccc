"""Chooses a format by trying the template out.

Many templates share markers and differ in what they put between them. So a format is chosen only
if it reads back a call that the template wrote.
"""

import re
from dataclasses import replace
from typing import Any

from llama_actors.chat.formats.channels import Channels
from llama_actors.chat.formats.format import Format
from llama_actors.chat.formats.gemma_calls import Gemma4
from llama_actors.chat.formats.json_calls import Generic, Hermes, Llama3, Mistral, MistralList
from llama_actors.chat.formats.layout import Blocks, Thoughts
from llama_actors.chat.formats.xml_calls import QwenXml
from llama_actors.chat.template import ChatTemplate
from llama_actors.messages import Message, ToolCall, as_dict

_THOUGHTS = (
    Thoughts("<think>", "</think>"),
    Thoughts("[THINK]", "[/THINK]", in_content=True),
    Thoughts("<|channel>", "<channel|>", label="thought"),
)
# Each with a text that its templates have.
_CALLS = (
    ("<tool_call>", Hermes()),
    ("<tool_call>", QwenXml()),
    ("[TOOL_CALLS]", Mistral()),
    ("[TOOL_CALLS]", MistralList()),
    ("<|tool_call>", Gemma4()),
    ("<|start_header_id|>ipython", Llama3()),
)
_SWITCHES = ("enable_thinking", "thinking")
_ANY_THINKING_MARKER = re.compile(r"<[\w|:]*think", re.IGNORECASE)

_QUESTION = as_dict(Message("user", "A trial question?"))
_CALL = ToolCall("trial_tool", arguments={"count": 2, "text": 'a "b"\nc', "words": ["d"]}, id="trial0000")
_ROUND = [
    _QUESTION,
    as_dict(Message("assistant", tool_calls=(_CALL,))),
    as_dict(Message("tool", "A trial result.", tool_call_id=_CALL.id)),
]
_PARAMETERS = {
    "count": {"type": "integer", "description": "A count."},
    "text": {"type": "string", "description": "A text."},
    "words": {"type": "array", "items": {"type": "string"}, "description": "Some words."},
}
_TOOL = {
    "type": "function",
    "function": {
        "name": _CALL.name,
        "description": "A tool.",
        "parameters": {"type": "object", "properties": _PARAMETERS, "required": list(_PARAMETERS)},
    },
}


def choose_format(source: str | None) -> Format:
    """Compiles and renders the template, so it belongs in a worker thread. A broken one raises nothing."""
    if source is None:
        return Format(name=Generic.name, layout=Blocks(calls=Generic()))
    trial = _Trial(source)
    has_channels = all(marker in source for marker in ("<|start|>", "<|channel|>", "<|message|>"))
    thoughts = next((thoughts for thoughts in _THOUGHTS if thoughts.end in source), None)
    says_thinking = "thinking" in source and "reasoning_content" not in source
    instruction = as_dict(Message("system", "A trial instruction."))
    unknown = Format(
        name="unknown",
        layout=Channels() if has_channels else Blocks(thoughts),
        thinking=trial.switch() or ({True: {}} if has_channels else _fixed_thinking(source, thoughts, trial)),
        reasoning_key="thinking" if says_thinking else "reasoning_content",
        has_system=instruction["content"] in trial.render(messages=[instruction, _QUESTION]),
    )
    if has_channels:
        candidates = [(Channels.opener, replace(unknown, name=Channels.name))]
    elif trial.ignores_tools():
        return replace(unknown, name=Generic.name, layout=Blocks(thoughts, Generic()))
    else:
        candidates = [
            (calls.opener, replace(unknown, name=calls.name, layout=Blocks(thoughts, calls)))
            for hint, calls in _CALLS
            if hint in source
        ]
    return next((format for opener, format in candidates if trial.reads_back(format, opener)), unknown)


class _Trial:
    def __init__(self, source: str) -> None:
        self._source = source
        try:
            self._template: ChatTemplate | None = ChatTemplate(source)
        except ValueError:
            self._template = None

    def render(self, **variables: Any) -> str:
        """Empty if the template fails. A real request will meet that error, and report it."""
        usual = {"messages": [_QUESTION], "add_generation_prompt": True, "bos_token": "", "eos_token": ""}
        try:
            return self._template.render(**usual | variables) if self._template else ""
        except ValueError:
            return ""

    def switch(self) -> dict[bool, dict[str, bool]] | None:
        for name in _SWITCHES:
            if name in self._source and self.render(**{name: True}) != self.render(**{name: False}):
                return {True: {name: True}, False: {name: False}}
        return None

    def ignores_tools(self) -> bool:
        prompt = self.render(tools=[_TOOL])
        return _CALL.name not in prompt if prompt else "tools" not in self._source

    def reads_back(self, format: Format, opener: str) -> bool:
        # Instructions before the question show the markers too.
        turns = self.render(**format.prepare(_ROUND, [_TOOL], None)).rpartition(_QUESTION["content"])[2]
        parser = format.parser("", [_TOOL])
        parts = parser.feed("".join(turns.partition(opener)[1:])) + parser.finish()
        return bool(parts) and isinstance(parts[0], ToolCall) and replace(parts[0], id=_CALL.id) == _CALL


def _fixed_thinking(source: str, thoughts: Thoughts | None, trial: _Trial) -> dict[bool, dict[str, bool]]:
    """Without a switch, only what the model does anyway can be asked for, and only if that is known."""
    if thoughts is None:
        return {} if _ANY_THINKING_MARKER.search(source) else {False: {}}
    if thoughts.state(trial.render()) == "closed":
        return {False: {}}
    return {True: {}} if thoughts.start in source else {}
