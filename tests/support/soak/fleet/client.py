"""One of the clients that use the workers at once. Each of its requests goes to either of them."""

import json
import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import anyio
import msgspec
import numpy as np

from llama_actors import Image, Message, Reply, Text
from llama_actors.generation.journal import Emitted
from llama_actors.sessions.journal import encode
from llama_actors.sessions.ledger import OUTCOME_UNKNOWN
from tests.images.tiny_vision import picture
from tests.support.driving import gather
from tests.support.soak.fleet.protocols import PROTOCOLS, Json, Said, for_http
from tests.support.soak.fleet.worker import Call, Served, order_of
from tests.support.soak.fleet.workers import Workers
from tests.support.soak.oracle import Claim
from tests.support.soak.orders import Order


@dataclass
class Notes:
    """What the clients have been told in a round, to be checked at the rest after it."""

    claims: defaultdict[str, list[Claim]] = field(default_factory=lambda: defaultdict(list))
    """By model."""
    histories: dict[tuple[str, str], list[Message]] = field(default_factory=dict)
    """By model and session."""
    tool_results: set[int] = field(default_factory=set)
    """The seeds of the orders whose tool has given a result."""
    responses: set[str] = field(default_factory=set)
    unanswered_responses: int = 0
    """Those whose worker was killed before it told their id."""


