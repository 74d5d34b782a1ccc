"""Every chat template that the pinned llama.cpp ships."""

import os
import re
from functools import cache, cached_property

import msgspec
import pytest

from llama_actors.chat.formats.format import choose_format
from llama_actors.messages import Message, ToolCall, as_dict
from llama_actors.replies import Reasoning, Text
from tests.formats.families import QUESTION, merged, strict, tool
from tests.formats.vocabulary import TRIP, Trip, Vocabulary
from tools import upstream

FOLDER = upstream.source() / "models" / "templates"
# Those for speech take only a script, and TranslateGemma only one text with its languages.
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not re.search("-tts|translate", path.stem))
UNREAD = {
    "MiniMax-M3": "it nests values in XML",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "it drops calls",
}
"""These write calls in some cases, and get the generic format."""
# What ends generation in these models' own vocabularies. Our code is not told, so it must do without.
END_TOKEN = re.compile(
    r"<\|(im_end|eot_id|eom_id|eot|call|calls|return|end_of_text|end_of_msg|role_end|\w+_OF_TURN_TOKEN)\|>"
    r"|<\|(ifm\|im_end|content_model_end_sampling)\|>|<\|tool_response>|<turn\|>|<sep>|<seed:eos>|\[e~\["
    r"|</s>|</assistant>|<SPECIAL_12>|<end_of_(turn|sentence)>|<.end▁of▁sentence.>|<.hy_eos:\w+.>"
    r"|(<\|(end|message_sep)\|>\s*)+(</s>)?\Z|<\|message_sep\|>\s*assistant"
)

TOOLS = [
    tool(
        "forecast",
        ("city",),
        city={"type": "string", "description": "A <place>."},
        code={"type": "string", "description": "Its [postal] code."},
        days={"type": "integer", "description": "How many."},
        exact={"type": "boolean", "description": "Or rounded."},
        hours={"type": "array", "items": {"type": "number"}, "description": "Which."},
        options={"type": "object", "description": "Anything else."},
    ),
    tool("user_time"),
]
for each in TOOLS:
    each["function"]["description"] = "Ask."
ARGUMENTS = {
    "city": ' Tromsø "N" <b> [x]\n& }',
    "code": "9008",
    "days": 3,
    "exact": True,
    "hours": [1, 2.5],
    "options": {"units": ["mm"]},
}
FORECAST, TIME = ToolCall("forecast", arguments=ARGUMENTS), ToolCall("user_time")
OSLO = ToolCall("forecast", arguments={"city": "Oslo", "days": 3})
THOUGHT = "Is 1 < [2]?\nI should look."
ROUND = [
    Message("assistant", "I will look.", reasoning=THOUGHT, tool_calls=(OSLO, TIME)),
    Message("tool", "Wet."),
    Message("tool", "Noon."),
]

every_template = pytest.mark.parametrize("model", NAMES, indirect=True)


class Model:
    def __init__(self, name):
        self.name = name
        self.format = choose_format((FOLDER / f"{name}.jinja").read_text(encoding="utf-8"))
        self.thinking = True if True in self.format.thinking else None

    def render(self, messages, tools=TOOLS, *, opens_reply=True, change=lambda value: value):
        prepared = self.format.prepare(list(map(as_dict, messages)), tools, self.thinking)
        fixed = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": opens_reply}
        fixed |= {"reasoning_effort": "high"} if "Hy3" in self.name else {}
        return self.format.adapted.template.render(**change(prepared), **fixed)

    @cached_property
    def prompt(self):
        return self.render([QUESTION])

    def position(self, prompt=None):
        return self.format.layout.position(self.prompt)

    def written(self, text="", reasoning="", calls=()):
        """What the model adds to the prompt for this reply."""
        reply = Message("assistant", text, reasoning=reasoning, tool_calls=calls)
        prompt, whole = (
            rendered.rpartition(QUESTION.content)[2]
            for rendered in (self.prompt, self.render([QUESTION, reply], opens_reply=False))
        )
        shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071 (these are not paths)
        if shared != prompt:  # History lacks a block that the prompt opens, or has one that it does not.
            shared = re.sub(r"<[^<>]*\Z", "", shared)
        written = END_TOKEN.split(whole.removeprefix(shared).removeprefix("<|CHATBOT_TOKEN|>"))[0]
        _, end = self.format.layout.reasoning or ("", "")
        if self.position() == "reasoning" and end not in written:
            return end + written
        return written.removeprefix(end) if self.position() == "after reasoning" else written

    def parsed(self, *pieces, tools=TOOLS, answer=False):
        parser = self.format.parser(self.position(), tools, answer)
        return merged([part for piece in pieces for part in parser.feed(piece)] + parser.finish())

    def parsed_at_every_split(self, reply, **options):
        whole = self.parsed(reply, **options)
        assert self.parsed(*reply, **options) == whole
        for at in range(1, len(reply)):
            assert self.parsed(reply[:at], reply[at:], **options) == whole
        return whole


