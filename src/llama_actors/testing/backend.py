"""Stands in for llama.cpp: a vocabulary with a token for each byte, a template that can be read back, and
a backend that keeps no state, since no reply depends on any."""

import itertools
import json
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Self, cast

from msgspec.structs import replace

from llama_actors.engine.backend import Blob, Entry, Masks, Outcome
from llama_actors.engine.grammar import GrammarCompiler
from llama_actors.engine.protocol import (
    ContextSettings,
    Limits,
    Logged,
    Picture,
    ProjectorFile,
    Sample,
    Sampling,
)
from llama_actors.errors import LoadError
from llama_actors.llama import hardware
from llama_actors.messages import Message, Role

START, END = 256, 257
PIECES = [*(bytes([byte]) for byte in range(256)), b"<|im_start|>", b"<|im_end|>"]

_NO_THOUGHTS = "<think></think>"
_TEMPLATE = (
    "{# Every role stays as it is, even 'developer'. #}"
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
    "{{ '' if loop.last else '\\n' }}"
    "{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    f"{{% if enable_thinking is false %}}{_NO_THOUGHTS}{{% endif %}}{{% endif %}}"
)


class Prompt(str):
    """The whole text that the model was given, chat template and all."""

    messages: list[Message]
    """The role and content of each. A prompt from `complete` has none."""
    tools: list[dict[str, Any]]
    """The OpenAI-style schemas of those on offer."""
    images: list[bytes]
    """The content of each, in order. In the text, one stands as `[image 640x480]`."""

    @classmethod
    def _of(cls, tokens: Sequence[int], pictures: Sequence[Picture] = ()) -> Self:
        prompt = cls(decode(tokens))
        prompt.messages, prompt.tools, prompt.images = [], [], [picture.data for picture in pictures]
        start = None
        for at, token in enumerate(tokens):
            if token == END and start is not None:
                role, _, content = decode(tokens[start:at]).partition("\n")
                if role == "tools":
                    prompt.tools = json.loads(content)
                else:
                    prompt.messages.append(Message(cast(Role, role), content))
            if token in (START, END):
                start = at + 1 if token == START else None
        return prompt


def decode(tokens: Sequence[int]) -> str:
    return b"".join(PIECES[token] for token in tokens if token >= 0).decode(errors="replace")


def encode(text: str) -> list[int]:
    return list(text.encode())


def spell(reply: Message, prompt: Prompt) -> list[int]:
    """What a model would write for this reply. Like a real one, it does not think when told not to."""
    thinks = reply.reasoning and not prompt.endswith(_NO_THOUGHTS)
    calls = (
        json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
        for call in reply.tool_calls
    )
    text = (
        (f"<think>{reply.reasoning}</think>" if thinks else "")
        + reply.content
        + "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    )
    return [*encode(text), END]


def write_gguf(path: Path) -> None:
    """A file with a vocabulary and no tensors, which is all that the application's side of a model reads."""
    import gguf

    # GPT-2 lists a byte as its Latin-1 character, or as the next spare one if that cannot be seen.
    spare = map(chr, itertools.count(256))
    names = [name if name.isprintable() and name != " " else next(spare) for name in map(chr, range(256))]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name("script")
    writer.add_chat_template(_TEMPLATE)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*names, PIECES[START].decode(), PIECES[END].decode()])
    writer.add_token_types([gguf.TokenType.NORMAL] * 256 + [gguf.TokenType.CONTROL] * 2)
    writer.add_token_merges([f"{names[0xFE]} {names[0xFF]}"])  # There must be one. UTF-8 never has this pair.
    writer.add_bos_token_id(START)
    writer.add_eos_token_id(END)
    writer.add_add_bos_token(False)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


_TRAINED_CONTEXT = 16384
_RAM_CACHE_BYTES = 1 << 26


