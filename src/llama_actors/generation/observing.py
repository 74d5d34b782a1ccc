"""What operators see of a request: its two log lines, its span, and its part in the model's statistics."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeAlias

from llama_actors import tracing
from llama_actors.generation.options import Options
from llama_actors.generation.request import Request
from llama_actors.generation.timing import Tally
from llama_actors.log import Logger
from llama_actors.messages import Message
from llama_actors.replies import PHASES, Reply, Timings

log = Logger("llama_actors.model")
Operation: TypeAlias = Literal["chat", "text_completion"]


@dataclass(frozen=True, slots=True)
class Observer:
    model: str
    tally: Tally = field(default_factory=Tally)

    @contextmanager
    def watching(
        self,
        request: Request,
        messages: Sequence[Message],
        operation: Operation = "chat",
        session: str | None = None,
    ) -> Iterator[None]:
        """Goes around a request's whole life. `messages` are what its caller sent."""
        request.stopwatch.begin("turn_seconds" if session else "prepare_seconds")
        log.info("request started", model=self.model, session=session)
        failure = None
        with tracing.span(operation, self.model) as span:
            try:
                yield
            except BaseException as error:
                failure = type(error).__name__
                raise
            finally:
                reply = request.reply()
                result, first_token = failure or reply.finish_reason, request.stopwatch.first_token_seconds
                self.tally.add(result, reply.timings, first_token)
                figures = asdict(reply.usage) | rounded(reply.timings)
                log.info("request ended", model=self.model, session=session, result=result, **figures)
                if span:
                    span.set(
                        (_asked(request.options) if request.options else {}) | _answered(reply, first_token)
                    )
                    span.set(
                        {"gen_ai.conversation.id": session, "gen_ai.request.stream": bool(request.reader)}
                    )
                if span and span.takes_content:
                    written = tracing.described(reply.messages, finish_reason=reply.finish_reason)
                    span.set(
                        {
                            "gen_ai.input.messages": tracing.described(messages),
                            "gen_ai.output.messages": written,
                        }
                    )


def rounded(timings: Timings) -> dict[str, float]:
    return {name: round(getattr(timings, name), 4) for name in (*PHASES, "total_seconds")}


def _asked(options: Options) -> dict[str, Any]:
    names = ("temperature", "top_k", "top_p", "presence_penalty", "frequency_penalty")
    values = {name: getattr(options.sampling, name) for name in names} | {"max_tokens": options.max_tokens}
    return {f"gen_ai.request.{name}": value for name, value in values.items()}


def _answered(reply: Reply, first_token_seconds: float | None) -> dict[str, Any]:
    return {
        "gen_ai.response.id": reply.request_id,
        "gen_ai.response.finish_reasons": [reply.finish_reason],
        "gen_ai.response.time_to_first_chunk": first_token_seconds,
        "gen_ai.usage.input_tokens": reply.usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": reply.usage.cached_tokens,
        "gen_ai.usage.output_tokens": reply.usage.completion_tokens,
    } | {f"llama_actors.{name}": seconds for name, seconds in asdict(reply.timings).items()}