model_of = cache(Model)


@pytest.fixture
def model(request):
    return model_of(request.param)


@every_template
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
def test_every_instruction_reaches_the_model_once(model, tools):
    for shape in ["su", "du", "ssu", "sdu", "suasu", "duadu", "us", "suaus", "sur", "durs", "surasu"]:
        messages, instructions = [], []
        for at, letter in enumerate(shape):
            role = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}.get(letter)
            messages += [Message(role, f"Text {at}.")] if role else ROUND
            instructions += [f"Text {at}."] * (letter in "sdu")
        prompt = model.render(messages, tools)
        assert [prompt.count(text) for text in instructions] == [1] * len(instructions), shape


@every_template
def test_tools_calls_and_results_reach_the_model(model):
    assert all(word in model.prompt for word in ("forecast", "user_time", *ARGUMENTS))
    later = model.render([QUESTION, *ROUND]).rpartition(QUESTION.content)[2]
    assert all(word in later for word in ("forecast", "user_time", "Oslo", "Wet.", "Noon."))


@every_template
def test_the_native_format_is_used_wherever_the_template_writes_calls(model):
    messages = [as_dict(QUESTION), as_dict(Message("assistant", reasoning="Hm.", tool_calls=(OSLO,)))]
    source = (FOLDER / f"{model.name}.jinja").read_text(encoding="utf-8")
    writes_calls = re.search(r"[.'\"]tool_calls", source) or "Oslo" in model.format.adapted.render(
        messages[1:]
    )
    assert (model.format.tools != "generic") == (bool(writes_calls) and model.name not in UNREAD)


@every_template
def test_calls_are_read_back_at_every_split(model):
    assert model.parsed_at_every_split(model.written(calls=(FORECAST,))) == [FORECAST]
    parts = model.parsed(*model.written(calls=(TIME, OSLO)))
    has_one = "one_call_each" in repr(model.format.adapted.rewrites)
    assert parts == [TIME, OSLO][: 1 if has_one else 2]


@every_template
def test_text_and_reasoning_are_read_back(model):
    for reply in (model.written("It may <rain>.", THOUGHT), model.written("Let me see.", THOUGHT, (OSLO,))):
        parts = model.parsed_at_every_split(reply)
        texts = {part.text.strip(): type(part) for part in parts if not isinstance(part, ToolCall)}
        assert (OSLO in parts) == ("Oslo" in reply)
        if model.name == "Qwen3-ASR":  # Nothing sets its reasoning, which is a language's name, apart.
            continue
        expected = {text: Text for text in ("It may <rain>.", "Let me see.") if text in reply}
        if f"{THOUGHT}\n\nLet me see." in reply:
            expected = {f"{THOUGHT}\n\nLet me see.": Reasoning}
        elif THOUGHT in reply:
            expected[THOUGHT] = Reasoning
        assert texts == expected


