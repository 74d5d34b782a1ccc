from dataclasses import astuple
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from llama_actors.engine.cache.disk import (
    DamagedSnapshot,
    Header,
    SnapshotFolder,
    encode,
    read_body,
    read_header,
)
from llama_actors.engine.cache.index import Segment, Snapshot, pack


@st.composite
def any_snapshot(draw):
    tokens = pack(draw(st.lists(st.integers(0, 2**31 - 1), min_size=1, max_size=8)))
    cuts = sorted({0, len(tokens), *draw(st.lists(st.integers(0, len(tokens)), max_size=3))})
    return Snapshot(
        scope=draw(st.text(max_size=4)),
        owner=draw(st.none() | st.text(min_size=1, max_size=8)),
        tokens=tokens,
        segments=[Segment(*ends, draw(st.binary(min_size=1, max_size=20))) for ends in pairwise(cuts)],
        checkpoints=draw(st.dictionaries(st.integers(1, 2**20), st.binary(max_size=20), max_size=4)),
    )


snapshots = any_snapshot()


def contents(snapshot):
    return vars(snapshot) | {"segments": list(map(astuple, snapshot.segments))}


def written(snapshot):
    return b"".join(encode(Header.of("key", snapshot), snapshot))


def read(content, scope=""):
    file = BytesIO(content)
    return read_body(file, read_header(file), scope)


@st.composite
def damaged(draw, content):
    """Any stretch is overwritten, zeroed, cut out or pushed along. Bytes after the end are never read."""
    start, length = draw(st.integers(0, len(content) - 1)), draw(st.integers(0, len(content)))
    patch = draw(st.binary(max_size=8) | st.just(bytes(length)))
    result = content[:start] + patch + content[start + draw(st.sampled_from([length, len(patch)])) :]
    assume(not result.startswith(content))
    return result


@given(snapshots)
def test_a_snapshot_reads_back_as_it_was_and_its_header_knows_its_size(snapshot):
    content = written(snapshot)
    assert contents(read(content, snapshot.scope)) == contents(snapshot)
    assert read_header(BytesIO(content)).file_size == len(content)


@settings(max_examples=settings().max_examples // 10)
@given(snapshots)
def test_every_truncation_and_every_flipped_bit_is_noticed(snapshot):
    content = written(snapshot)
    for at, byte in enumerate(content):
        flips = (content[:at] + bytes([byte ^ 1 << bit]) + content[at + 1 :] for bit in range(8))
        for spoiled in (content[:at], *flips):
            with pytest.raises(DamagedSnapshot):
                read(spoiled)


@given(data=st.data(), snapshot=snapshots, after_indexing=st.booleans())
def test_a_folder_drops_a_damaged_file_with_one_line_and_serves_nothing_of_it(data, snapshot, after_indexing):
    with TemporaryDirectory() as name:
        log = []
        writer = SnapshotFolder(Path(name), 1 << 20, log.append)
        writer.open()
        writer.put("model", snapshot)
        writer.close()
        [path] = Path(name).iterdir()

        folder = SnapshotFolder(Path(name), 1 << 20, log.append)
        if after_indexing:
            folder.open()
        path.write_bytes(data.draw(damaged(path.read_bytes())))
        folder.open()
        entries = folder.near("model", snapshot.scope, snapshot.tokens)
        served = [folder.fetch(entry, snapshot.scope, lambda: None).result() for entry in entries]
        folder.close()

        assert not any(served)
        assert (path.exists(), folder.size) == (False, 0)
        assert [line.event for line in log] == ["snapshot dropped"]
