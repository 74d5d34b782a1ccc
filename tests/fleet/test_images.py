"""A store has each image once, for exactly as long as something uses it."""

import json
import threading
from pathlib import Path

import anyio
import pytest

from llama_actors import ContextOverflow, Image, LoadError, Message, StoreError, ToolCall
from llama_actors import images as limits
from llama_actors.chat.vision import Vision
from llama_actors.messages import as_dict
from llama_actors.sessions.store import images, open_store
from llama_actors.sessions.store.address import parse_address
from llama_actors.sessions.transcript import Transcript
from llama_actors.testing import Script
from tests.support.driving import gather, until
from tests.support.pictures import CAT, DAMAGED, DOG, noise

pytestmark = pytest.mark.anyio

MIXED = [
    Message("system", "Answer like this.", images=[DOG]),
    Message("user", "Is é\0 or that?", images=[Image(CAT, 3), Image(DOG, 9), Image(CAT, 9)]),
    Message("assistant", tool_calls=(ToolCall("zoom", id="1"),)),
    Message("tool", tool_call_id="1", images=[CAT]),
    Message("assistant", "That.", images=[Image(DOG, 5)]),
]


@pytest.fixture
def files(sql):
    def files():
        assert set(sql("SELECT digest FROM images")) == set(sql("SELECT digest FROM image_uses"))
        return sorted(data for (data,) in sql("SELECT data FROM images"))

    return files


async def test_an_image_is_stored_once_however_it_is_used(worker, sql, files):
    async with worker(Script("answer")) as model:
        chat = await model.session("alice", messages=MIXED)
        await chat.send("one", images=[CAT, CAT])
        await (await chat.start("two", images=[CAT])).result()
        await chat.append(Message("user", images=[DOG]))
        await chat.fork("twin")
        await model.import_session(chat.export(), name="copy")
    assert files() == sorted([CAT, DOG])
    texts = sql(
        "SELECT messages FROM turns UNION SELECT request FROM journals UNION SELECT batch FROM records"
    )
    assert "iVBOR" not in str(texts)  # How every PNG begins in base64.
    async with worker(script := Script("answer")) as model:
        for name in ("alice", "twin", "copy"):
            assert (await model.session(name)).turns == chat.turns
        await (await model.session("twin")).send("more")
    assert chat.history[: len(MIXED)] == MIXED
    assert list(script.prompts[-1].images) == [
        each.data for message in chat.history for each in message.images
    ]


async def test_another_worker_sees_new_images_and_holds_each_once(worker):
    async with worker(Script("answer")) as one, worker(Script("answer")) as other:
        theirs, chat = await other.session("alice"), await one.session("alice")
        await chat.send("one", images=[CAT])
        await chat.send("two", images=[CAT])
        await theirs.send("three")
    first, second = (image for message in theirs.history for image in message.images)
    assert (first, first.data is second.data) == (Image(CAT), True)


async def test_an_export_has_data_urls_and_keeps_its_version(worker):
    async with worker(Script("answer")) as model:
        exported = json.loads((await model.session("alice", messages=MIXED)).export())
        assert (await model.import_session(json.dumps(exported["messages"]), name="bare")).history == MIXED
    assert exported["version"] == 1
    assert exported["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/jpeg;base64,")


async def test_an_image_goes_with_the_last_turn_or_session_that_uses_it(worker, files):
    async with worker(Script("answer")) as model:
        chat = await model.session("alice")
        await chat.send("one", images=[CAT])
        twin = await chat.fork("twin")
        await chat.send("two", images=[CAT])
        await (await chat.start("three", images=[DOG])).result()
        await chat.rewind(2)
        assert files() == [CAT]
        await chat.delete()
        assert files() == [CAT]
        await twin.close()
        assert (await model.session("twin")).history[0].images == (Image(CAT),)
        await model.delete_session("twin")
        assert files() == []


