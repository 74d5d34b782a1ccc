"""Runs a format's grammars in llguidance, on a vocabulary of single bytes and the format's markers."""

import json
import random
import re
from typing import Annotated, Literal

import msgspec
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from llama_actors.chat.tools import parse_tools
from tests.formats.families import TOOLS

END = 256
SEPARATORS = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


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

    def __init__(self, model, control: bool) -> None:
        self.model = model
        markers = self.model.format.markers or ("<tool_call>",)
        self.ids = {marker: END + 1 + index for index, marker in enumerate(markers)}
        self.tokens = [bytes([byte]) for byte in range(256)] + [b"<eos>", *map(str.encode, markers)]
        self.control = self.ids if control and self.model.format.markers else {}
        self.special_token_ids = [END, *self.control.values()]
        self.tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text: bytes | str) -> list[int]:
        return list(text.encode() if isinstance(text, str) else text)

    def matcher(self, choice, *, tools=TOOLS, answer=None, prompt=None) -> LLMatcher:
        lark, schemas = self.model.format.grammar(
            self.model.position(prompt), tools, choice, bool(answer), self.control
        )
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

    def walks(self, choice: str, count: int = 25, **options):
        """Random replies. Free text would never end by chance, so whatever closes it is favoured."""
        start, chance = self.matcher(choice, **options), random.Random(0)
        endings = [[token] for token in range(END, len(self.tokens))] + list(map(self, self.ids))
        endings += map(
            self, ['"', "}", "]", ":", "\n</parameter>\n", "</parameter>", *self.model.format.layout.patterns]
        )
        for _ in range(count):
            matcher, tokens = start.deep_copy(), []
            while not matcher.is_stopped():
                assert len(tokens) < 100_000
                allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
                for token in chance.choice(endings) if chance.random() < 0.6 else [chance.choice(allowed)]:
                    if not matcher.is_stopped() and matcher.compute_logit_bias()[token]:
                        matcher.consume_token(token)
                        tokens.append(token)
            assert not matcher.is_error(), matcher.get_error()
            yield b"".join(self.tokens[token] for token in tokens if token != END).decode()
