"""llama-server's own routes, which editors use: `/tokenize`, `/detokenize` and `/infill`."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any

from anyio.lowlevel import checkpoint
from msgspec import Meta, Struct

from llama_actors import Model, Text
from llama_actors.replies import Part
from llama_actors.server.bodies import MOST_CHOICES, GenerationBody, allow_only
from llama_actors.server.exchange import Exchange, encoded
from llama_actors.server.generation import Generation, Writer
from llama_actors.server.refusals import Json, Refusal, blaming
from llama_actors.server.service import Service

_PIECES_PER_YIELD = 1024
_MOST_PIECES = 1 << 20
_MOST_EXTRA_FILES = 1024
_INFILL_TOKENS = 2048
"""How much of the file around the cursor is kept. Three quarters of that may come before it."""


class TokenizeBody(Struct):
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Struct):
    tokens: list[int] = []


async def tokenize(service: Service, exchange: Exchange) -> None:
    async with service.call(exchange, TokenizeBody) as (body, model):
        with service.limits.places(model), blaming("content"):
            tokens = await model.tokenize(body.content, special=body.parse_special)
            if body.add_special:
                special = model.info.special_tokens
                tokens = [*_if_any(special, "start"), *tokens, *_if_any(special, "end")]
            await exchange.respond(
                {"tokens": await _with_pieces(model, tokens) if body.with_pieces else tokens}
            )


async def _with_pieces(model: Model, tokens: list[int]) -> list[object]:
    if len(tokens) > _MOST_PIECES:
        raise ValueError(f"with_pieces takes up to {_MOST_PIECES:,} tokens, and the text has {len(tokens):,}")
    described: dict[int, object] = {}
    for token in set(tokens):
        piece: str | list[int] = list(raw := model.token_bytes(token))
        with suppress(UnicodeDecodeError):
            piece = raw.decode()
        described[token] = encoded({"id": token, "piece": piece})
        if len(described) % _PIECES_PER_YIELD == 0:
            await checkpoint()
    return list(map(described.__getitem__, tokens))


async def detokenize(service: Service, exchange: Exchange) -> None:
    async with service.call(exchange, DetokenizeBody) as (body, model):
        with service.limits.places(model), blaming("tokens"):
            await exchange.respond({"content": await model.detokenize(body.tokens)})


class _ExtraFile(Struct):
    text: str
    filename: str = "tmp"


class InfillBody(GenerationBody, kw_only=True):
    prompt_field = "prompt"

    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[_ExtraFile], Meta(max_length=_MOST_EXTRA_FILES)] = []
    prompt: str = ""
    """The line so far, which follows the prefix."""
    n_cmpl: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] = 1
    n_indent: Annotated[int, Meta(ge=0, le=1 << 16)] = 0
    t_max_predict_ms: float = 0
    response_fields: Annotated[list[str], Meta(max_length=256)] = []
    lora: Any = None
    n_probs: Any = None

    # These have no effect.
    id_slot: Any = None
    n_cache_reuse: Any = None
    n_keep: Any = None
    samplers: Any = None
    t_max_prompt_ms: Any = None

    def __post_init__(self) -> None:
        allow_only(self, lora=[], n_probs=0)


async def infill(service: Service, exchange: Exchange) -> None:
    async with service.call(exchange, InfillBody) as (body, model):
        generation = Generation(service, exchange, model, body)
        with service.limits.places(model), blaming("input_prefix"):
            prompt, was_cut = await _infill_prompt(model, body, generation.options.get("max_tokens", 0))
        writers = [_InfillWriter(exchange, body, index, was_cut) for index in range(body.n_cmpl)]
        async with generation.writing(model.stream_complete, [prompt], writers):
            if not body.stream:
                results = [writer.whole() for writer in writers]
                await exchange.respond(results if body.n_cmpl > 1 else results[0])


async def _infill_prompt(model: Model, body: InfillBody, max_tokens: int) -> tuple[list[int], bool]:
    """The prompt as llama-server makes it, but with the start token first, and whether any text was cut."""
    special, context_size = model.info.special_tokens, model.info.context_size
    if not special.keys() >= {"fim_prefix", "fim_suffix", "fim_middle"}:
        raise Refusal("this model has no tokens for filling in the middle", status=501)
    window = min(_INFILL_TOKENS, context_size // 2)
    prefix, line, suffix = [
        await model.tokenize(text) for text in (body.input_prefix, body.prompt, body.input_suffix)
    ]
    extra = await _other_files(model, body.input_extra)
    kept_prefix = _last(prefix, 3 * (window // 4))
    kept_suffix = suffix[: max(window // 4 - 2 - len(line), 0)]
    kept_extra = _last(extra, context_size - window - 2 * (max_tokens or window // 4))
    prompt = [
        *_if_any(special, "start"),
        *kept_extra,
        *[special["fim_prefix"], *kept_prefix, *line],
        *[special["fim_suffix"], *kept_suffix, special["fim_middle"]],
    ]
    return prompt, (kept_prefix, kept_suffix, kept_extra) != (prefix, suffix, extra)


async def _other_files(model: Model, files: list[_ExtraFile]) -> list[int]:
    """Laid out as a repository, if the model has tokens for that. The names are llama-server's."""
    special, tokens = model.info.special_tokens, []

    async def marked(role: str, name: str) -> list[int]:
        return [special[role], *await model.tokenize(f"{name}\n")] if role in special else []

    tokens += await marked("fim_repository", "myproject")
    for file in files:
        tokens += await marked("fim_file", file.filename) or await model.tokenize("\n\n--- snippet ---\n\n")
        tokens += await model.tokenize(file.text)
    return tokens + await marked("fim_file", "filename")


