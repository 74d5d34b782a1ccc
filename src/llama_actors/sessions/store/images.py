"""The tables of images. Each file is stored once, and for as long as any turn uses it.

A use is noted under the turn's id, so a started turn's journal and its turn in the history share one. Whoever
adds a use or frees a file first locks the file's row, so a file cannot go just as another turn takes it up.
Each function that takes a transaction is part of it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import msgspec

from llama_actors.images import Image
from llama_actors.messages import Message
from llama_actors.sessions.store.database import Transaction


class Place(msgspec.Struct, frozen=True):
    message: int
    at: int
    digest: str


@dataclass(frozen=True, slots=True)
class Attachments:
    """The images of some messages, apart from their text."""

    places: Sequence[Place] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)

    @classmethod
    def of(cls, messages: Sequence[Message]) -> Self:
        numbered = [(number, image) for number, message in enumerate(messages) for image in message.images]
        places = [Place(number, image.at, image.digest) for number, image in numbered]
        return cls(places, {image.digest: image.data for _, image in numbered})

    @classmethod
    def read(cls, transaction: Transaction, column: str, known: dict[str, bytes]) -> Self:
        """Files are added to `known`, so that all the turns that use one share it in memory."""
        places = msgspec.json.decode(column, type=list[Place])
        for digest in {place.digest for place in places} - known.keys():
            known.update(transaction.rows("SELECT digest, data FROM images WHERE digest = ?", digest))
        return cls(places, known)

    @property
    def column(self) -> str | None:
        """What the row of a turn or a journal holds."""
        return msgspec.json.encode(self.places).decode() if self.places else None

    def put_in(self, messages: Sequence[Message]) -> list[Message]:
        whole = list(messages)
        for place in self.places:
            if place.digest not in self.files or not 0 <= place.message < len(whole):
                raise ValueError(f"the image {place.digest} or its message is missing")
            message, image = whole[place.message], Image(self.files[place.digest], place.at)
            whole[place.message] = replace(message, images=(*message.images, image))
        return whole


def use(transaction: Transaction, session: str, turns: Mapping[str, Attachments]) -> None:
    """A file that the store has is not sent again."""
    files = {digest: data for attachments in turns.values() for digest, data in attachments.files.items()}
    insert = "INSERT INTO images (digest, data) VALUES (?, ?) ON CONFLICT DO NOTHING"
    for digest in sorted(files):
        # Another worker may store it between the two statements, and free it again.
        while not (_lock(transaction, digest) or transaction.run(insert, digest, files[digest])):
            pass
    insert = "INSERT INTO image_uses (session, turn, digest) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
    for turn, attachments in turns.items():
        for digest in attachments.files:
            transaction.run(insert, session, turn, digest)


def end_uses(transaction: Transaction, session: str, turns: list[str] | None = None) -> list[str]:
    """Those of these turns, or else all of the session's. Return the digests, for `free`."""
    theirs, values = ("", ()) if turns is None else ("AND turn {among}", (turns,))
    digests = transaction.column(
        f"SELECT digest FROM image_uses WHERE session = ? {theirs}", session, *values
    )
    if digests:
        transaction.run(f"DELETE FROM image_uses WHERE session = ? {theirs}", session, *values)
    return digests


def free(transaction: Transaction, digests: Iterable[str]) -> None:
    """Delete those of these files that nothing uses."""
    statement = (
        "DELETE FROM images WHERE digest = ? AND NOT EXISTS (SELECT 1 FROM image_uses WHERE digest = ?)"
    )
    for digest in sorted(set(digests)):
        # Only a statement that begins after the wait for the lock sees what its last holder wrote.
        if _lock(transaction, digest):
            transaction.run(statement, digest, digest)


def _lock(transaction: Transaction, digest: str) -> bool:
    return transaction.row("SELECT 1 FROM images WHERE digest = ? {lock}", digest) is not None
