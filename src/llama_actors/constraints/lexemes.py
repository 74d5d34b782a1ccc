"""Divides a GBNF grammar between llguidance's lexer and its parser, so that no sentence is lost.

The lexer matches regular expressions, called lexemes, about a hundred times faster than the parser matches
single characters. But it is greedy and never backs up: while any lexeme can take the next byte, none ends.
With the lexeme `[a-z]+` and then `"x"`, it could never reach the `x`.

So lexemes start as long as they can be, and are cut only where that could happen. A *joint* is the place
between two items of a series, or between two rounds of a repeat. Those beside recursion or a token must be
cut. And if two readings of some text take the same byte next, each across a joint, then both joints are cut
or neither is. Every reading then ends its lexemes at the same places, and the lexer has no choice to make.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise, takewhile
from typing import TypeAlias, TypeVar

from llama_actors.actors.tasks import stop_if_abandoned
from llama_actors.constraints.gbnf import Character, Choice, Node, Reference, Repeat, Series, Token
from llama_actors.errors import InvalidConstraint

Vertex = TypeVar("Vertex")
Part: TypeAlias = Hashable
"""A node, or `(series, index)` for the joint before that item. A repeat stands for its own joint."""

_MOST_STEPS = 1_000_000
_ASCII = (1 << 0x80) - 1
_ANY_FIRST_BYTE = (1 << 0xF5) - 1
_TOKEN_BYTE = 1 << 0xFF


def without_dead_ends(rules: dict[str, Node]) -> dict[str, Node]:
    """Leaves out whatever can never end. If a model went there, llguidance could force text for ever."""
    can_end: set[str] = set()

    def pruned(node: Node) -> Node | None:
        match node:
            case Reference(name) if name not in can_end:
                return None
            case Series(items):
                kept = list(takewhile(bool, map(pruned, items)))
                return Series(list(filter(None, kept))) if len(kept) == len(items) else None
            case Choice(options):
                return Choice(left) if (left := list(filter(None, map(pruned, options)))) else None
            case Repeat(item, least, most):
                return (
                    Repeat(inner, least, most) if (inner := pruned(item)) else None if least else Series([])
                )
        return node

    users = defaultdict(set)
    for name, body in rules.items():
        for used in _names_in(body):
            users[used].add(name)
    waiting = set(rules)
    while waiting:
        stop_if_abandoned()
        if (name := waiting.pop()) not in can_end and pruned(rules[name]):
            can_end.add(name)
            waiting |= users[name]
    if "root" not in can_end:
        raise InvalidConstraint("the grammar matches nothing, because its rule 'root' can never end")
    return {name: node for name, body in rules.items() if (node := pruned(body))}


def with_loops(rules: dict[str, Node]) -> dict[str, Node]:
    """Turns `a ::= x a | y` into `a ::= x* y`. Each round of the first makes the parser's next one dearer."""
    looped = dict(rules)
    for name, body in rules.items():
        again, last = _split_at_tail(body, name)
        if again and last:
            looped[name] = Series([Repeat(Choice(again), 0, float("inf")), Choice(last)])
    return looped


def find_cuts(rules: dict[str, Node]) -> Callable[[Part], bool]:
    """A test of whether a part is left to the parser. All that is not lies within one lexeme."""
    regular = _regular_rules(rules)
    if "root" in regular:
        return lambda part: False
    try:
        return _Analysis(rules, regular).cuts().__contains__
    except (_TooIntricate, RecursionError):
        return lambda part: True  # Single characters are slow, but always right.


def _split_at_tail(node: Node, name: str) -> tuple[list[Node], list[Node]]:
    """The options that end in the rule `name`, each without that ending, and the other options."""
    again: list[Node] = []
    last: list[Node] = []
    match node:
        case Reference() if node.name == name:
            return [Series([])], []
        case Repeat(item, 0, 1):
            again, last = _split_at_tail(Choice([item, Series([])]), name)
        case Choice(options):
            for option in options:
                option_again, option_last = _split_at_tail(option, name)
                again += option_again
                last += option_last
        case Series([*before, tail]):
            for found, options in zip((again, last), _split_at_tail(tail, name), strict=True):
                found += [Series([*before, Choice(options)])] if options else []
    return (again, last) if again else ([], [node])


def _regular_rules(rules: dict[str, Node]) -> set[str]:
    """Those that reach no recursion and no token."""
    uses = {name: set(_names_in(body)) for name, body in rules.items()}
    order = TopologicalSorter(uses)
    with suppress(CycleError):  # The sorter still gives every rule that does not depend on a cycle.
        order.prepare()
    regular: set[str] = set()
    while ready := [name for name in order.get_ready() if name in rules]:
        regular.update(ready)
        order.done(*ready)
    return regular


def _names_in(body: Node) -> Iterator[str]:
    for node in _reachable([body], _children):
        if isinstance(node, Reference | Token):
            yield node.name if isinstance(node, Reference) else node.text


def _children(node: Node) -> list[Node]:
    match node:
        case Series(children) | Choice(children):
            return children
        case Repeat(item):
            return [item]
    return []


def _reachable(starts: Iterable[Vertex], following: Callable[[Vertex], Iterable[Vertex]]) -> set[Vertex]:
    found = set(starts)
    waiting = list(found)
    while waiting:
        new = set(following(waiting.pop())) - found
        found |= new
        waiting += new
    return found