async def test_regenerate_keeps_the_images_of_a_question_and_edit_replaces_them(worker, files):
    async with worker(script := Script("answer")) as model:
        chat = await model.session("alice")
        await (await chat.start("one", images=[CAT])).result()
        await chat.regenerate()
        assert (files(), list(script.prompts[-1].images)) == ([CAT], [CAT])
        with pytest.raises(ValueError, match="damaged"):
            await chat.edit("two", images=[DAMAGED])
        assert files() == [CAT]
        await chat.edit("two", images=[DOG])
        assert files() == [DOG]
        await chat.edit("three")
        assert (files(), chat.history[0]) == ([], Message("user", "three"))


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
@pytest.mark.parametrize("erasure", ["rewind", "delete"])
async def test_an_erased_image_is_in_none_of_the_stores_files(worker, store, erasure):
    def holders():
        held = (path.read_bytes() for path in Path(store).parent.glob("chats.db*"))
        return [data for data in held if CAT[100:140] in data or Image(CAT).digest.encode() in data]

    async with worker(Script("answer")) as model:
        chat = await model.session("alice")
        await (await chat.start("one", images=[CAT])).result()
        assert holders()
        await getattr(chat, erasure)()
        assert not holders()


async def test_a_projector_that_fails_does_not_keep_the_caches_from_forgetting(worker, monkeypatch):
    async def fail(*arguments):
        raise LoadError("the projector is gone")

    async with worker(Script("answer")) as model:
        chat = await model.session("alice")
        await chat.send("one", images=[CAT])
        await chat.send("secret")
        with monkeypatch.context() as patch:
            patch.setattr(Vision, "lay_out", fail)
            await chat.rewind()
        assert (await chat.send("secret")).usage.cached_tokens == 0


async def test_context_goes_before_a_messages_images_and_is_not_stored(worker):
    question = Message("user", "ab", images=[CAT, Image(DOG, 1)])
    async with worker(script := Script("answer")) as model:
        await (chat := await model.session("alice")).send(question, context="Notes.")
    assert "Notes.\n\n[image 40x30]a[image 20x10]b" in script.prompts[-1]
    assert chat.history[0] == question


@pytest.mark.parametrize(("limit", "most"), [("MOST_IMAGES", 3), ("MOST_BYTES", 3 * len(CAT))])
async def test_trimming_leaves_old_images_out_of_the_prompt_and_in_the_store(
    worker, files, monkeypatch, limit, most
):
    monkeypatch.setattr(limits, limit, most)
    pictures = [noise(40 - number, 30) for number in range(4)]
    async with worker(script := Script("answer")) as model:
        chat = await model.session("alice")
        replies = [await chat.send("And this?", images=[picture]) for picture in pictures]
        assert [reply.trimmed_messages for reply in replies] == [0, 0, 0, 2]
        assert (list(script.prompts[-1].images), files()) == (pictures[1:], sorted(pictures))
        with pytest.raises(ContextOverflow):
            await (await model.session("alice", on_overflow="raise")).send("More?")


async def test_an_image_that_cannot_be_read_never_enters_a_history(worker, files, monkeypatch):
    bad = [Message("user", "hi"), Message("user", images=[CAT, DAMAGED])]
    async with worker(Script("answer")) as model:
        chat = await model.session("alice")
        for refused in (
            lambda: chat.append(bad),
            lambda: model.session("bob", messages=bad),
            lambda: model.import_session(json.dumps([as_dict(message) for message in bad]), name="bob"),
        ):
            with pytest.raises(ValueError, match="message 1: the PNG image is damaged"):
                await refused()
        with pytest.raises(ValueError, match="damaged"):
            await chat.send(bad)
        assert (await model.list_sessions(), files()) == (["alice"], [])
        with pytest.raises(ValueError, match="damaged"):
            await (await chat.start(bad)).result()
        assert chat.history == []

        monkeypatch.setattr(limits, "MOST_IMAGES", 2)
        await model.session("alice", on_overflow=lambda messages, error: messages[-1].content)
        await chat.send("one", images=[CAT, DOG])
        with pytest.raises(ValueError, match="damaged"):
            await chat.send("two", images=[DAMAGED])
        assert len(chat.turns) == 1


