"""What an application holds of a model, and what the model says about itself."""

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Unpack

from anyio.abc import TaskGroup
from msgspec import Meta

from llama_actors.actors import ChildStatus
from llama_actors.actors.tasks import in_thread
from llama_actors.chat.prompts import Prompt, Shaping
from llama_actors.engine.protocol import CacheAbilities, DrafterKind
from llama_actors.feeds import OnError, check_many, checked_on_error
from llama_actors.generation.answer import MakePrompt, Responder
from llama_actors.generation.observing import Operation
from llama_actors.generation.options import RANDOM_SEED, Options, RequestOptions, checked_tokens
from llama_actors.generation.request import Handler, Request, Stream
from llama_actors.generation.timing import Histogram
from llama_actors.hosting.replicas import ReplicaStats
from llama_actors.images import Images
from llama_actors.messages import Conversation, Message, request_messages
from llama_actors.model.map import MapStream
from llama_actors.replies import Reply, Value
from llama_actors.sessions.options import SessionOptions, SessionSettings, checked_name, parse_page
from llama_actors.sessions.session import Session, Sessions
from llama_actors.sessions.store import SessionInfo
from llama_actors.sessions.transcript import import_json
from llama_actors.validation import checked_text, converted


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelInfo:
    """What a model's file holds, and what its options came to."""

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
    idle_slots: int = 0
    kernels: str = "upstream"
    """The instruction set of our CPU kernels, if any is in use: "avx512", "avx2" or "neon"."""
    drafter: DrafterKind | None
    cache: CacheAbilities = field(default_factory=CacheAbilities)
    gpu_layers: int = 0
    """The output counts as one."""
    cpu_moe: int = 0
    """How many layers keep their experts on the CPU."""
    thinking: tuple[bool, ...] = ()
    """The values that a request's `thinking` may have under this chat template."""
    special_tokens: Mapping[str, int] = field(default_factory=dict, repr=False)
    """By role: "start" and "end" if texts are to get them, and any "fim_prefix", "fim_suffix", "fim_middle",
    "fim_repository" and "fim_file", for filling in the middle of code."""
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
    encoded_tiles: int = 0
    """Tiles of images that the projector has encoded."""
    replicas: tuple[ReplicaStats, ...] = field(default=(), repr=False)
    results: Mapping[str, int] = field(default_factory=dict, repr=False, hash=False)
    """How many requests have ended with each finish reason, or with each type of error."""
    latencies: Mapping[str, Histogram] = field(default_factory=dict, repr=False, hash=False)
    """For each phase of `Timings`, for "total_seconds", and for "first_token_seconds"."""