class Faults:
    """What is to go wrong, and when. A test's thread sets it, and decode threads act on it.

    Moments are counted in tokens, across all requests, so that they do not depend on the clock.
    """

    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds
        self._changed = threading.Condition()
        self._tokens = 0
        self._stall_at = math.inf
        self._crashes_at: list[int] = []
        self._failing_loads = 0

    def crash(self, after_tokens: int, times: int) -> None:
        with self._changed:
            self._crashes_at = sorted(self._crashes_at + [self._tokens + after_tokens] * times)
            self._changed.notify_all()

    def stall(self, after_tokens: float) -> None:
        with self._changed:
            self._stall_at = self._tokens + after_tokens
            self._changed.notify_all()

    def fail_load(self, times: int) -> None:
        with self._changed:
            self._failing_loads = times

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def load(self) -> None:
        with self._changed:
            if self._failing_loads:
                self._failing_loads -= 1
                raise LoadError("the script failed this load")

    def step(self, tokens: int, interrupted: Callable[[], bool]) -> bool:
        """Take as long as a step that writes this many tokens should. Return false if it is interrupted."""
        with self._changed:
            self._changed.wait_for(interrupted, self._step_seconds if tokens else 0)
            self._changed.wait_for(
                lambda: interrupted() or self._crash_is_due() or self._tokens < self._stall_at
            )
            if interrupted():
                return False
            if self._crash_is_due():
                del self._crashes_at[0]
                raise RuntimeError("the script crashed this step")
            self._tokens += tokens
            return True

    def _crash_is_due(self) -> bool:
        return bool(self._crashes_at) and self._crashes_at[0] <= self._tokens


class ScriptedWeights:
    """`replies` holds the tokens to write for each request, which gives its number as its seed."""

    loaded_percent = 100
    encoding_pulse = None

    def __init__(self, replies: Mapping[int, list[int]], faults: Faults) -> None:
        self._replies = replies
        self._faults = faults

    def open(self, settings: ContextSettings) -> "ScriptedContext":
        self._faults.load()
        sizes = hardware.choose_sizes(settings, _TRAINED_CONTEXT, hardware.Footprint(1, 0), 1 << 30)
        ram_cache_bytes = _RAM_CACHE_BYTES if settings.ram_cache_bytes is None else settings.ram_cache_bytes
        return ScriptedContext(replace(sizes, ram_cache_bytes=ram_cache_bytes), self._replies, self._faults)

    @staticmethod
    @cache
    def grammars() -> GrammarCompiler:
        return GrammarCompiler(PIECES, [START], [END], encode)

    def lay_out(self, projector: ProjectorFile, width: int, height: int) -> tuple[list[int], bool]:
        return [*encode(f"[image {width}x{height}"), -1, *encode("]")], True

    def encoder(self, projector: ProjectorFile) -> "_Blank":
        return _Blank()

    def release_threads(self) -> None: ...
    def cancel_load(self) -> None: ...
    def unload(self) -> None: ...

    def drain_log(self) -> list[Logged]:
        return []


class _Blank:
    """An encoder, and its tile."""

    causal = True

    def encode(self, picture: Picture, tile: int) -> Self:
        return self

    def cancel(self) -> None: ...


class ScriptedContext:
    end_tokens = frozenset({END})
    pulse = 0

    def __init__(self, limits: Limits, replies: Mapping[int, list[int]], faults: Faults) -> None:
        self.limits = limits
        self._replies = replies
        self._faults = faults
        self._unwritten: dict[int, Iterator[int]] = {}
        self._interrupted = False

    def set_interrupted(self, value: bool) -> None:
        self._interrupted = value
        self._faults.wake()

    def piece(self, token: int, special: bool) -> bytes:
        return PIECES[token]

    def start_sampling(self, slot: int, sampling: Sampling, history: Sequence[int], produced: int) -> None:
        self._unwritten[slot] = iter(self._replies[sampling.seed][produced:])

    def run(self, entries: Sequence[Entry], masks: Masks) -> tuple[Outcome, list[list[Sample]]]:
        if not self._faults.step(sum(samples for _, _, samples in entries), lambda: self._interrupted):
            return "interrupted", []
        return "done", [
            [(next(self._unwritten[slot]), 0.0, [])] if samples else [] for slot, _, samples in entries
        ]

    def run_tile(self, slot: int, tile: object, count: int) -> Outcome:
        return "done"

    def draft(self, requests: Sequence[tuple[int, int, int]]) -> list[list[int]]:
        return [[] for _ in requests]

    def save(self, slot: int, start: int = 0, end: int = 0) -> Blob:
        return b"nothing"

    checkpoint = save

    def commit(self, dropped: Sequence[int]) -> None: ...
    def rewind(self, slot: int, length: int, checkpoint: Blob | None) -> None: ...
    def copy(self, source: int, target: int) -> None: ...
    def restore(self, slot: int, state: Blob, keep: int) -> None: ...
