"""What the users of one episode share, and how any of their requests is judged."""

from collections import Counter
from dataclasses import dataclass, field

from llama_actors import ActorCrashed, ActorStopped, Embedder, Message, Model, Overloaded, Reply
from tests.support.soak.manners import PATIENT, Attempt
from tests.support.soak.oracle import Claim
from tests.support.soak.sabotage import Saboteur
from tests.support.soak.setting import Setting

_CRASHES_THAT_FAIL_A_REQUEST = 3


@dataclass
class Scene:
    setting: Setting
    model: Model
    pool: Embedder
    saboteur: Saboteur
    counts: Counter[str]
    claims: list[Claim] = field(default_factory=list)
    closed: bool = False

    def judge(self, attempt: Attempt, blows: int) -> None:
        """Whether it ended in a way that its order, its manner and the blows in its time allow."""
        order, ending = attempt.order, attempt.ending
        self.counts.update(["requests", f"requests: {order.kind}", f"callers: {attempt.manner}"])
        if isinstance(ending, Exception):
            self.counts[f"endings: {type(ending).__name__}"] += 1
            deserved = type(ending) is order.error and order.cause in str(ending)
            if not (deserved or self._excuses(ending, blows)):
                raise AssertionError(f"failures stay small: {order} failed with {ending!r}") from ending
        elif ending is None:
            self.counts["endings: not waited for"] += 1
            assert attempt.manner not in (*PATIENT, "stream.cancel"), f"one ending: none came for {attempt}"
        else:
            self.counts[f"endings: {ending.finish_reason}"] += 1
            self.counts["tokens"] += ending.usage.completion_tokens
            self.counts["tokens drafted"] += ending.usage.drafted_tokens
            if attempt.finished:
                assert order.error is None, f"failures stay small: {order} was answered"
            else:
                assert attempt.manner == "stream.cancel", f"one ending: nobody cancelled {attempt}"

    def claim(self, attempt: Attempt, prompts: list[list[Message]]) -> None:
        """Have the oracle look at whatever text the caller got."""
        reply = attempt.reply
        # A call that is cut short comes out as text, which is no part of the whole reply.
        amid_call = attempt.order.kind == "tool" and not attempt.order.tool_runs
        if attempt.finished or (attempt.text and not attempt.order.error and not amid_call):
            self.claims.append(Claim(attempt.order, prompts, attempt.text, attempt.finished, reply))

    def expect_reuse(self, reply: Reply, tokens: int, occasion: str) -> None:
        """A snapshot is passed over for a slot that holds nearly as much."""
        self.counts[f"reuse checked: {occasion}"] += 1
        assert reply.usage.prompt_tokens > reply.usage.cached_tokens >= tokens * 15 // 16, (
            f"reuse: {tokens} tokens were there for {occasion}, and the reply has {reply.usage}"
        )

    def expect_no_reuse(self, reply: Reply) -> None:
        self.counts["reuse checked: none in a new scope"] += 1
        assert reply.usage.cached_tokens == 0, f"reuse: a new scope had {reply.usage}"

    def _excuses(self, error: Exception, blows: int) -> bool:
        return (
            (isinstance(error, Overloaded) and self.setting.max_queue is not None)
            or (isinstance(error, ActorCrashed) and blows >= _CRASHES_THAT_FAIL_A_REQUEST)
            or (isinstance(error, ActorStopped) and self.closed)
        )
