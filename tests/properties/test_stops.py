"""Stop strings and UTF-8 assembly, against a model that starts from the first byte every time."""

from hypothesis import given, settings
from hypothesis import strategies as st

from llama_actors.engine.job import TextAssembler
from tests.properties.pieces import singly, splits

CHARACTERS = "aab\0é€🦙\ufffd"
ENCODED = [character.encode() for character in CHARACTERS]
# Whole characters, their single bytes, and bytes that begin no character or only an overlong one.
outputs = st.lists(
    st.sampled_from(ENCODED) | st.sampled_from(singly(b"".join(ENCODED) + b"\xff\xc0\xe0\x80")), max_size=16
).map(b"".join)


def decoded(data):
    """All but a last character that more bytes could still complete."""
    for length in (1, 2, 3):
        for rest in (filler * count for filler in (b"\x80", b"\xa0") for count in (1, 2, 3)):
            completed = data[-length:] + rest
            if len(text := completed.decode(errors="ignore")) == 1 and text.encode() == completed:
                return data[:-length].decode(errors="replace")
    return data.decode(errors="replace")


def naive(data, stops):
    """Return what is safe to show after these bytes, what is held back, and whether a stop has come."""
    text = decoded(data)
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, found))], "", True
    safe = next(
        (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops)), len(text)
    )
    return text[:safe], text[safe:], False


@settings(max_examples=settings().max_examples * 4)
@given(data=st.data(), output=outputs)
def test_after_each_piece_all_that_is_safe_has_been_shown_and_no_more(data, output):
    text = decoded(output)
    # Stops that occur, and stops that only begin to, since few random ones would do either.
    stretches = st.builds(lambda at, size: text[at : at + size], st.integers(0, len(text)), st.integers(1, 4))
    candidates = st.builds(str.__add__, stretches, st.text(CHARACTERS, max_size=2))
    stops = tuple(filter(None, data.draw(st.lists(candidates, max_size=3))))

    assembler, fed, shown, held = TextAssembler(stops), b"", "", ""
    for piece in data.draw(splits(output) | st.just(singly(output))):
        fed += piece
        shown += assembler.add(piece)
        safe, held, stopped = naive(fed, stops)
        assert (shown, bool(assembler.stop)) == (safe, stopped)
        if stopped:
            break
    assert (assembler.flush(), assembler.flush()) == (held, "")
