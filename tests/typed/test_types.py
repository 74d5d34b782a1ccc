import datetime
import decimal
import enum
import uuid
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, NotRequired, TypedDict

import msgspec
import pydantic
import pytest

from llama_actors.errors import InvalidConstraint, InvalidOutput
from tests.typed.walks import admits, parse_constraint


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(msgspec.Struct, tag=True, rename="camel"):
    lives_left: Annotated[int, msgspec.Meta(ge=1, le=9)]


class Dog(msgspec.Struct, tag=True):
    colour: Colour | None = None


@dataclass
class Tree:
    children: Annotated[list["Tree"], msgspec.Meta(max_length=2)]


class Row(TypedDict):
    name: str
    size: NotRequired[Literal["s", "m"]]


class Point(NamedTuple):
    x: int
    y: bool


class Circle(pydantic.BaseModel):
    kind: Literal["circle"] = "circle"
    radius: int = pydantic.Field(gt=0, lt=10, alias="r")


class Square(pydantic.BaseModel):
    kind: Literal["square"] = "square"
    colours: set[Colour]


class Drawing(pydantic.BaseModel):
    shape: Circle | Square = pydantic.Field(discriminator="kind")
    counts: dict[Colour, bool]
    labels: dict[int, str]
    notes: dict[str, bool]
    day: datetime.date


@dataclass
class Framed:
    circle: Circle


@dataclass
class Even:
    number: int

    def __post_init__(self):
        if self.number % 2:
            raise ValueError("the number is odd")


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        *((kind, kind) for kind in (Colour, Cat, Cat | Dog, Tree, Point, Drawing, Framed, Circle | Square)),
        *(
            (kind, kind)
            for kind in (datetime.datetime, datetime.date, datetime.time, uuid.UUID, decimal.Decimal)
        ),
        (Annotated[datetime.datetime, msgspec.Meta(tz=False)], datetime.datetime),
        (Annotated[bool, []], bool),
        (Row, dict),
        (list[Dog], list),
        (list[Circle], list),
        (set[Colour], set),
        (dict[int, bool], dict),
        (dict[Colour, bool], dict),
    ],
)
def test_every_walk_of_a_type_decodes_to_it(walker, kind, expected):
    constraint = parse_constraint({"type": kind})
    assert all(isinstance(constraint.parse(text), expected) for text in walker.outputs(type=kind))


@pytest.mark.parametrize(
    ("kind", "start"),
    [
        (Even, '{"number": 2'),
        (Row, '{"name": ""'),
        (Dog, '{"type": "Dog"'),
        (Circle, '{"kind": "circle", "r": 1'),
    ],
)
def test_objects_admit_no_extra_keys(kind, start):
    constraint = parse_constraint({"type": kind})
    assert constraint.parse(start + "}")
    with pytest.raises(InvalidOutput):
        constraint.parse(start + ', "extra": 1}')


def test_output_that_is_cut_short_or_fails_the_types_own_check_is_invalid():
    constraint = parse_constraint({"type": Even})
    with pytest.raises(InvalidOutput, match='"numb'):
        constraint.parse('{"numb')
    with pytest.raises(InvalidOutput, match="odd"):
        constraint.parse('{"number": 1}')


@pytest.mark.parametrize("kind", [complex, bytes, dict[float, int], Even | Tree, 3, "Even"])
def test_a_type_with_no_json_form_is_refused(kind):
    with pytest.raises(InvalidConstraint, match="cannot be written as JSON"):
        parse_constraint({"type": kind})


@pytest.mark.parametrize(
    ("limits", "good", "bad"),
    [
        ({}, '"1.50"', '"a"'),
        ({"gt": 0}, "0.001", "0"),
        ({"max_digits": 5, "decimal_places": 2, "ge": 0}, "123.45", "1.234"),
        ({"max_digits": 3}, "1.25", "12.34"),
        ({"decimal_places": 1}, "1000.5", "0.25"),
    ],
    ids=str,
)
def test_a_pydantic_decimal_is_always_valid(walker, limits, good, bad):
    kind = Annotated[decimal.Decimal, pydantic.Field(**limits)]
    assert admits(good, type=kind)
    assert not admits(bad, type=kind)
    assert all(admits(text, type=kind) for text in walker.outputs(type=kind))