class Model:
    """An open model, from `open_model` or from a supervisor. It stays valid through restarts.

    Any number of tasks on one event loop may use it, and their requests are decoded together. Cancelling a
    call stops its work. Once the model is closed or given up, its calls raise `ActorStopped`.
    """

    def __init__(
        self,
        responder: Responder,
        sessions: Sessions,
        info: ModelInfo,
        chores: TaskGroup,
        status: Callable[[], ChildStatus],
    ) -> None:
        self.info = info
        self._responder = responder
        self._sessions = sessions
        self._chores = chores
        self._status = status

    async def generate(
        self,
        prompt: Conversation,
        *,
        images: Images | None = None,
        type: type[Value] | None = None,
        **options: Unpack[RequestOptions],
    ) -> Reply[Value]:
        """Answer a chat, through the model's chat template.

        Args:
            prompt: One user message as a string, or a list of `Message`s and OpenAI-style dicts.
            images: Paths or contents of JPEG, PNG, WebP or GIF files, for a model that reads images. They go
                before the text of the user's last message.
            type: A class that the answer must be JSON for. `reply.value` is then an instance of it.
            **options: Sampling, limits, constraints and tools. See `RequestOptions`.

        Raises:
            ContextOverflow: The prompt leaves no room for a reply.
            Overloaded: The queue is at `max_queue`.
            InvalidConstraint: A constraint cannot be enforced.
            InvalidOutput: A constrained answer was cut short.
            ActorCrashed: This request crashes the engine.

        Example:
            reply = await model.generate("Why is the sky blue?", max_tokens=60)
            print(reply.text)
        """
        return await self._responder.requests.run(self._chat(prompt, images, {**options, "type": type}))

    def stream(
        self,
        prompt: Conversation,
        *,
        images: Images | None = None,
        type: Any = None,
        **options: Unpack[RequestOptions],
    ) -> Stream:
        """`generate`, as a `Stream` of events. Entering it starts the request, and raises any refusal."""
        return self._stream(self._chat(prompt, images, {**options, "type": type}))

    def map(
        self,
        prompts: Iterable[Conversation] | AsyncIterable[Conversation],
        *,
        type: type[Value] | None = None,
        on_error: OnError | None = "raise",
        **options: Unpack[RequestOptions],
    ) -> MapStream[Value]:
        """`generate` for each of any number of prompts, with the results in their order.

        It keeps every slot busy, reads only a little ahead of its caller, and is never refused for
        `max_queue`. An error that is no prompt's own always ends it, after the results that came before:
        the model has stopped, the options are bad, or `prompts` itself has raised.

        Args:
            prompts: An iterable or an async iterable, of whatever `generate` takes.
            on_error: `"raise"` ends the map at the first prompt that fails. `"return"` puts the error in
                that prompt's result, and goes on.

        Example:
            async with model.map(emails, type=Invoice, on_error="return") as results:
                async for result in results:
                    print(result.index, result.error or result.reply.value)
        """
        check_many("prompts", prompts, Iterable | AsyncIterable)
        return MapStream(
            self._responder,
            self._chores,
            self._chat_handler,
            prompts,
            self._parse({**options, "type": type}),
            is_seeded=options.get("seed") not in (None, RANDOM_SEED),
            on_error=checked_on_error(on_error),
        )

    async def complete(
        self,
        prompt: str | Sequence[int],
        *,
        type: type[Value] | None = None,
        special: bool = False,
        **options: Unpack[RequestOptions],
    ) -> Reply[Value]:
        """Continue plain text, or token ids exactly as they are given.

        It is like `generate`, but no template is applied, so it takes no images, tools or `thinking`. Only
        with `special` does text such as `<|im_end|>` become that control token.
        """
        return await self._responder.requests.run(self._raw(prompt, special, {**options, "type": type}))

    def stream_complete(
        self,
        prompt: str | Sequence[int],
        *,
        type: Any = None,
        special: bool = False,
        **options: Unpack[RequestOptions],
    ) -> Stream:
        """`complete`, as a `Stream` of events."""
        return self._stream(self._raw(prompt, special, {**options, "type": type}))

    async def tokenize(self, text: str, *, special: bool = False) -> list[int]:
        """Return the token ids of a text, with no start token.

        Only with `special` does text such as `<|im_end|>` become that control token.
        """
        self._responder.router.check_usable()
        return await self._responder.prompts.tokenize(checked_text("text", text), special=special)

    async def detokenize(self, tokens: Sequence[int], *, special: bool = True) -> str:
        """Return the text of token ids. Without `special`, control tokens are left out."""
        self._responder.router.check_usable()
        ids = checked_tokens("tokens", tokens, self.info.vocabulary_size)
        return await self._responder.prompts.detokenize(ids, special=special)

    def token_bytes(self, token: int) -> bytes:
        """Return what one token stands for, which may be only part of a character."""
        [checked] = checked_tokens("token", [token], self.info.vocabulary_size)
        return self._responder.prompts.tokenizer.piece(checked)

    async def count_tokens(
        self, prompt: Conversation, *, images: Images | None = None, **options: Unpack[RequestOptions]
    ) -> int:
        """Return the `prompt_tokens` that `generate` would have, with the template, any tools and any images.

        Raises:
            ContextOverflow: Only if the prompt is so far past the context's size that counting is given up.
            InvalidConstraint: As for `generate`.
        """
        self._responder.router.check_usable()
        prompts, shaping = self._responder.prompts, self._responder.parse(options).shaping
        made = await prompts.chat(request_messages(prompt, images), shaping)
        await prompts.expect(made, shaping)
        return len(made.tokens)

    async def session(self, name: str, **options: Unpack[SessionOptions]) -> Session:
        """Open the conversation of this name: the one that is open, a stored one, or else a new one.

        It shows what any worker has stored so far. The options that are given replace those that it has. A
        refusal changes nothing.

        Raises:
            ValueError: It has another history than `messages`, or is open with other `dedicated` options. Or
                an image in `messages` cannot be read.
            Overloaded: `max_dedicated_sessions` are open already.
            StoreError: The store cannot be read or written.

        Example:
            chat = await model.session("alice", system="Answer briefly.")
            await chat.send("My name is Alice.")
        """
        return await self._sessions.open(name, options)

    async def has_session(self, name: str) -> bool:
        """Whether there is a session of this name, open or stored. It creates nothing."""
        self._responder.router.check_usable()
        return await self._sessions.home.store.has(checked_name(name))

    async def list_sessions(self) -> list[str]:
        """The names of all sessions, open or not, oldest first."""
        self._responder.router.check_usable()
        return await self._sessions.home.store.names()

    async def find_sessions(
        self,
        prefix: str = "",
        *,
        limit: int = 100,
        after: SessionInfo | str | None = None,
        unfinished: bool = False,
    ) -> list[SessionInfo]:
        """A page of the sessions whose names begin with `prefix`. The last to have changed comes first.

        Args:
            limit: The most that a page holds, up to 10,000.
            after: The last session of the page before, or its `cursor`.
            unfinished: Only those that have `unfinished_turns`.

        Example:
            page = await model.find_sessions(prefix="alice/", limit=20)
            more = await model.find_sessions(prefix="alice/", limit=20, after=page[-1])
        """
        self._responder.router.check_usable()
        cursor = after.cursor if isinstance(after, SessionInfo) else after
        page = parse_page(prefix, limit, cursor)
        return await self._sessions.home.store.find(*page, converted("unfinished", unfinished, bool))

    async def delete_session(self, name: str) -> bool:
        """Erase a session and its cached state, after any turns already sent. Return whether it existed."""
        return await self._sessions.delete(name)

    async def import_session(self, exported: str | bytes, *, name: str | None = None) -> Session:
        """Make a new session from the JSON of `Session.export`, or from a JSON list of messages.

        Raises:
            ValueError: The JSON is not such a document, or has an image that cannot be read. Or its name is
                missing or taken, so give a `name`.
        """
        own_name, transcript = await in_thread(lambda: import_json(exported))
        if (name := own_name if name is None else name) is None:
            raise ValueError("the exported session has no name; give one with name=...")
        return await self._sessions.create(name, transcript, SessionSettings())

    async def drain(self, seconds: float) -> None:
        """Refuse new requests for good, and give those under way so long to finish. Call it before a deploy.

        The rest then fail with `ActorStopped`. Started turns among them stay in the store, and their leases
        are released, so another worker can carry them on at once.

        Example:
            await model.drain(20)
        """
        await self._responder.requests.drain(converted("seconds", seconds, Annotated[float, Meta(ge=0)]))

    def stats(self) -> Stats:
        """A snapshot of the model's load, caches and token counters."""
        # Whatever is iterated is copied first, since a metrics exporter calls this from its own thread.
        router, tally = self._responder.router, self._responder.observer.tally
        each = tuple(replica.stats() for replica in router.replicas)
        gauges = [
            (one.node, engine)
            for one, replica in zip(each, router.replicas, strict=True)
            for engine in replica.gauges.copy().values()
        ]
        return Stats(
            active=(active := sum(one.active for one in each)),
            queued=len(router.tickets) - active,
            restarts=sum(one.restarts for one in each),
            pid=each[0].pid,
            kv_cache_bytes=sum(engine.kv_bytes for _, engine in gauges),
            ram_cache_bytes=sum(engine.ram_bytes for _, engine in gauges),
            # The engines on one machine share one folder.
            disk_cache_bytes=sum({node: engine.disk_bytes for node, engine in gauges}.values()),
            replicas=each,
            results=dict(tally.results),
            latencies=tally.latencies.copy(),
            **dict(router.totals),
        )

    def tree(self) -> ChildStatus:
        """A snapshot of the model's actor, of its replicas if it has several, and of its open sessions."""
        return self._status()

    def __repr__(self) -> str:
        return f"<Model {self.info.name!r}>"

    def _parse(self, given: Mapping[str, Any]) -> Options:
        self._responder.check_open()
        return self._responder.parse(given)

    def _chat(self, prompt: Conversation, images: Images | None, given: Mapping[str, Any]) -> Handler[Reply]:
        return self._chat_handler(request_messages(prompt, images), self._parse(given))

    def _chat_handler(self, messages: list[Message], options: Options) -> Handler[Reply]:
        def make_prompt(added: list[Message], shaping: Shaping) -> Awaitable[Prompt]:
            if added and options.shaping.continue_final_message:  # The first round finished the last message.
                begun, rest = messages[-1], added[0]
                whole = replace(begun, content=begun.content + rest.content, tool_calls=rest.tool_calls)
                return self._responder.prompts.chat([*messages[:-1], whole, *added[1:]], shaping)
            return self._responder.prompts.chat(messages + added, shaping)

        return partial(self._answer, "chat", messages, options, make_prompt)

    def _raw(self, prompt: str | Sequence[int], special: bool, given: Mapping[str, Any]) -> Handler[Reply]:
        options, size = self._parse(given), self.info.vocabulary_size
        if options.shaping.needs_template:
            raise ValueError(
                "tools, thinking, template_variables and continue_final_message need the chat template; "
                "use generate()"
            )
        raw = (
            checked_text("the prompt", prompt)
            if isinstance(prompt, str)
            else checked_tokens("the prompt", prompt, size)
        )
        make_prompt = partial(self._responder.prompts.raw, raw, special=converted("special", special, bool))
        sent = [Message("user", raw)] if isinstance(raw, str) else []
        return partial(self._answer, "text_completion", sent, options, lambda added, shaping: make_prompt())

    def _stream(self, handler: Handler[Reply]) -> Stream:
        return Stream(partial(Request, self._responder.requests, handler), enters_when_accepted=True)

    async def _answer(
        self,
        operation: Operation,
        sent: list[Message],
        options: Options,
        make_prompt: MakePrompt,
        request: Request,
    ) -> Reply:
        with self._responder.observer.watching(request, sent, operation), request.cancellable():
            await self._responder.answer(request, options, make_prompt)
        return request.reply()
