"""What a model says about itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, Unpack

from llama_actors.actors import ChildStatus
from llama_actors.engine.protocol import Limits
from llama_actors.generation.call import Call
from llama_actors.generation.dispatcher import Dispatcher
from llama_actors.generation.exchange import Exchange, MakePrompt
from llama_actors.generation.options import Options, RequestOptions, checked_tokens
from llama_actors.generation.service import Service
from llama_actors.generation.stream import Start, Stream, reply_to
from llama_actors.hosting.files import ModelFiles
from llama_actors.hosting.replicas import ReplicaStats
from llama_actors.messages import Conversation, request_messages
from llama_actors.replies import Reply, Value
from llama_actors.sessions.handle import Session
from llama_actors.sessions.options import SessionOptions
from llama_actors.sessions.registry import Sessions
from llama_actors.validation import checked_text


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelInfo:
    name: str
    path: Path
    architecture: str
    parameters: int
    weights_bytes: int
    vocabulary_size: int
    context_size: int
    slots: int
    cache_size: int
    threads: int
    replicas: int = 1
    """Each has these slots, this cache and these threads."""
    drafter: Literal["mtp", "prompt_lookup"] | None
    chat_template: str | None = field(repr=False)
    metadata: Mapping[str, str] = field(repr=False)
    """The GGUF's scalar values, as text."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """A snapshot. The token counters run from the opening of the model, through restarts."""

    active: int
    queued: int
    restarts: int
    pid: int
    """Of the process that decodes; with several replicas, of the first."""
    kv_cache_bytes: int
    ram_cache_bytes: int
    disk_cache_bytes: int
    prompt_tokens: int = 0
    cached_tokens: int = 0
    prefilled_tokens: int = 0
    """Prompt tokens really computed: fewer after a cancel, and more after a crash."""
    completion_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    replicas: tuple[ReplicaStats, ...] = field(default=(), repr=False)


def describe(files: ModelFiles, limits: Limits, chat_template: str | None, replicas: int) -> ModelInfo:
    return ModelInfo(
        name=files.name,
        path=files.path,
        architecture=files.architecture,
        parameters=limits.parameters,
        weights_bytes=limits.weights_bytes,
        vocabulary_size=files.tokenizer.size,
        context_size=limits.context_size,
        slots=limits.slots,
        cache_size=limits.cache_size,
        threads=limits.threads,
        replicas=replicas,
        drafter=limits.drafter,
        chat_template=chat_template,
        metadata=MappingProxyType(files.metadata),
    )


def take_stats(dispatcher: Dispatcher) -> Stats:
    replicas = dispatcher.engines.replicas
    each = tuple(replica.stats() for replica in replicas)
    active = sum(one.active for one in each)
    gauges = [engine for replica in replicas for engine in replica.gauges.values()]
    # The engines on one machine share one folder.
    disks = {
        one.node: engine.disk_bytes
        for one, replica in zip(each, replicas, strict=True)
        for engine in replica.gauges.values()
    }
    return Stats(
        active=active,
        queued=len(dispatcher.requests) - active,
        restarts=sum(one.restarts for one in each),
        pid=each[0].pid,
        kv_cache_bytes=sum(engine.kv_bytes for engine in gauges),
        ram_cache_bytes=sum(engine.ram_bytes for engine in gauges),
        disk_cache_bytes=sum(disks.values()),
        replicas=each,
        **dispatcher.totals,
    )


class Model:
    """Survives restarts. Any number of tasks on one event loop may use it, and their requests batch."""

    def __init__(
        self,
        service: Service,
        sessions: Sessions,
        info: ModelInfo,
        status: Callable[[], ChildStatus],
    ) -> None:
        self.info = info
        self._service = service
        self._sessions = sessions
        self._status = status

    async def generate(
        self, prompt: Conversation, *, type: type[Value] | None = None, **options: Unpack[RequestOptions]
    ) -> Reply[Value]:
        """Answer one user message, or a list of messages, through the model's chat template."""
        return await reply_to(self._chat(prompt, {**options, "type": type}))

    def stream(self, prompt: Conversation, *, type: Any = None, **options: Unpack[RequestOptions]) -> Stream:
        """`generate`, as events."""
        return Stream(self._chat(prompt, {**options, "type": type}))

    async def complete(
        self,
        prompt: str | Sequence[int],
        *,
        type: type[Value] | None = None,
        **options: Unpack[RequestOptions],
    ) -> Reply[Value]:
        """Continue plain text, or token ids exactly as they are given. No template is applied."""
        return await reply_to(self._raw(prompt, {**options, "type": type}))

    def stream_complete(
        self, prompt: str | Sequence[int], *, type: Any = None, **options: Unpack[RequestOptions]
    ) -> Stream:
        """`complete`, as events."""
        return Stream(self._raw(prompt, {**options, "type": type}))

    async def tokenize(self, text: str, *, special: bool = False) -> list[int]:
        """No start token is added. Only with `special` does text such as `<|im_end|>` become that token."""
        self._service.check_usable()
        return await self._service.prompts.tokenize(checked_text("text", text), special=special)

    async def detokenize(self, tokens: Sequence[int], *, special: bool = True) -> str:
        """Without `special`, control tokens are left out."""
        self._service.check_usable()
        ids = checked_tokens("tokens", tokens, self.info.vocabulary_size)
        return await self._service.prompts.detokenize(ids, special=special)

    async def session(self, name: str, **options: Unpack[SessionOptions]) -> Session:
        """Open the conversation of this name, or resume it. The same name gives the same session."""
        return await self._sessions.open(name, options)

    async def has_session(self, name: str) -> bool:
        """Whether `session(name)` would resume one, and not make one."""
        return await self._sessions.has(name)

    async def list_sessions(self) -> list[str]:
        """The names of all sessions, open or not, oldest first."""
        return await self._sessions.names()

    async def delete_session(self, name: str) -> bool:
        """Erase a session, after any turns already sent to it. Return whether there was one."""
        return await self._sessions.delete(name)

    async def import_session(self, exported: str | bytes, *, name: str | None = None) -> Session:
        """Make a new session from the JSON of `Session.export`, under its own name or another."""
        return await self._sessions.restore(exported, name)

    def stats(self) -> Stats:
        return take_stats(self._service.dispatcher)

    def tree(self) -> ChildStatus:
        """A snapshot of the model's actor, of its replicas if it has several, and of its open sessions."""
        return self._status()

    def __repr__(self) -> str:
        return f"<Model {self.info.name!r}>"

    def _chat(self, prompt: Conversation, given: Mapping[str, Any]) -> Start:
        messages, prompts = request_messages(prompt), self._service.prompts
        return self._starter(
            lambda added, shaping: prompts.chat(messages + added, shaping), self._service.parse(given)
        )

    def _raw(self, prompt: str | Sequence[int], given: Mapping[str, Any]) -> Start:
        options, size = self._service.parse(given), self.info.vocabulary_size
        if options.shaping.needs_template:
            raise ValueError("tools, thinking and template_variables need the chat template; use generate()")
        raw = (
            checked_text("the prompt", prompt)
            if isinstance(prompt, str)
            else checked_tokens("the prompt", prompt, size)
        )
        return self._starter(lambda added, shaping: self._service.prompts.raw(raw), options)

    def _starter(self, make_prompt: MakePrompt, options: Options) -> Start:
        async def start(call: Call) -> None:
            exchange = Exchange(self._service, call, options, make_prompt)
            if options.shaping.is_free:
                await exchange.begin(call.end)  # The first round's ending is the call's.
            else:
                await exchange.begin()
                self._service.tasks.start_soon(exchange.finish_call)

        return start
