"""What an application holds of a model."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Unpack

from llama_actors.chat.prompts import Prompt
from llama_actors.generation.call import Call
from llama_actors.generation.options import RequestOptions, checked_tokens
from llama_actors.generation.service import Service
from llama_actors.generation.stream import Stream, reply_to
from llama_actors.messages import Conversation, as_messages
from llama_actors.replies import Reply
from llama_actors.runtime.status import ModelInfo, Stats, Vitals, take_stats
from llama_actors.sessions.handle import Session
from llama_actors.sessions.options import SessionOptions
from llama_actors.sessions.registry import Sessions
from llama_actors.validation import checked_text


class Model:
    """Survives restarts. Any number of tasks on one event loop may use it, and their requests batch."""

    def __init__(self, service: Service, sessions: Sessions, info: ModelInfo, vitals: Vitals) -> None:
        self.info = info
        self._service = service
        self._sessions = sessions
        self._vitals = vitals

    async def generate(self, prompt: Conversation, **options: Unpack[RequestOptions]) -> Reply:
        """Answer one user message, or a list of messages, through the model's chat template."""
        return await reply_to(self._chat(prompt, options))

    def stream(self, prompt: Conversation, **options: Unpack[RequestOptions]) -> Stream:
        """`generate`, as events."""
        return Stream(self._chat(prompt, options))

    async def complete(self, prompt: str | Sequence[int], **options: Unpack[RequestOptions]) -> Reply:
        """Continue plain text, or token ids exactly as they are given. No template is applied."""
        return await reply_to(self._raw(prompt, options))

    def stream_complete(self, prompt: str | Sequence[int], **options: Unpack[RequestOptions]) -> Stream:
        """`complete`, as events."""
        return Stream(self._raw(prompt, options))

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
        return take_stats(self._service.dispatcher, self._vitals)

    def __repr__(self) -> str:
        return f"<Model {self.info.name!r}>"

    def _chat(self, prompt: Conversation, options: RequestOptions) -> Callable[[Call], Awaitable[None]]:
        return self._starter(partial(self._service.prompts.chat, as_messages(prompt)), options)

    def _raw(self, prompt: str | Sequence[int], options: RequestOptions) -> Callable[[Call], Awaitable[None]]:
        size = self.info.vocabulary_size
        given = (
            checked_text("the prompt", prompt)
            if isinstance(prompt, str)
            else checked_tokens("the prompt", prompt, size)
        )
        return self._starter(partial(self._service.prompts.raw, given), options)

    def _starter(
        self, make_prompt: Callable[[], Awaitable[Prompt]], given: RequestOptions
    ) -> Callable[[Call], Awaitable[None]]:
        service = self._service
        options = service.parse(given)

        async def start(call: Call) -> None:
            with service.place_in_queue():
                service.submit(call, await make_prompt(), options, call.end)

        return start
