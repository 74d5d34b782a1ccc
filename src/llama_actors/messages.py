"""The messages of a conversation."""

import base64
import re
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import islice, takewhile
from typing import Any, Literal, TypeAlias, get_args

import msgspec

from llama_actors.images import (
    Image,
    Images,
    as_images,
    check_file_sizes,
    check_images,
    from_data_url,
    inline_size,
    media_type_of,
    moved,
)
from llama_actors.validation import RequestTooLarge as RequestTooLarge
from llama_actors.validation import checked_text, converted

Role: TypeAlias = Literal["system", "developer", "user", "assistant", "tool"]
_ROLES = get_args(Role)

MOST_CHARACTERS = 1 << 23
"""In one request: about two million tokens of English."""
_VALUE_CHARACTERS = 32
"""What a JSON value counts for beside its text, since many small values cost more than one long string."""
_MOST_DEPTH = 128

# Keys under which clients put what a model is meant to see. Any other unknown key is bookkeeping.
_UNSUPPORTED_KEY = re.compile(
    "(input_|experimental_)?(image|audio|video|media|file|document|attachment)(_?(url|id|path|data))?s?"
    "|(function|tool)_?calls?|refusal",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request that a function be called. A stream also delivers it as an event.

    If the tools were given as schemas, run the call yourself, and answer with
    `Message("tool", result, tool_call_id=call.id)`.
    """

    name: str
    _: KW_ONLY
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = ""


@dataclass(frozen=True, slots=True, init=False)
class Message:
    """One message of a conversation, such as `Message("system", "Be brief.")`.

    An OpenAI-style dict will do in its place. Its text always reaches the model as plain text.

    `images` takes paths and files' contents, which go before the text, and `Image`s, which go anywhere in it:
    `Message("user", "What is this?", images=["cat.png"])`. Files are read at once.
    """

    role: Role
    content: str = ""
    _: KW_ONLY
    name: str | None = None
    """The speaker, or on a tool's result, the tool."""
    reasoning: str = ""
    """What the assistant thought before it answered."""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    """On a tool's result, the call that it answers."""
    images: tuple[Image, ...] = ()
    """In their order in the text."""

    # This is written out because it takes more kinds of image than the field holds.
    def __init__(
        self,
        role: Role,
        content: str = "",
        *,
        name: str | None = None,
        reasoning: str = "",
        tool_calls: tuple[ToolCall, ...] = (),
        tool_call_id: str | None = None,
        images: Images | None = (),
    ) -> None:
        assign = object.__setattr__
        assign(self, "role", role)
        assign(self, "content", content)
        assign(self, "name", name)
        assign(self, "reasoning", reasoning)
        assign(self, "tool_calls", tool_calls)
        assign(self, "tool_call_id", tool_call_id)
        assign(
            self,
            "images",
            () if images is None or (type(images) is tuple and not images) else _placed(images, content),
        )


def _placed(given: Images, content: str) -> tuple[Image, ...]:
    images = tuple(sorted(as_images(given), key=lambda image: image.at))
    if images and not isinstance(content, str):
        raise TypeError(f"the content of a message with images must be a str, not {type(content).__name__}")
    for image in images:
        if not 0 <= image.at <= len(content):
            raise ValueError(
                f"an image is at {image.at}, and its message's text runs from 0 to {len(content)}"
            )
    return images


def with_prefix(message: Message, text: str) -> Message:
    """The message after this text, which goes before its images too."""
    images = tuple(moved(image, image.at + len(text)) for image in message.images)
    return replace(message, content=text + message.content, images=images)


Conversation: TypeAlias = str | Message | Mapping[str, Any] | Iterable[Message | Mapping[str, Any]]
"""One user message as a string, or `Message`s and OpenAI-style dicts."""


def unanswered_calls(messages: Sequence[Message]) -> tuple[ToolCall, ...]:
    """The calls that a conversation ends on. A result that names no call answers the next one."""
    results = list(takewhile(lambda message: message.role == "tool", reversed(messages)))
    if len(results) == len(messages):
        return ()
    calls = messages[-len(results) - 1].tool_calls
    named = {result.tool_call_id for result in results} & {call.id for call in calls}
    unnamed = sum(result.tool_call_id not in named for result in results)
    return tuple(call for call in calls if call.id not in named)[unnamed:]


def size_of(value: object, limit: int = MOST_CHARACTERS, image_sizes: list[int] | None = None) -> int:
    """How many characters these messages or JSON values count for.

    Counting stops just past `limit`, so it is quick however large they are, even if they contain themselves.
    Images have limits of their own. Given `image_sizes`, the bytes of each are added to it, and a content
    part's data URL counts as an image. Anywhere else, as in metadata, that is only text.
    """
    size, level = 0, [value]
    for _ in range(_MOST_DEPTH):
        inner: list[object] = []
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif item is None or isinstance(item, (int, float)):
                continue
            elif isinstance(item, Message):
                size += 3 * _VALUE_CHARACTERS
                texts = (item.content, item.name, item.reasoning, item.tool_call_id)
                inner += filter(None, (*texts, item.tool_calls))
                if item.images and image_sizes is not None:
                    image_sizes += (len(image.data) for image in item.images)
            elif isinstance(item, (list, tuple, set, frozenset)):
                size += _VALUE_CHARACTERS * len(item)
                inner += item if size <= limit else ()
            elif isinstance(item, (dict, Mapping)):
                size += _VALUE_CHARACTERS * len(item)
                if (
                    image_sizes is not None
                    and "image_url" in item
                    and (inline := _inline_size(item)) is not None
                ):
                    image_sizes.append(inline)
                    item = {**item, "image_url": None}
                if isinstance(text := item.get("arguments"), str):  # This is JSON, which will be decoded.
                    size += _VALUE_CHARACTERS * (text.count("[") + text.count("{"))
                inner += (*item, *item.values()) if size <= limit else ()
            elif isinstance(item, ToolCall):
                inner += (item.name, item.id, item.arguments)
            if size > limit:
                return size
        if not (level := inner):
            return size
    raise RequestTooLarge(f"the request is nested deeper than the limit of {_MOST_DEPTH} levels")


def _inline_size(part: Mapping[str, Any]) -> int | None:
    url = given.get("url") if isinstance(given := part["image_url"], Mapping) else given
    return inline_size(url) if part.get("type") == "image_url" and isinstance(url, str) else None


def check_size(value: object, image_sizes: list[int] | None = None) -> None:
    if size_of(value, MOST_CHARACTERS, image_sizes) > MOST_CHARACTERS:
        raise RequestTooLarge(
            f"the request is larger than the limit of {MOST_CHARACTERS:,} characters, which covers its "
            "messages, tools and template_variables together"
        )


def request_messages(conversation: Conversation, images: Images | None = None) -> list[Message]:
    """`as_messages` for one request, which is refused before it is copied if it is too large.

    `images` go before the text of its last message from the user.
    """
    items = list(islice(_items(conversation), MOST_CHARACTERS // _VALUE_CHARACTERS + 1))
    image_sizes: list[int] = []
    check_size(items, image_sizes)
    check_file_sizes(image_sizes)
    messages = as_messages(items)
    return messages if images is None else _with_images(messages, images)


def _with_images(messages: list[Message], given: Images) -> list[Message]:
    held, added = [image for message in messages for image in message.images], list[Image]()
    for image in as_images(given):
        added.append(moved(image, 0))
        check_images(held + added)  # Before the next file is read.
    if added:
        if not (questions := [at for at, message in enumerate(messages) if message.role == "user"]):
            raise ValueError("images go with the user's last message, and there is no message from the user")
        question = messages[questions[-1]]
        messages[questions[-1]] = replace(question, images=(*question.images, *added))
    return messages


def as_messages(conversation: Conversation) -> list[Message]:
    """Check and copy a conversation. There is no limit on its size, since it may be a whole history."""
    return [_as_message(f"message {index}", item) for index, item in enumerate(_items(conversation))]


def _items(conversation: Conversation) -> Iterable[Any]:
    if isinstance(conversation, str):
        return [Message("user", checked_text("the prompt", conversation))]
    if isinstance(conversation, bytes) or not isinstance(conversation, Message | Iterable):
        raise TypeError(f"a prompt must be a str or a list of messages, not {type(conversation).__name__}")
    return [conversation] if isinstance(conversation, Message | Mapping) else conversation


def as_dict(message: Message) -> dict[str, Any]:
    """The shape that chat templates read: OpenAI's, but with arguments as objects."""
    written = as_text_dict(message)
    if message.images:
        written["content"] = [
            {"type": "text", "text": piece}
            if isinstance(piece, str)
            else as_part(media_type_of(piece.data), base64.b64encode(piece.data).decode())
            for piece in pieces_of(message)
        ]
    return written


def as_part(media_type: str, base64_data: str) -> dict[str, Any]:
    """An image, as a part of an OpenAI-style dict's content."""
    return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{base64_data}"}}


def pieces_of(message: Message) -> list[str | Image]:
    """Its images and the texts around them, in order. No text is empty."""
    pieces: list[str | Image] = []
    start = 0
    for image in message.images:
        pieces += message.content[start : image.at], image
        start = image.at
    return [piece for piece in (*pieces, message.content[start:]) if piece]


def as_text_dict(message: Message) -> dict[str, Any]:
    """`as_dict`, without the images."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    return {"role": message.role, "content": message.content} | {
        key: value for key, value in optional.items() if value
    }


class _Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] = {}


class _Call(msgspec.Struct):
    function: _Function
    id: str | None = None


class _ImageUrl(msgspec.Struct):
    url: str


class _Part(msgspec.Struct):
    type: str
    text: str = ""
    image_url: str | _ImageUrl | None = None


class _Message(msgspec.Struct):
    role: Role
    content: str | list[_Part] | msgspec.UnsetType | None = msgspec.UNSET
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    """vLLM's, Ollama's and OpenRouter's name for it. Some clients keep settings there instead."""
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


def _as_message(where: str, item: Message | Mapping[str, Any]) -> Message:
    # Plain text takes a short cut, since the event loop may have tens of thousands of messages to check.
    match item:
        case Message(role, str(text), name=None, reasoning="", tool_calls=(), tool_call_id=None):
            if role in _ROLES and text.isascii():
                return item
        case {"role": role, "content": str(text), **rest} if not rest and role in _ROLES and text.isascii():
            return Message(role, text)
    given: _Message = converted(where, as_text_dict(item) if isinstance(item, Message) else item, _Message)
    if not isinstance(item, Message):
        _refuse_unsupported(where, item)
    content, images = given.content, item.images if isinstance(item, Message) else ()
    if content is msgspec.UNSET and not given.tool_calls:
        raise ValueError(f"{where} has no content")
    if isinstance(content, list):
        content, images = _joined(where, content)
        given.content = content
    try:
        calls = tuple(
            ToolCall(call.function.name, arguments=_arguments(call), id=call.id or "")
            for call in given.tool_calls or ()
        )
        msgspec.json.encode(given)
    except UnicodeEncodeError:
        raise ValueError(f"{where} has a lone surrogate, so it is not valid Unicode") from None
    except (msgspec.DecodeError, TypeError, RecursionError) as error:
        raise ValueError(f"{where} has tool call arguments that are not a JSON object: {error}") from None
    return Message(
        given.role,
        content or "",
        name=given.name,
        reasoning=given.reasoning_content or (given.reasoning if isinstance(given.reasoning, str) else ""),
        tool_calls=calls,
        tool_call_id=given.tool_call_id,
        images=images,
    )


def _joined(where: str, parts: list[_Part]) -> tuple[str, tuple[Image, ...]]:
    """A newline goes between two texts, unless an image parts them."""
    texts, images, length, separator = [], [], 0, ""
    for part in parts:
        if part.type == "text":
            texts.append(separator + part.text)
            length, separator = length + len(texts[-1]), "\n"
        elif part.type == "image_url":
            url = part.image_url.url if isinstance(part.image_url, _ImageUrl) else part.image_url
            images.append(Image(from_data_url(where, url or ""), length))
            separator = ""
        else:
            raise ValueError(
                f"{where} has content of type {part.type!r}, and only 'text' and 'image_url' are supported"
            )
    return "".join(texts), tuple(images)


def _refuse_unsupported(where: str, message: Mapping[str, Any]) -> None:
    """Clients write such keys with null or an empty list when they have nothing, which is no fault."""
    for key, value in message.items():
        if key == "additional_kwargs" and isinstance(value, dict):  # LangChain keeps OpenAI's keys there.
            _refuse_unsupported(where, value)
        elif key != "tool_calls" and _UNSUPPORTED_KEY.fullmatch(str(key)):
            is_empty = len(value) == 0 if isinstance(value, Sized) else not value  # An image may be an array.
            if not is_empty:
                raise ValueError(
                    f"{where} has {key!r}, and only tool_calls and content of text and image_url parts are "
                    "supported"
                )


def _arguments(call: _Call) -> dict[str, Any]:
    """Through JSON either way, so that the message shares nothing with what the caller may change."""
    given = call.function.arguments
    text = (given or "{}") if isinstance(given, str) else msgspec.json.encode(given)
    return msgspec.json.decode(text, type=dict[str, Any])