@every_template
def test_masking_changes_nothing_that_a_template_writes(model):
    masks = {"<": "9182736455463728190000060", "[": "9182736455463728190000091"}

    def masked(value):
        if isinstance(value, dict):
            return {masked(key): masked(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(masked, value))
        return value.translate(str.maketrans(masks)) if isinstance(value, str) else value

    chat = [Message("system", "Be <brief>."), Message("user", "[Rain]?"), *ROUND]
    prompt = model.render(chat, change=masked)
    for character, mask in masks.items():
        prompt = prompt.replace(mask, character)
    assert prompt == model.render(chat)


@every_template
@pytest.mark.parametrize("control", [True, False])
def test_grammars_accept_what_the_template_writes_and_force_what_can_be_read(model, control):
    vocabulary = Vocabulary(model, control)
    tools = list(map(strict, TOOLS))
    spaces_json_otherwise = re.search("Inkling|r-plus", model.name)
    calls = (TIME,) if spaces_json_otherwise else (OSLO, TIME)
    for reply in (model.written("Yes.", THOUGHT), model.written("", THOUGHT, calls)):
        assert vocabulary.accepts(reply.rstrip(), "auto", tools=tools), reply
    for reply in vocabulary.walks("required" if control else "trip", count=2, tools=TRIP):
        calls = [part for part in model.parsed(reply, tools=TRIP) if not isinstance(part, Reasoning)]
        assert calls, reply
        for call in calls:
            assert isinstance(call, ToolCall), reply
            msgspec.convert(call.arguments, Trip)


XML_CALL = (
    "<function=forecast>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>"
)
JSON_ARGUMENTS = '{"city": "Oslo", "days": 3}'
HM = Reasoning("Hm.")


@pytest.mark.parametrize(
    ("model", "reply", "parts"),
    [
        ("Qwen3.5-4B", f"Hm.\n<tool_call>\n{XML_CALL}\n</tool_call>", [HM, OSLO]),
        ("Qwen3.5-4B", f"Hm.<tool_call>{XML_CALL}</tool_call>\n</think>\n", [HM, OSLO]),
        ("Qwen3.5-4B", "Hm." + f"<tool_call>{XML_CALL}</tool_call>\n" * 2, [HM, OSLO, OSLO]),
        (
            "google-gemma-4-31B-it",
            '<|channel>thought\nHm.<|tool_call>call:forecast{city:<|"|>Oslo<|"|>,days:3}<tool_call|>',
            [HM, OSLO],
        ),
        (
            "google-gemma-4-31B-it",
            '<|tool_call>call:forecast{"city":<|"|>Oslo<|"|>,"days":3}<tool_call|>',
            [OSLO],
        ),
        (
            "google-gemma-4-31B-it",
            '<|tool_call>call:forecast{<|"|>city<|"|>:"Oslo", days: 3}<tool_call|>',
            [OSLO],
        ),
        (
            "mistralai-Ministral-3-14B-Reasoning-2512",
            f"[THINK]Hm.[TOOL_CALLS]forecast[ARGS]{JSON_ARGUMENTS}",
            [HM, OSLO],
        ),
        (
            "unsloth-mistral-Devstral-Small-2507",
            f"[TOOL_CALLS]forecast[CALL_ID]a1[ARGS]{JSON_ARGUMENTS}",
            [OSLO],
        ),
        ("Mistral-Small-3.2-24B-Instruct-2506", f"[TOOL_CALLS]forecast[ARGS]{JSON_ARGUMENTS}", [OSLO]),
        ("Qwen3-Coder", f"Look.\n{XML_CALL}\n</tool_call>", [Text("Look."), OSLO]),
        ("Qwen3-Coder", f"{XML_CALL}\n{XML_CALL}", [OSLO, OSLO]),
        ("Qwen3-Coder", "<function=other>\n</function>", [Text("<function=other>\n</function>")]),
        (
            "openai-gpt-oss-120b",
            "<|channel|>commentary to=assistant<|channel|>analysis<|message|>Hm.<|end|>"
            "<|start|>assistant<|channel|>commentary<|channel|>final<|message|>Yes.",
            [HM, Text("Yes.")],
        ),
        (
            "LFM2.5-8B-A1B",
            r'<|tool_call_start|>[forecast(city="O\x73lo", days = 3)]<|tool_call_end|>',
            [OSLO],
        ),
        (
            "thinkingmachines-Inkling",
            f'forecast<|content_invoke_tool_json|>{{"name":"forecast","args":{JSON_ARGUMENTS}}}<|end_message|>',
            [OSLO],
        ),
    ],
    indirect=["model"],
)
def test_the_slips_that_models_make_are_read(model, reply, parts):
    assert model.parsed_at_every_split(reply) == parts


@pytest.mark.parametrize("rest", ["\nOr not.\n</think>\n\nNo.", "\n</think>\n\nNo."])
def test_a_call_that_is_only_thought_about_is_not_made(rest):
    thought = f"Perhaps <tool_call>\n{XML_CALL}\n</tool_call>"
    parts = model_of("Qwen3.5-4B").parsed_at_every_split(thought + rest)
    assert parts == [Reasoning(thought + rest.partition("\n</think>")[0]), Text("No.")]
