"""What an application holds of a model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

from llama_actors.actors import ChildStatus
from llama_actors.generation.call import Call
from llama_actors.generation.exchange import Exchange, MakePrompt
from llama_actors.generation.options import Options, RequestOptions, checked_tokens
from llama_actors.generation.service import Service
from llama_actors.generation.stream import Start, Stream, reply_to
from llama_actors.messages import Conversation, as_messages
from llama_actors.replies import Reply, Value
from llama_actors.runtime.status import ModelInfo, Stats, take_stats
from llama_actors.sessions.handle import Session
from llama_actors.sessions.options import SessionOptions
from llama_actors.sessions.registry import Sessions
from llama_actors.validation import checked_text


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
        messages, prompts = as_messages(prompt), self._service.prompts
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