@dataclass
class Client:
    workers: Workers
    models: dict[str, Served]
    vectors: dict[str, np.ndarray]
    notes: Notes
    counts: Counter[str]
    rng: random.Random

    async def act(self) -> None:
        act = self.rng.choice([self.chat, self.chat, self.respond, self.ask, self.ask, self.embed])
        await act(self.rng.choice(list(self.models)))

    async def embed(self, model: str) -> None:
        texts = self.rng.choices(list(self.vectors), k=self.rng.choice([1, 3, 40]))
        body = {"model": "encoder", "input": texts}
        [answer] = await self.workers.insist(self.rng, "POST", "/v1/embeddings", body)
        got = [each["embedding"] for each in answer["data"]]
        assert np.allclose(got, [self.vectors[text] for text in texts], atol=2e-3), "exactness: a vector"
        self.counts["vectors compared"] += len(texts)

    async def ask(self, model: str) -> None:
        """A request that stores nothing. Some are given up at a moment, perhaps before their first token."""
        name, order = self.rng.choice(list(PROTOCOLS)), for_http(order_of(self.rng.getrandbits(48)))
        protocol, prompt = PROTOCOLS[name], [self._question(model, order)]
        body = protocol.body(model, order, prompt) | ({"store": False} if name == "Responses" else {})
        self.counts[f"requests: {name}"] += 1
        with anyio.move_on_after(self.rng.choice([math.inf, math.inf, self.rng.uniform(0, 0.1)])) as wait:
            heard = await self.workers.ask(self.rng, "POST", protocol.path, body, self._patience())
            said = protocol.read(heard.events)
            assert said.is_whole or not heard.is_whole, f"lost: the end of {heard}"
            self._claim(model, order, prompt, said)
        self.counts["requests given up at a moment"] += wait.cancelled_caught

    async def respond(self, model: str) -> None:
        """A conversation of stored responses, some in the background."""
        rng, protocol, prompt, previous = self.rng, PROTOCOLS["Responses"], [], None
        for _ in range(3):
            order, background = for_http(order_of(rng.getrandbits(48))), rng.random() < 0.6
            prompt = [*prompt, self._question(model, order)]
            fields = {"previous_response_id": previous, "background": background}
            body = protocol.body(model, order, prompt[-1:]) | fields
            self.counts[
                "requests: Responses, in the background" if background else "requests: Responses"
            ] += 1
            heard = await self.workers.ask(rng, "POST", protocol.path, body, self._patience())
            if not (events := heard.events):
                self.notes.unanswered_responses += 1
                return
            previous = events[0]["response"]["id"]
            path, cancels = f"{protocol.path}/{previous}", background and rng.random() < 0.2
            if cancels:
                await self.workers.insist(rng, "POST", f"{path}/cancel")
            while background and not heard.is_whole:
                rest = f"{path}?stream=true&starting_after={len(events) - 1}"
                events += (heard := await self.workers.ask(rng, "GET", rest, None, self._patience())).events
            self._claim(model, order, prompt, said := protocol.read(events))
            if not (heard.is_whole or said.is_whole):
                self.notes.unanswered_responses += 1  # It may have been stored before the reader left.
                return
            assert said.is_whole or cancels, f"lost: the end of {events}"
            self.notes.responses.add(previous)
            again = await self.workers.insist(rng, "GET", f"{path}?stream=true")
            assert again == events, f"events: {events} were read again as {again}"
            self.counts["events read twice"] += len(events)
            if said.arguments or not said.is_whole:
                self.counts["responses cancelled"] += not said.is_whole
                return
            prompt = [*prompt, Message("assistant", said.text)]

    async def chat(self, model: str) -> None:
        """A session of a few turns. After each, its history must be what the client was told."""
        rng, name, history = self.rng, f"chat {self.rng.getrandbits(64)}", []
        for _ in range(rng.randint(1, 3)):
            order = order_of(seed := rng.getrandbits(48))
            call = Call(model, name, seed, [self._question(model, order)])
            lines = await (self._start(call) if rng.random() < 0.7 else self._send(call))
            parts = [msgspec.convert(line["part"], Emitted).part for line in lines if "part" in line]
            text = "".join(part.text for part in parts if isinstance(part, Text))
            reply = msgspec.convert(lines[-1]["reply"], Reply) if lines and "reply" in lines[-1] else None
            prompt, stored = history + call.sent, await self.history(model, name)
            answer = stored[len(prompt) :]
            assert stored == (prompt + answer if answer else history), f"history: {history} became {stored}"
            if reply:
                assert reply.text == text, f"events: {parts} ended in {reply}"
                kept = [] if reply.finish_reason == "cancelled" else list(reply.messages)
                assert answer == kept, f"history: {reply} was stored as {answer}"
            said = "".join(message.content for message in answer if message.role == "assistant")
            assert said.startswith(text) or not answer, f"history: {text!r} was stored as {answer}"
            results = [message.content for message in answer if message.role == "tool"]
            if OUTCOME_UNKNOWN in results:
                self.counts["tool runs with an unknown outcome"] += 1
            elif answer:
                self.notes.claims[model].append(Claim(order, [prompt], said, True, reply))
                self.notes.tool_results.update([seed] * bool(results))
            else:
                self._claim(model, order, prompt, Said(text, "", is_whole=False))
            self.counts["turns stored" if answer else "turns that left no trace"] += 1
            history = stored
        self.notes.histories[model, name] = history

    async def history(self, model: str, session: str) -> list[Message]:
        [line] = await self.workers.insist(self.rng, *_request("history", Call(model, session)))
        return msgspec.convert(line["history"], list[Message])

    async def delete(self, model: str, session: str) -> None:
        await self.workers.insist(self.rng, *_request("delete", Call(model, session)))

    async def _send(self, call: Call) -> list[Json]:
        self.counts["requests: plain turns"] += 1
        return (await self.workers.ask(self.rng, *_request("send", call), self._patience())).events

    async def _start(self, call: Call) -> list[Json]:
        """Two readers race to start the same turn. Each starts it again whenever its stream breaks."""

        async def read(cancels: bool) -> list[Json]:
            lines: list[Json] = []
            while not lines or "reply" not in lines[-1]:
                rest = _request("start", msgspec.structs.replace(call, after=len(lines)))
                lines += (await self.workers.ask(self.rng, *rest, self._patience())).events
                if cancels and lines:
                    await self.workers.insist(self.rng, *_request("cancel", call))
            return lines

        self.counts["requests: started turns"] += 1
        cancels = self.rng.random() < 0.25
        first, second = await gather(read(cancels), read(cancels=False))
        assert first == second, f"events: one reader had {first}, and the other {second}"
        self.counts["events read twice"] += len(first)
        if first[-1]["reply"]["finish_reason"] == "cancelled":
            assert cancels, f"lost: nobody cancelled {call}"
            self.counts["started turns cancelled"] += 1
        return first

    def _question(self, model: str, order: Order) -> Message:
        """There are few pictures, so that one session often frees one just as another takes it up."""
        number = self.rng.choice([0, 1, 1, 2]) * self.models[model].takes_images
        self.counts["images sent"] += number
        images = [Image(picture(seed)) for seed in self.rng.sample(range(12), number)]
        return Message("user", order.message, images=images)

    def _patience(self) -> float:
        return self.rng.choice([math.inf, math.inf, 1, self.rng.randint(1, 20)])

    def _claim(self, model: str, order: Order, prompt: list[Message], said: Said) -> None:
        # A call that is cut short comes out as text, which is no part of the whole reply.
        if said.is_whole or (said.text and order.kind != "tool"):
            calls = [json.loads(said.arguments)] if said.arguments else []
            claim = Claim(order, [prompt], said.text, said.is_whole, calls=calls if said.is_whole else None)
            self.notes.claims[model].append(claim)


def _request(verb: str, call: Call) -> tuple[str, str, Json]:
    return "POST", f"/sessions/{verb}", json.loads(encode(call))
