from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec
import pytest

from llama_actors.validation import converted

Count = Annotated[int, msgspec.Meta(ge=0)]


class Entry(msgspec.Struct):
    kind: Literal["a", "b"]
    count: Count = 0


@pytest.mark.parametrize(
    ("kind", "wrong_value", "wrong_type"),
    [
        (Count | None, -1, 1.5),
        (Literal["a", "b"] | bool, "`, got `", 1),
        (Mapping[str, Count], {"a": -1}, {"a": "1"}),
        (tuple[Count, Count], (1, 2, 3), (1, "2")),
        (list[Entry], [{"count": 1}], [{"kind": 1}]),
        (Entry, {"kind": "c"}, "a"),
    ],
)
def test_a_wrong_type_is_told_from_a_wrong_value(kind, wrong_value, wrong_type):
    with pytest.raises(ValueError, match="option: "):
        converted("option", wrong_value, kind)
    with pytest.raises(TypeError, match="option: "):
        converted("option", wrong_type, kind)
