"""`/v1/completions`."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Annotated, Any

from msgspec import Meta

from llama_actors import Logprob, Model, Stream, Text
from llama_actors.server.choice import Choice, finite, token_text
from llama_actors.server.fields import Fields, Json
from llama_actors.server.generation import Generation
from llama_actors.server.order import MOST_CHOICES, Alternatives, Order
from llama_actors.server.refusals import Refusal


def read_completion(fields: Fields, model: Model) -> Generation:
    order = Order(fields, "prompt")
    given = fields.require("prompt", str | Annotated[list[Any], Meta(min_length=1)])
    prompts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    if (count := len(prompts) * order.choices_each) > MOST_CHOICES:
        raise Refusal(f"the prompts come to {count} choices, and the limit is {MOST_CHOICES}", field="prompt")
    order.set("logprobs", fields.take("logprobs", Alternatives))
    if fields.take("best_of", int, 1) not in (1, order.choices_each):
        raise Refusal("best_of is supported only as 1 or n", field="best_of", code="unsupported_value")
    fields.allow_only(echo=False, suffix="")
    fields.finish()
    choices = [
        _TextChoice(partial(model.stream_complete, prompt, **options), "logprobs" in options)
        for prompt in prompts
        for options in order.options_for_each_choice()
    ]
    return Generation(model, order, choices)


class _TextChoice(Choice):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, make_stream: Callable[[], Stream], wants_logprobs: bool) -> None:
        super().__init__(make_stream)
        self._wants_logprobs = wants_logprobs
        self._logprobs: list[Logprob] = []
        self._offsets = [0]
        """Where each token begins in the text, and then where the next will."""

    def chunk(self, event: object, stream: Stream) -> Json | None:
        if not isinstance(event, Text):
            return None
        start, entries = len(self._logprobs), event.logprobs
        self._logprobs += entries
        self._offsets[start:] = accumulate(map(_characters_begun, entries), initial=self._offsets[start])
        return {"text": event.text, "logprobs": self._logprobs_from(start)}

    def closing(self) -> Json:
        return {"text": "", "finish_reason": self.reply.finish_reason}

    def whole(self) -> Json:
        return self.closing() | {"text": self.reply.text, "logprobs": self._logprobs_from(0)}

    def _logprobs_from(self, start: int) -> Json | None:
        if not self._wants_logprobs:
            return None
        entries = self._logprobs[start:]
        return {
            "tokens": [token_text(entry) for entry in entries],
            "token_logprobs": [finite(entry) for entry in entries],
            "top_logprobs": [_by_text([*entry.alternatives, entry]) for entry in entries],
            "text_offset": self._offsets[start:-1],
        }


def _by_text(entries: Sequence[Logprob]) -> dict[str, float]:
    return {token_text(entry): finite(entry) for entry in entries}


def _characters_begun(entry: Logprob) -> int:
    """A token may hold part of a character, so count the bytes that do not continue one."""
    return sum(not 0x80 <= byte < 0xC0 for byte in entry.piece)
