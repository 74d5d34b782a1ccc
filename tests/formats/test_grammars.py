import json
import random
import re
from typing import Annotated, Literal

import msgspec
import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from llama_actors.chat.tools import parse_tools
from llama_actors.engine.protocol import Sampling
from llama_actors.errors import InvalidConstraint
from llama_actors.generation.options import parse_options
from llama_actors.messages import ToolCall
from llama_actors.replies import Reasoning, Text
from tests.formats.families import TEMPLATES, TOOLS, family, tool

END = 256
SEPARATORS = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
ANSWER = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 9}},
    "required": ["name"],
    "additionalProperties": False,
}
FORECAST = ToolCall(
    "forecast",
    arguments={"city": 'a "ø"\n</tool_call', "days": -3, "exact": True, "notes": ["", "[b]"], "unit": None},
)


class Stop(msgspec.Struct, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=4)]
    then: "Stop | None" = None


class Trip(msgspec.Struct, forbid_unknown_fields=True):
    stops: Annotated[list[Stop], msgspec.Meta(min_length=1, max_length=2)]
    by: Literal["bus", "7"]
    seats: Annotated[int, msgspec.Meta(ge=1, le=20)] | None = None
    fares: dict[str, bool] = {}
    pair: tuple[bool, Literal[1, 12]] = (True, 1)
    note: str = ""


TRIP = parse_tools([{"name": "trip", "parameters": msgspec.json.schema(Trip)}]).schemas


