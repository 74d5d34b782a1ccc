"""Background responses, which are started turns.

A worker that starts one, or is asked about one, follows its turn to the end, and its own clients read what it
has so far. Whichever worker first sees the end stores the response, and erases the turn's session.
"""

from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from typing import Any

import anyio

from llama_actors import ActorStopped, Message, Model, Session, StoreError, Turn
from llama_actors.actors.tasks import Signal
from llama_actors.server.exchange import Exchange
from llama_actors.server.generation import Generation, follow
from llama_actors.server.refusals import Json, Refusal, blaming, not_serving, refusal_for
from llama_actors.server.responses.request import ResponsesBody
from llama_actors.server.responses.response import ID, Record, Response, ending_of, failed_ending
from llama_actors.server.responses.store import SESSION_PREFIX
from llama_actors.server.service import Service
from llama_actors.sessions.journal import decode


async def load(service: Service, id: str, field: str | None = None) -> Record:
    if not (ID.fullmatch(id) and (stored := await service.responses.get(id))):
        raise Refusal(f"there is no response with the id {id!r}", status=404, field=field, code="not_found")
    record: Record = decode(stored, Record)
    return record


class Follower:
    """A response, as far as this worker has seen it."""

    def __init__(self, response: Response, turn: Turn[Any] | None = None) -> None:
        self.response = response
        self.turn = turn
        """Set for as long as more is to come."""
        self.failure: Refusal | None = None
        """Why this worker can follow it no further, although another may."""
        self.changed = Signal()

    async def cancel(self) -> None:
        """Return once it has ended."""
        if self.turn:
            with suppress(ActorStopped):  # It has just ended, or there will be a `failure`.
                await self.turn.cancel()
        while self.turn:
            await self.changed.wait()
        if self.failure:
            raise self.failure


async def _abandon(turn: Turn[Any], chat: Session) -> None:
    with suppress(ActorStopped):
        await turn.cancel()
        await chat.delete()


class Background:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._followers: dict[str, Follower] = {}

    async def start(
        self, exchange: Exchange, body: ResponsesBody, response: Response, messages: list[Message]
    ) -> Follower:
        async with AsyncExitStack() as held:
            model: Model = await held.enter_async_context(self._service.model_for(exchange))
            held.enter_context(self._service.limits.places(model))
            generation = Generation(self._service, exchange, model, body)
            await generation.check(messages)
            with anyio.CancelScope(shield=True):
                async with AsyncExitStack() as undo:
                    # First, since only the response leads to the session if this worker is killed.
                    await self._service.responses.add(response.as_row(None))
                    undo.push_async_callback(self._service.responses.delete, response.id)
                    chat = await model.session(SESSION_PREFIX + response.id)
                    undo.push_async_callback(chat.delete)
                    turn = await chat.start(messages, id=response.id, **generation.options)
                    undo.pop_all()
            return self._follow(exchange, Follower(response, turn), model, chat, held)

    async def find(self, exchange: Exchange, id: str) -> Follower:
        """One that has not ended is carried on here, if its worker has gone."""
        record = await load(self._service, id)
        if follower := self._followers.get(id):
            return follower
        if record.ending:
            return Follower(await Response.of(record))
        exchange.model, name = record.head["model"], SESSION_PREFIX + id
        if exchange.model not in self._service.catalog.kinds:
            elsewhere = Follower(await Response.of(record))
            elsewhere.failure = not_serving(f"{exchange.model} is not served here")
            return elsewhere
        async with AsyncExitStack() as held:
            model: Model = await held.enter_async_context(self._service.model_for(exchange))
            if await model.has_session(name):
                try:
                    chat = await model.session(name)
                    follower = Follower(await Response.of(record), await chat.turn(id))
                except KeyError:  # The session had just been erased, and so has been made again.
                    await chat.delete()
                else:
                    return self._followers.get(id) or self._follow(exchange, follower, model, chat, held)
        response = await Response.of(await load(self._service, id))
        lost = Refusal("its turn is not in the store of its model", status=500)
        response.fail(lost, exchange.error_for(lost))  # It does nothing if the response has just ended.
        return Follower(response)

    def _follow(
        self, exchange: Exchange, follower: Follower, model: Model, chat: Session, held: AsyncExitStack
    ) -> Follower:
        """The model and the place in its queue stay `held` until the response ends."""

        async def run(resources: AsyncExitStack) -> None:
            try:
                async with resources:
                    try:
                        with self._service.in_flight():
                            await self._see_through(exchange, follower, model, chat)
                    except Refusal:
                        if follower.turn and not self._service.responses.outlive_server:
                            await _abandon(follower.turn, chat)  # No other worker could carry it on.
                        raise
            except Exception as error:
                follower.failure = None if follower.response.ending else refusal_for(error)
            finally:
                del self._followers[follower.response.id]
                follower.turn = None
                follower.changed.notify()

        self._followers[follower.response.id] = follower
        exchange.tasks.start_soon(run, held.pop_all())
        return follower

    async def _see_through(self, exchange: Exchange, follower: Follower, model: Model, chat: Session) -> None:
        async def announce(events: Iterable[Json]) -> None:
            follower.changed.notify()

        response, turn = follower.response, follower.turn
        assert turn
        try:
            with blaming("input"):
                await follow(model, turn.events(), response, announce, turn.cancel)
            ending = await ending_of(model, response.reply, exchange.timings_of(response.reply))
        except (ActorStopped, StoreError):
            if not (record := await load(self._service, response.id)).ending:
                raise
            await response.catch_up(record)  # Another worker saw the end first.
            return
        except Exception as error:
            refusal = refusal_for(error)
            ending = failed_ending(refusal, exchange.error_for(refusal))
        await self._service.responses.finish(response.as_row(ending))
        if stored := await self._service.responses.get(response.id):  # Another worker's may have been first.
            ending = decode(stored, Record).ending or ending
        response.finish(ending)
        follower.changed.notify()
        await chat.delete(keep_cache=True)  # The next response of its conversation begins with this one.