class _TooIntricate(Exception):
    """The analysis would take too long."""


@dataclass(eq=False, slots=True)
class _Place:
    """Where a reading can stand. It goes on across `joint` by one of `moves`, or as from a `later` place."""

    joint: Part = None
    moves: list[_Move] = field(default_factory=list)
    later: list[_Place] = field(default_factory=list)


_Move: TypeAlias = tuple[int, _Place] | str
"""A character's possible first bytes, as bits, and the place after it. A name means that rule's first."""


class _Analysis:
    """Follows all readings at once, in a finite automaton that accepts at least the grammar's sentences.

    It has a copy of a regular rule for each use. Any other rule is there once, and returns to all its users.
    """

    def __init__(self, rules: dict[str, Node], regular: set[str]) -> None:
        self._rules = rules
        self._regular = regular
        self._steps = 0
        self._must_cut: set[Part] = set()
        self._spreads_to: defaultdict[Part, set[Part]] = defaultdict(set)
        self._ends: defaultdict[str, _Place] = defaultdict(_Place)
        self._first_moves: dict[str, list[_Move]] = {}
        self._never_empty: set[str] = set()

    def cuts(self) -> set[Part]:
        # Rules tend to come before those that they use, and one that is not yet built counts as optional.
        for name in reversed(self._rules):
            if name not in self._regular:
                self._first_moves[name], optional = self._build(self._rules[name], self._ends[name])
                if not optional:
                    self._never_empty.add(name)
        _reachable([frozenset([_Place(moves=["root"])])], self._advance)
        return _reachable(self._must_cut, self._spreads_to.__getitem__)

    def _build(self, node: Node, after: _Place) -> tuple[list[_Move], bool]:
        """The moves that begin `node` and lead on to `after`, and whether the node can be empty."""
        self._spend(1)
        for child in _children(node):
            self._spreads_to[child].add(node)
        match node:
            case Character():
                return [(_first_bytes(node), after)], False
            case Token():
                self._must_cut.add(node)
                return [(_TOKEN_BYTE, after)], False
            case Reference(name) if name in self._regular:
                self._spreads_to[self._rules[name]].add(node)
                return self._build(self._rules[name], after)
            case Reference(name):
                self._must_cut.add(node)
                self._ends[name].later.append(after)
                return [name], name not in self._never_empty
            case Choice(options):
                built = [self._build(option, after) for option in options]
                return [move for moves, _ in built for move in moves], any(optional for _, optional in built)
            case Repeat(item, least, most):
                loop = _Place(node, later=[after])
                loop.moves, optional = self._build(item, loop if most > 1 else after)
                return loop.moves, optional or least == 0
            case Series():
                return self._build_series(node, after)

    def _build_series(self, series: Series, after: _Place) -> tuple[list[_Move], bool]:
        first_moves: list[_Move] = []
        all_optional = True
        for index, item in reversed(list(enumerate(series.items))):
            moves, optional = self._build(item, after)
            after = _Place((series, index), moves, [after] if optional else [])
            first_moves = moves + first_moves if optional else moves
            all_optional &= optional
            self._spend(len(first_moves))

            joints = [(series, at) for at in (index, index + 1) if 0 < at < len(series.items)]
            self._spreads_to[item].update(joints)
            self._spreads_to[series, index].add(series)
            if optional:  # A reading that skips the item crosses both of its joints at once.
                self._tie(joints)
        return first_moves, all_optional

    def _advance(self, places: frozenset[_Place]) -> Iterator[frozenset[_Place]]:
        """Where readings that stand at these places can stand together after one more character."""
        steps: defaultdict[int, list[tuple[Part, _Place]]] = defaultdict(list)
        for place in _reachable(places, lambda place: place.later):
            moves = _reachable(place.moves, self._expanded)
            self._spend(1 + len(moves))
            for move in moves:
                if not isinstance(move, str):
                    steps[move[0]].append((place.joint, move[1]))
        for alike in _byte_classes(steps):
            together = [step for first_bytes in steps if first_bytes & alike for step in steps[first_bytes]]
            self._spend(len(together) + len(steps) // 8)
            self._tie({joint for joint, _ in together})
            yield frozenset(place for _, place in together)

    def _expanded(self, move: _Move) -> list[_Move]:
        return self._first_moves[move] if isinstance(move, str) else []

    def _tie(self, joints: Iterable[Part]) -> None:
        for one, other in pairwise(joints):
            self._spreads_to[one].add(other)
            self._spreads_to[other].add(one)

    def _spend(self, steps: int) -> None:
        stop_if_abandoned()
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise _TooIntricate


def _first_bytes(character: Character) -> int:
    """The lexer commits itself at a character's first byte, so characters that share one are alike."""
    bits = 0
    for first, last in character.ranges:
        bits |= (2 << last.encode()[0]) - (1 << first.encode()[0])
    return _ANY_FIRST_BYTE & ~(bits & _ASCII) if character.negated else bits


def _byte_classes(sets: Iterable[int]) -> list[int]:
    """The bytes of these sets, in groups that none of the sets divides."""
    classes: list[int] = []
    covered = 0
    for bits in sets:
        if bits & covered:
            classes = [half for whole in classes for half in (whole & bits, whole & ~bits) if half]
        if bits & ~covered:
            classes.append(bits & ~covered)
        covered |= bits
    return classes
