"""The store by itself, with no model: what is in its files, and what other processes do to them."""

import pytest

from llama_actors.sessions.store import open_store
from llama_actors.sessions.transcript import Transcript

pytestmark = pytest.mark.anyio


@pytest.fixture
def path(tmp_path):
    return tmp_path / "folder" / "chats.db"


async def test_deleting_by_id_spares_a_newer_session_of_that_name(path):
    async with open_store(str(path)) as one, open_store(str(path)) as other:
        old = await one.create("alice", Transcript())
        assert await other.delete("alice") == old.id
        new = await other.create("alice", Transcript())
        assert await one.delete("alice", old.id) is None
        assert await one.delete("alice", new.id) == new.id
        assert await one.delete("alice") is None
