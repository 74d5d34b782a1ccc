"""The tasks of the quality benchmark. The questions, the data and the right answers are model-labelled."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

AGENT_SYSTEM = "You help the staff of a shop. Use the tools to look up facts, then answer in one sentence."

ORDERS = {
    4417: {"customer": "Mira", "item": "kettle", "status": "shipped"},
    2093: {"customer": "Jonas", "item": "ladder", "status": "cancelled"},
    7351: {"customer": "Priya", "item": "telescope", "status": "delayed"},
    5862: {"customer": "Tomas", "item": "hammock", "status": "refunded"},
}
CUSTOMERS = {
    "mira": {"city": "Lisbon", "phone": "555-0142"},
    "jonas": {"city": "Tallinn", "phone": "555-0187"},
    "priya": {"city": "Nairobi", "phone": "555-0113"},
    "tomas": {"city": "Quito", "phone": "555-0169"},
}
STOCK = {
    "kettle": {"in_stock": 37, "price": 24},
    "ladder": {"in_stock": 12, "price": 89},
    "telescope": {"in_stock": 58, "price": 315},
    "hammock": {"in_stock": 91, "price": 46},
}


@dataclass(frozen=True)
class Lookup:
    """A tool that takes one argument, and returns its row of a table."""

    description: str
    parameter: str
    type: Literal["integer", "string"]
    rows: dict[Any, Any]


TOOLS = {
    "get_order": Lookup("Get an order's customer, item and status.", "order_id", "integer", ORDERS),
    "get_customer": Lookup("Get a customer's city and phone number.", "name", "string", CUSTOMERS),
    "get_item": Lookup("Get an item's price, and how many are in stock.", "item", "string", STOCK),
}


@dataclass(frozen=True)
class Question:
    text: str
    facts: tuple[object, ...]
    """The last reply must hold each of these."""
    calls: tuple[tuple[str, object], ...] = ()
    """The tools that hold the facts, each with its argument."""


def _one(text: str, tool: str, key: object, field: str) -> Question:
    return _several(text, tool, [key], field)


def _several(text: str, tool: str, keys: list[object], field: str) -> Question:
    return Question(text, tuple(TOOLS[tool].rows[key][field] for key in keys), tuple((tool, k) for k in keys))


def _chain(text: str, order: int, link: str, field: str) -> Question:
    tool, key = f"get_{link}", ORDERS[order][link].lower()
    return Question(text, (TOOLS[tool].rows[key][field],), (("get_order", order), (tool, key)))


QUESTIONS = {
    "One call": [
        _one("What is the status of order 4417?", "get_order", 4417, "status"),
        _one("Who placed order 2093?", "get_order", 2093, "customer"),
        _one("I forget what was in order 7351. Can you check?", "get_order", 7351, "item"),
        _one("Which city does Tomas live in?", "get_customer", "tomas", "city"),
        _one("I need to ring Priya. What is her number?", "get_customer", "priya", "phone"),
        _one("How much does a ladder cost?", "get_item", "ladder", "price"),
        _one("How many units of the hammock do we have?", "get_item", "hammock", "in_stock"),
        _one("Tell me the price of the telescope.", "get_item", "telescope", "price"),
    ],
    "Two independent calls": [
        _several("Give the status of orders 2093 and 7351.", "get_order", [2093, 7351], "status"),
        _several("Who placed order 4417, and who placed order 5862?", "get_order", [4417, 5862], "customer"),
        _several("Which items are in orders 5862 and 2093?", "get_order", [5862, 2093], "item"),
        _several("Which cities do Mira and Jonas live in?", "get_customer", ["mira", "jonas"], "city"),
        _several("List the phone numbers of Tomas and Mira.", "get_customer", ["tomas", "mira"], "phone"),
        _several("Where does Priya live? And Tomas?", "get_customer", ["priya", "tomas"], "city"),
        _several("What do a kettle and a hammock each cost?", "get_item", ["kettle", "hammock"], "price"),
        _several(
            "Check the stock of the ladder and the kettle.", "get_item", ["ladder", "kettle"], "in_stock"
        ),
    ],
    "A call that needs another's result": [
        _chain("In which city does the customer of order 4417 live?", 4417, "customer", "city"),
        _chain("Find who placed order 7351, then tell me their city.", 7351, "customer", "city"),
        _chain("What is the phone number of whoever placed order 2093?", 2093, "customer", "phone"),
        _chain("Look up order 5862, then get its customer's phone number.", 5862, "customer", "phone"),
        _chain("What is the price of the item in order 2093?", 2093, "item", "price"),
        _chain("Find the item in order 4417, then tell me its price.", 4417, "item", "price"),
        _chain("How many do we have in stock of the item in order 7351?", 7351, "item", "in_stock"),
        _chain("Look up order 5862, then check the stock of its item.", 5862, "item", "in_stock"),
    ],
    "No call needed": [
        Question("What is the capital of Japan?", ("Tokyo",)),
        Question("What is 6 times 7?", (42,)),
        Question("Which day comes after Monday?", ("Tuesday",)),
        Question("How do you say thank you in French?", ("merci",)),
        Question("Which planet is known as the red planet?", ("Mars",)),
        Question("What is the opposite of cheap?", ("expensive",)),
        Question("My name is Odile. What is my name?", ("Odile",)),
        Question("Which language is spoken in Brazil?", ("Portuguese",)),
    ],
}


class Person(BaseModel):
    """Extract the person as JSON: name (first name only), age, and city (where they live now)."""

    name: str
    age: int
    city: str


class Meeting(BaseModel):
    """Extract the meeting as JSON: day, hour (0 to 23), room (a number, or null), online (true or false)."""

    day: Literal["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
    hour: int
    room: int | None
    online: bool


class Line(BaseModel):
    product: str
    quantity: int


class Purchase(BaseModel):
    """Extract the purchase as JSON: lines, a list of product (one word, as written) and quantity."""

    lines: list[Line]


def _purchase(**quantities: int) -> Purchase:
    return Purchase(lines=[Line(product=name, quantity=count) for name, count in quantities.items()])


RECORDS: dict[str, dict[str, BaseModel]] = {
    "A flat object": {
        "Ines is 34 and lives in Porto.": Person(name="Ines", age=34, city="Porto"),
        "At 71, Walter still cycles round his home town of Graz.": Person(name="Walter", age=71, city="Graz"),
        "Hi, I'm Keiko from Osaka, and I just turned 19.": Person(name="Keiko", age=19, city="Osaka"),
        "Omar, 45, left Cairo and now lives in Leeds.": Person(name="Omar", age=45, city="Leeds"),
        "Lucy Grant of Denver is twenty-eight.": Person(name="Lucy", age=28, city="Denver"),
        "Pavel has 3 dogs, is 52, and has a flat in Brno.": Person(name="Pavel", age=52, city="Brno"),
        "Dakar resident Awa (63) won the prize.": Person(name="Awa", age=63, city="Dakar"),
        "Born in Lima, Rosa is 40 and settled in Madrid.": Person(name="Rosa", age=40, city="Madrid"),
    },
    "An enum, a null and a boolean": {
        "We meet on Monday at 9:00 in room 12.": Meeting(day="Monday", hour=9, room=12, online=False),
        "Video call on Friday at 14:00.": Meeting(day="Friday", hour=14, room=None, online=True),
        "Room 305, Wednesday, 3 pm, in person.": Meeting(day="Wednesday", hour=15, room=305, online=False),
        "Let's talk online on Tuesday at 11.": Meeting(day="Tuesday", hour=11, room=None, online=True),
        "Come to room 7 at noon on Thursday.": Meeting(day="Thursday", hour=12, room=7, online=False),
        "Moved from Monday to Friday, 10:00, room 4.": Meeting(day="Friday", hour=10, room=4, online=False),
        "Zoom meeting, Thursday at 5 pm.": Meeting(day="Thursday", hour=17, room=None, online=True),
        "Tuesday at 8 am in room 21, not online.": Meeting(day="Tuesday", hour=8, room=21, online=False),
    },
    "A list of objects": {
        "Please send 4 candles.": _purchase(candles=4),
        "I want 2 pencils and 6 erasers.": _purchase(pencils=2, erasers=6),
        "Three lemons, five apples and two melons, please.": _purchase(lemons=3, apples=5, melons=2),
        "We need a dozen eggs and 3 onions.": _purchase(eggs=12, onions=3),
        "Order: bolts x 40, nuts x 25.": _purchase(bolts=40, nuts=25),
        "Get 8 towels and one bucket.": _purchase(towels=8, bucket=1),
        "No plates this time, only 10 cups.": _purchase(cups=10),
        "Add 7 roses, 9 tulips and 15 daisies to my basket.": _purchase(roses=7, tulips=9, daisies=15),
    },
}
"""A text, and what it says. The docstring of each type is its system prompt."""
