"""Every sentence of a GBNF grammar can be reached, and nothing else."""

import random

import pytest

from llama_actors.constraints.constraint import _byte_matcher
from llama_actors.errors import InvalidConstraint
from tests.typed.walks import admits, allowed, parse_constraint
from tools import upstream

LONGEST = 5
RULES = ("root", "one", "two")


def admitted(matcher, text=""):
    if matcher.is_accepting():
        yield text
    for letter in "abé" * (len(text) < LONGEST):
        if (ahead := matcher.deep_copy()).consume_tokens(list(letter.encode())):
            yield from admitted(ahead, text + letter)


def concatenated(starts, ends):
    return {start + end for start in starts for end in ends if len(start + end) <= LONGEST}


def repeated(sentences):
    found = {""}
    while more := concatenated(found, sentences) - found:
        found |= more
    return found


def expression(chance, depth):
    """Random GBNF, and a function from each rule's short sentences to those of this expression."""
    kind = chance.choice(
        ["text", "set", "rule", *["series", "series", "choice", "*", "+", "?"] * bool(depth)]
    )
    if kind == "text":
        text = "".join(chance.choices("abé", k=chance.randint(1, 2)))
        return f'"{text}"', lambda rules: {text}
    if kind == "set":
        letters = chance.choice(["ab", "bé", "abé"])
        return f"[{letters}]", lambda rules: set(letters)
    if kind == "rule":
        name = chance.choice(RULES)
        return name, lambda rules: rules[name]
    (left, of_left), (right, of_right) = expression(chance, depth - 1), expression(chance, depth - 1)
    return {
        "series": (f"({left} {right})", lambda rules: concatenated(of_left(rules), of_right(rules))),
        "choice": (f"({left} | {right})", lambda rules: of_left(rules) | of_right(rules)),
        "*": (f"({left})*", lambda rules: repeated(of_left(rules))),
        "+": (f"({left})+", lambda rules: concatenated(of_left(rules), repeated(of_left(rules)))),
        "?": (f"({left})?", lambda rules: of_left(rules) | {""}),
    }[kind]


@pytest.mark.parametrize("seed", range(4))
def test_random_grammars_admit_exactly_their_sentences(seed):
    """The sentences are found by brute force."""
    chance = random.Random(seed)
    for _ in range(50):
        bodies = {name: expression(chance, 3) for name in RULES}
        grammar = "\n".join(f"{name} ::= {text}" for name, (text, _) in bodies.items())
        known = {name: set() for name in RULES}
        while (grown := {name: sentences(known) for name, (_, sentences) in bodies.items()}) != known:
            known = grown
        try:
            matcher = _byte_matcher(parse_constraint({"grammar": grammar}).grammar)
        except InvalidConstraint:
            assert not known["root"], grammar
            continue
        assert set(admitted(matcher)) == known["root"], grammar


@pytest.mark.parametrize(
    ("grammar", "sentence"),
    [
        ('root ::= name "x" | "(" root ")"\nname ::= [a-z]+', "(abx)"),
        ('root ::= "ab" root | "a" "bc" | "a"', "ababc"),
        ('root ::= [^x]* "y" | "(" root ")"', "any day"),
        ('root ::= [é-ÿ]+ "à" | "(" root ")"', "éà"),
    ],
)
def test_a_lexeme_does_not_swallow_what_follows_it(walker, grammar, sentence):
    assert admits(sentence, grammar=grammar)
    matcher = walker.matcher(grammar=grammar)
    matcher.replay(walker.tokenize(sentence))
    assert walker.end_tokens & set(allowed(matcher.mask()))


def test_a_rule_that_can_never_end_is_never_entered(walker):
    assert set(walker.outputs(grammar='root ::= "a" | endless\nendless ::= "b" endless')) == {"a"}
    with pytest.raises(InvalidConstraint, match="can never end"):
        parse_constraint({"grammar": 'root ::= "a" root'})


@pytest.mark.parametrize(
    ("name", "sentence"),
    [
        ("arithmetic", "a1 +(2*b) = 3\n"),
        ("c", "int main(){int x = 1;return x;}"),
        ("chess", "1. e4 e5\n2. Nf3 Nc6\n"),
        ("json", '{"a": [1, 2.5e3, "é\\n"], "b": {}}'),
        ("json_arr", '[\n{"a": null},\n1]'),
        ("list", "- one\n- two\n"),
    ],
)
def test_the_grammars_that_upstream_ships_work(walker, name, sentence):
    grammar = (upstream.source() / "grammars" / f"{name}.gbnf").read_text()
    assert admits(sentence, grammar=grammar)
    walker.walk(walker.matcher(grammar=grammar), seed=0, limit=40)
