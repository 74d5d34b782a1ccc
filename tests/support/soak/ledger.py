"""What a session's transcript has to be, given only what its caller saw."""

from dataclasses import dataclass

from llama_actors import Message, Reply
from tests.support.soak.manners import Attempt
from tests.support.soak.oracle import Claim
from tests.support.soak.scene import Scene


@dataclass
class Turn:
    attempt: Attempt
    keeps: bool
    """Whether it was sent with `on_cancel="keep"`."""
    healed: int
    """The saboteur's count when it was sent."""


class Ledger:
    """A caller that gave up does not know whether its turn was committed, so turns are settled later."""

    def __init__(self, scene: Scene, history: list[Message]) -> None:
        self.history = history
        self.unsettled: list[Turn] = []
        self.computed: tuple[Turn, Reply] | None = None
        """The last turn, if all of its tokens will begin the next prompt."""
        self._scene = scene

    @property
    def starts(self) -> list[int]:
        return [at for at, message in enumerate(self.history) if message.role == "user"]

    def settle(self, found: list[Message]) -> None:
        """`found` is the session's history, at a time when it has no turn under way."""
        assert found[: len(self.history)] == self.history, f"transcript: {self.history} became {found}"
        while self.unsettled:
            turn, rest = self.unsettled.pop(0), found[len(self.history) :]
            question = Message("user", turn.attempt.order.message)
            end = next((at for at, message in enumerate(rest) if at and message.role == "user"), None)
            stored = rest[:end] if rest[:1] == [question] else []
            prompts = self._prompts(turn.attempt, question)
            self._scene.claim(turn.attempt, prompts)
            self._check_stored(turn, stored[1:], prompts)
            self._check_reuse(turn)
            assert len(stored) != 1, "transcript: it has half a turn"
            self.history += stored
        assert found == self.history, f"transcript: nobody sent {found[len(self.history) :]}"

    def rewound(self, turns: int) -> list[Message]:
        return self.history[: self.starts[-turns]]

    def reusable_tokens(self, reply: Reply) -> int:
        """How much of its prompt had to be there, for the reply that follows this history."""
        if self.computed is None or self._scene.saboteur.blows_since(self.computed[0].healed):
            return 0
        last = self.computed[1]
        same_start = reply.trimmed_messages == last.trimmed_messages
        return last.usage.prompt_tokens + last.usage.completion_tokens - 1 if same_start else 0

    def _prompts(self, attempt: Attempt, question: Message) -> list[list[Message]]:
        system, history = self.history[:1], self.history[1:]
        cuts = [at - 1 for at in self.starts] + [len(history)]
        if attempt.finished and attempt.reply:
            assert attempt.reply.trimmed_messages in cuts, "transcript: a trim split a turn"
            cuts = [attempt.reply.trimmed_messages]
            self._scene.counts["turns with a trimmed history"] += cuts != [0]
        return [[*system, *history[cut:], question] for cut in cuts]

    def _check_stored(self, turn: Turn, answer: list[Message], prompts: list[list[Message]]) -> None:
        attempt, counts = turn.attempt, self._scene.counts
        if isinstance(attempt.ending, Reply):
            kept = attempt.ending.messages if attempt.finished or turn.keeps else ()
            assert tuple(answer) == kept, f"transcript: it has {answer} for {attempt}"
        elif attempt.ending or attempt.order.error:
            kept_part = turn.keeps and not attempt.ending and answer == [Message("assistant", attempt.text)]
            assert kept_part or not answer, f"transcript: it has {answer} for the failed {attempt}"
        elif turn.keeps and attempt.text and answer in ([], [Message("assistant", attempt.text)]):
            assert answer or self._scene.closed, f"transcript: it lacks what was read of {attempt}"
        elif answer:
            counts["turns committed as their caller gave up"] += 1
            roles = ["assistant", "tool", "assistant"] if attempt.order.kind == "tool" else ["assistant"]
            assert [message.role for message in answer] == roles, f"transcript: {answer} is no whole turn"
            text = "".join(message.content for message in answer if message.role == "assistant")
            self._scene.claims.append(Claim(attempt.order, prompts, text, whole=True))
        counts["turns stored" if answer else "turns that left no trace"] += 1

    def _check_reuse(self, turn: Turn) -> None:
        attempt, reply = turn.attempt, turn.attempt.reply
        if not (attempt.finished and reply and attempt.order.kind != "tool"):
            self.computed = None
            return
        if (tokens := self.reusable_tokens(reply)) and self._scene.setting.keeps_each_sessions_state:
            self._scene.expect_reuse(reply, tokens, "a session's next turn")
        # Other text may be tokenized in another way than it was written.
        self.computed = (turn, reply) if attempt.order.kind == "plain" else None
