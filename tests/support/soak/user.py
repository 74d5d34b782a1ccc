"""One of the tasks that use the model at once."""

import random
from functools import partial
from itertools import count

import numpy as np

from llama_actors import Message
from tests.support.soak.chat import Chat
from tests.support.soak.manners import Attempt, draw_manner
from tests.support.soak.orders import SYSTEM_PROMPTS, draw_order
from tests.support.soak.scene import Scene
from tests.support.soak.setting import CHATS_PER_USER
from tests.support.soak.vectors import embed
from tests.support.tiny import words

_ACTS = {
    "ask": 14,
    "embed": 4,
    "turn": 20,
    "talk": 3,
    "two turns": 2,
    "new": 2,
    "fork": 2,
    "rewind": 2,
    "reopen": 2,
}


class User:
    def __init__(self, scene: Scene, name: str, seed: float, vectors: dict[str, np.ndarray]) -> None:
        self.chats: list[Chat] = []
        self.rng = random.Random(seed)
        self._scene, self._vectors = scene, vectors
        self._names = (f"{name}, {number}" for number in count())

    async def act(self) -> None:
        rng = self.rng
        [act] = rng.choices(list(_ACTS), list(_ACTS.values())) if self.chats else ["new"]
        if act in ("new", "fork") and len(self.chats) == CHATS_PER_USER:
            await self.chats.pop(rng.randrange(CHATS_PER_USER)).delete()
        chat = rng.choice(self.chats + self.chats[-1:] * 2) if self.chats else None
        match act, chat:
            case "ask", _:
                await self._ask()
            case "embed", _:
                await embed(self._scene, rng, self._vectors)
            case "turn", Chat():
                await chat.take_turn(rng)
            case "talk", Chat():
                for _ in range(3):
                    await chat.talk(rng)
            case "two turns", Chat():
                await chat.take_two_turns_at_once(rng)
            case "fork", Chat():
                self.chats += filter(None, [await chat.fork(rng, next(self._names))])
            case "rewind", Chat():
                await chat.rewind(rng)
            case "reopen", Chat():
                await chat.reopen(rng)
            case _:
                await self._begin_chat()

    async def _begin_chat(self) -> None:
        rng = self.rng
        history = [Message("system", rng.choice(SYSTEM_PROMPTS))]
        if rng.random() < 0.1:  # It will soon outgrow the context.
            history += [Message(role, words(120, rng.getrandbits(32))) for role in ["user", "assistant"] * 4]
        options = {"dedicated": rng.random() < 0.25, "cache_scope": rng.choice(["", "", "tenant"])}
        self.chats.append(Chat(self._scene, next(self._names), history, options))
        await self.chats[-1].open(messages=history)
        self._scene.counts["sessions begun"] += 1

    async def _ask(self) -> None:
        """Outside any session, and now and then in a scope that nobody has used."""
        rng, scene = self.rng, self._scene
        order, scope = draw_order(rng), rng.choice(["", "", "tenant", next(self._names)])
        prompt = [Message("system", rng.choice(SYSTEM_PROMPTS)), Message("user", order.message)]
        attempt, healed = Attempt(order, draw_manner(rng, scene.setting.loop, order)), scene.saboteur.healed
        ways = (scene.model.generate, scene.model.stream)
        await attempt.make(rng, *(partial(way, prompt, cache_scope=scope, **order.options) for way in ways))
        scene.judge(attempt, scene.saboteur.blows_since(healed))
        scene.claim(attempt, [prompt])
        if attempt.reply and scope not in ("", "tenant") and order.kind != "tool":
            scene.expect_no_reuse(attempt.reply)
