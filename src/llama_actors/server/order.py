"""The fields that chat and plain completions share, as the library's options."""

from typing import Annotated, Any, TypeAlias

import msgspec
from msgspec import Meta

from llama_actors.server.fields import Fields
from llama_actors.server.refusals import Refusal

Alternatives: TypeAlias = Annotated[int, Meta(ge=0, le=20)]

MOST_CHOICES = 128
CONSTRAINTS = ("json_schema", "regex", "grammar", "choices")
_CHECKED_BY_THE_LIBRARY = (
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "stop", "priority", "cache_scope"),
    *("repeat_penalty", "presence_penalty", "frequency_penalty", "penalty_window"),
    *CONSTRAINTS,
)


class _StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class Order:
    """What a request asks for, in the library's terms."""

    def __init__(self, fields: Fields, prompt_field: str) -> None:
        self.prompt_field = prompt_field
        self.choices_each: int = fields.take("n", Annotated[int, Meta(ge=1, le=MOST_CHOICES)], 1)
        self.streams: bool = fields.take("stream", bool, False)
        self.streams_usage = fields.take("stream_options", _StreamOptions, _StreamOptions()).include_usage
        self.options: dict[str, Any] = {}
        self.origins: dict[str, str] = {}
        """The field that each option came from."""
        for name in _CHECKED_BY_THE_LIBRARY:
            self.set(name, fields.take(name))
        self.set("seed", fields.take("seed", int))
        self.set("logit_bias", fields.take("logit_bias", dict[int, float]))
        self.set("repeat_penalty", fields.take("repetition_penalty"), "repetition_penalty")
        fields.ignore("user")

    def set(self, option: str, value: object, field: str | None = None) -> None:
        if value is None:
            return
        field = field or option
        if self.options.setdefault(option, value) != value:
            raise Refusal(f"{field} and {self.origins[option]} disagree; send only one", field=field)
        self.origins[option] = field

    def options_for_each_choice(self) -> list[Any]:
        """With one seed for all, the choices would be the same."""
        seed = self.options.get("seed")
        return [
            self.options if seed is None else self.options | {"seed": seed + number}
            for number in range(self.choices_each)
        ]
