"""Stands in for a model: follows a grammar's masks at random."""

import random

import numpy as np

from llama_actors.constraints.constraint import ConstraintOptions
from llama_actors.engine.grammar import GrammarCompiler
from llama_actors.errors import InvalidOutput
from llama_actors.llama.weights import load_vocabulary


def parse_constraint(options):
    build = ConstraintOptions(**options).builder()
    return build and build()


def admits(text, **options):
    constraint = parse_constraint(options)
    try:
        constraint.parse(text)
    except InvalidOutput:
        return False
    return True


def allowed(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little"))


class Walker:
    def __init__(self, path):
        self.vocabulary = vocabulary = load_vocabulary(bytes(path))
        self.pieces = [vocabulary.piece(token, special=True) for token in range(vocabulary.vocabulary_size)]
        self.special, self.end_tokens = set(vocabulary.control_tokens()), set(vocabulary.end_tokens())
        self.compiler = GrammarCompiler(self.pieces, self.special, self.end_tokens, self.tokenize)
        self._closers = np.array([piece in (b'"', b"]", b"}", b",") for piece in self.pieces])
        self._closers[list(self.end_tokens)] = True

    def tokenize(self, text):
        return self.vocabulary.tokenize(text, special=False)

    def matcher(self, **options):
        return self.compiler.compile(parse_constraint(options).grammar)

    def walk(self, matcher, seed, limit=600):
        """The text of a walk that leans towards closing what is open, or None if it does not end."""
        chance, tokens = random.Random(seed), []
        while len(tokens) < limit:
            if not (step := matcher.forced()):
                options = allowed(matcher.mask())
                closers = options[self._closers[options]]
                step = [int(chance.choice(closers if len(closers) and chance.random() < 0.4 else options))]
            matcher.accept(step)
            if step[0] in self.end_tokens:
                return b"".join(self.pieces[token] for token in tokens).decode()
            tokens += step
        return None

    def outputs(self, count=20, **options):
        texts = [self.walk(self.matcher(**options), seed) for seed in range(count)]
        assert any(text is not None for text in texts)
        return [text for text in texts if text is not None]