def _if_any(special: Mapping[str, int], role: str) -> list[int]:
    return [special[role]] if role in special else []


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(len(tokens) - max(count, 0), 0) :]


class _InfillWriter(Writer):
    """It ends the text at a line that is indented too little, or at the first line's end after its time."""

    def __init__(self, exchange: Exchange, body: InfillBody, index: int, was_cut: bool) -> None:
        self._exchange = exchange
        self._body = body
        self._index = index
        self._was_cut = was_cut
        self._pieces: list[str] = []
        self._indent = ""
        """The last newline and the spaces after it, if nothing else has followed them."""
        self._deadline: float | None = None

    def add(self, part: Part) -> list[Json]:
        assert isinstance(part, Text)
        text, body = part.text, self._body
        seconds = body.t_max_predict_ms / 1000 if body.t_max_predict_ms > 0 else math.inf
        self._deadline = self._deadline or time.monotonic() + seconds
        for line in re.finditer(r"\n([ \t]*)", whole := self._indent + text):
            if line.end() < len(whole) and len(line[1]) < body.n_indent:
                text, self.cut = whole[len(self._indent) : line.end()], "length"
                break
        if "\n" in text and time.monotonic() > self._deadline:
            self.cut = "length"
        self._indent = ending[0] if (ending := re.search(r"\n[ \t]*\Z", whole)) else ""
        self._pieces.append(text)
        return [{"index": self._index, "content": text, "stop": False}]

    def end(self) -> list[Json]:
        return [self._result("")]

    def whole(self) -> Json:
        return self._result("".join(self._pieces))

    def _result(self, content: str) -> Json:
        reply = self.reply
        stop_type = "limit" if reply.finish_reason == "length" else "word" if reply.stop_string else "eos"
        result = {
            "index": self._index,
            "content": content,
            "model": self._exchange.model,
            "stop": True,
            "stop_type": stop_type,
            "stopping_word": reply.stop_string or "",
            "truncated": self._was_cut,
            "tokens_evaluated": reply.usage.prompt_tokens,
            "tokens_cached": reply.usage.cached_tokens,
            "tokens_predicted": reply.usage.completion_tokens,
            "timings": self._exchange.timings_of(reply),
        }
        return dict(_chosen(result, self._body.response_fields)) if self._body.response_fields else result


def _chosen(result: Json, paths: list[str]) -> Iterator[tuple[str, object]]:
    """A path such as "timings/prompt_n" becomes a key. One that leads nowhere is left out."""
    for path in paths:
        value: Any = result
        with suppress(KeyError, TypeError):
            for key in path.split("/"):
                value = value[key]
            yield path, value
