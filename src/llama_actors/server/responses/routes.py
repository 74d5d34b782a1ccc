"""Creating, reading, cancelling and deleting responses."""

from contextlib import suppress
from typing import Annotated

import msgspec
from anyio.lowlevel import checkpoint
from msgspec import Meta, Struct

from llama_actors import Message
from llama_actors.messages import MOST_CHARACTERS
from llama_actors.server.exchange import Exchange
from llama_actors.server.generation import Generation
from llama_actors.server.refusals import Json, Refusal
from llama_actors.server.responses.background import Background, Follower, load
from llama_actors.server.responses.request import Item, Reference, ResponsesBody, messages_of, read_items
from llama_actors.server.responses.response import ID, ITEM_ID, Response, ending_of, error_event
from llama_actors.server.service import Service
from llama_actors.sessions.journal import decode

_EVENTS_PER_WRITE = 128


class _Query(Struct):
    stream: bool = False
    starting_after: Annotated[int, Meta(ge=-1)] = -1


class Responses:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._background = Background(service)

    async def create(self, exchange: Exchange) -> None:
        service = self._service
        async with service.receive(exchange, ResponsesBody) as body:
            sent, messages = await self._conversation(body)
            response = Response.new(exchange.model, body.shown(), sent)
            if body.background:
                follower = await self._background.start(exchange, body, response, messages)
                await _show(exchange, follower, _Query(body.stream))
            else:
                await self._answer(exchange, body, response, messages)

    async def _answer(
        self, exchange: Exchange, body: ResponsesBody, response: Response, messages: list[Message]
    ) -> None:
        service = self._service
        async with (
            service.model_for(exchange) as model,
            Generation(service, exchange, model, body).writing(model.stream, [messages], [response]),
        ):
            ending = await ending_of(model, response.reply, exchange.timings)
            if body.store:  # First, since the client may follow it as soon as it hears of the end.
                await service.responses.add(response.as_row(ending))
            await exchange.send_events(response.finish(ending))
            if not body.stream:
                await exchange.respond(response.as_json())

    async def count_tokens(self, exchange: Exchange) -> None:
        service = self._service
        async with service.call(exchange, ResponsesBody) as (body, model):
            with service.limits.places(model):
                _, messages = await self._conversation(body)
                count = await Generation(service, exchange, model, body).count_tokens(messages)
            await exchange.respond({"object": "response.input_tokens", "input_tokens": count})

    async def retrieve(self, exchange: Exchange) -> None:
        try:
            query = msgspec.convert(dict(exchange.request.query_params), _Query, strict=False)
        except msgspec.ValidationError as error:
            raise Refusal(f"the query is not valid: {error}") from None
        async with self._service.when_loaded(exchange):
            await _show(exchange, await self._background.find(exchange, _id_in(exchange)), query)

    async def cancel(self, exchange: Exchange) -> None:
        async with self._service.when_loaded(exchange):
            follower = await self._background.find(exchange, _id_in(exchange))
            if not follower.response.head["background"]:
                raise Refusal("only a background response can be cancelled; disconnect to cancel any other")
            await follower.cancel()
            await exchange.respond(follower.response.as_json())

    async def delete(self, exchange: Exchange) -> None:
        async with self._service.when_loaded(exchange):
            record = await load(self._service, id := _id_in(exchange))
            if not record.ending:
                with suppress(Refusal):  # It is deleted even if its model is no longer served.
                    await (await self._background.find(exchange, id)).cancel()
            await self._service.responses.delete(id)
            await exchange.respond({"id": id, "object": "response", "deleted": True})

    async def _conversation(self, body: ResponsesBody) -> tuple[list[Message], list[Message]]:
        """What this request adds, and all that the model is to read. Instructions are not carried over."""
        sent = messages_of(await self._without_references(body.items()))
        messages = [Message("system", body.instructions)] if body.instructions else []
        if (previous := body.previous_response_id) is not None:
            for stored in await self._earlier(previous):
                messages += decode(stored, list[Message])
                await checkpoint()
        return sent, messages + sent

    async def _earlier(self, id: str) -> list[str]:
        if ID.fullmatch(id) and (earlier := await self._service.responses.conversation(id)):
            return earlier
        why = "it, or one before it, was not stored, has not been answered, or has been deleted or dropped"
        message = f"the previous response {id!r} cannot be followed: {why}"
        raise Refusal(message, field="previous_response_id", code="previous_response_not_found")

    async def _without_references(self, items: list[Item]) -> list[Item]:
        outputs: dict[str, list[Json]] = {}
        size = 0

        async def resolved(id: str) -> Item:
            nonlocal size
            if found := ITEM_ID.fullmatch(id):
                if (owner := f"resp_{found['response']}") not in outputs:
                    outputs[owner] = (await Response.of(await load(self._service, owner, "input"))).output
                for item in read_items(outputs[owner][int(found["index"]) :][:1]):
                    if (size := size + len(msgspec.json.encode(item))) > MOST_CHARACTERS:
                        message = f"the items referred to exceed the limit of {MOST_CHARACTERS:,} characters"
                        raise Refusal(message, field="input")
                    return item
            raise Refusal(f"there is no item with the id {id!r}", status=404, field="input", code="not_found")

        return [await resolved(item.id) if isinstance(item, Reference) else item for item in items]


def _id_in(exchange: Exchange) -> str:
    return str(exchange.request.path_params["id"])


async def _show(exchange: Exchange, follower: Follower, query: _Query) -> None:
    def on_failure(refusal: Refusal) -> list[Json]:
        return [error_event(position, exchange.error_for(refusal)["error"])]

    response, position = follower.response, query.starting_after + 1
    if not query.stream:
        return await exchange.respond(response.as_json())
    async with exchange.events(on_failure):
        while True:
            if events := response.events[position : position + _EVENTS_PER_WRITE]:
                position += len(events)
                await exchange.send_events(events)
                await checkpoint()
            elif follower.failure:
                raise follower.failure
            elif response.ending or not follower.turn:
                break
            else:
                await follower.changed.wait()