async def test_a_repeated_start_must_have_the_same_images(worker):
    async def check(chat):
        assert (await (await chat.start("Who?", id="t", images=[CAT])).result()).text == "answer"
        for other in ([DOG], [], [CAT, CAT]):
            with pytest.raises(ValueError, match="another message"):
                await chat.start("Who?", id="t", images=other)

    async with worker(script := Script("answer")) as one, worker(script) as other:
        await check(chat := await one.session("alice"))
        await check(await other.session("alice"))
        await check(await chat.fork("with no journals"))
    assert len(script.prompts) == 1


async def test_another_worker_carries_on_a_turn_with_its_images(worker):
    first, second = Script("answer"), Script("answer")
    first.stall()
    async with worker(first) as model:
        await (await model.session("alice")).start(MIXED[1], id="t")
        await model.drain(0)
        first.resume()
    async with worker(second) as model:
        await (await (chat := await model.session("alice")).turn("t")).result()
    assert (chat.history[0], list(second.prompts[-1].images)) == (MIXED[1], [CAT, DOG, CAT])


async def test_pruning_a_journal_frees_its_images_unless_its_turn_is_in_the_history(worker, sql, files):
    async with worker(Script(["answer"])) as model:
        chat = await model.session("alice")
        await (await chat.start("one", images=[CAT])).result()
        with pytest.raises(Exception, match="cannot answer"):
            await (await chat.start("two", images=[CAT, DOG])).result()
    assert files() == sorted([CAT, DOG])
    sql("UPDATE journals SET expires = 0")
    async with worker(Script("answer")) as model:
        await until(lambda: not sql("SELECT * FROM journals"))
        assert files() == [CAT]
        await (await model.session("alice")).rewind()
        assert files() == []


async def test_a_missing_image_is_damage_and_its_session_can_still_be_deleted(worker, sql):
    async with worker(Script("answer")) as model:
        await model.session("alice", messages=MIXED)
    sql("DELETE FROM image_uses")
    sql("DELETE FROM images")
    async with worker(Script("answer")) as model:
        with pytest.raises(StoreError, match=r"damaged: the image \w+ or its message is missing"):
            await model.session("alice")
        assert await model.delete_session("alice")


@pytest.mark.postgres
@pytest.mark.parametrize("store", ["postgres"], indirect=True)
@pytest.mark.parametrize(
    ("existing", "first", "second", "left"),
    [
        ("a", "+b", "-a", "b"),
        ("a", "-a", "+b", "b"),
        ("ab", "-a", "-b", ""),
        ("", "+a", "+b", "ab"),
    ],
)
async def test_transactions_that_overlap_neither_lose_an_image_nor_leave_one(
    store, sql, files, monkeypatch, existing, first, second, left
):
    """The first has done its work on the image, and commits only once the second waits for it."""
    seed, has_paused, may_commit = Transcript.of([Message("user", images=[CAT])]), [], threading.Event()

    def pausing(function):
        def paused(*arguments):
            function(*arguments)
            if not has_paused:
                has_paused.append(True)
                may_commit.wait()

        return paused

    def change(step):
        return opened.create(step[1], seed) if step[0] == "+" else opened.delete(step[1])

    async with open_store(parse_address(store)) as opened:
        for name in existing:
            await opened.create(name, seed)
        for name in ("use", "free"):
            monkeypatch.setattr(images, name, pausing(getattr(images, name)))
        async with anyio.create_task_group() as group:
            try:
                group.start_soon(change, first)
                await until(lambda: has_paused)
                group.start_soon(change, second)
                await until(lambda: sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
            finally:
                may_commit.set()
        assert (await opened.names(), files()) == (list(left), [CAT] if left else [])
        for name in left:
            assert (await opened.load(name)).turns == seed.turns


async def test_workers_that_share_images_keep_the_store_exact(worker, files):
    async def churn(model, name, pictures):
        for _ in range(5):
            chat = await model.session(name)
            await (await chat.start("one", images=pictures[0])).result()
            await chat.edit("two", images=pictures)
            await chat.regenerate()
            await chat.close()
            assert (await model.session(name)).history[0] == Message("user", "two", images=pictures)
            await model.delete_session(name)

    async with worker(Script("answer")) as one, worker(Script("answer")) as other:
        await gather(churn(one, "a", [CAT, DOG]), churn(other, "b", [DOG, CAT]), churn(other, "c", [CAT]))
    assert files() == []
