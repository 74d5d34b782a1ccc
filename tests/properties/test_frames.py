"""The messages are made from the protocols' own types, so a new command or field is covered unasked."""

import socket
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import accumulate
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import inspect

from llama_actors.engine import protocol
from llama_actors.hosting.process import FrameReader, FrameWriter
from llama_actors.llama import embedder as embedding
from tests.properties.pieces import singly, splits

UNIONS = {
    "command": protocol.Command,
    "event": protocol.Event,
    "embedding command": embedding.Command,
    "embedding event": embedding.Event,
}


def instances(kind):
    match kind:
        case inspect.StructType(cls=cls, fields=fields) | inspect.DataclassType(cls=cls, fields=fields):
            return st.builds(cls, **{field.name: instances(field.type) for field in fields})
        case inspect.UnionType(types=types):
            return st.one_of(*map(instances, types))
        case inspect.LiteralType(values=values):
            return st.sampled_from(values)
        case inspect.ListType(item_type=item):
            return st.lists(instances(item), max_size=3)
        case inspect.VarTupleType(item_type=item):
            return st.lists(instances(item), max_size=3).map(tuple)
        case inspect.TupleType(item_types=items):
            return st.tuples(*map(instances, items))
        case inspect.DictType(key_type=key, value_type=value):
            return st.dictionaries(instances(key), instances(value), max_size=3)
    return {
        inspect.NoneType: st.none(),
        inspect.BoolType: st.booleans(),
        inspect.IntType: st.integers(-(2**63), 2**64 - 1),  # A seed takes all 64 bits.
        inspect.FloatType: st.floats(),
        inspect.StrType: st.text(),
        inspect.BytesType: st.binary(),
    }[type(kind)]


@cache
def messages_of(kind):
    return instances(inspect.type_info(kind))


def framed(message):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        FrameWriter(ours).send(message)
        return theirs.recv(1 << 20)


@pytest.mark.parametrize(
    ("union", "kind"),
    [
        pytest.param(union, kind, id=f"{name} {kind.__name__}")
        for name, union in UNIONS.items()
        for kind in get_args(union)
    ],
)
@settings(max_examples=settings().max_examples // 5)
@given(data=st.data())
def test_each_message_arrives_unchanged_with_its_last_byte_however_the_bytes_are_split(union, kind, data):
    sent = [data.draw(messages_of(kind)), *data.draw(st.lists(messages_of(union), max_size=2))]
    frames = list(map(framed, sent))
    wire, ends = b"".join(frames), list(accumulate(map(len, frames)))
    reader, received, fed = FrameReader(union), [], 0
    for piece in data.draw(splits(wire) | st.just(singly(wire))):
        received += reader.feed(piece)
        fed += len(piece)
        assert len(received) == sum(end <= fed for end in ends)
    assert repr(received) == repr(sent)  # Unlike `==`, this tells 1 from 1.0 and finds NaN equal to itself.


@settings(max_examples=settings().max_examples // 5)
@given(st.lists(st.lists(st.sampled_from([0, 10, 5000, 300_000]), max_size=5), min_size=1, max_size=3))
def test_threads_that_overfill_the_socket_lose_nothing_and_keep_their_order(sizes):
    sent = [
        [embedding.Embedded(worker, bytes([place]) * size) for place, size in enumerate(own)]
        for worker, own in enumerate(sizes)
    ]
    ours, theirs = socket.socketpair()
    with ours, theirs, ThreadPoolExecutor() as threads:
        writer, reader, received = FrameWriter(ours), FrameReader(embedding.Event), []
        theirs.settimeout(60)
        for own in sent:
            threads.submit(lambda messages: [writer.send(message) for message in messages], own)
        while len(received) < sum(map(len, sent)):
            received += reader.feed(theirs.recv(1 << 16))
    assert sorted(received, key=lambda message: message.worker) == [each for own in sent for each in own]