class Vocabulary:
    """Single bytes, and a format's markers as either control tokens or ordinary ones."""

    eos_token_id = END
    bos_token_id = None

    def __init__(self, name: str, control: bool) -> None:
        self.model = family(name)
        markers = self.model.format.markers or ("<tool_call>",)
        self.ids = {marker: END + 1 + index for index, marker in enumerate(markers)}
        self.tokens = [bytes([byte]) for byte in range(256)] + [b"<eos>", *map(str.encode, markers)]
        self.control = self.ids if control and self.model.format.markers else {}
        self.special_token_ids = [END, *self.control.values()]
        self.tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text: bytes | str) -> list[int]:
        return list(text.encode() if isinstance(text, str) else text)

    def matcher(self, choice, *, tools=TOOLS, answer=None, prompt=None) -> LLMatcher:
        prompt = self.model.prompt if prompt is None else prompt
        lark, schemas = self.model.format.grammar(prompt, tools, choice, bool(answer), self.control)
        grammars = [{"lark_grammar": lark}]
        grammars += [{"name": name, "json_schema": schema | SEPARATORS} for name, schema in schemas.items()]
        if answer:
            kind = (
                {"lark_grammar": answer} if isinstance(answer, str) else {"json_schema": answer | SEPARATORS}
            )
            grammars.append({"name": "answer"} | kind)
        matcher = LLMatcher(self.tokenizer, json.dumps({"grammars": grammars}), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepts(self, reply: str, choice: str, **options) -> bool:
        pieces = re.split(f"({'|'.join(map(re.escape, self.ids))})", reply)
        tokens = [
            token for piece in pieces for token in ([self.ids[piece]] if piece in self.ids else self(piece))
        ]
        matcher = self.matcher(choice, **options)
        return all(map(matcher.consume_token, tokens)) and matcher.is_accepting()

    def walks(self, choice: str, **options):
        """Random replies. Free text would never end by chance, so whatever closes it is favoured."""
        start, chance = self.matcher(choice, **options), random.Random(0)
        endings = [[token] for token in range(END, len(self.tokens))] + list(map(self, self.ids))
        endings += map(self, ['"', "}", "]", ":", "\n</parameter>\n", "</parameter>"])
        for _ in range(25):
            matcher, tokens = start.deep_copy(), []
            while not matcher.is_stopped():
                assert len(tokens) < 20_000
                allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
                for token in chance.choice(endings) if chance.random() < 0.6 else [chance.choice(allowed)]:
                    if not matcher.is_stopped() and matcher.compute_logit_bias()[token]:
                        matcher.consume_token(token)
                        tokens.append(token)
            assert not matcher.is_error(), matcher.get_error()
            yield b"".join(self.tokens[token] for token in tokens if token != END).decode()


@pytest.fixture(params=[(name, control) for name in TEMPLATES for control in (True, False)], ids=str)
def vocabulary(request):
    return Vocabulary(*request.param)


@pytest.mark.parametrize("reasoning", ["", "1 < 2,\nso yes."])
def test_grammars_accept_what_templates_write(vocabulary, reasoning):
    model = vocabulary.model
    reasoning *= model.reasons
    one = model.written("", reasoning, (FORECAST,))
    several = model.written("", reasoning, (ToolCall("fore"), FORECAST)[: model.most_calls])
    answer = model.written('{"name": "forecast"}', reasoning)
    assert vocabulary.accepts(one, "forecast")
    assert vocabulary.accepts(several, "required")
    assert vocabulary.accepts(several, "auto", answer=ANSWER)
    assert vocabulary.accepts(several, "auto", answer='start: "yes" | "no"')
    assert vocabulary.accepts(answer, "auto", answer=ANSWER)
    assert vocabulary.accepts(answer, "auto", answer=ANSWER, tools=None)
    assert vocabulary.accepts(model.written("yes", reasoning), "auto", answer='start: "yes" | "no"')
    assert vocabulary.accepts(model.written("It <may> rain.", reasoning), "none")


def test_grammars_reject_what_was_not_asked_for(vocabulary):
    model = vocabulary.model
    call = model.written(calls=(FORECAST,))
    assert not vocabulary.accepts(call, "fore")
    assert not vocabulary.accepts(call, "none")
    assert not vocabulary.accepts(call, "none", answer=ANSWER)
    assert not vocabulary.accepts(call.replace("-3", "100"), "required")
    assert not vocabulary.accepts(model.written(calls=(ToolCall("forecast"),)), "required")
    assert not vocabulary.accepts(model.written("No."), "required")
    assert not vocabulary.accepts(model.written("No."), "auto", answer=ANSWER)


@pytest.mark.parametrize("choice", ["required", "trip"])
def test_whatever_a_forced_call_becomes_parses_to_valid_calls(vocabulary, choice):
    for reply in vocabulary.walks(choice, tools=TRIP):
        calls = [
            part for part in vocabulary.model.parsed(reply, tools=TRIP) if not isinstance(part, Reasoning)
        ]
        assert len(calls) == 1 or (calls and choice == "required"), reply
        for call in calls:
            assert isinstance(call, ToolCall), reply
            msgspec.convert(call.arguments, Trip)


def test_a_constrained_reply_is_an_answer_or_calls(vocabulary):
    for reply in vocabulary.walks("auto", answer=ANSWER):
        parts = [
            part for part in vocabulary.model.parsed(reply, answer=True) if not isinstance(part, Reasoning)
        ]
        if isinstance(parts[0], Text):
            assert [list(json.loads(part.text)) for part in parts] == [["name"]], reply
        else:
            assert all(isinstance(part, ToolCall) for part in parts), reply


def test_a_reply_that_may_not_call_has_no_calls(vocabulary):
    for reply in vocabulary.walks("none"):
        assert not any(isinstance(part, ToolCall) for part in vocabulary.model.parsed(reply)), reply


def test_a_native_format_left_to_itself_needs_no_grammar():
    format = family("hermes").format
    assert format.grammar("", TOOLS, "auto", False, {}) is None
    assert format.grammar("", None, "none", False, {}) is None


def test_the_generic_format_allows_text_but_no_bad_call():
    vocabulary = Vocabulary("generic", control=False)
    assert vocabulary.accepts("It <may> rain.", "auto")
    assert vocabulary.accepts(vocabulary.model.written(calls=(FORECAST,)), "auto")
    assert vocabulary.accepts(vocabulary.model.written("Looking.", calls=(FORECAST,)), "auto")
    assert not vocabulary.accepts("Looking. <tool_call>rain</tool_call>", "auto")


def test_reasoning_is_not_allowed_once_the_template_has_closed_it():
    vocabulary = Vocabulary("hermes", control=True)
    options = {"answer": 'start: "yes"', "prompt": "<think>\n\n</think>\n\n"}
    assert vocabulary.accepts("yes", "auto", **options)
    assert not vocabulary.accepts("<think>Hm.</think>yes", "auto", **options)


@pytest.mark.parametrize(("tools", "choice"), [(TOOLS, "rain"), (None, "required")])
def test_a_choice_of_no_offered_tool_is_refused(tools, choice):
    with pytest.raises(ValueError, match="tool_choice"):
        parse_options({"tools": tools, "tool_choice": choice}, Sampling(), END)


def test_strict_tools_leave_every_format_free_to_answer_or_to_call(vocabulary):
    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    assert vocabulary.accepts(vocabulary.model.written("It may rain."), "auto", tools=strict)
    assert vocabulary.accepts(vocabulary.model.written(calls=(FORECAST,)), "auto", tools=strict)


@pytest.mark.parametrize("name", ["qwen-xml", "gemma4"])
@pytest.mark.parametrize(
    "schema", ["string", {"anyOf": 3}, {"type": "string", "minLength": "1,"}, {"required": [{}]}]
)
def test_a_malformed_schema_is_refused_where_a_format_takes_it_apart(name, schema):
    with pytest.raises(InvalidConstraint, match="not a valid schema: Expected"):
        family(name).format.grammar("", [tool("f", x=schema)], "required", False, {})
